"""An error as the command line prints it: wrapped, and with the whole command that gets past it."""

from collections.abc import Iterator

from streamconv.errors import StreamconvError
from streamconv.option_table import option_for
from streamconv.support.text import command_line, escaped, public


def error_lines(error: StreamconvError, typed: list[str], verbose: bool) -> Iterator[str]:
    """The error's printable lines. They end with the command to run, if the error says how to change it."""
    from streamconv.support.wrapping import screen_width, wrapped

    width, paths = screen_width(), [error.where, *typed]
    cause, *details, advice = error.lines(None if verbose else error.most_details, "-v shows all")
    yield from wrapped(cause, width, "error: ", "       ", paths)
    for detail in details:
        yield from wrapped(detail.removeprefix("  "), width, "  ", "      ", paths)
    yield from wrapped(advice, width, "", "  ", paths)
    if error.arguments or error.replaces:
        end = typed.index("--") if "--" in typed else len(typed)
        words = ["streamconv", *_without(error, typed[:end]), *error.arguments, *typed[end:]]
        yield "The whole command is then:"
        yield f"  {escaped(public(command_line(words)))}"


def _without(error: StreamconvError, typed: list[str]) -> Iterator[str]:
    """The words that were typed, without the options that the error replaces or gives another value."""
    words, options = iter(typed), filter(None, map(option_for, error.arguments))
    replaced = {
        *error.replaces,
        *(each.flag for each in options if not each.is_repeatable and each.flag in error.arguments),
    }
    for word in words:
        flag, equals, _ = word.partition("=")
        if flag not in replaced:
            yield word
        elif not equals and (option := option_for(flag)) and option.metavar:
            next(words, None)

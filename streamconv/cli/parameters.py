"""The decorators that give a command its arguments and options, with their groups and the shell's completion."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import click

from streamconv.cli.help import GroupedOption
from streamconv.option_table import SharedOption, parse_assignment
from streamconv.options import options_of

Decorator = Callable[[Callable[..., None]], Callable[..., None]]
OF_THE_RUN = ("max_memory", "workers", "no_mmap")  # and not of one source
_PATHS = ("PATH", "SRC", "ADAPTER")  # the metavars of values that are completed as paths


def path_argument(name: str, metavar: str, *, required: bool = True) -> Decorator:
    """An argument that is a path or a URL."""
    return click.argument(name, metavar=metavar, required=required, shell_complete=_complete_path)


def option(group: str | None, flags: str, metavar: str | None, help: str, **settings: Any) -> Decorator:
    """An option in this group of `--help`. `flags` are click's names for it, with spaces between them.

    Without a `metavar` it is a flag. N is an integer, and LAYOUT and those in `_PATHS` are completed as such.
    """
    if metavar is None:
        settings["is_flag"] = True
    elif metavar == "N":
        settings.setdefault("type", int)
    elif metavar in (*_PATHS, "LAYOUT"):
        settings["shell_complete"] = complete_layout if metavar == "LAYOUT" else _complete_path
    return click.option(*flags.split(), cls=GroupedOption, group=group, metavar=metavar, help=help, **settings)


def shared(keywords: type, without: Collection[str] = (), *, for_b: bool = False) -> Decorator:
    """The options in one of options.py's tables of keywords. `for_b` makes each --b-NAME, for the B of `diff`."""
    return _all(_from_the_table(each, for_b) for each in options_of(keywords) if each.name not in without)


def printing(command: Callable[..., None]) -> Callable[..., None]:
    """The options `verbose`, `as_json` and `quiet`."""
    options = (
        option("Printing", "-v --verbose", None, "Show every detail, and not only what fits on one screen."),
        option("Printing", "--json as_json", None, "Print the result as JSON."),
        option("Printing", "-q --quiet", None, "Print nothing but errors."),
    )
    return _all(options)(command)


def _all(decorators: Iterable[Decorator]) -> Decorator:
    def apply(command: Callable[..., None]) -> Callable[..., None]:
        for decorator in reversed(list(decorators)):
            command = decorator(command)
        return command

    return apply


def _from_the_table(row: SharedOption, for_b: bool) -> Decorator:
    settings: dict[str, Any] = {}
    if row.metavar is not None:
        settings = {"multiple": True, "callback": partial(_value, row)}
    if row.choices:
        settings["shell_complete"] = lambda context, parameter, typed: _beginning(typed, row.choices)
    if for_b:
        return option(None, f"--b-{row.flag[2:]} b_{row.name}", row.metavar, f"{row.flag}, for B.", **settings)
    text = row.help + (" Repeatable." if row.is_repeatable else "")
    return option(row.group, f"{row.flag} {row.name}", row.metavar, text, **settings)


def _value(row: SharedOption, context: click.Context, parameter: click.Parameter, given: tuple[Any, ...]) -> object:
    """The keyword's value, from all the times that its option was given."""
    if row.name == "set":
        if any("=" not in each or not each.partition("=")[0].strip() for each in given):
            raise click.BadParameter("write it as KEY=VALUE, such as --set num_attention_heads=32")
        return dict(map(parse_assignment, given))
    if row.is_repeatable:
        return given or None
    if row.why_once and len(given) > 1:
        raise click.BadParameter(row.why_once)
    return given[-1] if given else None


def _complete_path(context: click.Context, parameter: click.Parameter, typed: str) -> list[Any]:
    return click.Path().shell_complete(context, parameter, typed)


def complete_layout(context: click.Context, parameter: click.Parameter, typed: str) -> list[Any]:
    """The layouts' names that begin so, or else files. A shell cannot offer both at once."""
    from streamconv.layout.registry import GROUPS, NO_LAYOUT, builtin_names

    none = [NO_LAYOUT] if str(parameter.name).endswith("from_") else []
    return _beginning(typed, sorted({*builtin_names(), *GROUPS, *none})) or _complete_path(context, parameter, typed)


def _beginning(typed: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if name.startswith(typed)]

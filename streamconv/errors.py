"""The one family of exceptions. Each names the file, the cause and the way out."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from streamconv.support.text import printable, without_credentials


class StreamconvError(Exception):
    """A refusal or a failure: `where` it is, its `cause`, any `details`, and `advice` on the way out.

    `arguments` are those to add to the command, if that is the way out. The command line prints the whole command, and
    `keywords` has the same for Python.
    """

    most_details = 12  # that are shown by default
    replaces: Sequence[str] = ()  # the flags to take out of the command first
    # These two are set as the error leaves a public function, whose caller gave keywords and no flags.
    keywords: Mapping[str, Any] = {}
    advice_in_python = ""

    def __init__(
        self, where: object, cause: str, advice: str, details: Sequence[str] = (), arguments: Sequence[str] = ()
    ) -> None:
        self.arguments = list(arguments)
        self.where, self.cause, self.advice, self.details = (
            without_credentials(str(where)),
            cause,
            advice,
            list(details),
        )

    def lines(self, most: int | None, where_the_rest_are: str) -> list[str]:
        """The cause, at most this many details, and the advice, without credentials or control codes."""
        shown = self.details[:most]
        if len(self.details) > len(shown):
            shown.append(f"and {len(self.details) - len(shown):,} more ({where_the_rest_are})")
        lines = [f"{self.where}: {self.cause}", *(f"  {line}" for line in shown), self.advice]
        return [printable(line) for line in lines]

    def __str__(self) -> str:
        lines = self.lines(self.most_details, "the error's `details` has all")
        return "\n".join([*lines, printable(self.advice_in_python)] if self.advice_in_python else lines)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"  # the default would show the arguments, with any credential

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.where, self.cause, self.advice, self.details), self.__dict__


class UsageError(StreamconvError):
    """An option's value makes no sense, whatever the source."""


class SourceError(StreamconvError):
    """The source cannot be read correctly."""


class ReadOptionError(SourceError):
    """An option must say how to read the source, or one that was given does not fit it."""


class SourceChangedError(SourceError):
    """The source is no longer the one that was planned."""


class ConfigError(StreamconvError):
    """A config value or a tokenizer is missing, malformed or contradicted."""


class LayoutError(StreamconvError):
    """A layout is unknown or has a mistake, or the target cannot express the model."""


class MismatchError(StreamconvError):
    """Tensors are missing, unexpected or of the wrong shape."""

    report: Any = None


class DataError(StreamconvError):
    """The values themselves forbid the conversion, so running again cannot help."""


class ResourceError(StreamconvError):
    """Memory, disk, an optional package or a service is lacking."""


class DestinationError(StreamconvError):
    """The destination cannot be written."""


class VerificationError(StreamconvError):
    """The destination does not match the source."""


@contextmanager
def os_errors(kind: type[StreamconvError], where: object, advice: str) -> Iterator[None]:
    """Turn an `OSError` inside into this kind of error, with this advice."""
    try:
        yield
    except OSError as error:
        raise kind(error.filename or where, error.strerror or str(error), advice) from error


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that led to it."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def missing_extra(extra: str, need: str) -> ResourceError:
    """The error for something that needs an optional extra which is not installed."""
    advice = f'In a checkout of streamconv, run `pip install ".[{extra}]"`.'
    return ResourceError(need, f"needs the optional `{extra}` extra, which is not installed", advice)

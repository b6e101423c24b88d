"""What the results of all verbs share: they print as the command line's summary, and their repr is one line."""

from importlib import import_module
from typing import Any


class Result:
    """The result of a verb. streamconv/summaries has its text, and is imported only when that is asked for."""

    __slots__ = ()

    def summary(self, verbose: bool = False) -> str:
        """The text that the command line prints. `verbose` is its -v, which leaves nothing out."""
        return "\n".join(import_module("streamconv.summaries").lines_of(self, verbose))

    def __str__(self) -> str:
        return self.summary()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {import_module('streamconv.summaries').headline_of(self)}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython and Jupyter show this in place of the repr."""
        printer.text(self.summary())

"""The command line: results on standard output, progress and errors on standard error."""

from streamconv.cli.commands import main

__all__ = ["main"]

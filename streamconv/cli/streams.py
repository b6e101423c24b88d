"""The one way out to standard output and standard error, on which text loses credentials and control codes.

Either stream may be closed or full.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice

import click

import streamconv
from streamconv.cli.json_text import json_pieces
from streamconv.errors import StreamconvError
from streamconv.support.text import escaped, printable


def print_lines(lines: Iterable[str]) -> None:
    _print(f"{printable(line)}\n" for line in lines)


def print_json(value: object) -> None:
    _print(chain(json_pieces(value), "\n"))


def print_text(text: str) -> None:
    """Text that is itself the result, such as a layout or what a model writes. Its lines and tabs stay as they are."""
    click.echo(re.sub(r"[^\t\n]+", lambda run: escaped(run[0]), text.replace("\r\n", "\n")), nl=False)


def print_error(text: str, as_data: StreamconvError | None) -> None:
    """The text goes to standard error. Under --json the error is also the result, on standard output."""
    with suppress(OSError):
        click.echo("\n".join(map(printable, text.split("\n"))), err=True)
    if as_data is None:
        return
    fields = {"where": as_data.where, "cause": as_data.cause, "details": as_data.details, "advice": as_data.advice}
    kind = next(each.__name__ for each in type(as_data).__mro__ if each.__name__ in streamconv.__all__)
    try:
        print_json({"error": {"kind": kind, **fields}})
    except OSError:
        discard_output()


def discard_output() -> None:
    """Send what standard output still buffers nowhere, or Python would fail again in flushing it at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print(pieces: Iterator[str]) -> None:
    while text := "".join(islice(pieces, 1000)):
        click.echo(text, nl=False)

"""The one way out to standard output and standard error, on which text and JSON lose credentials and control codes.

Either stream may be closed or full.
"""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from math import isfinite

import click

import streamconv
from streamconv.errors import StreamconvError
from streamconv.support.text import escaped, public


def json_pieces(value: object, margin: str = "\n") -> Iterator[str]:
    """What `json.dumps(value, indent=2)` gives, in pieces, since a large model's text would outgrow the budget.

    NaN and infinity become null. Any mapping counts as an object, and any other iterable as a list.
    """
    if (text := _scalar(value)) is not None:
        yield text
        return
    assert isinstance(value, Iterable)
    if isinstance(value, Mapping):
        members = ((f"{_string(k if isinstance(k, str) else json.dumps(k))}: ", item) for k, item in value.items())
    else:
        members = (("", item) for item in value)
    opening, closing = "{}" if isinstance(value, Mapping) else "[]"
    inner, separator = f"{margin}  ", opening
    for label, item in members:
        text = _scalar(item)
        yield f"{separator}{inner}{label}{text or ''}"
        if text is None:
            yield from json_pieces(item, inner)
        separator = ","
    yield (margin if separator == "," else opening) + closing


def _scalar(value: object) -> str | None:
    """Its text, unless it has members."""
    if isinstance(value, str):
        return _string(value)
    if type(value) is int:  # the commonest, for which this is much faster
        return str(value)
    if isinstance(value, float) and not isfinite(value):
        return "null"
    return json.dumps(value) if value is None or isinstance(value, int | float) else None


@lru_cache(maxsize=256)
def _string(text: str) -> str:
    """A file name that is not UTF-8 has lone surrogates, which strict parsers refuse, so they are spelled out."""
    return json.dumps(public(text).encode(errors="backslashreplace").decode())


def print_lines(lines: Iterable[str]) -> None:
    """Print a result for people, a line at a time. Each must have been made `printable` before it was wrapped."""
    _print(f"{line}\n" for line in lines)


def print_json(value: object) -> None:
    """Print a result as JSON."""
    _print(chain(json_pieces(value), "\n"))


def print_text(text: str) -> None:
    """Text that is itself the result, such as a layout or what a model writes. Its lines and tabs stay as they are."""
    click.echo(re.sub(r"[^\t\n]+", lambda run: escaped(run[0]), text.replace("\r\n", "\n")), nl=False)


def print_error(lines: Iterable[str], as_data: StreamconvError | None) -> None:
    """The printable lines go to standard error. Under --json the error is also the result, on standard output."""
    with suppress(OSError):
        click.echo("\n".join(lines), err=True)
    if as_data is None:
        return
    fields = {name: getattr(as_data, name) for name in ("where", "cause", "details", "advice", "arguments")}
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

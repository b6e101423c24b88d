"""Standard output and standard error, either of which may be closed or full."""

import json
import os
import sys
from contextlib import suppress

import click

from streamconv.errors import StreamconvError


def print_error(text: str, as_data: StreamconvError | None) -> None:
    """The text goes to standard error. Under --json the error is also the result, on standard output."""
    with suppress(OSError):
        click.echo(text, err=True)
    if as_data is None:
        return
    fields = {"where": as_data.where, "cause": as_data.cause, "details": as_data.details, "advice": as_data.advice}
    try:
        click.echo(json.dumps({"error": {"kind": type(as_data).__name__, **fields}}, indent=2))
    except OSError:
        discard_output()


def discard_output() -> None:
    """Send what standard output still buffers nowhere, or Python would fail again in flushing it at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

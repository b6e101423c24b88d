"""Helpers that need no torch: writing and reading files, running the command, expecting a refusal."""

import hashlib
import json
import os
import struct
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import streamconv


def slots(*values):
    return struct.pack(f"<{len(values)}i", *values).ljust(1024, b"\0")


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        content
        if isinstance(content, bytes)
        else (content if isinstance(content, str) else json.dumps(content)).encode()
    )
    return path


def document(path):
    return json.loads(Path(path).read_text("utf-8"))


def contents(path="out"):
    path = Path(path)
    files = [path] if path.is_file() else (file for file in path.rglob("*") if file.is_file())
    return {str(file.relative_to(path)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


@contextmanager
def refused(pattern, kind=streamconv.StreamconvError):
    """Our own error, naming the cause, with nothing left behind."""
    before = set(os.listdir())
    with pytest.raises(kind, match=f"(?s){pattern}") as caught:
        yield caught
    assert set(os.listdir()) == before


@contextmanager
def refusal(kind, *names):
    """Expect an error of this kind, which leaves no file behind, and which has each of these names.

    A name is a fact that any wording would keep: a file, a tensor, a key, an option, a number or one term of the field.
    """
    before = set(os.listdir())
    with pytest.raises(kind) as caught:
        yield caught
    assert [name for name in names if name not in str(caught.value)] == [], str(caught.value)
    assert set(os.listdir()) == before


def flip(path, offset, bit=0):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))


def command(*arguments, env=None, **options):
    arguments = [sys.executable, "-m", "streamconv", *map(str, arguments)]
    return subprocess.run(
        arguments, capture_output=True, text=True, timeout=120, env=os.environ | (env or {}), **options
    )


def swap(first, second):
    for old, new in ((first, "swapping"), (second, first), ("swapping", second)):
        os.rename(old, new)


def handmade_safetensors(header, data=b"", path="w.safetensors"):
    text = json.dumps(header).encode()
    return write(path, struct.pack("<Q", len(text)) + text + data)


def header_entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}

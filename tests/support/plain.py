"""Helpers that need no torch: writing and reading files, running the command, expecting a refusal."""

import hashlib
import json
import os
import re
import struct
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

import pytest

from streamconv.core.notes import NoteKind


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
    return {file.relative_to(path).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def mentions(text, *names):
    """Whether the text has each of these names.

    A name is a fact that any wording would keep: a file, a tensor, a key, an option, a number or one term of the field.
    It must begin a word. A number, or a name of one or two letters, must be the whole word: "4" is not in "4,096".
    Case and line breaks are ignored.
    """
    text = " ".join(str(text).split())
    return all(re.search(_pattern(str(name)), text, re.IGNORECASE) for name in names)


def _pattern(name):
    start = r"(?<![a-z\d])(?<!\d,)" if name[0].isalnum() else ""
    end = r"(?![.,]?\d)" if name[-1].isdigit() else r"\b" if name.isalpha() and len(name) < 3 else ""
    return start + re.escape(name) + end


def noted(notes, kind, *names):
    """The notes of this kind that mention each of these names."""
    assert kind in get_args(NoteKind)
    return [note for note in notes if note.kind == kind and mentions(note, *names)]


@contextmanager
def raised(kind, *names):
    """Expect an error of this kind, which mentions each of these names in its text, `details` or `arguments`."""
    with pytest.raises(kind) as caught:
        yield caught
    error = caught.value
    said = " ".join([str(error), *getattr(error, "details", ()), *getattr(error, "arguments", ())])
    assert [name for name in names if not mentions(said, name)] == [], said


@contextmanager
def refusal(kind, *names):
    """The same for an error that must leave no file behind."""
    before = set(os.listdir())
    with raised(kind, *names) as caught:
        yield caught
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

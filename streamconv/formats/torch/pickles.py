"""A pickle reader that imports and calls nothing. Whatever the pickle would build becomes an inert `Record`.

The standard unpickler is no substitute, even with `find_class` overridden: a few bytes can make it allocate
gigabytes or overflow the C stack.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from io import BufferedReader
from typing import Any

from streamconv.core.files import File
from streamconv.errors import SourceError
from streamconv.support import limits
from streamconv.support.text import MiB

_LONGEST_TEXT = 1 << 16
_DICTS = {"collections.OrderedDict", "collections.defaultdict", "builtins.dict", "__builtin__.dict"}
# What is built may outweigh what was read this many times. Real checkpoints stay under 20.
_DENSITY = 32
_MEMORY_ALLOWANCE = 24 * MiB
# A persistent id followed by a small integer: the storage and the offset that begin a tensor.
_TENSOR = re.compile(rb"Q[KMJ]")


class Record:
    """A name from the pickle, with the arguments it would have been called with and what would have been put in it."""

    __slots__ = ("args", "entries", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...] | None = None) -> None:
        self.name, self.args = name, args
        self.state: Any = None
        self.entries: dict[Any, Any] | None = None

    @property
    def fields(self) -> dict[Any, Any]:
        states = self.state if isinstance(self.state, tuple) else (self.state,)
        return {key: value for state in states if isinstance(state, dict) for key, value in state.items()}


PERSISTENT = "a storage"
_BLOB = Record("bytes")


class Unpickler:
    """Reads pickles one after another from a window of a file. `memory` estimates what they hold."""

    def __init__(self, file: File, start: int, length: int) -> None:
        self.file, self.memory = file, 0
        self.stream: BufferedReader = file.stream(start, min(length, limits.PICKLE_BYTES), min(length + 1, 1 << 18))
        self.cut_short = length > limits.PICKLE_BYTES
        self.storages: list[tuple[Any, ...]] = []
        self.stack: list[Any] = []
        self.marks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def refuse_too_many_tensors(self) -> None:
        """A scan at C speed, since building that many takes seconds and gigabytes."""
        count = sum(len(_TENSOR.findall(block)) for block in iter(lambda: self.stream.read(1 << 18), b""))
        limits.enforce(self.file, "the tensor count", count, limits.TENSORS)
        self.stream.seek(0)

    def load(self) -> Any:
        read, allowed = self.stream.read, 0
        try:
            while (code := read(1)) != b".":
                cost, operation = _OPERATIONS[code]
                operation(self)
                self.memory += cost
                if self.memory > allowed:
                    allowed = _MEMORY_ALLOWANCE + _DENSITY * self.stream.tell()
                    limits.enforce(
                        self.file, "the memory in bytes that its pickle asks for so far", self.memory, allowed
                    )
            self.memo = {}
            return self.stack.pop()
        except (LookupError, ValueError, TypeError, AttributeError, OverflowError, struct.error):
            position = self.stream.tell()
            if self.cut_short:
                limits.enforce(self.file, "the pickle's size in bytes", position + 1, limits.PICKLE_BYTES)
            cause = f"its pickle is truncated or damaged at byte {position:,}"
            raise SourceError(self.file, cause, "Fetch or save the file again, with pickle protocol 2 to 5.") from None

    def number(self, size: int) -> int:
        return int.from_bytes(self.stream.read(size), "little")

    def blob(self, length: int) -> Record:
        self.stream.seek(min(length, limits.PICKLE_BYTES), 1)
        return _BLOB

    def text(self, length: int) -> str | Record:
        if length > _LONGEST_TEXT:  # protocol 2 stores bytes as text
            return self.blob(length)
        self.memory += length
        return self.stream.read(length).decode(errors="replace")

    def integer(self, length: int) -> int | Record:
        return self.blob(length) if length > 16 else int.from_bytes(self.stream.read(length), "little", signed=True)

    def line(self) -> str:
        return self.stream.readline(_LONGEST_TEXT).decode(errors="replace").rstrip("\n")

    def mark(self) -> None:
        self.marks.append(self.stack)
        self.stack = []
        if len(self.marks) > limits.NESTING:
            limits.enforce(self.file, "the pickle's nesting", len(self.marks), limits.NESTING)

    def marked(self) -> list[Any]:
        items, self.stack = self.stack, self.marks.pop()
        return items

    def take(self, count: int) -> list[Any]:
        if len(self.stack) < count:
            raise IndexError
        items = self.stack[-count:]
        del self.stack[-count:]
        return items

    def extend(self, items: list[Any]) -> None:
        if not isinstance(target := self.stack[-1], Record):
            target.extend(items)

    def update(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, Record):
            target.entries = target.entries or {}
            target = target.entries
        self.memory += 24 * len(items)
        target.update(zip(map(_key, items[::2]), items[1::2], strict=True))

    def build(self) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], Record) and self.stack[-1] is not _BLOB:
            self.stack[-1].state = state

    def call(self, function: Any, args: Any, *_: Any) -> Any:
        if not isinstance(args, tuple):
            raise TypeError
        if function.name in _DICTS and not (args and isinstance(args[0], list | dict)):
            return {}
        if function.name in _DICTS:  # Python 2 passes the items as pairs
            pairs = args[0].items() if isinstance(args[0], dict) else args[0]
            self.memory += 48 * len(pairs)
            return {_key(key): value for key, value in pairs}
        return Record(function.name, args)

    def qualified(self, module: Any, name: Any) -> Record:
        self.memory += len(module) + len(name)
        return Record(module + "." + name)

    def persistent(self) -> Record:
        identity = self.stack.pop()
        if not isinstance(identity, tuple):
            raise TypeError
        self.storages.append(identity)
        return Record(PERSISTENT, identity)


def _key(key: Any) -> Any:
    """Hashing a tuple recurses without bound, and wide integers can be made to collide: such keys go by identity."""
    plain = isinstance(key, str | Record) or key is None or (isinstance(key, int) and abs(key) < 1 << 60)
    return key if plain else Record("a key", (key,))


Operation = tuple[int, Callable[[Unpickler], object]]  # the bytes it may allocate, and what it does


def _push(cost: int, make: Callable[[Unpickler], Any]) -> Operation:
    def operation(unpickler: Unpickler) -> None:
        value = make(unpickler)
        unpickler.stack.append(value)

    return cost, operation


_OPERATIONS: dict[bytes, Operation] = {
    b"\x80": (40, lambda u: u.number(1)),  # PROTO
    b"\x95": (40, lambda u: u.number(8)),  # FRAME
    b"(": (8, Unpickler.mark),
    b"0": (80, lambda u: u.stack.pop()),
    b"1": (80, Unpickler.marked),
    b"2": _push(80, lambda u: u.stack[-1]),
    b"q": (100, lambda u: u.memo.__setitem__(u.number(1), u.stack[-1])),
    b"r": (100, lambda u: u.memo.__setitem__(u.number(4), u.stack[-1])),
    b"\x94": (100, lambda u: u.memo.__setitem__(len(u.memo), u.stack[-1])),
    b"h": _push(16, lambda u: u.memo[u.number(1)]),
    b"j": _push(16, lambda u: u.memo[u.number(4)]),
    b"N": _push(16, lambda u: None),
    b"\x88": _push(16, lambda u: True),
    b"\x89": _push(16, lambda u: False),
    b"K": _push(16, lambda u: u.number(1)),
    b"M": _push(48, lambda u: u.number(2)),
    b"J": _push(48, lambda u: u.integer(4)),
    b"I": _push(48, lambda u: int(u.line())),
    b"\x8a": _push(56, lambda u: u.integer(u.number(1))),
    b"\x8b": _push(56, lambda u: u.integer(u.number(4))),
    b"G": _push(40, lambda u: struct.unpack(">d", u.stream.read(8))[0]),
    b"\x8c": _push(64, lambda u: u.text(u.number(1))),
    b"U": _push(64, lambda u: u.text(u.number(1))),
    b"X": _push(64, lambda u: u.text(u.number(4))),
    b"T": _push(64, lambda u: u.text(u.number(4))),
    b"\x8d": _push(64, lambda u: u.text(u.number(8))),
    b"C": _push(16, lambda u: u.blob(u.number(1))),
    b"B": _push(16, lambda u: u.blob(u.number(4))),
    b"\x8e": _push(16, lambda u: u.blob(u.number(8))),
    b"\x96": _push(16, lambda u: u.blob(u.number(8))),
    b")": _push(16, lambda u: ()),
    b"\x85": _push(56, lambda u: tuple(u.take(1))),
    b"\x86": _push(56, lambda u: tuple(u.take(2))),
    b"\x87": _push(56, lambda u: tuple(u.take(3))),
    b"t": _push(56, lambda u: tuple(u.marked())),
    b"]": _push(72, lambda u: []),
    b"\x8f": _push(72, lambda u: []),  # sets become lists
    b"\x91": _push(72, Unpickler.marked),
    b"a": (32, lambda u: u.extend(u.take(1))),
    b"e": (32, lambda u: u.extend(u.marked())),
    b"\x90": (32, lambda u: u.extend(u.marked())),
    b"}": _push(72, lambda u: {}),
    b"s": (120, lambda u: u.update(u.take(2))),
    b"u": (120, lambda u: u.update(u.marked())),
    b"c": _push(128, lambda u: u.qualified(u.line(), u.line())),
    b"\x93": _push(128, lambda u: u.qualified(*u.take(2))),
    b"R": _push(72, lambda u: u.call(*u.take(2))),
    b"\x81": _push(72, lambda u: u.call(*u.take(2))),
    b"\x92": _push(72, lambda u: u.call(*u.take(3))),
    b"b": (8, Unpickler.build),
    b"Q": _push(80, Unpickler.persistent),
}

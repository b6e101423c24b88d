"""A pickle reader that imports and calls nothing. Whatever the pickle would build becomes an inert `Record`.

The standard unpickler is no substitute, even with `find_class` overridden: a few bytes can make it allocate
gigabytes or overflow the C stack.
"""

from __future__ import annotations

import pickle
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
_LONGEST_NUMBER = 16
_COMPILED = "torch._dynamo.eval_frame.OptimizedModule"
_DICTS = {"collections.OrderedDict", "collections.defaultdict", "builtins.dict", "__builtin__.dict"}
# What is built may outweigh what was read this many times. Real checkpoints stay under 20.
_DENSITY = 32
_MEMORY_ALLOWANCE = 24 * MiB
# A persistent id followed by a small integer: the storage and the offset that begin a tensor.
_TENSOR = re.compile(b"%s[%s]" % (pickle.BINPERSID, pickle.BININT1 + pickle.BININT2 + pickle.BININT))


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
    """Reads pickles one after another from a range of a file. `memory` estimates what they hold."""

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
        read, stop, allowed = self.stream.read, pickle.STOP, 0
        try:
            while (code := read(1)) != stop:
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

    def binary(self, length: int) -> bytes | Record:
        """Only a few bytes are kept, enough for a numpy scalar."""
        return self.blob(length) if length > _LONGEST_NUMBER else self.stream.read(length)

    def text(self, length: int) -> str | Record:
        if length > _LONGEST_TEXT:  # protocol 2 stores bytes as text
            return self.blob(length)
        self.memory += length
        return self.stream.read(length).decode(errors="replace")

    def integer(self, length: int) -> int | Record:
        if length > _LONGEST_NUMBER:
            return self.blob(length)
        return int.from_bytes(self.stream.read(length), "little", signed=True)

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
        if function.name == _COMPILED and args:  # a wrapper, whose first argument is the module
            return args[0]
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
    """A key that is safe to hash. Tuples recurse without bound and wide integers collide, so those go by identity."""
    plain = isinstance(key, str | Record) or key is None or (isinstance(key, int) and abs(key) < 1 << 60)
    return key if plain else Record("a key", (key,))


Operation = tuple[int, Callable[[Unpickler], object]]  # the bytes it may allocate, and what it does


def _push(cost: int, make: Callable[[Unpickler], Any]) -> Operation:
    """The operation that pushes what `make` gives. `make` runs first, as it may change which stack is on top."""

    def operation(unpickler: Unpickler) -> None:
        value = make(unpickler)
        unpickler.stack.append(value)

    return cost, operation


# Only the opcodes' names come from the standard module.
_OPERATIONS: dict[bytes, Operation] = {
    pickle.PROTO: (40, lambda u: u.number(1)),
    pickle.FRAME: (40, lambda u: u.number(8)),
    pickle.MARK: (8, Unpickler.mark),
    pickle.POP: (80, lambda u: u.stack.pop()),
    pickle.POP_MARK: (80, Unpickler.marked),
    pickle.DUP: _push(80, lambda u: u.stack[-1]),
    pickle.BINPUT: (100, lambda u: u.memo.__setitem__(u.number(1), u.stack[-1])),
    pickle.LONG_BINPUT: (100, lambda u: u.memo.__setitem__(u.number(4), u.stack[-1])),
    pickle.MEMOIZE: (100, lambda u: u.memo.__setitem__(len(u.memo), u.stack[-1])),
    pickle.BINGET: _push(16, lambda u: u.memo[u.number(1)]),
    pickle.LONG_BINGET: _push(16, lambda u: u.memo[u.number(4)]),
    pickle.NONE: _push(16, lambda u: None),
    pickle.NEWTRUE: _push(16, lambda u: True),
    pickle.NEWFALSE: _push(16, lambda u: False),
    pickle.BININT1: _push(16, lambda u: u.number(1)),
    pickle.BININT2: _push(48, lambda u: u.number(2)),
    pickle.BININT: _push(48, lambda u: u.integer(4)),
    pickle.INT: _push(48, lambda u: int(u.line())),
    pickle.LONG1: _push(56, lambda u: u.integer(u.number(1))),
    pickle.LONG4: _push(56, lambda u: u.integer(u.number(4))),
    pickle.BINFLOAT: _push(40, lambda u: struct.unpack(">d", u.stream.read(8))[0]),
    pickle.SHORT_BINUNICODE: _push(64, lambda u: u.text(u.number(1))),
    pickle.SHORT_BINSTRING: _push(64, lambda u: u.text(u.number(1))),
    pickle.BINUNICODE: _push(64, lambda u: u.text(u.number(4))),
    pickle.BINSTRING: _push(64, lambda u: u.text(u.number(4))),
    pickle.BINUNICODE8: _push(64, lambda u: u.text(u.number(8))),
    pickle.SHORT_BINBYTES: _push(64, lambda u: u.binary(u.number(1))),
    pickle.BINBYTES: _push(16, lambda u: u.blob(u.number(4))),
    pickle.BINBYTES8: _push(16, lambda u: u.blob(u.number(8))),
    pickle.BYTEARRAY8: _push(16, lambda u: u.blob(u.number(8))),
    pickle.EMPTY_TUPLE: _push(16, lambda u: ()),
    pickle.TUPLE1: _push(56, lambda u: tuple(u.take(1))),
    pickle.TUPLE2: _push(56, lambda u: tuple(u.take(2))),
    pickle.TUPLE3: _push(56, lambda u: tuple(u.take(3))),
    pickle.TUPLE: _push(56, lambda u: tuple(u.marked())),
    pickle.EMPTY_LIST: _push(72, lambda u: []),
    pickle.EMPTY_SET: _push(72, lambda u: []),  # sets become lists
    pickle.FROZENSET: _push(72, Unpickler.marked),
    pickle.APPEND: (32, lambda u: u.extend(u.take(1))),
    pickle.APPENDS: (32, lambda u: u.extend(u.marked())),
    pickle.ADDITEMS: (32, lambda u: u.extend(u.marked())),
    pickle.EMPTY_DICT: _push(72, lambda u: {}),
    pickle.SETITEM: (120, lambda u: u.update(u.take(2))),
    pickle.SETITEMS: (120, lambda u: u.update(u.marked())),
    pickle.GLOBAL: _push(128, lambda u: u.qualified(u.line(), u.line())),
    pickle.STACK_GLOBAL: _push(128, lambda u: u.qualified(*u.take(2))),
    pickle.REDUCE: _push(72, lambda u: u.call(*u.take(2))),
    pickle.NEWOBJ: _push(72, lambda u: u.call(*u.take(2))),
    pickle.NEWOBJ_EX: _push(72, lambda u: u.call(*u.take(3))),
    pickle.BUILD: (8, Unpickler.build),
    pickle.BINPERSID: _push(80, Unpickler.persistent),
}

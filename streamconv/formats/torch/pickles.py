"""A pickle reader that imports and calls nothing. Whatever the pickle would build becomes an inert `PickleRecord`.

The standard unpickler is no substitute, even with `find_class` overridden: a few bytes can make it allocate
gigabytes or overflow the C stack.
"""

from __future__ import annotations

import pickle
import re
import struct
import sys
from collections.abc import Callable
from io import SEEK_END, BufferedReader
from typing import Any, NamedTuple

from streamconv.core.files import File
from streamconv.errors import SourceError
from streamconv.formats.torch.objects import (
    PERSISTENT,
    PLAIN_TENSOR,
    SKIPPED,
    PickleRecord,
    PlainTensor,
    TensorSpec,
    contents,
    is_abridged,
    spec_and_key,
)
from streamconv.formats.torch.shard_lists import LIST_KEY, SHARD_METADATA, MemoWithGaps, skip_records
from streamconv.memory import costs, guard
from streamconv.support import limits
from streamconv.support.text import MiB

_LONGEST_TEXT = 1 << 16
_LONGEST_NUMBER = 16
_COMPILED = "torch._dynamo.eval_frame.OptimizedModule"
_DICTS = {"collections.OrderedDict", "collections.defaultdict", "builtins.dict", "__builtin__.dict"}
# What is built may outweigh what was read this many times. Real checkpoints stay under 20.
_DENSITY = 32
_MEMORY_ALLOWANCE = 24 * MiB
_LOOK_AHEAD_FROM = 4 * MiB  # of memory; below that, keeping the whole memo costs less than the scan
_BATCH = 1000  # the items that a pickler adds to a container at once
_HEAVIEST_PLAIN = 16 * MiB  # a container with nothing of torch's in it is no setting beyond this, so it is skipped
_LONGEST_TUPLE = 400_000
_BATCH_OF_NUMBERS = re.compile(rb"(?:K.|M..|J....|G.{8}){%d}e\(" % _BATCH, re.DOTALL)
_SCAN_BLOCK = 1 << 18
_LONGEST_MATCH = 5
_MOST_INDICES = 1 << 27  # higher ones are all taken to be fetched
_LONG_FETCH = re.compile(rb"j(?=(...[\x00-\x07]))", re.DOTALL)  # LONG_BINGET
# What begins a tensor: the end of its storage's tuple, its place in the memo, BINPERSID, and a small offset.
_TENSOR = re.compile(rb"t(?:q.|r....|\x94)Q[KMJ]", re.DOTALL)


_BLOB = PickleRecord("bytes")

# The stack below a mark; and at that time the memory held, the count of torch's objects, and that of pinned ones.
_Mark = tuple[list[Any], int, int, int]


class Unpickler:
    """Reads pickles one after another from a range of a file.

    To bound memory, it drops memo entries that are never fetched, and huge plain containers such as a sampler's
    indices.
    """

    def __init__(self, file: File, start: int, length: int, *, fills_range: bool = True) -> None:
        if fills_range:
            limits.enforce(file, "the pickle's size in bytes", length, limits.PICKLE_BYTES)
        self.file, self.may_look_ahead = file, fills_range
        self.stream: BufferedReader = file.stream(start, min(length, limits.PICKLE_BYTES), min(length + 1, 1 << 18))
        self.read = self.stream.read
        self.storage_count = 0
        self.storages: list[tuple[Any, ...]] | None = None if fills_range else []  # a zip lists them itself
        self.forms: dict[TensorSpec, TensorSpec] = {}
        self.last_tuple: tuple[tuple[Any, ...], _Mark] | None = None
        self.stack: list[Any] = []
        self.marks: list[_Mark] = []
        self.memo: dict[int, Any] = {}
        self.memoized = 0
        self.fetched: bytearray | None = None  # a bit for each memo index that may yet be asked for, once known
        self.pinned: list[Any] = []  # what the memo keeps alive
        self.growing: dict[int, tuple[Any, _Mark]] = {}  # by depth: a container of full batches, and its first mark
        self.torch_objects = 0
        self.held = self.released = self.peak = 0  # estimates, in bytes
        self.next_review = MiB

    @property
    def memory(self) -> int:
        """The most that it has held at once."""
        return max(self.peak, self.held) + len(self.fetched or b"")

    def load(self) -> Any:
        """Read the next pickle, and return its object."""
        read, stop = self.read, pickle.STOP
        try:
            while (code := read(1)) != stop:
                cost, operation = _OPERATIONS[code]
                operation(self)
                self.held += cost
                if self.held > self.next_review:
                    self._review()
            self.memo, self.memoized = {}, 0
            return self.stack.pop()
        except (LookupError, ValueError, TypeError, AttributeError, OverflowError, struct.error):
            cause = f"the file's pickle is truncated or damaged at byte {self.stream.tell():,}"
            raise SourceError(
                self.file, cause, "Download the file again, or save it again with pickle protocol 2 to 5."
            ) from None

    def _review(self) -> None:
        self.next_review = self.held + MiB
        asked, allowed = self.held + self.released, _MEMORY_ALLOWANCE + _DENSITY * self.stream.tell()
        limits.enforce(self.file, "the memory in bytes that the start of the pickle would allocate", asked, allowed)
        limits.enforce(self.file, "the memory in bytes needed to read the pickle", self.held, limits.PICKLE_MEMORY)
        guard.require(self.file, self.held, later=self.held + costs.TENSOR_AT_MOST * self.storage_count)
        if self.may_look_ahead and asked > _LOOK_AHEAD_FROM:
            limits.enforce(self.file, "the tensor count", self.storage_count + self.look_ahead(), limits.TENSORS)
        if len(self.stack) > _LONGEST_TUPLE and self.marks and self.marks[-1][2] == self.torch_objects:
            # The top may be half built, and an even cut keeps keys with their values.
            self.stack[: (len(self.stack) - _BATCH) // 2 * 2] = [SKIPPED, SKIPPED]
            self._release(self.marks[-1])

    def look_ahead(self, until: bytes | None = None) -> int:
        """Learn which memo entries to keep, if reading ends at `until`. Returns how many tensors seem to follow."""
        self.may_look_ahead = False
        self.fetched, tensors = _scan_ahead(self.stream, until)
        return tensors

    def _release(self, mark: _Mark) -> None:
        """Count what was built since the mark as freed, apart from what the memo keeps."""
        _, held, _, pinned = mark
        freed = self.held - held
        if len(self.pinned) > pinned:
            freed -= _weight(self.pinned[pinned:], freed)
        self.peak = max(self.peak, self.held)
        self.held -= freed
        self.released += freed
        self.next_review -= freed

    def put(self, index: int) -> None:
        fetched = self.fetched
        if fetched is None or index >> 3 >= len(fetched) or fetched[index >> 3] >> (index & 7) & 1:
            self.memo[index] = self.stack[-1]
            self.pinned.append(self.stack[-1])
            self.held += costs.PICKLE_MEMO_ENTRY

    def memoize(self) -> None:
        self.memoized += 1
        self.put(self.memoized - 1)

    def number(self, size: int) -> int:
        return int.from_bytes(self.read(size), "little")

    def blob(self, length: int) -> PickleRecord:
        self.stream.seek(min(length, limits.PICKLE_BYTES), 1)
        return _BLOB

    def binary(self, length: int) -> bytes | PickleRecord:
        """Only a few bytes are kept, enough for a numpy scalar."""
        return self.blob(length) if length > _LONGEST_NUMBER else self.read(length)

    def text(self, length: int) -> str | PickleRecord:
        if length > _LONGEST_TEXT:  # protocol 2 stores bytes as text
            return self.blob(length)
        self.held += length
        return self.read(length).decode(errors="replace")

    def integer(self, length: int) -> int | PickleRecord:
        if length > _LONGEST_NUMBER:
            return self.blob(length)
        return int.from_bytes(self.read(length), "little", signed=True)

    def line(self) -> str:
        return self.stream.readline(_LONGEST_TEXT).decode(errors="replace").rstrip("\n")

    def mark(self) -> None:
        if self.stack and type(self.stack[-1]) is list and is_abridged(self.stack[-1]):
            self._skip_batches_of_numbers()
        self.marks.append((self.stack, self.held, self.torch_objects, len(self.pinned)))
        self.stack = []
        if len(self.marks) > limits.NESTING:
            limits.enforce(self.file, "the pickle's nesting depth", len(self.marks), limits.NESTING)

    def _skip_batches_of_numbers(self) -> None:
        """Skip each batch that holds only numbers, and the mark of the batch after it."""
        while True:
            start = self.stream.tell()
            batch = _BATCH_OF_NUMBERS.match(self.read(9 * _BATCH + 2))
            self.stream.seek(start + (batch.end() if batch else 0))
            if batch is None:
                return

    def marked(self) -> list[Any]:
        items, self.stack = self.stack, self.marks.pop()[0]
        return items

    def marked_tuple(self) -> tuple[Any, ...]:
        mark = self.marks[-1]
        items = tuple(self.marked())
        self.last_tuple = items, mark
        return items

    def batch(self, add: Callable[[list[Any]], bool]) -> None:
        """Give the marked items to a container. `add` says whether it has kept them."""
        items, mark = self.stack, self.marks.pop()
        self.stack = mark[0]
        if not add(items):
            self._release(mark)
        elif len(items) >= _BATCH:
            self.abridge_if_heavy(self.stack[-1], mark)

    def abridge_if_heavy(self, container: Any, mark: _Mark) -> None:
        known, first = self.growing.get(len(self.marks), (None, mark))
        if known is not container:
            first = mark
        self.growing[len(self.marks)] = container, first
        _, held, torch_objects, _ = first
        is_wanted = self.stack[-2:-1] != ["_metadata"]  # a state dict's record of each module's version
        if torch_objects != self.torch_objects or (is_wanted and self.held - held < _HEAVIEST_PLAIN):
            return
        items: Any = container.entries if isinstance(container, PickleRecord) else container
        items.clear()
        if isinstance(items, list):
            items.append(SKIPPED)
        else:
            items[SKIPPED] = SKIPPED
        self._release(first)
        self.growing[len(self.marks)] = container, (self.stack, self.held, torch_objects, len(self.pinned))

    def take(self, count: int) -> list[Any]:
        if len(self.stack) < count:
            raise IndexError
        items = self.stack[-count:]
        del self.stack[-count:]
        return items

    def extend(self, items: list[Any]) -> bool:
        if isinstance(target := self.stack[-1], PickleRecord):
            return False
        target.extend(items)
        return True

    def update(self, items: list[Any]) -> bool:
        target = self.stack[-1]
        if isinstance(target, PickleRecord):
            target.entries = target.entries or {}
            target = target.entries
        self.held += costs.PICKLE_LIST_ITEM * len(items)
        for at in range(0, len(items), 2):
            key = items[at]
            target[key if type(key) is str else _key(key)] = items[at + 1]
        return True

    def build(self) -> None:
        state = self.stack.pop()
        if isinstance(built := self.stack[-1], PickleRecord) and built is not _BLOB:
            built.state = state
            is_listed = built.name == SHARD_METADATA and self.marks and self.marks[-1][0][-2:-1] == [LIST_KEY]
            if is_listed and skip_records(self.stream) and not isinstance(self.memo, MemoWithGaps):
                self.memo = MemoWithGaps(self.memo)

    def call(self, function: Any, args: Any, *_: Any) -> Any:
        if not isinstance(args, tuple):
            raise TypeError
        if function.name.startswith("torch.") and function.name != _COMPILED:
            self.torch_objects += 1
            return self._plain_tensor(args) if function.name == PLAIN_TENSOR else PickleRecord(function.name, args)
        if function.name in _DICTS and not (args and isinstance(args[0], list | dict)):
            return {}
        if function.name in _DICTS:  # Python 2 passes the items as pairs
            pairs = args[0].items() if isinstance(args[0], dict) else args[0]
            self.held += costs.PICKLE_DICT_ITEM * len(pairs)
            return {_key(key): value for key, value in pairs}
        if function.name == _COMPILED and args:  # a wrapper, whose first argument is the module
            return args[0]
        return PickleRecord(function.name, args)

    def _plain_tensor(self, args: tuple[Any, ...]) -> PickleRecord:
        last, self.last_tuple = self.last_tuple, None
        found = spec_and_key(args)
        if found is None or last is None or last[0] is not args:
            return PickleRecord(PLAIN_TENSOR, args)
        form, key = found
        self._release(last[1])
        self.held += costs.PICKLE_TENSOR + len(key) + (0 if form in self.forms else costs.PICKLE_TENSOR_SPEC)
        return PlainTensor(self.forms.setdefault(form, form), key)

    def qualified(self, module: Any, name: Any) -> PickleRecord:
        self.held += len(module) + len(name)
        return PickleRecord(module + "." + name)

    def persistent(self) -> PickleRecord:
        identity = self.stack.pop()
        if not isinstance(identity, tuple):
            raise TypeError
        if self.storages is not None:
            self.storages.append(identity)
        self.storage_count += 1
        limits.enforce(self.file, "the tensor count", self.storage_count, limits.TENSORS)
        self.torch_objects += 1
        return PickleRecord(PERSISTENT, identity)


class _Scan(NamedTuple):
    fetched: bytearray  # a bit for each memo index, set if it may be asked for
    tensors: int


def _scan_ahead(stream: BufferedReader, until: bytes | None) -> _Scan:
    """Scan the rest of a pickle with regular expressions for memo fetches and tensors, without moving the stream.

    Building it to learn the same would take seconds and gigabytes. The scan sees bytes and not opcodes, so it may find
    a few fetches and tensors too many, but never too few fetches.
    """
    start = stream.tell()
    end = stream.seek(0, SEEK_END)
    fetched = bytearray(min(max(end // 2, 256), _MOST_INDICES) // 8)  # an entry takes two opcodes at least
    fetched[: 256 // 8] = b"\xff" * (256 // 8)  # BINGET's indices, of one byte, are not worth a search
    tensors = 0
    for offset in range(start, end, _SCAN_BLOCK):
        stream.seek(offset)
        block = stream.read(_SCAN_BLOCK + max(_LONGEST_MATCH, len(until or b"")))
        block, is_last, _ = block.partition(until) if until else (block, b"", b"")
        tensors += len(_TENSOR.findall(block, 0, _SCAN_BLOCK))
        for found in set(_LONG_FETCH.findall(block)):
            byte, bit = divmod(int.from_bytes(found, "little"), 8)
            if byte < len(fetched):
                fetched[byte] |= 1 << bit
        if is_last:
            break
    stream.seek(start)
    return _Scan(fetched, tensors)


def _weight(pinned: list[Any], most: int) -> int:
    """The bytes that these memo entries keep alive, or `most` if that is less. What they share counts each time."""
    weight = costs.PICKLE_MEMO_ENTRY * len(pinned)
    while pinned and weight < most:
        value = pinned.pop()
        weight += sys.getsizeof(value)
        if weight < most:
            pinned += contents(value)
    return min(weight, most)


def _key(key: Any) -> Any:
    """A key that is safe to hash. Tuples recurse without bound and wide integers collide, so those go by identity."""
    plain = isinstance(key, str | PickleRecord) or key is None or (isinstance(key, int) and abs(key) < 1 << 60)
    return key if plain else PickleRecord("a key", (key,))


Operation = tuple[int, Callable[[Unpickler], object]]  # the bytes it may allocate, and what it does


def _push(cost: int, make: Callable[[Unpickler], Any]) -> Operation:
    """The operation that pushes what `make` gives. `make` runs first, as it may change which stack is on top."""

    def operation(unpickler: Unpickler) -> None:
        value = make(unpickler)
        unpickler.stack.append(value)

    return cost, operation


_UINT16, _UINT32, _INT32 = (struct.Struct(code).unpack for code in ("<H", "<I", "<i"))
# The commonest operations do without `_push`, for speed. Only the opcodes' names come from the standard module.
_OPERATIONS: dict[bytes, Operation] = {
    pickle.PROTO: (costs.PICKLE_FRAME, lambda u: u.number(1)),
    pickle.FRAME: (costs.PICKLE_FRAME, lambda u: u.number(8)),
    pickle.MARK: (costs.PICKLE_STEP, Unpickler.mark),
    pickle.POP: (costs.PICKLE_STACK_EDIT, lambda u: u.stack.pop()),
    pickle.POP_MARK: (costs.PICKLE_STACK_EDIT, Unpickler.marked),
    pickle.DUP: _push(costs.PICKLE_STACK_EDIT, lambda u: u.stack[-1]),
    pickle.BINPUT: (costs.PICKLE_STEP, lambda u: u.put(u.read(1)[0])),
    pickle.LONG_BINPUT: (costs.PICKLE_STEP, lambda u: u.put(_UINT32(u.read(4))[0])),
    pickle.MEMOIZE: (costs.PICKLE_STEP, Unpickler.memoize),
    pickle.BINGET: (costs.PICKLE_REFERENCE, lambda u: u.stack.append(u.memo[u.read(1)[0]])),
    pickle.LONG_BINGET: (costs.PICKLE_REFERENCE, lambda u: u.stack.append(u.memo[_UINT32(u.read(4))[0]])),
    pickle.NONE: _push(costs.PICKLE_REFERENCE, lambda u: None),
    pickle.NEWTRUE: _push(costs.PICKLE_REFERENCE, lambda u: True),
    pickle.NEWFALSE: _push(costs.PICKLE_REFERENCE, lambda u: False),
    pickle.BININT1: (costs.PICKLE_REFERENCE, lambda u: u.stack.append(u.read(1)[0])),
    pickle.BININT2: (costs.PICKLE_INT, lambda u: u.stack.append(_UINT16(u.read(2))[0])),
    pickle.BININT: (costs.PICKLE_INT, lambda u: u.stack.append(_INT32(u.read(4))[0])),
    pickle.INT: _push(costs.PICKLE_INT, lambda u: int(u.line())),
    pickle.LONG1: _push(costs.PICKLE_LONG, lambda u: u.integer(u.number(1))),
    pickle.LONG4: _push(costs.PICKLE_LONG, lambda u: u.integer(u.number(4))),
    pickle.BINFLOAT: _push(costs.PICKLE_FLOAT, lambda u: struct.unpack(">d", u.stream.read(8))[0]),
    pickle.SHORT_BINUNICODE: _push(costs.PICKLE_STRING, lambda u: u.text(u.number(1))),
    pickle.SHORT_BINSTRING: _push(costs.PICKLE_STRING, lambda u: u.text(u.number(1))),
    pickle.BINUNICODE: _push(costs.PICKLE_STRING, lambda u: u.text(u.number(4))),
    pickle.BINSTRING: _push(costs.PICKLE_STRING, lambda u: u.text(u.number(4))),
    pickle.BINUNICODE8: _push(costs.PICKLE_STRING, lambda u: u.text(u.number(8))),
    pickle.SHORT_BINBYTES: _push(costs.PICKLE_STRING, lambda u: u.binary(u.number(1))),
    pickle.BINBYTES: _push(costs.PICKLE_REFERENCE, lambda u: u.blob(u.number(4))),
    pickle.BINBYTES8: _push(costs.PICKLE_REFERENCE, lambda u: u.blob(u.number(8))),
    pickle.BYTEARRAY8: _push(costs.PICKLE_REFERENCE, lambda u: u.blob(u.number(8))),
    pickle.EMPTY_TUPLE: (costs.PICKLE_REFERENCE, lambda u: u.stack.append(())),
    pickle.TUPLE1: (costs.PICKLE_TUPLE, lambda u: u.stack.append((u.stack.pop(),))),
    pickle.TUPLE2: (costs.PICKLE_TUPLE, lambda u: u.stack.append((u.stack.pop(-2), u.stack.pop()))),
    pickle.TUPLE3: _push(costs.PICKLE_TUPLE, lambda u: tuple(u.take(3))),
    pickle.TUPLE: _push(costs.PICKLE_TUPLE, Unpickler.marked_tuple),
    pickle.EMPTY_LIST: _push(costs.PICKLE_OBJECT, lambda u: []),
    pickle.EMPTY_SET: _push(costs.PICKLE_OBJECT, lambda u: []),  # sets become lists
    pickle.FROZENSET: _push(costs.PICKLE_OBJECT, Unpickler.marked),
    pickle.APPEND: (costs.PICKLE_LIST_GROWTH, lambda u: u.extend(u.take(1))),
    pickle.APPENDS: (costs.PICKLE_LIST_GROWTH, lambda u: u.batch(u.extend)),
    pickle.ADDITEMS: (costs.PICKLE_LIST_GROWTH, lambda u: u.batch(u.extend)),
    pickle.EMPTY_DICT: (costs.PICKLE_OBJECT, lambda u: u.stack.append({})),
    pickle.SETITEM: (costs.PICKLE_DICT_GROWTH, lambda u: u.update(u.take(2))),
    pickle.SETITEMS: (costs.PICKLE_DICT_GROWTH, lambda u: u.batch(u.update)),
    pickle.GLOBAL: _push(costs.PICKLE_GLOBAL, lambda u: u.qualified(u.line(), u.line())),
    pickle.STACK_GLOBAL: _push(costs.PICKLE_GLOBAL, lambda u: u.qualified(*u.take(2))),
    pickle.REDUCE: (costs.PICKLE_OBJECT, lambda u: u.stack.append(u.call(u.stack.pop(-2), u.stack.pop()))),
    pickle.NEWOBJ: (costs.PICKLE_OBJECT, lambda u: u.stack.append(u.call(u.stack.pop(-2), u.stack.pop()))),
    pickle.NEWOBJ_EX: _push(costs.PICKLE_OBJECT, lambda u: u.call(*u.take(3))),
    pickle.BUILD: (costs.PICKLE_STEP, lambda u: u.build()),
    pickle.BINPERSID: _push(costs.PICKLE_STORAGE, Unpickler.persistent),
}

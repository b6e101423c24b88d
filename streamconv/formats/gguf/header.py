"""A GGUF file's header, read and written: typed keys, and then a table of tensors. All of it is little-endian."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from itertools import chain, islice
from typing import Any, NamedTuple

from streamconv.core.compact import Generated, blocks_of
from streamconv.core.files import Extent, File
from streamconv.core.ggml.types import BY_NUMBER, NUMBERS
from streamconv.core.tensors import Recipe, Stored, dense
from streamconv.errors import SourceError
from streamconv.memory import costs, guard
from streamconv.support import limits

ALIGNMENT = 32  # of the data and of each tensor, unless a key gives another
ALIGNMENT_KEY = "general.alignment"
SPLIT_NUMBER, SPLIT_COUNT, SPLIT_TENSORS = "split.no", "split.count", "split.tensors.count"

_VERSIONS = (2, 3)  # which differ only in that 3 may be big-endian
_MOST_AXES = 4
_READ_SIZE = 1 << 18
_BATCH = 4096  # strings that are packed at once
_LENGTH = struct.Struct("<Q")


class ValueType(IntEnum):
    """The types of a key's value, numbered as in the file."""

    U8, I8, U16, I16, U32, I32, F32, BOOL, STRING, ARRAY, U64, I64, F64 = range(13)


_CODES = dict(zip(ValueType, "BbHhIif?  Qqd", strict=True))  # for `struct`
_BY_CLASS = {bool: ValueType.BOOL, int: ValueType.U32, float: ValueType.F32}
_BY_KEY = {SPLIT_NUMBER: ValueType.U16, SPLIT_COUNT: ValueType.U16, SPLIT_TENSORS: ValueType.I32}


class KeyArray:
    """An array among the keys. It stays packed, or in its file, since a vocabulary as a list takes ten times more."""

    def __init__(self, item_type: ValueType, count: int, packed: bytes | bytearray | Extent) -> None:
        self.item_type, self._count, self._packed = item_type, count, packed

    @classmethod
    def of_strings(cls, strings: Iterable[str]) -> KeyArray:
        packed, count, rest = bytearray(), 0, iter(strings)
        while batch := list(map(str.encode, islice(rest, _BATCH))):
            packed += b"".join(chain.from_iterable(zip(map(_LENGTH.pack, map(len, batch)), batch, strict=True)))
            count += len(batch)
        return cls(ValueType.STRING, count, packed)

    @classmethod
    def of_numbers(cls, item_type: ValueType, numbers: Iterable[float]) -> KeyArray:
        packed = array(_CODES[item_type], numbers)
        return cls(item_type, len(packed), packed.tobytes())

    @property
    def nbytes(self) -> int:
        return self._packed.length if isinstance(self._packed, Extent) else len(self._packed)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        packed = self.packed()
        if self.item_type is not ValueType.STRING:
            yield from chain.from_iterable(struct.iter_unpack("<" + _CODES[self.item_type], packed))
            return
        end = 0
        for _ in range(self._count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(packed, end)[0]
            yield packed[start:end].decode(errors="replace")

    def packed(self) -> bytes | bytearray:
        """Return its items as the file has them."""
        if isinstance(self._packed, Extent):
            return self._packed.file.read(self._packed.offset, self._packed.length)
        return self._packed


Keys = dict[str, bool | int | float | str | KeyArray]


class GgufHeader(NamedTuple):
    """What the header of one file says."""

    keys: Keys
    tensors: dict[str, Stored]
    memory: int  # that its keys take


def make_header(keys: Mapping[str, Any], placed: Sequence[tuple[Recipe, int]]) -> Generated:
    """Return a header for these keys and these tensors, each with its offset from the start of the data.

    An int is written as a u32 and a float as an f32, as llama.cpp wants them.
    """

    def pieces() -> Iterator[bytes]:
        yield b"GGUF" + struct.pack("<IQQ", _VERSIONS[-1], len(placed), len(keys))
        for key, value in keys.items():
            yield _string(key)
            if isinstance(value, KeyArray):
                yield struct.pack("<IIQ", ValueType.ARRAY, value.item_type, len(value))
                yield from blocks_of(memoryview(value.packed()))
            elif isinstance(value, str):
                yield struct.pack("<I", ValueType.STRING) + _string(value)
            else:
                kind = _BY_KEY.get(key, _BY_CLASS[type(value)])
                yield struct.pack("<I" + _CODES[kind], kind, value)
        for tensor, offset in placed:
            sizes = tensor.dtype.logical_shape(tensor.shape)[::-1]  # the fastest axis comes first
            numbers = struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, NUMBERS[tensor.dtype], offset)
            yield _string(tensor.name) + numbers

    return Generated(pieces, together=4)


def _string(text: str) -> bytes:
    data = text.encode()
    return _LENGTH.pack(len(data)) + data


def read_header(file: File) -> GgufHeader:
    """Parse the header of a GGUF file, within the limits, and check that the file holds every tensor that it lists."""
    cursor = _Cursor(file)
    magic, version = cursor.numbers("4sI")
    if magic != b"GGUF":
        raise cursor.damaged("it does not start with GGUF")
    if version not in _VERSIONS:
        what = "the file is big-endian" if version >> 24 in _VERSIONS else f"the file has GGUF version {version}"
        advice = "Convert the model that this file was made from, or download a newer GGUF file."
        raise SourceError(
            file, f"{what}, but streamconv reads only little-endian GGUF files of versions 2 and 3", advice
        )
    tensor_count, key_count = cursor.numbers("QQ")
    limits.enforce(file, "the tensor count", tensor_count, limits.TENSORS)
    limits.enforce(file, "the number of keys", key_count, limits.GGUF_KEYS)
    guard.require_for_tensors(file, tensor_count, costs.GGUF_TENSOR * tensor_count)

    keys: Keys = {}
    for _ in range(key_count):
        if (key := cursor.name("a key")) in keys:
            raise cursor.damaged(f"it has the key {key} twice")
        keys[key] = cursor.value(key)
    alignment = keys.get(ALIGNMENT_KEY, ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise cursor.damaged(f"{ALIGNMENT_KEY} is not a power of two")

    listed = [cursor.tensor() for _ in range(tensor_count)]
    start = end = cursor.position + -cursor.position % alignment
    tensors: dict[str, Stored] = {}
    for name, tensor in sorted(listed, key=lambda entry: entry[1].offset):
        if name in tensors:
            raise cursor.damaged(f"it lists {name} twice")
        if start + tensor.offset < end or tensor.offset % alignment:
            raise cursor.damaged(f"{name} overlaps another tensor, or is not aligned")
        tensors[name] = dense(file, start + tensor.offset, tensor.dtype, tensor.shape)
        end = start + tensor.offset + tensor.nbytes
    if tensors and end > file.size:
        raise cursor.truncated(f"its tensors end at byte {end:,}")
    memory = cursor.memory + costs.GGUF_TENSOR * tensor_count
    return GgufHeader(keys, tensors, memory)


class _Cursor:
    """Reads a header from start to end, through a buffer of bounded size."""

    def __init__(self, file: File) -> None:
        self.file, self.memory = file, 0
        self._stream = file.stream(0, file.size, _READ_SIZE)
        self._text = 0  # the bytes of the strings that are kept

    @property
    def position(self) -> int:
        return self._stream.tell()

    def damaged(self, cause: str) -> SourceError:
        return SourceError(self.file, f"the GGUF header is damaged: {cause}", "Download or create the file again.")

    def truncated(self, cause: str) -> SourceError:
        cause = f"the file is truncated: it has {self.file.size:,} bytes, but {cause}"
        return SourceError(self.file, cause, "The save or download did not finish. Download or save the file again.")

    def numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack("<" + codes, self._take(struct.calcsize("<" + codes)))

    def name(self, what: str) -> str:
        (length,) = self.numbers("Q")
        limits.enforce(self.file, f"the length of {what}", length, limits.NAME_LENGTH)
        return self._kept_text(length)

    def value(self, key: str) -> Any:
        kind = self._value_type(key)
        if kind is ValueType.STRING:
            return self._kept_text(*self.numbers("Q"))
        if kind is not ValueType.ARRAY:
            return self.numbers(_CODES[kind])[0]
        item_type, (count,), start = self._value_type(key), self.numbers("Q"), self.position
        limits.enforce(self.file, f"the length of {key}", count, limits.GGUF_ARRAY_ITEMS)
        if item_type is ValueType.ARRAY:
            raise self.damaged(f"{key} is an array of arrays, which llama.cpp does not read either")
        if item_type is ValueType.STRING:
            self._skip_strings(count)
        else:
            self._skip(count * struct.calcsize("<" + _CODES[item_type]))
        return KeyArray(item_type, count, Extent(self.file, start, self.position - start))

    def tensor(self) -> tuple[str, Stored]:
        """One entry of the table. Its offset is from the start of the data."""
        name, (axes,) = self.name("a tensor's name"), self.numbers("I")
        limits.enforce(self.file, f"the number of dimensions of {name}", axes, _MOST_AXES)
        *sizes, number, offset = self.numbers(f"{axes}QIQ")
        limits.enforce_shape(self.file, name, tuple(sizes))
        if number not in BY_NUMBER:
            advice = (
                "The type may come from a fork of llama.cpp, or be newer than this streamconv. "
                "Convert the model that this file was made from."
            )
            raise SourceError(self.file, f"{name} has the unknown GGUF tensor type {number}", advice)
        dtype = BY_NUMBER[number]
        if (shape := dtype.stored_shape(tuple(reversed(sizes)))) is None:
            raise self.damaged(f"the row length of {name} is not a multiple of the {dtype.name} block size")
        return name, dense(self.file, offset, dtype, shape)

    def _value_type(self, key: str) -> ValueType:
        (number,) = self.numbers("I")
        if number >= len(ValueType):
            raise self.damaged(f"{key} has the unknown value type {number}")
        return ValueType(number)

    def _kept_text(self, length: int) -> str:
        self._text += length
        self.memory += costs.DOCUMENT_VALUE + costs.DOCUMENT_CHARACTER * length
        limits.enforce(
            self.file, "the size in bytes of the header's names and strings", self._text, limits.GGUF_TEXT_BYTES
        )
        guard.require(self.file, self.memory)
        return self._take(length).decode(errors="replace")

    def _take(self, length: int) -> bytes:
        self._require(length)
        return self._stream.read(length)

    def _skip(self, length: int) -> None:
        self._require(length)
        self._stream.seek(length, 1)

    def _skip_strings(self, count: int) -> None:
        """Walk the lengths that are in the buffer, which is several times quicker than reading each."""
        length_at = _LENGTH.unpack_from
        while count:
            self._skip(*self.numbers("Q"))
            count, at, buffer = count - 1, 0, self._stream.peek()
            last = len(buffer) - _LENGTH.size
            while count and at <= last:
                at += _LENGTH.size + length_at(buffer, at)[0]
                count -= 1
            self._skip(at)

    def _require(self, length: int) -> None:
        end = self.position + length
        if end > self.file.size:
            raise self.truncated("its header is longer than that")
        limits.enforce(self.file, "the header's size in bytes", end, limits.HEADER_BYTES)

"""A fast path through the three kinds of record that make up nearly all of a large `.metadata`.

A record takes up to 45 opcodes, which differ only in their numbers and names, so one regular expression reads it.
That makes `plan` of 1,024 ranks six times as fast, and without it that takes over a minute. A record that does not
match, or that memoizes something which is fetched later, is left to the unpickler.
"""

import re
from collections.abc import Callable
from typing import Any

from streamconv.core.views import Shape
from streamconv.formats.distributed.dcp.metadata_table import ChunkBox, MetadataTable
from streamconv.formats.torch.objects import PickleRecord
from streamconv.formats.torch.pickles import Unpickler

BYTES = "torch.distributed.checkpoint.metadata.BytesStorageMetadata"
CHUNK = "torch.distributed.checkpoint.metadata.ChunkStorageMetadata"
INDEX = "torch.distributed.checkpoint.metadata.MetadataIndex"
STORAGE_INFO = "torch.distributed.checkpoint.filesystem._StorageInfo"
_BLOCK = 1 << 14
_MEMO_BYTES_SEARCHED = 1024  # enough for a batch of 1,000 records
_MOST_REMEMBERED = 1 << 14

# In protocols 4 and 5. \x94 is MEMOIZE.
_FETCH = rb"(h.|j....)"  # BINGET or LONG_BINGET
_INTEGER = rb"(?:K.|M..|J...[\0-\x7f]|\x8a\x05....[\0-\x7f])"  # an optimizer's flat bucket may need the five bytes
_NUMBER = rb"(?:[KMJ]|\x8a\x05)((?<=K).|(?<=M)..|(?<=J)...[\0-\x7f]|(?<=\x05)....[\0-\x7f])"
_TUPLE = rb"(%s\x85|%s{2}\x86|%s{3}\x87|\(%s{4,8}t)\x94" % ((_INTEGER,) * 4)
_SIZE = _FETCH + _TUPLE + rb"\x85\x94R\x94"
_BEGIN = _FETCH + rb"\)\x81\x94}\x94\("  # an object of a class, and the dict of its fields
_END = rb"ub"
_TEXT = rb"(?:\x8c(.[ -~]*)\x94|%s)" % _FETCH

_CHUNK = re.compile(_BEGIN + (_FETCH + _SIZE) * 2 + _END, re.DOTALL)
_CHUNK_NAMES = [CHUNK, "offsets", "torch.Size", "sizes", "torch.Size"]
_CHUNK_MEMOS = 8

_OBJECT = re.compile(rb"\x8c(.[ -~]*)\x94" + _FETCH + rb"\)\x81\x94", re.DOTALL)  # Megatron has two for each expert
_OBJECT_MEMOS = 2

# An object has no offset.
_KEY = _BEGIN + _FETCH + _TEXT + _FETCH + rb"(?:%s|N)(?:%s)?" % (_INTEGER, _FETCH + _SIZE) + _END
_VALUE = _BEGIN + _FETCH + _TEXT + (_FETCH + _NUMBER) * 2 + _END
_LOCATION = re.compile(_KEY + _VALUE, re.DOTALL)
_LOCATION_FETCHES = (1, 2, 5, 6, 7, 9, 10, 13, 15)  # the groups, and what they must fetch:
_LOCATION_NAMES = [INDEX, "fqn", "index", "offset", "torch.Size", STORAGE_INFO, "relative_path", "offset", "length"]
_OBJECTS_NAMES = [*_LOCATION_NAMES[:3], None, None, *_LOCATION_NAMES[5:]]
_LOCATION_MEMOS, _SIZE_MEMOS = 4, 3  # and one for each text that is spelled out

_NUMBERS = re.compile(_NUMBER, re.DOTALL)


class FastPath:
    """Reads runs of chunk and location records from one pickle. What a fetch means depends on that pickle's memo."""

    def __init__(self, table: MetadataTable) -> None:
        self._table = table
        self._boxes: dict[bytes, ChunkBox] = {}
        self._shapes: dict[bytes, Shape] = {}
        self._right_fetches: dict[tuple[bytes, ...], bool] = {}  # of locations
        self._only_listed: dict[bytes, bool] = {}  # by the opcode that fetches a name

    def take_chunks(self, unpickler: Unpickler, *, keep: bool) -> None:
        """Push a box for each chunk that follows, or else skip them."""
        _take(unpickler, _CHUNK, self._chunk if keep else lambda *_: _CHUNK_MEMOS, _CHUNK_MEMOS)

    def take_objects(self, unpickler: Unpickler) -> None:
        """Note in the table each entry that follows and that is no tensor."""
        _take(unpickler, _OBJECT, self._object, _OBJECT_MEMOS)

    def take_locations(self, unpickler: Unpickler) -> None:
        """Note in the table each pair of an index and its place that follows."""
        _take(unpickler, _LOCATION, self._location, _LOCATION_MEMOS + _SIZE_MEMOS + 2)

    def _chunk(self, unpickler: Unpickler, found: re.Match[bytes]) -> int:
        box = self._boxes.get(found[0])
        if box is None:
            kind, first_key, first_class, origin, second_key, second_class, shape = found.groups()
            if _names(unpickler, (kind, first_key, first_class, second_key, second_class)) != _CHUNK_NAMES:
                return 0
            box = self._table.box(self._shape(origin), self._shape(shape))
            _remember(self._boxes, found[0], box)
        unpickler.stack.append(box)
        return _CHUNK_MEMOS

    def _object(self, unpickler: Unpickler, found: re.Match[bytes]) -> int:
        name = _text(unpickler, found[1], b"")
        if name is None or _names(unpickler, (found[2],)) != [BYTES]:
            return 0
        self._table.add_entry(unpickler.file, name, None)
        return _OBJECT_MEMOS

    def _location(self, unpickler: Unpickler, found: re.Match[bytes]) -> int:
        name_text, name_fetch, origin, file_text, file_fetch, offset, length = found.group(3, 4, 8, 11, 12, 14, 16)
        memos = _LOCATION_MEMOS + (_SIZE_MEMOS if origin else 0) + bool(name_text) + bool(file_text)
        if name_fetch in self._only_listed:
            return memos
        fetches = found.group(*_LOCATION_FETCHES)
        if fetches not in self._right_fetches:
            if _names(unpickler, fetches) != (_LOCATION_NAMES if origin else _OBJECTS_NAMES):
                return 0
            _remember(self._right_fetches, fetches, True)
        name, file_name = _text(unpickler, name_text, name_fetch), _text(unpickler, file_text, file_fetch)
        if name is None or file_name is None:
            return 0
        if not self._table.only_lists(name):
            start, size = int.from_bytes(offset, "little"), int.from_bytes(length, "little")
            self._table.add_location(file_name, name, self._shape(origin) if origin else None, start, size)
        elif name_fetch:
            _remember(self._only_listed, name_fetch, True)
        return memos

    def _shape(self, opcodes: bytes) -> Shape:
        shape = self._shapes.get(opcodes)
        if shape is None:
            shape = tuple(int.from_bytes(number, "little") for number in _NUMBERS.findall(opcodes))
            _remember(self._shapes, opcodes, shape)
        return shape


def _take(
    unpickler: Unpickler, pattern: re.Pattern[bytes], use: Callable[[Unpickler, re.Match[bytes]], int], most_memos: int
) -> None:
    """`use` takes a record and says how many memo entries it would have made, or declines it with zero."""
    stream, last_safe = unpickler.stream, _next_fetched(unpickler) - most_memos
    while True:
        start, at = stream.tell(), 0
        block = stream.read(_BLOCK)
        while unpickler.memoized <= last_safe and (found := pattern.match(block, at)):
            memos = use(unpickler, found)
            if not memos:
                break
            unpickler.memoized += memos
            at = found.end()
        stream.seek(start + at)
        if not at:
            return


def _next_fetched(unpickler: Unpickler) -> int:
    """A memo index below which nothing that is still to be stored will be fetched."""
    fetched, start = unpickler.fetched or b"", unpickler.memoized // 8
    end = min(len(fetched), start + _MEMO_BYTES_SEARCHED)
    bits = int.from_bytes(fetched[start:end], "little") >> unpickler.memoized % 8
    return unpickler.memoized + (bits & -bits).bit_length() - 1 if bits else 8 * end


def _fetch(unpickler: Unpickler, opcode: bytes) -> Any:
    return unpickler.memo.get(int.from_bytes(opcode[1:], "little"))


def _text(unpickler: Unpickler, counted: bytes | None, fetch: bytes) -> str | None:
    """A string that is spelled out after its length, or else fetched."""
    if counted:
        return counted[1:].decode() if counted[0] == len(counted) - 1 else None
    text = _fetch(unpickler, fetch)
    return text if type(text) is str else None


def _names(unpickler: Unpickler, opcodes: tuple[bytes, ...]) -> list[Any]:
    """What these fetch: each string as it is, and each class by its name."""
    values = [opcode and _fetch(unpickler, opcode) for opcode in opcodes]
    return [value.name if isinstance(value, PickleRecord) and value.args is None else value for value in values]


def _remember(cache: dict[Any, Any], key: object, value: Any) -> None:
    if len(cache) >= _MOST_REMEMBERED:
        cache.clear()
    cache[key] = value

"""What a distributed checkpoint's metadata says, in a few dozen bytes for each chunk."""

from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

from streamconv.core.files import File
from streamconv.core.views import Shape
from streamconv.errors import SourceError
from streamconv.formats.distributed.dcp.files import SAVE_AGAIN
from streamconv.formats.torch.objects import PickleRecord
from streamconv.support import allowance, limits

_EXTRA_STATE = "._extra_state/"  # as Megatron names the shards of a module's own state, which nothing reads
_FIELDS_OF_A_HOME = 4
_BYTES_AN_ENTRY, _BYTES_A_FILE, _BYTES_A_CHUNK, _BYTES_A_BOX = 1200, 900, 56, 500


class Box(NamedTuple):
    """What DCP calls a chunk: a rank's part of a tensor."""

    origin: Shape
    shape: Shape


class Entry(NamedTuple):
    dtype: PickleRecord
    shape: Shape
    boxes: list[Box]


class Home(NamedTuple):
    """Where in its file the zip of a chunk, or of an object, lies."""

    name: str
    origin: Shape | None  # None for an object
    offset: int
    length: int


class Table:
    """Of one `.metadata`, or of all those that the ranks wrote each for itself."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry | None] = {}  # None for what is no tensor
        self.nesting: dict[str, Any] = {}  # name: the keys that led to it, before DCP joined them with dots
        self.transformed: set[str] = set()
        self.reading_memory = 0
        self._homes: dict[str, array[int]] = {}  # by file: each home's name and origin, as numbers, and its range
        self._names: dict[str, int] = {}
        self._origins: dict[Shape | None, int] = {}
        self._boxes: dict[Box, Box] = {}
        self._chunk_count = self._home_count = 0

    @property
    def memory(self) -> int:
        table = _BYTES_AN_ENTRY * len(self.entries) + _BYTES_A_FILE * len(self._homes)
        table += _BYTES_A_CHUNK * max(self._chunk_count, self._home_count)
        return self.reading_memory + table + _BYTES_A_BOX * max(len(self._boxes), len(self._origins))

    def homes(self, wanted: set[str]) -> Iterator[tuple[str, list[Home]]]:
        """For each file that has any, the homes of these entries, in the order in which they lie."""
        names = {number: name for name, number in self._names.items() if name in wanted}
        origins = list(self._origins)
        for file_name, numbers in self._homes.items():
            rows = zip(*[iter(numbers)] * _FIELDS_OF_A_HOME, strict=True)
            found = [
                Home(names[name], origins[origin], offset, length)
                for name, origin, offset, length in rows
                if name in names
            ]
            if found:
                yield file_name, sorted(found, key=lambda home: home.offset)

    def box(self, origin: Shape, shape: Shape) -> Box:
        """Boxes are shared, since the layers of a model are cut alike."""
        box = Box(origin, shape)
        return self._boxes.setdefault(box, box)

    def add_entry(self, file: File, name: str, entry: Entry | None) -> None:
        if entry is None and _EXTRA_STATE in name:  # one name stands for those of every layer and expert
            name = name.partition("/")[0]
        known = self.entries.setdefault(name, entry)
        if entry:
            self._chunk_count += len(entry.boxes)
        if known is entry:
            return
        if not known or not entry or (known.dtype.name, known.shape) != (entry.dtype.name, entry.shape):
            raise SourceError(file, f"its {name} is not of the dtype and shape that other ranks have", SAVE_AGAIN)
        known.boxes.extend(entry.boxes)

    def add_home(self, file_name: str, name: str, origin: Shape | None, offset: int, length: int) -> None:
        if origin is None and _EXTRA_STATE in name:
            return
        if file_name not in self._homes:
            self._homes[file_name] = array("q")
        name_number = self._names.setdefault(name, len(self._names))
        origin_number = self._origins.setdefault(origin, len(self._origins))
        self._homes[file_name].extend((name_number, origin_number, offset, length))
        self._home_count += 1

    def enforce_limits(self, file: File) -> None:
        limits.enforce(file, "the number of entries", max(len(self.entries), len(self._names)), limits.DCP_ENTRIES)
        limits.enforce(file, "the chunk count", max(self._chunk_count, self._home_count), limits.DCP_CHUNKS)
        limits.enforce(file, "the memory in bytes that it needs", self.memory, limits.PICKLE_MEMORY)
        allowance.require(file, self.memory, later=3 * self.memory)

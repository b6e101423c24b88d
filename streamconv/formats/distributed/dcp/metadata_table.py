"""A distributed checkpoint's metadata: which files hold it, and a table of it in a few dozen bytes a chunk."""

import re
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

from streamconv.core.file_names import DCP_METADATA, DCP_SUFFIX
from streamconv.core.files import File, Place
from streamconv.core.views import Shape
from streamconv.errors import SourceError
from streamconv.formats.distributed.rank_set import RankSet
from streamconv.formats.torch.objects import PickleRecord
from streamconv.memory import costs, guard
from streamconv.support import limits

SAVE_AGAIN = "Copy all of the checkpoint's files, from every machine that wrote them, or save the checkpoint again."
UNFINISHED = (
    "Either the save did not finish, or the file was left out of a copy. Copy it into the folder, or save again."
)
_RANKS_METADATA = re.compile(r"__(?P<rank>[0-9]{1,9})\.metadata")  # as saved with use_collectives=False
_RANKS_FILE = re.compile(r"__(?P<rank>[0-9]{1,9})(?:_[0-9]+\.distcp|\.metadata)")

_EXTRA_STATE = "._extra_state/"  # as Megatron names the shards of a module's own state, which nothing reads
# Megatron chains several optimizers where a model has experts.
TRAINING_STATE = re.compile(r"((?:chained_[0-9]+\.)*(?:optim(?:izers?)?(?:_[0-9]+)?|rng_state))\.")
_FIELDS_OF_A_LOCATION = 4


def is_listed(names: list[str]) -> bool:
    """Tell whether these names include a metadata file, which is the last file that a save writes."""
    return DCP_METADATA in names or any(map(_RANKS_METADATA.fullmatch, names))


def missing_metadata(names: list[str]) -> str | None:
    """Return the name of a metadata file that the chunk files among these names need and lack, or None."""
    if DCP_METADATA in names:
        return None
    if not is_listed(names):
        return DCP_METADATA if any(name.endswith(DCP_SUFFIX) for name in names) else None
    present = set(names)
    return next((name for name in map(_metadata_name, range(_world(names))) if name not in present), None)


def refuse_missing_metadata(folder: Place) -> None:
    """Refuse a folder that has a distributed checkpoint's chunks but lacks its metadata, or one rank's."""
    if missing_metadata(folder.names()):
        metadata_files(folder)


def metadata_files(folder: Place) -> RankSet:
    """Return the checkpoint's `.metadata`, or else each rank's own. torch prefers them in the same order."""
    if folder.has(DCP_METADATA):
        return RankSet([folder / DCP_METADATA])
    names = folder.names()
    if not is_listed(names):
        raise SourceError(folder, f"this distributed checkpoint has no {DCP_METADATA} file", UNFINISHED)
    listed = list(filter(_RANKS_METADATA.fullmatch, names))
    return RankSet.find(folder, _world(names), _metadata_name, listed, advice=UNFINISHED)


def _metadata_name(rank: int) -> str:
    return f"__{rank}{DCP_METADATA}"


def _world(names: list[str]) -> int:
    return 1 + max(int(found["rank"]) for found in map(_RANKS_FILE.fullmatch, names) if found)


class ChunkBox(NamedTuple):
    """The position and shape of a chunk, which is DCP's word for one rank's part of a tensor."""

    origin: Shape
    shape: Shape


class TensorEntry(NamedTuple):
    """One tensor in the metadata, with the boxes of its chunks."""

    dtype: PickleRecord
    shape: Shape
    boxes: list[ChunkBox]


class ChunkLocation(NamedTuple):
    """The range of a file that holds the zip of one chunk or saved object."""

    name: str
    origin: Shape | None  # None for an object
    offset: int
    length: int


class MetadataTable:
    """The entries and chunk locations of one `.metadata` file, or of every rank's own metadata file."""

    def __init__(self, *, with_training_state: bool) -> None:
        self._with_training_state = with_training_state
        self.entries: dict[str, TensorEntry | None] = {}  # None for what is no tensor
        self.nesting: dict[str, Any] = {}  # name: the keys that led to it, before DCP joined them with dots
        self.transformed: set[str] = set()
        self.reading_memory = 0
        self._locations: dict[
            str, array[int]
        ] = {}  # by file: each location's name and origin, as numbers, and its range
        self._names: dict[str, int] = {}
        self._origins: dict[Shape | None, int] = {}
        self._boxes: dict[ChunkBox, ChunkBox] = {}
        self._chunk_count = self._location_count = 0

    @property
    def memory(self) -> int:
        """The bytes that the table holds. Its unpickler took `reading_memory` more, until it was done."""
        table = costs.DCP_ENTRY * len(self.entries) + costs.DCP_FILE * len(self._locations)
        table += costs.DCP_CHUNK * max(self._chunk_count, self._location_count)
        return table + costs.DCP_BOX * max(len(self._boxes), len(self._origins))

    def only_lists(self, name: str) -> bool:
        """Tell whether nothing will read this entry, so that its chunks and locations need not be kept."""
        return _EXTRA_STATE in name or (not self._with_training_state and bool(TRAINING_STATE.match(name)))

    def locations(self, wanted: set[str]) -> Iterator[tuple[str, list[ChunkLocation]]]:
        """Yield each file that holds any of the wanted entries, with their locations in the order of their offsets."""
        names = {number: name for name, number in self._names.items() if name in wanted}
        origins = list(self._origins)
        for file_name, numbers in self._locations.items():
            rows = zip(*[iter(numbers)] * _FIELDS_OF_A_LOCATION, strict=True)
            found = [
                ChunkLocation(names[name], origins[origin], offset, length)
                for name, origin, offset, length in rows
                if name in names
            ]
            if found:
                yield file_name, sorted(found, key=lambda location: location.offset)

    def box(self, origin: Shape, shape: Shape) -> ChunkBox:
        """Boxes are shared, since the layers of a model are cut alike."""
        box = ChunkBox(origin, shape)
        return self._boxes.setdefault(box, box)

    def add_entry(self, file: File, name: str, entry: TensorEntry | None) -> None:
        if entry is None and _EXTRA_STATE in name:  # one name stands for those of every layer and expert
            name = name.partition("/")[0]
        known = self.entries.setdefault(name, entry)
        if entry:
            self._chunk_count += len(entry.boxes)
        if known is entry:
            return
        if not known or not entry or (known.dtype.name, known.shape) != (entry.dtype.name, entry.shape):
            raise SourceError(
                file, f"{name} has a different dtype or shape in this file than in the other ranks' files", SAVE_AGAIN
            )
        known.boxes.extend(entry.boxes)

    def add_location(self, file_name: str, name: str, origin: Shape | None, offset: int, length: int) -> None:
        if file_name not in self._locations:
            self._locations[file_name] = array("q")
        name_number = self._names.setdefault(name, len(self._names))
        origin_number = self._origins.setdefault(origin, len(self._origins))
        self._locations[file_name].extend((name_number, origin_number, offset, length))
        self._location_count += 1

    def enforce_limits(self, file: File) -> None:
        limits.enforce(file, "the number of entries", max(len(self.entries), len(self._names)), limits.DCP_ENTRIES)
        limits.enforce(file, "the chunk count", max(self._chunk_count, self._location_count), limits.DCP_CHUNKS)
        memory = self.memory + self.reading_memory
        limits.enforce(file, "the memory in bytes needed to read this metadata", memory, limits.PICKLE_MEMORY)
        guard.require(file, memory, later=4 * memory)

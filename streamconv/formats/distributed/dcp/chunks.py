"""Find the elements of each wanted chunk of a distributed checkpoint, in one pass over each of its files.

Each chunk is a torch.save zip. Parsing a zip takes half a millisecond, and a cluster writes a million. But zips of
equal tensors begin with the same bytes. So the first of each kind is parsed, and the rest are compared with it.
"""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from streamconv.core.checksums import Checksum, Checksums
from streamconv.core.dtypes import DType
from streamconv.core.files import Extent, File
from streamconv.core.tensors import Chunk, Stored
from streamconv.core.views import Shape
from streamconv.errors import SourceError
from streamconv.formats.discovery.trainer_state import is_weight
from streamconv.formats.distributed.dcp.metadata_table import (
    SAVE_AGAIN,
    ChunkBox,
    ChunkLocation,
    MetadataTable,
    TensorEntry,
)
from streamconv.formats.distributed.shards import ErrorContext, PlacedShard, place_boxes
from streamconv.formats.torch.archives import ZIP_END_BYTES, ZIP_MAGIC, ZipArchive
from streamconv.formats.torch.tensor_records import Unreadable, is_tensor, locate, named_dtype
from streamconv.storage.local import LocalFile
from streamconv.storage.read_ahead import each_read_ahead

# What follows a member's data: this, its CRC, and its size twice. The CRC alone differs between equal tensors.
_DESCRIPTOR = b"PK\x07\x08"
_DESCRIPTOR_BYTES = 16
_LONGEST_HEAD = 4096
_BUFFER = 4096  # enough for the end of one zip and the start of the next, in one read

TRANSFORMED = "stored with a DCP extension, such as compression; save it without extensions"
_DIVERGED = "saved whole by several ranks, with different values on each; save it as a DTensor or a ShardedTensor"


class _LocatedChunk(NamedTuple):
    chunk: Chunk
    data: Checksum  # with a CRC of zero if torch was told to skip them
    others: tuple[Checksum, ...] = ()  # of the pickle and its like, where no zip before it had the same


class _ZipTemplate(NamedTuple):
    """A zip that has been parsed. Offsets are from its start."""

    head: bytes  # all that comes before the data, the pickle included
    first_element: int
    strides: Shape
    member: str
    data_length: int
    sizes: bytes  # the end of the descriptor


class _ZipLocator:
    """Finds a chunk's elements inside its zip. Any thread may use it."""

    def __init__(self) -> None:
        self._templates: dict[tuple[str, Shape, int], _ZipTemplate] = {}

    def locate(
        self, file: File, stream: io.BufferedReader, location: ChunkLocation, dtype: DType, box: ChunkBox
    ) -> _LocatedChunk:
        _require_inside(file, location)
        kind = dtype.name, box.shape, location.length
        template = self._templates.get(kind)
        if template and (found := _compare(file, stream, location, box, template)):
            return found
        found = _parse(file, location, dtype, box)
        if template := _template(stream, location, found):
            self._templates[kind] = template
        return found


@contextmanager
def _stream(file: File, locations: list[ChunkLocation]) -> Iterator[io.BufferedReader]:
    """A stream for a pass over these zips. A local file is opened once, and the disk is told what will be read."""
    if not isinstance(file, LocalFile):
        yield file.stream(0, file.size, _DESCRIPTOR_BYTES)  # a larger buffer would reach past the `_ends_of` a zip
        return
    with file.opened() as raw:
        if hasattr(os, "posix_fadvise"):
            for location in locations:
                if 0 <= location.offset < file.size:
                    os.posix_fadvise(
                        raw.fileno(), max(0, location.offset - _BUFFER // 2), 2 * _BUFFER, os.POSIX_FADV_WILLNEED
                    )
        yield io.BufferedReader(raw, _BUFFER)


def _ends_of(file: File, location: ChunkLocation) -> list[Extent]:
    """All that locating a chunk reads: both ends of its zip."""
    end = location.offset + location.length
    return [Extent(file, location.offset, _BUFFER), Extent(file, end - ZIP_END_BYTES, ZIP_END_BYTES)]


def open_zip(file: File, location: ChunkLocation) -> ZipArchive:
    """Parse the torch.save zip of one chunk or saved object."""
    _require_inside(file, location)
    if file.read(location.offset, 4) != ZIP_MAGIC:
        advice = (
            "If the checkpoint was saved in DCP's safetensors serialization format, "
            "save it again in the default format."
        )
        raise SourceError(
            file, f"the chunk of {location.name} at byte {location.offset:,} was not written by torch.save", advice
        )
    return ZipArchive(file, location.offset, location.length)


def _require_inside(file: File, location: ChunkLocation) -> None:
    if not 0 <= location.offset < location.offset + location.length <= file.size:
        raise SourceError(file, f"the file is truncated in the middle of {location.name}", SAVE_AGAIN)


def _parse(file: File, location: ChunkLocation, dtype: DType, box: ChunkBox) -> _LocatedChunk:
    archive = open_zip(file, location)
    stored = locate(location.name, archive.root, archive) if is_tensor(archive.root) else None
    if stored is None or (stored.dtype, stored.shape) != (dtype, box.shape):
        cause = f"this file's chunk of {location.name} does not have the dtype and shape that the metadata records"
        raise SourceError(file, cause, SAVE_AGAIN)
    (whole,) = stored.chunks
    chunk = Chunk(file, whole.offset, shape=box.shape, strides=whole.strides, origin=box.origin)
    key = archive.only_storage()
    member, (start, length) = f"data/{key}", archive.storage(key)
    own = next((checksum for checksum in archive.checksums if checksum.name == member), None)
    data = Checksum(file, start, length=length, crc32=own.crc32 if own else 0, name=member)
    return _LocatedChunk(chunk, data, tuple(checksum for checksum in archive.checksums if checksum.name != member))


def _template(stream: io.BufferedReader, location: ChunkLocation, found: _LocatedChunk) -> _ZipTemplate | None:
    """None unless the zip is laid out as torch's own are: the pickle, then the data, then a descriptor."""
    data = found.data
    if data.offset - location.offset > _LONGEST_HEAD or any(other.offset > data.offset for other in found.others):
        return None
    stream.seek(location.offset)
    head = stream.read(data.offset - location.offset)
    stream.seek(data.offset + data.length)
    descriptor = stream.read(_DESCRIPTOR_BYTES)
    if b"/data.pkl" not in head or descriptor[:8] != _DESCRIPTOR + data.crc32.to_bytes(4, "little"):
        return None
    first_element = found.chunk.offset - location.offset
    return _ZipTemplate(head, first_element, found.chunk.strides, data.name, data.length, sizes=descriptor[8:])


def _compare(
    file: File, stream: io.BufferedReader, location: ChunkLocation, box: ChunkBox, template: _ZipTemplate
) -> _LocatedChunk | None:
    head, first_element, strides, member, data_length, sizes = template
    stream.seek(location.offset)
    if stream.read(len(head)) != head:
        return None
    start = location.offset + len(head)
    stream.seek(start + data_length)
    descriptor = stream.read(_DESCRIPTOR_BYTES)
    if descriptor[:4] != _DESCRIPTOR or descriptor[8:] != sizes:
        return None
    chunk = Chunk(file, location.offset + first_element, shape=box.shape, strides=strides, origin=box.origin)
    crc32 = int.from_bytes(descriptor[4:8], "little")
    return _LocatedChunk(chunk, Checksum(file, start, length=data_length, crc32=crc32, name=member))


class _Cut:
    """One way to cut a shape, which all the tensors that are cut so share."""

    def __init__(self, boxes: Iterable[ChunkBox]) -> None:
        self.boxes = sorted(box for box in boxes if all(box.shape))
        self.numbers: dict[Shape | None, int] = {box.origin: number for number, box in enumerate(self.boxes)}
        self.covers = False  # once that has been checked


class _Wanted(NamedTuple):
    dtype: DType
    shape: Shape
    cut: _Cut
    chunks: list[Chunk | None]  # for each box, once it is found
    crcs: list[int]  # of the same, where there may be replicas


class ChunkSearch:
    """Locates the chunks of the named tensors: call `run`, and then `tensors`.

    `has_replicas` means that the ranks saved without agreeing who writes what, so several may have saved one box.
    """

    def __init__(self, table: MetadataTable, names: Iterable[str], *, has_replicas: bool) -> None:
        self.checksums = Checksums()
        self.unreadable: dict[str, str] = {}
        self.diverged: set[str] = set()  # the buffers whose replicas differ, as running statistics do
        self._table, self._has_replicas, self._locator = table, has_replicas, _ZipLocator()
        self._cuts: dict[tuple[Shape, tuple[ChunkBox, ...]], _Cut] = {}
        self._wanted: dict[str, _Wanted] = {}
        for name in names:
            try:
                if name in table.transformed:
                    raise Unreadable(TRANSFORMED)
                if entry := table.entries[name]:
                    self._wanted[name] = self._want(entry)
            except Unreadable as reason:
                self.unreadable[name] = str(reason)

    def needed_files(self) -> Iterator[str]:
        return (file_name for file_name, _ in self._needed_locations())

    def run(self, open_file: Callable[[str, str], File], *, remote: bool) -> None:
        """`open_file` is given a file's name, and that of a tensor which needs it."""
        needed = (
            (open_file(file_name, locations[0].name), locations) for file_name, locations in self._needed_locations()
        )
        if not remote:
            for file, locations in needed:
                self._record(self._locate(file, locations))
            return
        zips = ((file, location) for file, locations in needed for location in locations)
        for file, location in each_read_ahead(zips, lambda each: _ends_of(*each)):
            self._record(self._locate(file, [location]))

    def tensors(self, metadata: File) -> dict[str, Stored]:
        tensors = {}
        for name, wanted in self._wanted.items():
            if name in self.unreadable:
                continue
            tensor = Stored(wanted.dtype, wanted.shape, tuple(filter(None, wanted.chunks)))
            if not wanted.cut.covers or len(tensor.chunks) < len(wanted.chunks):
                _require_cover(ErrorContext(metadata, name, SAVE_AGAIN), tensor, wanted.cut)
                wanted.cut.covers = True
            tensors[name] = tensor
        return tensors

    def _want(self, entry: TensorEntry) -> _Wanted:
        boxes = tuple(dict.fromkeys(entry.boxes) if self._has_replicas else entry.boxes)
        if (entry.shape, boxes) not in self._cuts:
            self._cuts[entry.shape, boxes] = _Cut(boxes)
        cut = self._cuts[entry.shape, boxes]
        crcs = [0] * len(cut.boxes) if self._has_replicas else []
        return _Wanted(named_dtype(entry.dtype), entry.shape, cut, [None] * len(cut.boxes), crcs)

    def _needed_locations(self) -> Iterator[tuple[str, list[ChunkLocation]]]:
        """A file that holds only empty chunks is not opened."""
        for file_name, locations in self._table.locations(set(self._wanted)):
            if filled := [
                location for location in locations if location.origin in self._wanted[location.name].cut.numbers
            ]:
                yield file_name, filled

    def _locate(self, file: File, locations: list[ChunkLocation]) -> list[tuple[ChunkLocation, _LocatedChunk]]:
        found = []
        with _stream(file, locations) as stream:
            for location in locations:
                wanted = self._wanted[location.name]
                box = wanted.cut.boxes[wanted.cut.numbers[location.origin]]
                try:
                    found.append((location, self._locator.locate(file, stream, location, wanted.dtype, box)))
                except Unreadable as reason:
                    self.unreadable[location.name] = str(reason)
        return found

    def _record(self, found: list[tuple[ChunkLocation, _LocatedChunk]]) -> None:
        for location, (chunk, data, others) in found:
            wanted = self._wanted[location.name]
            number = wanted.cut.numbers[location.origin]
            if wanted.chunks[number] is None:
                wanted.chunks[number] = chunk
                self.checksums.extend((*others, data) if data.crc32 else others)
                if self._has_replicas:
                    wanted.crcs[number] = data.crc32
            elif self._has_replicas and wanted.crcs[number] != data.crc32:
                if is_weight(location.name):
                    self.unreadable[location.name] = _DIVERGED
                else:
                    self.diverged.add(location.name)


def _require_cover(context: ErrorContext, tensor: Stored, cut: _Cut) -> None:
    if len(tensor.chunks) < len(cut.boxes):
        raise context.refusal(f"the shards of {context.name} overlap, or one of them is not in any file")
    if any(not len(box.origin) == len(box.shape) == len(tensor.shape) for box in cut.boxes):
        raise context.refusal(
            f"a shard of {context.name} does not have the same number of dimensions as the whole tensor"
        )
    place_boxes(context, tensor.dtype, tensor.shape, [PlacedShard((0,) * len(tensor.shape), tensor)])

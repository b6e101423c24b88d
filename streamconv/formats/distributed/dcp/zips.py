"""Where the elements of each of DCP's chunks lie, inside the torch.save zip that wraps them.

Parsing a zip takes half a millisecond, and a cluster writes a million. But zips of equal tensors begin with the same
bytes. So the first of each kind is parsed, and the rest are compared with it.
"""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from streamconv.core.checksums import Checksum
from streamconv.core.dtypes import DType
from streamconv.core.files import Extent, File
from streamconv.core.tensors import Chunk
from streamconv.core.views import Shape
from streamconv.errors import SourceError
from streamconv.formats.distributed.dcp.files import SAVE_AGAIN
from streamconv.formats.distributed.dcp.table import Box, Home
from streamconv.formats.torch.archives import ZIP_END_BYTES, ZIP_MAGIC, ZipArchive
from streamconv.formats.torch.tensor_records import is_tensor, locate
from streamconv.storage.local import LocalFile

# What follows a member's data: this, its CRC, and its size twice. The CRC alone differs between equal tensors.
_DESCRIPTOR = b"PK\x07\x08"
_DESCRIPTOR_BYTES = 16
_LONGEST_HEAD = 4096
_BUFFER = 4096  # enough for the end of one zip and the start of the next, in one read


class Located(NamedTuple):
    chunk: Chunk
    data: Checksum  # with a CRC of zero if torch was told to skip them
    others: tuple[Checksum, ...] = ()  # of the pickle and its like, where no zip before it had the same


class _Pattern(NamedTuple):
    """A zip that has been parsed. Offsets are from its start."""

    head: bytes  # all that comes before the data, the pickle included
    first_element: int
    strides: Shape
    member: str
    data_length: int
    sizes: bytes  # the end of the descriptor


class Locator:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._patterns: dict[tuple[str, Shape, int], _Pattern] = {}

    def locate(self, file: File, stream: io.BufferedReader, home: Home, dtype: DType, box: Box) -> Located:
        _require_inside(file, home)
        kind = dtype.name, box.shape, home.length
        pattern = self._patterns.get(kind)
        if pattern and (found := _compare(file, stream, home, box, pattern)):
            return found
        found = _parse(file, home, dtype, box)
        if pattern := _pattern(stream, home, found):
            self._patterns[kind] = pattern
        return found


@contextmanager
def reading(file: File, homes: list[Home]) -> Iterator[io.BufferedReader]:
    """A stream for a pass over these zips. A local file is opened once, and the disk is told what will be read."""
    if not isinstance(file, LocalFile):
        yield file.stream(0, file.size, _DESCRIPTOR_BYTES)  # a larger buffer would reach past the `ends_of` a zip
        return
    with file.opened() as raw:
        if hasattr(os, "posix_fadvise"):
            for home in homes:
                if 0 <= home.offset < file.size:
                    os.posix_fadvise(
                        raw.fileno(), max(0, home.offset - _BUFFER // 2), 2 * _BUFFER, os.POSIX_FADV_WILLNEED
                    )
        yield io.BufferedReader(raw, _BUFFER)


def ends_of(file: File, home: Home) -> list[Extent]:
    """All that locating a chunk reads: both ends of its zip."""
    end = home.offset + home.length
    return [Extent(file, home.offset, _BUFFER), Extent(file, end - ZIP_END_BYTES, ZIP_END_BYTES)]


def open_zip(file: File, home: Home) -> ZipArchive:
    _require_inside(file, home)
    if file.read(home.offset, 4) != ZIP_MAGIC:
        advice = "If it was saved in DCP's safetensors format, save it in the default one."
        raise SourceError(file, f"the chunk of {home.name} at byte {home.offset:,} is not from torch.save", advice)
    return ZipArchive(file, home.offset, home.length)


def _require_inside(file: File, home: Home) -> None:
    if not 0 <= home.offset < home.offset + home.length <= file.size:
        raise SourceError(file, f"is truncated inside {home.name}", SAVE_AGAIN)


def _parse(file: File, home: Home, dtype: DType, box: Box) -> Located:
    archive = open_zip(file, home)
    stored = locate(home.name, archive.root, archive) if is_tensor(archive.root) else None
    if stored is None or (stored.dtype, stored.shape) != (dtype, box.shape):
        raise SourceError(file, f"its chunk of {home.name} is not the one that the metadata describes", SAVE_AGAIN)
    (whole,) = stored.chunks
    chunk = Chunk(file, whole.offset, shape=box.shape, strides=whole.strides, origin=box.origin)
    key = archive.only_storage()
    member, (start, length) = f"data/{key}", archive.storage(key)
    own = next((checksum for checksum in archive.checksums if checksum.name == member), None)
    data = Checksum(file, start, length=length, crc32=own.crc32 if own else 0, name=member)
    return Located(chunk, data, tuple(checksum for checksum in archive.checksums if checksum.name != member))


def _pattern(stream: io.BufferedReader, home: Home, found: Located) -> _Pattern | None:
    """None unless the zip is laid out as torch's own are: the pickle, then the data, then a descriptor."""
    data = found.data
    if data.offset - home.offset > _LONGEST_HEAD or any(other.offset > data.offset for other in found.others):
        return None
    stream.seek(home.offset)
    head = stream.read(data.offset - home.offset)
    stream.seek(data.offset + data.length)
    descriptor = stream.read(_DESCRIPTOR_BYTES)
    if b"/data.pkl" not in head or descriptor[:8] != _DESCRIPTOR + data.crc32.to_bytes(4, "little"):
        return None
    first_element = found.chunk.offset - home.offset
    return _Pattern(head, first_element, found.chunk.strides, data.name, data.length, sizes=descriptor[8:])


def _compare(file: File, stream: io.BufferedReader, home: Home, box: Box, pattern: _Pattern) -> Located | None:
    head, first_element, strides, member, data_length, sizes = pattern
    stream.seek(home.offset)
    if stream.read(len(head)) != head:
        return None
    start = home.offset + len(head)
    stream.seek(start + data_length)
    descriptor = stream.read(_DESCRIPTOR_BYTES)
    if descriptor[:4] != _DESCRIPTOR or descriptor[8:] != sizes:
        return None
    chunk = Chunk(file, home.offset + first_element, shape=box.shape, strides=strides, origin=box.origin)
    crc32 = int.from_bytes(descriptor[4:8], "little")
    return Located(chunk, Checksum(file, start, length=data_length, crc32=crc32, name=member))

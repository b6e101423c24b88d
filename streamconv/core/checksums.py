"""The CRCs that a container records for ranges of its bytes."""

import struct
from collections.abc import Iterable, Iterator

from msgspec import Struct

from streamconv.core.files import File

_ROW = struct.Struct("<QQIIQH")  # offset, length, CRC, the file's number, and its name's start and length
_RANGE_AND_CRC = struct.Struct(_ROW.format[:4])


class Checksum(Struct, frozen=True, gc=False):
    """The CRC-32 that a zip records for one member, and where that member's bytes are."""

    file: File
    offset: int
    length: int
    crc32: int
    name: str


class Checksums:
    """A list of `Checksum`s, packed into bytes because a PyTorch file has one for each tensor."""

    def __init__(self, *groups: Iterable[Checksum]) -> None:
        self._rows, self._names = bytearray(), bytearray()
        self._files: list[File] = []
        for group in groups:
            self.extend(group)

    def extend(self, checksums: Iterable[Checksum]) -> None:
        for checksum in checksums:
            self.append(checksum)

    def append(self, checksum: Checksum) -> None:
        if not self._files or self._files[-1] is not checksum.file:
            self._files.append(checksum.file)
        name, file = checksum.name.encode(), len(self._files) - 1
        self._rows += _ROW.pack(checksum.offset, checksum.length, checksum.crc32, file, len(self._names), len(name))
        self._names += name

    def __len__(self) -> int:
        return len(self._rows) // _ROW.size

    def __getitem__(self, number: int) -> Checksum:
        offset, length, crc32, file, start, size = _ROW.unpack_from(self._rows, number * _ROW.size)
        name = self._names[start : start + size].decode()
        return Checksum(self._files[file], offset, length=length, crc32=crc32, name=name)

    def range_and_crc(self, number: int) -> tuple[int, int, int]:
        """Return one's offset, length and CRC, which is much quicker than making a `Checksum` of it."""
        return _RANGE_AND_CRC.unpack_from(self._rows, number * _ROW.size)

    def __iter__(self) -> Iterator[Checksum]:
        return map(self.__getitem__, range(len(self)))

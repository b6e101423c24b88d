"""The interfaces to a source's files and folders, local or remote. Formats and the engine read only through these."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

from streamconv.errors import SourceChangedError
from streamconv.support import limits

_LONG_READ, _LONGEST_READ = 1 << 16, 1 << 22


class File(ABC):
    """An open file, pinned to one version: reading it is an error once its content has changed."""

    label: str  # for messages, so free of credentials
    size: int
    version: str
    remote = False
    client_memory = 0  # what the library that reads it holds

    def __str__(self) -> str:
        return self.label

    def __repr__(self) -> str:
        return f"{self.label}@{self.version}"

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill the whole buffer. Any thread may call this."""

    @abstractmethod
    def check_unchanged(self) -> None:
        """Raise `changed()` unless the file is still the version that was opened."""

    def read(self, offset: int, length: int) -> bytearray:
        """Return the bytes at `offset`. There are fewer than `length` only at the end of the file."""
        data = bytearray(max(0, min(length, self.size - offset)))
        if data:
            self.read_into(offset, memoryview(data))
        return data

    def first_difference(
        self, offset: int, blocks: Iterable[bytes | bytearray], *, to_the_end: bool = False
    ) -> int | None:
        """Return where its bytes from `offset` on first differ from these, or None. It may have more, or else not."""
        for block in blocks:
            if (found := self.read(offset, len(block))) != block:
                pairs = enumerate(zip(found, block, strict=False))
                return offset + next((n for n, (ours, theirs) in pairs if ours != theirs), len(found))
            offset += len(block)
        return offset if to_the_end and offset != self.size else None

    def read_all(self, limit: int) -> bytearray:
        limits.enforce(self, "the size in bytes", self.size, limit)
        return self.read(0, self.size)

    def stream(self, start: int, length: int, buffer_size: int = 4096) -> io.BufferedReader:
        is_long_haul = self.remote and buffer_size >= _LONG_READ
        return io.BufferedReader((_GrowingRange if is_long_haul else _Range)(self, start, length), buffer_size)

    def changed(self) -> SourceChangedError:
        advice = "Wait until the program that is writing the file has finished, and run the command again."
        return SourceChangedError(self, "the source changed while it was being read", advice)


class Extent(NamedTuple):
    """A range of a file's bytes."""

    file: File
    offset: int
    length: int


class Place(ABC):
    """A path or a URL, which may name a file, a folder or nothing."""

    remote = False

    @abstractmethod
    def __str__(self) -> str: ...

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> Place: ...

    @abstractmethod
    def __truediv__(self, name: str) -> Place: ...

    @abstractmethod
    def is_folder(self) -> bool: ...

    @abstractmethod
    def names(self) -> list[str]:
        """Return the sorted names in this folder, or an empty list if it cannot be listed."""

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def open(self) -> File: ...

    def find(self, *names: str) -> File | None:
        """Open the first of these files that this folder has, or return None."""
        return next(((self / name).open() for name in names if self.has(name)), None)


class _Range(io.RawIOBase):
    """A range of a file, as a stream of its own."""

    def __init__(self, file: File, start: int, length: int) -> None:
        self.file, self.start = file, start
        self.length = min(length, file.size - start)
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.length}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("seek before the start")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(0, self.length - self.position)]
        if view:
            self._fill(view)
        self.position += len(view)
        return len(view)

    def _fill(self, view: memoryview) -> None:
        self.file.read_into(self.start + self.position, view)


class _GrowingRange(_Range):
    """A range that doubles its read size while it is read sequentially, since every read costs a round trip."""

    _held, _held_from = bytearray(), 0

    def _fill(self, view: memoryview) -> None:
        at = self.position - self._held_from
        if not 0 <= at <= len(self._held) - len(view):
            grown = min(2 * len(self._held), _LONGEST_READ) if 0 <= at <= len(self._held) else 0
            length = min(max(len(view), grown), self.length - self.position)
            self._held, self._held_from, at = self.file.read(self.start + self.position, length), self.position, 0
        view[:] = memoryview(self._held)[at : at + len(view)]

"""Where a source lies, and its bytes. Formats and the engine read through these two classes alone."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from typing import Any

from streamconv.errors import SourceChangedError
from streamconv.support import limits


class File(ABC):
    """One version of a file: once its content differs from when it was opened, reading it is an error."""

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
        """The bytes at `offset`; fewer than `length` only at the end of the file."""
        data = bytearray(max(0, min(length, self.size - offset)))
        if data:
            self.read_into(offset, memoryview(data))
        return data

    def read_all(self, limit: int) -> bytearray:
        limits.enforce(self, "the size in bytes", self.size, limit)
        return self.read(0, self.size)

    def stream(self, start: int, length: int, buffer_size: int = 4096) -> io.BufferedReader:
        return io.BufferedReader(_Range(self, start, length), buffer_size)

    def changed(self) -> SourceChangedError:
        advice = "Wait until whatever is writing it has finished, then run the command again."
        return SourceChangedError(self, "the source changed while it was being read", advice)


class Place(ABC):
    """A path or a URL, which may name a file, a folder or nothing."""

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
        """What this folder holds, sorted; nothing where it cannot be listed."""

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def open(self) -> File: ...

    def find(self, *names: str) -> File | None:
        """The first of these files that this folder has."""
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
            self.file.read_into(self.start + self.position, view)
        self.position += len(view)
        return len(view)

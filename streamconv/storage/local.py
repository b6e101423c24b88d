"""Files and folders on this machine."""

from __future__ import annotations

import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from streamconv.core.files import File, Place
from streamconv.errors import SourceError, os_errors

_CHECK_THE_PATH = "Check the path and its permissions."
_FILE_BASIC_INFO = 0
_CHANGE_TIME = 3  # it follows the times of creation, of the last access and of the last write


class LocalFile(File):
    """A file on this machine. It is opened for each read, so that many shards do not need as many descriptors."""

    def __init__(self, path: str) -> None:
        self.label = path
        with os_errors(SourceError, path, _CHECK_THE_PATH):
            self.path = os.path.join(os.getcwd(), path)
            status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            advice = "Pass a regular file. If this is a pipe, save its content to disk first."
            raise SourceError(path, "this is not a regular file", advice)
        self.size, self.version = status.st_size, _version(self.path, status)

    def __repr__(self) -> str:
        return f"{os.path.realpath(self.path)}@{self.version}"

    def open_descriptor(self) -> int:
        """Open it, if it has not changed. The caller closes the descriptor."""
        try:
            self.check_unchanged()
            return os.open(self.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        except OSError as error:
            raise self._unreadable(error) from error

    @contextmanager
    def opened(self) -> Iterator[io.FileIO]:
        with os_errors(SourceError, self, _CHECK_THE_PATH), io.FileIO(self.open_descriptor()) as file:
            yield file

    def read_into(self, offset: int, buffer: memoryview) -> None:
        descriptor = self.open_descriptor()
        try:
            self.read_from(descriptor, offset, buffer)
        finally:
            os.close(descriptor)

    def read_from(self, descriptor: int, offset: int, buffer: memoryview) -> None:
        """Do as `read_into` does, through a descriptor that no other thread is using."""
        try:
            while (count := _read_at(descriptor, buffer, offset)) < len(buffer):
                if not count:
                    raise self.changed()
                offset, buffer = offset + count, buffer[count:]
        except OSError as error:  # not by `os_errors`, which would take as long as a small read
            raise self._unreadable(error) from error

    def _unreadable(self, error: OSError) -> SourceError:
        return SourceError(self, error.strerror or str(error), _CHECK_THE_PATH)

    def check_unchanged(self) -> None:
        try:
            if _version(self.path, os.stat(self.path)) != self.version:
                raise self.changed()
        except FileNotFoundError:
            raise self.changed() from None


class LocalPlace(Place):
    """A path on this machine, which may be a file, a folder or nothing."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return self.path

    @property
    def name(self) -> str:
        name = os.path.basename(self._trimmed)
        return os.path.basename(os.path.abspath(self.path)) if name in (os.curdir, os.pardir) else name

    @property
    def parent(self) -> Place:
        above, name = os.path.split(self._trimmed)
        if name in (os.curdir, os.pardir):
            return self / os.pardir
        return LocalPlace(above or os.curdir)

    @property
    def _trimmed(self) -> str:
        """The path without the slash that a shell's completion puts after a folder. Windows has two kinds."""
        drive, rest = os.path.splitdrive(self.path)
        return drive + (rest.rstrip(os.sep + (os.altsep or "")) or rest)

    def __truediv__(self, name: str) -> Place:
        return LocalPlace(name if self.path == "." else os.path.join(self.path, name))

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def names(self) -> list[str]:
        with os_errors(SourceError, self, _CHECK_THE_PATH):
            return list_folder(self.path)

    def has(self, name: str) -> bool:
        return os.path.lexists(os.path.join(self.path, name))

    def open(self) -> File:
        return LocalFile(self.path)


def list_folder(path: str | os.PathLike[str]) -> list[str]:
    """Return the sorted names in a folder, without the `._NAME` files in which macOS keeps attributes on exFAT."""
    return sorted(name for name in os.listdir(path) if not name.startswith("._"))


def resolved(place: Place) -> str:
    """Return the canonical path or URL of a place, with symlinks resolved."""
    return os.path.realpath(place.path) if isinstance(place, LocalPlace) else str(place).rstrip("/")


def is_same_place(one: Place, other: Place) -> bool:
    """Return whether two places are the same file or folder, however they were named."""
    return resolved(one) == resolved(other)


def _read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [buffer], offset)
    stream = io.FileIO(descriptor, closefd=False)
    stream.seek(offset)
    return stream.readinto(buffer) or 0


def _version(path: str, status: os.stat_result) -> str:
    # The change time gives away a rewrite that put the modification time back.
    changed = _windows_change_time(path) or status.st_ctime_ns
    return f"{status.st_size}-{status.st_mtime_ns}-{changed}"


def _windows_change_time(path: str) -> int:
    """When a file last changed on Windows, where `os.stat` gives the creation time instead.

    It is zero on other systems, where the file system keeps no such time, and while a writer locks the file.
    """
    if sys.platform != "win32":
        return 0
    import ctypes
    import msvcrt

    information = (ctypes.c_int64 * 5)()
    found = False
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
        ask = ctypes.windll.kernel32.GetFileInformationByHandleEx
        found = ask(handle, _FILE_BASIC_INFO, information, ctypes.sizeof(information))
    return int(information[_CHANGE_TIME]) if found else 0


def flush(descriptor: int) -> None:
    """Wait until a file's bytes, or a folder's entries, are on the disk."""
    if sys.platform == "darwin":  # there fsync stops at the drive's own cache
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    os.fsync(descriptor)

"""An output file, written around the page cache where the platform allows.

Filling the cache is the slowest part of a plain write, and on a small machine it evicts everything else.
"""

import ctypes
import errno
import mmap
import os
import sys
from contextlib import suppress
from pathlib import Path

from streamconv.storage.local import flush

# Direct writes need this of their offset, length and address. A whole page, so none is shared with a plain write.
ALIGNMENT = max(4096, mmap.PAGESIZE)
_FLAGS = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)
# There os.ftruncate is the C runtime's _chsize_s, which extends a file by writing zeros to all of it.
_EXTENDS_BY_WRITING = sys.platform == "win32"
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EACCES, errno.EINVAL)


class Sink:
    """A file of a known size. What is there stays, so that a run can be resumed.

    One thread writes it, from start to end. A write past the end would make Windows, and file systems without holes,
    fill the gap with zeros. Another thread may flush meanwhile.
    """

    def __init__(self, path: Path, size: int, *, cached: bool = False) -> None:
        self._direct: int | None = None
        self._going_direct = False
        self._plain = os.open(path, _FLAGS, 0o666)
        try:
            _reserve(self._plain, size)
            _resize(self._plain, path, size)
        except OSError:
            self.close()
            raise
        if not cached and hasattr(os, "O_DIRECT"):
            with suppress(OSError):  # FUSE and others refuse it
                self._direct = os.open(path, _FLAGS | os.O_DIRECT)
                self._going_direct = True

    def write(self, offset: int, data: memoryview) -> None:
        """Write the whole pages directly, and the ragged ends plainly.

        `data` must be as far from an aligned address as `offset` is from an aligned offset.
        """
        head = min(len(data), -offset % ALIGNMENT)
        tail = len(data) - (len(data) - head) % ALIGNMENT
        if self._direct is not None and self._going_direct and head < tail:
            try:
                self._write_all(self._direct, offset + head, data[head:tail])
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                    raise
                self._going_direct = False  # it opened but will not write, or a short write broke the alignment
            else:
                self.write_plain(offset, data[:head])
                self.write_plain(offset + tail, data[tail:])
                return
        self.write_plain(offset, data)

    def write_plain(self, offset: int, data: memoryview) -> None:
        self._write_all(self._plain, offset, data)

    def flush(self) -> None:
        """Put everything written so far on the disk."""
        flush(self._plain)
        if not self._going_direct and hasattr(os, "posix_fadvise"):
            with suppress(OSError):
                os.posix_fadvise(self._plain, 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        if self._direct is not None:
            os.close(self._direct)
        os.close(self._plain)

    def _write_all(self, descriptor: int, offset: int, data: memoryview) -> None:
        while data:
            if hasattr(os, "pwrite"):
                count = os.pwrite(descriptor, data, offset)
            else:
                os.lseek(descriptor, offset, os.SEEK_SET)
                count = os.write(descriptor, data)
            if not count:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            offset, data = offset + count, data[count:]


def _reserve(descriptor: int, size: int) -> None:
    """Claim the space now, so that a full disk shows at once and no write has to extend the file."""
    if (error := _fallocate(descriptor, size)) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        raise OSError(error, os.strerror(error))


def _resize(descriptor: int, path: Path, size: int) -> None:
    """Give the file its size, or where that is slow or impossible, leave it to grow as it is written."""
    present = os.fstat(descriptor).st_size
    if present <= size and _EXTENDS_BY_WRITING:
        return
    try:
        os.ftruncate(descriptor, size)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        if present > size:  # a staged file that something has lengthened; the next run writes it anew
            path.unlink()
            raise


def _fallocate(descriptor: int, size: int) -> int:
    # Not os.posix_fallocate: where a file system lacks the call, glibc imitates it by writing to every block.
    if sys.platform != "linux":
        return errno.ENOTSUP
    failed = ctypes.CDLL(None, use_errno=True).fallocate(descriptor, 0, ctypes.c_long(0), ctypes.c_long(size))
    return ctypes.get_errno() if failed else 0

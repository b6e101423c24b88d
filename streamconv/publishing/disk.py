"""The calls on the file system that staging needs: flushing, locking and sweeping."""

import errno
import os
import shutil
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import BinaryIO

from streamconv.engine.sink import flush


def write_durably(path: Path, blocks: Iterable[bytes | bytearray]) -> None:
    with path.open("wb") as file:
        file.writelines(blocks)
        file.flush()
        flush(file.fileno())


def flush_folder(path: Path) -> None:
    """Make its names durable. Windows, and some file systems, have no such call."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:
        return
    try:
        flush(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def sweep(folder: Path, keep: Collection[Path]) -> None:
    """Remove all that lies in the folder, but for these regular files and the folders that lead to them.

    A link is never followed or kept, so that nothing outside is written through it.
    """
    files = set(keep)
    folders = {parent for path in files for parent in path.parents}
    pending = [folder]
    while pending:
        for path in list(pending.pop().iterdir()):
            if path.is_symlink():
                path.unlink()
            elif path.is_dir() and path in folders:
                pending.append(path)
            elif path.is_dir():
                shutil.rmtree(path)
            elif path not in files or not path.is_file():
                path.unlink(missing_ok=True)


def allocated(folder: Path) -> int:
    """The bytes of disk that the files under it take."""
    statuses = (path.lstat() for path in folder.rglob("*"))
    return sum(min(status.st_size, getattr(status, "st_blocks", status.st_size) * 512) for status in statuses)


def acquire(path: Path) -> BinaryIO | None:
    """The file, locked until it is closed or the process ends. None if another process holds it."""
    file = path.open("ab")
    try:
        _lock(file.fileno())
        held = os.path.samestat(os.fstat(file.fileno()), path.stat())  # not so if its holder has just removed it
    except OSError as error:
        held = error.errno in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)  # a file system without locks
    if held:
        return file
    file.close()
    return None


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

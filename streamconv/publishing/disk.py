"""The file system operations that staging needs: flushing, locking, renaming and deleting.

None of them writes or deletes through a link. A link that is in the way is itself removed.
"""

import errno
import os
import shutil
import sys
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from streamconv.storage.local import flush

_PAUSES = (0.01, 0.1, 0.4, 1.5) if sys.platform == "win32" else ()  # in seconds


def is_real_folder(path: Path) -> bool:
    """Return whether the path is a folder, with no link on the way to it."""
    return os.path.isdir(path) and Path(os.path.realpath(path)) == path


def is_real_file(path: Path) -> bool:
    """Return whether the path is a regular file, with no link on the way to it."""
    return os.path.isfile(path) and not path.is_symlink() and is_real_folder(path.parent)


def is_unshared_file(path: Path) -> bool:
    """Return whether the path is a real file without another hard link, so that writing it changes nothing else."""
    return is_real_file(path) and path.stat().st_nlink <= 1


def write_durably(path: Path, blocks: Iterable[bytes | bytearray]) -> None:
    """Write a new file in place of any that has this name, and flush it to disk."""
    path.unlink(missing_ok=True)
    with path.open("xb") as file:
        file.writelines(blocks)
        file.flush()
        flush(file.fileno())


def flush_folder(path: Path) -> None:
    """Flush a folder's entries to disk. This does nothing on Windows, or on a file system that cannot do it."""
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


def retrying(rename: Callable[[Path, Path], None], source: Path, target: Path) -> None:
    """Rename a file or a folder. Windows refuses while a virus scanner or an indexer has a new file open, so retry."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            return rename(source, target)
        time.sleep(pause)
    return rename(source, target)


def is_in_use(path: Path) -> bool:
    """Return whether Windows would refuse to replace this file because a program has it open."""
    try:
        retrying(os.rename, path, path)  # which takes the same access as deleting does, and changes nothing
    except PermissionError:
        return True
    return False


def sweep(folder: Path, keep: Collection[Path]) -> None:
    """Delete everything in the folder except the real files in `keep` and the real folders that contain them."""
    files = set(keep)
    folders = {parent for path in files for parent in path.parents}
    pending = [folder] if is_real_folder(folder) else []
    while pending:
        for path in list(pending.pop().iterdir()):
            if path in folders and is_real_folder(path):
                pending.append(path)
            elif path not in files or not is_real_file(path):
                _remove(path)


def _remove(path: Path) -> None:
    while is_real_folder(path):
        with suppress(FileNotFoundError):  # on exFAT, macOS removes `._NAME` with NAME, after both have been listed
            shutil.rmtree(path)
    path.unlink(missing_ok=True)


def allocated(folder: Path) -> int:
    """Return the bytes of disk that the files under this folder take."""
    statuses = (path.lstat() for path in folder.rglob("*"))
    return sum(min(status.st_size, getattr(status, "st_blocks", status.st_size) * 512) for status in statuses)


def acquire(path: Path) -> BinaryIO | None:
    """Open and lock the file until it is closed or the process ends. Return None if another process has the lock."""
    if os.path.lexists(path) and not is_real_file(path):
        _remove(path)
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

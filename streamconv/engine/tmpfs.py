"""Files in Linux's memory. No disk limits a write there, only the one core that the file's lock lets in."""

import ctypes
import mmap
import sys
from pathlib import Path

import numpy as np

# Some builds of Python do not name these.
_F_GET_SEALS = 1034
_MADV_POPULATE_WRITE = 23


def holds(descriptor: int) -> bool:
    """Whether the file is on a tmpfs, the one usual file system whose files have seals."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        fcntl.fcntl(descriptor, _F_GET_SEALS)
    except OSError:
        return False
    return True


def write_mapped(path: Path, offset: int, data: memoryview) -> bool:
    """Write inside the file without taking its lock. False if that failed, so that a plain write can say why."""
    lead = offset % mmap.ALLOCATIONGRANULARITY
    try:
        with path.open("r+b", buffering=0) as file:
            pages = np.frombuffer(mmap.mmap(file.fileno(), lead + len(data), offset=offset - lead), np.uint8)
    except (OSError, ValueError):
        return False
    # The pages are claimed first, since touching one on a full tmpfs is a bus error. mmap's own call holds the GIL.
    if ctypes.CDLL(None).madvise(ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(len(pages)), _MADV_POPULATE_WRITE):
        return False
    pages[lead:] = np.frombuffer(data, np.uint8)
    return True

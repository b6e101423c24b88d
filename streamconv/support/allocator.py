"""The C allocator."""

import ctypes
import sys


def return_freed_memory() -> None:
    """Give freed pages back to the system. glibc keeps those between live blocks, and they count as resident."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)

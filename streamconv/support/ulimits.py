"""Living within `ulimit -n` and `ulimit -v`, which a hundred threads and sockets would pass by default."""

import sys
import threading
from contextlib import suppress
from functools import cache

_M_ARENA_MAX, _ARENAS = -8, 2
_STACK = 2 << 20
_starting = threading.Lock()


def soft_limit(name: str) -> int | None:
    """Such as RLIMIT_NOFILE. None if there is none."""
    if sys.platform == "win32":
        return None
    import resource

    limit, _ = resource.getrlimit(getattr(resource, name))
    return None if limit == resource.RLIM_INFINITY else limit


def start_small(thread: threading.Thread) -> None:
    """Start it with little address space, where that is limited. It would take 8 MiB of stack, and 64 of heap."""
    if soft_limit("RLIMIT_AS") is None:
        thread.start()
        return
    _share_heaps()
    with _starting:
        usual = threading.stack_size(_STACK)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)


@cache
def _share_heaps() -> None:
    import ctypes

    with suppress(AttributeError):  # only glibc has this call, and a heap for each thread
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, _ARENAS)

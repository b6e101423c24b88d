"""Survive a mapped file that shrinks, or a disk that fails under it.

Touching such a page raises SIGBUS, which would end the process with no word of why. The handler here maps zeros over
the faulting thread's window, so that the copy ends, and marks the window so that its result is thrown away. The fault
comes from inside a memory copy, where no lock is held, which is what makes it safe to run Python in the handler.
"""

from __future__ import annotations

import ctypes
import mmap
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from msgspec import Struct

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs


class Watch(Struct):
    """Records where a window is mapped, and whether reading it has raised SIGBUS."""

    address: int
    length: int
    faulted: bool = False


_watches: dict[int, Watch] = {}
_lock = threading.Lock()
_users = 0

if sys.platform != "win32":  # Windows refuses to shrink a mapped file
    _libc = ctypes.PyDLL(None)  # its calls keep the GIL, which takes far longer to get back than they take
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    _previous_action = ctypes.create_string_buffer(512)  # a struct sigaction, which we never look into

    def _on_bus_error(_: int) -> None:
        watch = _watches.get(threading.get_ident())
        if watch is None or watch.faulted:
            _restore()  # not ours: the instruction faults again, under whatever handled it before
            return
        watch.faulted = True
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        _libc.mmap(watch.address, watch.length, mmap.PROT_READ, flags, -1, 0)

    _handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(_on_bus_error)

    def _install() -> None:
        _libc.sigaction(signal.SIGBUS, None, _previous_action)
        _libc.signal(signal.SIGBUS, _handler)

    def _restore() -> None:
        _libc.sigaction(signal.SIGBUS, _previous_action, None)


@contextmanager
def _handled() -> Iterator[None]:
    """The handler is the process's, so it is ours only while some thread has a window mapped."""
    global _users
    if sys.platform == "win32":
        yield
        return
    with _lock:
        _users += 1
        if _users == 1:
            _install()
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _restore()


@contextmanager
def watching(window: np.ndarray[Any, Any]) -> Iterator[Watch]:
    """Treat a bus error on this thread as a fault of this mapped window, while the context is entered."""
    watch = _watches[threading.get_ident()] = Watch(window.ctypes.data, len(window))
    try:
        with _handled():
            yield watch
    finally:
        del _watches[threading.get_ident()]

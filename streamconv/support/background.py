"""Background threads for network calls, so that Ctrl-C never has to wait for a socket.

Nothing can interrupt a thread that waits on a socket. So only daemon threads do. Other threads wait for those in short
sleeps, and check between sleeps whether they were told to stop. A hundred such threads would exceed `ulimit -v`, so
under that limit they start with small stacks.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, Generic, TypeVar

NAP = 0.05  # in seconds
_Result = TypeVar("_Result")
_NAME = "streamconv-background"
_M_ARENA_MAX, _ARENAS = -8, 2
_STACK = 2 << 20
_own = threading.local()
_starting = threading.Lock()


class Stopped(Exception):
    """Raised in a thread whose work has been cancelled."""


class Stop:
    """A cancellation flag. A thread calls `heed` to observe it, and any thread sets `given` to cancel."""

    given = False

    def heed(self) -> None:
        _own.stop = self


def raise_if_stopped() -> None:
    """Raise `Stopped` if the current thread's work has been cancelled."""
    if getattr(_own, "stop", Stop).given:
        raise Stopped


def pause(seconds: float) -> None:
    """Sleep, but raise `Stopped` soon after the current thread's work is cancelled."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        raise_if_stopped()
        time.sleep(min(left, NAP))


def is_in_background() -> bool:
    """Return whether the current thread is one of a `Background` pool's."""
    return isinstance(getattr(_own, "stop", None), Task)


def exit_if_busy(status: int) -> None:
    """End the process now if a background thread still runs. An orderly exit would free OpenSSL under it, and crash."""
    if any(thread.name == _NAME for thread in threading.enumerate()):
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)


def after_a_fork(reset: Callable[[], object]) -> None:
    """Call `reset` in each forked child, which has none of its parent's threads and must not share its connections."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


class Task(Stop, Generic[_Result]):
    """A call that runs on a background thread, and its result or error."""

    _result: _Result

    def __init__(self, call: Callable[[], _Result]) -> None:
        self._call: Callable[[], _Result] | None = call
        self._error: BaseException | None = None
        self._unfinished = threading.Lock()  # a twentieth of an Event's size, and thousands may be waiting
        self._unfinished.acquire()

    @property
    def has_ended(self) -> bool:
        return self._call is None

    def result(self) -> _Result:
        """Wait for the call, and return its result or raise its error. Any number of threads may wait."""
        while not self.has_ended:
            raise_if_stopped()
            if self._unfinished.acquire(timeout=NAP):
                self._unfinished.release()
        if self._error:
            raise self._error
        return self._result

    def abandon(self) -> None:
        self.given = True

    def run(self) -> None:
        assert self._call is not None
        self.heed()
        try:
            raise_if_stopped()
            self._result = self._call()
        except BaseException as error:
            self._error = error
        self._call = None
        self._unfinished.release()


class Background:
    """A pool that runs tasks in order on up to `most` daemon threads, which end when the queue is empty."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._reset()
        after_a_fork(self._reset)

    def _reset(self) -> None:
        self._lock, self._threads = threading.Lock(), 0
        self._queue: deque[Task[Any]] = deque()

    def start(self, call: Callable[[], _Result]) -> Task[_Result]:
        task = Task(call)
        with self._lock:
            self._queue.append(task)
            if self._threads < self._most:
                try:
                    _start_small(threading.Thread(target=self._serve, name=_NAME, daemon=True))
                    self._threads += 1
                except RuntimeError:  # a limit on threads or on address space; those that run will get to it
                    if not self._threads:
                        raise
        return task

    def call(self, call: Callable[[], _Result]) -> _Result:
        task = self.start(call)
        try:
            return task.result()
        finally:
            task.abandon()

    def _serve(self) -> None:
        while task := self._next():
            task.run()

    def _next(self) -> Task[Any] | None:
        with self._lock:
            if self._queue:
                return self._queue.popleft()
            self._threads -= 1
            return None


def soft_limit(name: str) -> int | None:
    """Return the process's soft limit of this name, such as RLIMIT_NOFILE, or None if there is none."""
    if sys.platform == "win32":
        return None
    import resource

    limit, _ = resource.getrlimit(getattr(resource, name))
    return None if limit == resource.RLIM_INFINITY else limit


def _start_small(thread: threading.Thread) -> None:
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

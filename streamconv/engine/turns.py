"""Which thread writes a file next."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Turns:
    """The writes to one file that are under way, by their offsets."""

    def __init__(self) -> None:
        self._expected: set[int] = set()
        self._progress = threading.Condition()
        self._queue: set[int] = set()
        self._writing = threading.Lock()

    @property
    def queue_length(self) -> int:
        """The threads that have their `turn` or wait for it."""
        return len(self._queue)

    @contextmanager
    def expecting(self, offset: int) -> Iterator[None]:
        """Entered while the data for `offset` is made and written, so that later writes can wait for it."""
        with self._progress:
            self._expected.add(offset)
        try:
            yield
        finally:
            with self._progress:
                self._expected.remove(offset)
                self._progress.notify_all()

    def wait_for_earlier(self, offset: int) -> None:
        with self._progress:
            self._progress.wait_for(lambda: min(self._expected, default=offset) >= offset)

    @contextmanager
    def turn(self, offset: int) -> Iterator[None]:
        """The kernel lets one thread at a time write a file's cached pages. Here the others sleep; there they spin."""
        self._queue.add(offset)
        try:
            with self._writing:
                yield
        finally:
            self._queue.discard(offset)

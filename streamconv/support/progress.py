"""Report how many bytes are done."""

from collections.abc import Callable

Progress = Callable[[int, int], None]  # called with the bytes done and the bytes in all


class Meter:
    """Counts the bytes that are done, and tells the caller's `progress` function."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self.total, self.progress, self.done = total, progress, 0

    def advance(self, count: int) -> None:
        self.done += count
        if self.progress:
            self.progress(self.done, self.total)

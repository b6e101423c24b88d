"""Bytes done, time taken and memory used."""

import sys
from collections.abc import Callable

Progress = Callable[[int, int], None]  # called with the bytes done and the bytes in all


class Meter:
    def __init__(self, total: int, progress: Progress | None) -> None:
        self.total, self.progress, self.done = total, progress, 0

    def advance(self, count: int) -> None:
        self.done += count
        if self.progress:
            self.progress(self.done, self.total)


_peaks_with_children = [0]


def count_child(childs_peak: int) -> None:
    """A child process that took this much has run while this one waited."""
    _peaks_with_children.append(current_rss() + childs_peak)


def current_rss() -> int:
    if sys.platform == "linux":  # which spares importing psutil
        return _status("VmRSS")
    import psutil

    return int(psutil.Process().memory_info().rss)


def _status(key: str) -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(key)) * 1024


def peak_rss() -> int:
    """Of this process and its children together, since it started."""
    return max(_own_peak_rss(), *_peaks_with_children)


def _own_peak_rss() -> int:
    if sys.platform == "linux":  # where ru_maxrss can be a large parent's
        return _status("VmHWM")
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

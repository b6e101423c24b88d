"""Measure this process: its resident memory (RSS), its peak, and the baseline that it takes with no source."""

import sys
from functools import cache
from importlib import import_module
from typing import NamedTuple

from streamconv.memory import costs
from streamconv.support.text import MiB


class Baseline(NamedTuple):
    """The bytes that Python and its modules take."""

    planning: int  # before numpy and the engine are imported
    running: int  # after


USUAL = Baseline(planning=costs.INTERPRETER, running=costs.INTERPRETER + costs.NUMPY + costs.ENGINE)


class _Measured:
    """What is known of this process. A size is None until it is measured."""

    is_ours = False
    interpreter: int | None = None
    numpy: int | None = None


_measured = _Measured()
_peaks_with_children = [0]


def claim_process() -> None:
    """Make all of this process's memory count against --max-memory. A program that calls the API pays for its own."""
    _measured.is_ours = True


def measure_interpreter() -> None:
    """Record the RSS, if the process is claimed. Call this after the planner's imports, and before a source is read."""
    if _measured.is_ours and _measured.interpreter is None:
        _measured.interpreter = current_rss()


def import_numpy() -> None:
    """Import numpy, and record what that takes. It takes nothing if the calling program has already imported it."""
    if _measured.numpy is None:
        return_freed_memory()  # or the import would seem smaller, by what it reuses
        before = current_rss()
        import_module("numpy")
        _measured.numpy = current_rss() - before


def baseline(*, with_jitter: bool = False) -> Baseline:
    """Return the baseline as far as it is measured, or `with_jitter` the most that another run may measure.

    It is never under the usual one, with which the other costs were fitted, and it moves in whole MiB. So on a usual
    installation the same command always gets the same budget.
    """

    def excess(measured: int | None, usual: int, jitter: int) -> int:
        beyond = 0 if measured is None else measured + (jitter if with_jitter else 0) - usual
        return -(-beyond // MiB) * MiB + costs.HEAVIER_BUILD if beyond > 0 else 0

    interpreter = excess(_measured.interpreter, costs.INTERPRETER, costs.INTERPRETER_JITTER)
    numpy = excess(_measured.numpy, costs.NUMPY, costs.NUMPY_JITTER)
    return Baseline(planning=USUAL.planning + interpreter, running=USUAL.running + interpreter + numpy)


def return_freed_memory() -> None:
    """Give freed pages back to the system. glibc keeps those between live blocks, and they count as resident."""
    if sys.platform == "linux":
        import ctypes

        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)


@cache
def reuse_freed_memory(size: int) -> None:
    """Make the allocator keep this much for reuse, so that short-lived arrays do not fault in fresh pages each time.

    glibc keeps up to twice the largest block that it has unmapped. This one is never touched, so it is never resident.
    """
    import_module("numpy").empty(size, "u1")


def current_rss() -> int:
    """Return the bytes that are resident now."""
    if sys.platform == "linux":  # which spares importing psutil
        return _status("VmRSS")
    import psutil

    return int(psutil.Process().memory_info().rss)


def peak_rss() -> int:
    """Return the most bytes that this process and its children have held together, since it started."""
    return max(_own_peak_rss(), *_peaks_with_children)


def count_child(childs_peak: int) -> None:
    """Record that a child process with this peak has run while this one waited."""
    _peaks_with_children.append(current_rss() + childs_peak)


def _own_peak_rss() -> int:
    if sys.platform == "linux":  # where ru_maxrss can be a large parent's
        return _status("VmHWM")
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _status(key: str) -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(key)) * 1024

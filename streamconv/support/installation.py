"""What importing numpy takes beyond the budget's allowance for it.

That depends on the installation: PyPI's usually takes 12 MiB, and conda's with MKL 25.
"""

import mmap
import sys
from functools import cache
from importlib import import_module

from streamconv.support.progress import current_rss
from streamconv.support.text import MiB

_USUAL = 12 * MiB


@cache
def numpy_excess() -> int:
    """Imports numpy. The excess is 0 if the caller's program already had it, and so pays for it."""
    before = _resident()
    import_module("numpy")
    beyond = _resident() - before - _USUAL
    return 0 if beyond < MiB else (beyond // MiB + 2) * MiB  # such a build's code takes more as it runs, too


def _resident() -> int:
    if sys.platform != "linux":
        return current_rss()
    with open("/proc/self/statm") as pages:  # psutil would itself take 2 MiB
        return int(pages.read().split()[1]) * mmap.PAGESIZE

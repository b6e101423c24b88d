"""What importing numpy takes beyond the budget's allowance for it.

That depends on the installation: PyPI's usually takes 12 MiB, and conda's with MKL 25.
"""

from functools import cache
from importlib import import_module

from streamconv.support.progress import current_rss
from streamconv.support.text import MiB

_USUAL = 12 * MiB


@cache
def numpy_excess() -> int:
    """Imports numpy. The excess is 0 if the caller's program already had it, and so pays for it."""
    before = current_rss()
    import_module("numpy")
    beyond = current_rss() - before - _USUAL
    return 0 if beyond < MiB else (beyond // MiB + 2) * MiB  # such a build's code takes more as it runs, too

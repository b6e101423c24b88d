"""Keep BLAS to the thread that calls it."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def blas_on_one_thread() -> Iterator[None]:
    """Our workers already fill the cores. BLAS's own threads would spin against them, and take four times as long."""
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, user_api="blas"):
        yield

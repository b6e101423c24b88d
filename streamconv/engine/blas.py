"""Keep BLAS to the thread that calls it."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_lock, _limit = threading.Lock(), ExitStack()
_users = 0  # the limit is the whole process's, so the last of them lifts it


@contextmanager
def blas_on_one_thread() -> Iterator[None]:
    """Our workers already fill the cores. BLAS's own threads would spin against them, and take four times as long."""
    from threadpoolctl import threadpool_limits

    global _users
    with _lock:
        if not _users:
            _limit.enter_context(threadpool_limits(1, user_api="blas"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()

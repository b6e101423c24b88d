"""Share the bands of one matrix among threads.

The engine's pool hands over every job and reports it in order. A band takes under a millisecond, so that would cost
more than the band. Here the calling thread works too, and each takes the next job when it is free.
"""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from streamconv.core.plans import Budget
from streamconv.engine.worker import Worker
from streamconv.support.background import Stop

_Job = TypeVar("_Job")


class BandThreadPool:
    """Runs short jobs on the calling thread and on the budget's other workers, each with buffers of its own."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._own, *self._others = (Worker(budget, plain=False) for _ in range(budget.workers))
        self._stop = Stop()
        self._threads = ThreadPoolExecutor(budget.workers, initializer=self._stop.heed)

    def close(self) -> None:
        self._stop.given = True
        self._threads.shutdown()
        for worker in (self._own, *self._others):
            worker.windows.close()

    def run(self, work: Callable[[Worker, _Job], None], jobs: Iterable[_Job]) -> None:
        """Do all of the jobs, in any order."""
        left = deque(jobs)

        def take_jobs(worker: Worker) -> None:
            try:
                while (job := _next(left)) is not None:
                    work(worker, job)
            finally:
                left.clear()  # after an error, so that the others stop too

        helping = [self._threads.submit(take_jobs, worker) for worker in self._others[: len(left) - 1]]
        try:
            take_jobs(self._own)
            wait([future for future in helping if not future.cancel()])
        finally:
            started = [future for future in helping if not future.cancel()]
            self._stop.given = True  # after an error, for those that wait on a server
            wait(started)
            self._stop.given = False
        for future in started:
            future.result()


def _next(jobs: deque[_Job]) -> _Job | None:
    try:
        return jobs.popleft()
    except IndexError:  # asking first would race with the other threads
        return None

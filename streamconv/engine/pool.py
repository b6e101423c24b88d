"""The pool of worker threads. Tiles are made in parallel and reported in order."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from streamconv.core.files import Extent
from streamconv.core.plans import Budget, WeightsFile, inputs_to_spool, matrices_to_spool, spooled_bytes
from streamconv.core.tensors import Recipe, Stored
from streamconv.engine import spool
from streamconv.engine.ledger import Ledger
from streamconv.engine.reads import Reads, tiles_read_ahead
from streamconv.engine.sink import ALIGNMENT, Sink
from streamconv.engine.spans import Span, span_of
from streamconv.engine.tiles import Tile, tiles
from streamconv.engine.worker import Worker
from streamconv.planning.budget import cores
from streamconv.storage.read_ahead import each_read_ahead, read_ahead
from streamconv.support.background import Stop

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_Reads = Callable[[_Job], Iterable[Extent]]
# How far the workers may run ahead of what has been reported. It bounds what a crash can lose.
LOOKAHEAD = 24


class Engine:
    """A pool of workers within a budget. `plain` ones avoid the fast transpose, so that they can check it.

    All that they read is counted in the `ledger`.
    """

    def __init__(
        self, budget: Budget, spool_path: Path | None, *, plain: bool = False, ledger: Ledger | None = None
    ) -> None:
        self.budget, self.spool_path, self.plain = budget, spool_path, plain
        self.ledger = ledger or Ledger()
        self._local = threading.local()
        self._pending: deque[Future[Any]] = deque()
        self._stop = Stop()
        self._in_the_spool: tuple[list[Recipe], list[Stored]] = [], []
        # A worker beyond the cores is there to compute while another writes. Together they would wait for the GIL.
        is_bound_by_cores = budget.needs.computing and not budget.needs.remote
        self._filling = threading.Semaphore(cores() if is_bound_by_cores else budget.workers)
        self._room_for_files = budget.read_ahead // 4
        self._room_for_jobs = budget.read_ahead - self._room_for_files

    def __enter__(self) -> Engine:
        self._executor = ThreadPoolExecutor(self.budget.workers, initializer=self._stop.heed)
        return self

    def __exit__(self, *_: object) -> None:
        with self._executor:
            self.halt()
            self._stop.given = True  # Ctrl-C during `submit` can leave a job running that is not among the pending
        if self.spool_path:
            self.spool_path.unlink(missing_ok=True)

    def halt(self) -> None:
        """Return when no job is running or waiting, so that what they write to can be closed."""
        self._stop.given = True  # for those that wait on a server
        wait([future for future in self._pending if not future.cancel()])
        self._stop.given = False
        self._pending.clear()

    def map(
        self, work: Callable[[Worker, _Job], _Result], jobs: Iterable[_Job], reads: _Reads[_Job] | None = None
    ) -> Iterator[_Result]:
        """Each job's result, in the jobs' order. What a job `reads` of remote files is fetched ahead."""
        for batch in read_ahead(jobs, reads, self._room_for_jobs) if reads and self.budget.read_ahead else [jobs]:
            yield from self._map(work, batch)

    def map_tiles(self, work: Callable[[Worker, Tile], _Result], jobs: Iterable[Tile]) -> Iterator[_Result]:
        for batch in tiles_read_ahead(jobs, self._room_for_jobs) if self.budget.read_ahead else [jobs]:
            yield from self._map(work, batch)

    def each_file(self, files: Iterable[tuple[WeightsFile, _Job]]) -> Iterable[tuple[WeightsFile, _Job]]:
        """The files to write. The remote sources of small ones are fetched ahead, or each would wait for its own."""
        reads, room = Reads(), self._room_for_files

        def of_a_small_one(job: tuple[WeightsFile, _Job]) -> Iterator[Extent]:
            for recipe in job[0].pieces() if job[0].size <= room // 2 else ():
                yield from reads.of(recipe)

        return each_read_ahead(files, of_a_small_one, room) if room else files

    def _map(self, work: Callable[[Worker, _Job], _Result], jobs: Iterable[_Job]) -> Iterator[_Result]:
        for job in jobs:
            self._pending.append(self._executor.submit(self._on_worker, work, job))
            if len(self._pending) >= LOOKAHEAD:
                yield self._next_result()
        while self._pending:
            yield self._next_result()

    def run(
        self, work: Callable[[Worker, _Job], object], jobs: Iterable[_Job], reads: _Reads[_Job] | None = None
    ) -> None:
        _exhaust(self.map(work, jobs, reads))

    def check_members(self, numbers: Iterable[int]) -> None:
        """Read what the ledger lacks of these members, so that each passes or raises."""
        pieces = self.ledger.uncounted(numbers, self.budget.window)
        self.run(lambda worker, piece: worker.windows.read_for_crc(*piece), pieces, lambda piece: [Extent(*piece)])

    def runs(self, recipes: Iterable[Recipe], offset: int, done: int = 0) -> Iterator[tuple[list[Recipe], int]]:
        """Yield runs of tensors that are ready to read, with their offsets. Finish one before taking the next."""

        def own_run(recipe: Recipe) -> str | None:
            return recipe.name if self.spool_path and spooled_bytes(recipe, self.budget) else None

        for spooled, group in groupby(recipes, own_run):
            run = list(group)
            end = offset + sum(recipe.nbytes for recipe in run)
            if end > done:
                if spooled is not None:
                    run = [self._spooled(run[0])]
                yield run, offset
            offset = end

    def write(self, recipes: Iterable[Recipe], sink: Sink, offset: int, done: int = 0) -> Iterator[Span]:
        """Write the tensors end to end from `offset`, skipping what lies before `done`. Yields the spans, in order."""
        for run, start in self.runs(recipes, offset, done):
            yield from self._write(run, sink, start, done)

    def write_apart(self, placed: Iterable[tuple[Recipe, int]], sink: Sink, done: int) -> Iterator[Span]:
        """As `write`, but each tensor at an offset of its own. No span covers two of them, or what lies between."""
        for is_spooled, group in groupby(placed, lambda each: spooled_bytes(each[0], self.budget) > 0):
            if is_spooled:
                for recipe, offset in group:
                    yield from self.write([recipe], sink, offset, done)
            else:
                cut = (tile for recipe, offset in group for tile in tiles([recipe], offset, self.budget.tile))
                yield from self._write_tiles(cut, sink, done)

    def _write(self, recipes: list[Recipe], sink: Sink, offset: int, done: int) -> Iterator[Span]:
        return self._write_tiles(tiles(recipes, offset, self.budget.tile), sink, done)

    def _write_tiles(self, cut: Iterable[Tile], sink: Sink, done: int) -> Iterator[Span]:
        def write_tile(worker: Worker, tile: Tile) -> Span:
            lead = at = tile.offset % ALIGNMENT
            start = max(tile.offset, done)  # an earlier run may have cut its tiles elsewhere
            with sink.order.expecting(start):
                with self._filling:
                    for patch in tile.patches:
                        at += worker.fill(patch, at).nbytes
                data = worker.buffer[lead + start - tile.offset : at].data
                span = span_of(start, data)
                sink.write(start, data)
            return span

        return self.map_tiles(write_tile, (tile for tile in cut if tile.end > done))

    def _spooled(self, recipe: Recipe) -> Recipe:
        """Copy its transposed matrices to the spool, and return the recipe that reads them from there."""
        assert self.spool_path is not None
        bands = list(spool.bands(matrices_to_spool(recipe, self.budget), self.budget.tile))
        inputs = inputs_to_spool(recipe, self.budget)
        if (bands, inputs) != self._in_the_spool:  # one tensor's chunks follow one another, and share its sources
            self._in_the_spool = [], []
            with closing(Sink(self.spool_path, spooled_bytes(recipe, self.budget), cached=True)) as sink:
                try:
                    _exhaust(self._write([*bands, *spool.copies(inputs)], sink, offset=0, done=0))
                finally:
                    self.halt()
            self._in_the_spool = bands, inputs
        recipe = spool.from_spool(recipe, bands, self.spool_path)
        return spool.from_copies(recipe, inputs, self.spool_path, sum(band.nbytes for band in bands))

    def _on_worker(self, work: Callable[[Worker, _Job], _Result], job: _Job) -> _Result:
        if not hasattr(self._local, "worker"):
            self._local.worker = Worker(self.budget, plain=self.plain, ledger=self.ledger)
        return work(self._local.worker, job)

    def _next_result(self) -> Any:
        result = self._pending[0].result()
        self._pending.popleft()
        return result


def _exhaust(results: Iterator[object]) -> None:
    for _ in results:
        pass

"""The pool of worker threads. Tiles are made in parallel, and the calling thread writes them in order.

Threads are enough, because numpy and the system calls release the GIL. More workers than cores would only wait for it.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import chain, cycle, groupby
from pathlib import Path
from typing import Any, TypeVar

from streamconv.core.files import Extent
from streamconv.core.plans import Budget, WeightsFile, inputs_to_spool, matrices_to_spool, spooled_bytes
from streamconv.core.tensors import Array, Recipe, Stored
from streamconv.engine import spool
from streamconv.engine.ledger import Ledger
from streamconv.engine.reads import Reads, tiles_read_ahead
from streamconv.engine.sink import ALIGNMENT, Sink
from streamconv.engine.spans import Span, span_of
from streamconv.engine.tiles import MOST_PATCHES, Tile, tiles
from streamconv.engine.worker import Worker, tile_buffer
from streamconv.memory.projection import TILES_OF_A_WRITER
from streamconv.storage.read_ahead import each_read_ahead, read_ahead
from streamconv.support.background import Stop

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_Reads = Callable[[_Job], Iterable[Extent]]
LOOKAHEAD = 24  # how many jobs the workers may run ahead of what has been reported


class Engine:
    """A pool of workers within a budget. `plain` ones avoid the fast transpose, so that they can check it.

    All that they read is counted in the `ledger`.
    """

    def __init__(
        self, budget: Budget, spool_path: Path | None, *, plain: bool = False, ledger: Ledger | None = None
    ) -> None:
        self.budget, self.spool_path, self.plain = budget, spool_path, plain
        self.ledger = ledger or Ledger()
        self._workers: dict[int, Worker] = {}  # by thread
        self._pending: deque[Future[Any]] = deque()
        self._stop = Stop()
        self._in_the_spool: tuple[list[Recipe], list[Stored]] = [], []
        # Each worker has one of these. While tiles are written they all go round, with the jobs.
        count = budget.workers * (TILES_OF_A_WRITER if budget.needs.writing else 1)
        self._buffers = [tile_buffer(budget) for _ in range(count)]
        self._unclaimed = self._buffers[: budget.workers]
        self._room_for_files = budget.read_ahead // 4
        self._room_for_jobs = budget.read_ahead - self._room_for_files

    def __enter__(self) -> Engine:
        self._executor = ThreadPoolExecutor(self.budget.workers, initializer=self._stop.heed)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.given = True
        # This also waits for a job that is not among the pending, as Ctrl-C during `submit` can leave one.
        self._executor.shutdown(cancel_futures=True)
        self.halt()
        if self.spool_path:
            self.spool_path.unlink(missing_ok=True)

    def halt(self) -> None:
        """Return when no job is running or waiting, and the sources' files are closed."""
        self._stop.given = True  # for those that wait on a server
        wait([future for future in self._pending if not future.cancel()])
        self._stop.given = False
        self._pending.clear()
        for worker in list(self._workers.values()):
            worker.windows.close()

    def map(
        self, work: Callable[[Worker, _Job], _Result], jobs: Iterable[_Job], reads: _Reads[_Job] | None = None
    ) -> Iterator[_Result]:
        """Each job's result, in the jobs' order. What a job `reads` of remote files is fetched ahead."""
        for batch in read_ahead(jobs, reads, self._room_for_jobs) if reads and self.budget.read_ahead else [jobs]:
            yield from self._map(work, batch)

    def map_tiles(self, work: Callable[[Worker, Tile], _Result], jobs: Iterable[Tile]) -> Iterator[_Result]:
        for batch in self._batches(jobs):
            yield from self._map(work, batch)

    def _batches(self, jobs: Iterable[Tile]) -> Iterable[Iterable[Tile]]:
        return tiles_read_ahead(jobs, self._room_for_jobs) if self.budget.read_ahead else [jobs]

    def each_file(self, files: Iterable[tuple[WeightsFile, _Job]]) -> Iterable[tuple[WeightsFile, _Job]]:
        """The files to write. The remote sources of small ones are fetched ahead, or each would wait for its own."""
        reads, room = Reads(), self._room_for_files

        def of_a_small_one(job: tuple[WeightsFile, _Job]) -> Iterator[Extent]:
            for recipe in job[0].pieces() if job[0].size <= room // 2 else ():
                yield from reads.of(recipe)

        return each_read_ahead(files, of_a_small_one, room) if room else files

    def _map(
        self, work: Callable[[Worker, _Job], _Result], jobs: Iterable[_Job], ahead: int = LOOKAHEAD
    ) -> Iterator[_Result]:
        for job in jobs:
            self._pending.append(self._executor.submit(self._on_worker, work, job))
            if len(self._pending) >= ahead:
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
        def make(worker: Worker, job: tuple[list[Tile], Array]) -> list[tuple[Span, memoryview]]:
            (group, buffer), made, at = job, [], 0
            for tile in group:
                at += (tile.offset - at) % ALIGNMENT
                start = max(tile.offset, done)  # an earlier run may have cut its tiles elsewhere
                first = at + start - tile.offset
                for patch in tile.patches:
                    at += worker.fill(patch, at, buffer).nbytes
                made.append((span_of(start, buffer[first:at].data), buffer[first:at].data))
            return made

        for batch in self._batches(tile for tile in cut if tile.end > done):
            jobs = zip(_sharing_buffers(batch, self.budget.tile), cycle(self._buffers))
            # No more jobs are under way than there are buffers, so each is written before it is given out again.
            for span, data in chain.from_iterable(self._map(make, jobs, ahead=len(self._buffers))):
                sink.write(span.start, data)
                yield span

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
        worker = self._workers.get(thread := threading.get_ident())
        if worker is None:
            worker = self._workers[thread] = Worker(
                self.budget, self._unclaimed.pop(), plain=self.plain, ledger=self.ledger
            )
        worker.windows.check_next()
        return work(worker, job)

    def _next_result(self) -> Any:
        result = self._pending[0].result()
        self._pending.popleft()
        return result


def _sharing_buffers(cut: Iterable[Tile], room: int) -> Iterator[list[Tile]]:
    """Group small tiles into one job, since handing a job to a thread costs more than filling such a tile."""
    group: list[Tile] = []
    size = patches = 0
    for tile in cut:
        size, patches = size + tile.end - tile.offset + ALIGNMENT, patches + len(tile.patches)
        if group and (size > room or patches > MOST_PATCHES):
            yield group
            group, size, patches = [], tile.end - tile.offset + ALIGNMENT, len(tile.patches)
        group.append(tile)
    if group:
        yield group


def _exhaust(results: Iterator[object]) -> None:
    for _ in results:
        pass

"""Hide a remote server's latency, by fetching ranges before they are read and by opening many files at once.

A reader says which ranges each of its jobs will read, and then reads as usual. Neighbouring ranges become one request,
and the requests overlap. That is only a hint: a range that was left out is fetched when it is read.

Local files are unaffected, and are opened in turn.
"""

from __future__ import annotations

import mmap
from array import array
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import copy_context
from functools import partial
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from streamconv.core.files import Extent, File, Place
from streamconv.errors import SourceError
from streamconv.memory import costs
from streamconv.storage.remote.ranges import NoSuchFileError, RemoteFile
from streamconv.storage.remote.retries import MOST_REQUESTS
from streamconv.support.background import Background, Stopped, Task, is_in_background, raise_if_stopped
from streamconv.support.text import MiB

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
ByteRange = tuple[int, int]  # the first byte, and the one after the last

_LONGEST_REQUEST = 2 * MiB  # so that a long run comes over several connections
_WIDEST_GAP = 16 << 10  # between two ranges that one request fetches
_MOST_JOBS = 4096  # in a batch
_ROOM_FOR_HEADERS, _ROOM_BESIDE_OTHERS = 8 * MiB, MiB // 2  # before any worker has its buffers
_MOST_FILES = 32  # at once
_PARSING_ROOM = 16 * MiB  # for all of those together, before any worker has its buffers
_openers = Background(_MOST_FILES)


class _Block(NamedTuple):
    offset: int
    data: memoryview
    arrival: Task[None]


class _BatchRanges:
    """The ranges of one file that one batch has fetched, or is fetching."""

    def __init__(self, file: RemoteFile, runs: list[ByteRange], memory: memoryview) -> None:
        self.file, self._runs = file, runs
        self._blocks: list[_Block] = []
        for start, stop in runs:
            for offset in range(start, stop, _LONGEST_REQUEST):
                length = min(_LONGEST_REQUEST, stop - offset)
                data, memory = memory[:length], memory[length:]
                self._blocks.append(_Block(offset, data, file.start_fetching(offset, data)))
        file.caches.append(self)

    def release(self) -> None:
        self.file.caches.remove(self)
        for block in self._blocks:
            block.arrival.abandon()

    def has_arrived(self) -> bool:
        return all(block.arrival.has_ended for block in self._blocks)

    def covers(self, offset: int, length: int) -> bool:
        return covered(self._runs, offset) >= length

    def read_into(self, offset: int, buffer: memoryview) -> int:
        if not covered(self._runs, offset):
            return 0
        block = self._blocks[bisect_right(self._blocks, offset, key=lambda block: block.offset) - 1]
        try:
            block.arrival.result()
        except Stopped:
            raise_if_stopped()
            return 0  # it is another reader's, who has let it go
        held = block.data[offset - block.offset :][: len(buffer)]
        buffer[: len(held)] = held
        return 0 if block.arrival.given else len(held)  # if it was let go meanwhile, its memory may have another use


class _Batch(Generic[_Job]):
    """Consecutive jobs, and those of their remote ranges that fit its room."""

    def __init__(self, room: int) -> None:
        self.jobs: list[_Job] = []
        self.caches: list[_BatchRanges] = []
        self._room, self._spent = room, 0
        self._memory: mmap.mmap | None = None
        self._gap = min(_WIDEST_GAP, room // 32)
        self._wanted: dict[RemoteFile, set[ByteRange]] = {}
        self._ends: dict[RemoteFile, int] = {}  # of the range that was last added

    def take(self, job: _Job, ranges: list[tuple[RemoteFile, ByteRange]]) -> bool:
        """Add the job, unless there is no room for it. An empty batch takes any, with those of its ranges that fit."""
        new, spent, ends = [], self._spent, dict[RemoteFile, int]()
        for file, (start, stop) in dict.fromkeys(ranges):
            if (start, stop) in self._wanted.get(file, ()):
                continue
            gap = start - ends.get(file, self._ends.get(file, start))
            cost = stop - start + max(costs.READ_AHEAD_RANGE, gap if gap <= self._gap else 0)
            if spent + cost <= self._room:
                new.append((file, (start, stop)))
                spent, ends[file] = spent + cost, stop
            elif self._spent:
                return False
        if len(self.jobs) >= _MOST_JOBS:
            return False
        self.jobs.append(job)
        self._spent = spent
        self._ends |= ends
        for file, run in new:
            self._wanted.setdefault(file, set()).add(run)
        return True

    def start(self, idle: list[mmap.mmap]) -> None:
        """`idle` is the memory that earlier batches have left."""
        spare = self._room - sum(stop - start for runs in self._wanted.values() for start, stop in runs)
        runs = merged(self._wanted, self._gap, spare)
        self._wanted.clear()
        sizes = {file: sum(stop - start for start, stop in own) for file, own in runs.items()}
        if sizes:
            # Mapped, so that only what is used of it is resident, and the allocator cannot keep it afterwards.
            self._memory = idle.pop() if idle else mmap.mmap(-1, self._room)
            memory = memoryview(self._memory)
            for file, size in sizes.items():
                self.caches.append(_BatchRanges(file, runs[file], memory[:size]))
                memory = memory[size:]

    def release(self, idle: list[mmap.mmap]) -> None:
        if self._memory and all(cache.has_arrived() for cache in self.caches):  # or a request may yet write to it
            idle.append(self._memory)
        while self.caches:
            self.caches.pop().release()


def merged(wanted: dict[RemoteFile, set[ByteRange]], widest_gap: int, spare: int) -> dict[RemoteFile, list[ByteRange]]:
    """Sort each file's ranges, and join them where they touch, or across small gaps of up to `spare` bytes in all."""
    found = {}
    for file, own in wanted.items():
        runs: list[ByteRange] = []
        for start, stop in sorted(own):
            if runs and start - runs[-1][1] <= min(widest_gap, spare):
                spare -= max(0, start - runs[-1][1])
                runs[-1] = (runs[-1][0], max(stop, runs[-1][1]))
            else:
                runs.append((start, stop))
        if runs:
            found[file] = runs
    return found


def covered(runs: list[ByteRange], offset: int) -> int:
    """Return how many consecutive bytes from `offset` on are inside these merged ranges."""
    at = bisect_right(runs, offset, key=lambda run: run[0])
    return max(0, runs[at - 1][1] - offset) if at else 0


def missing(
    extents: Iterable[Extent], apart_from: list[_BatchRanges] | None = None
) -> Iterator[tuple[RemoteFile, ByteRange]]:
    """Yield the extents that reading would have to request from a server, clipped to their files' sizes."""
    for file, offset, length in extents:
        start, stop = max(offset, 0), min(offset + length, file.size)
        if isinstance(file, RemoteFile) and start < stop and not file.holds(start, stop - start, apart_from or ()):
            yield file, (start, stop)


def read_ahead(jobs: Iterable[_Job], reads: Callable[[_Job], Iterable[Extent]], room: int) -> Iterator[list[_Job]]:
    """Yield the jobs in batches, fetching the ranges that `reads` gives for each job in advance.

    One batch's ranges stay in memory until the next batch is asked for, while that next batch's are being fetched. The
    two together take at most `room` bytes.
    """
    started: deque[_Batch[_Job]] = deque()
    filling, idle = _Batch[_Job](room // 2), list[mmap.mmap]()
    try:
        for job in jobs:
            # What the batch before holds will be gone, unlike what an outer `read_ahead` does.
            lacking = missing(reads(job), apart_from=started[0].caches if started else None)
            ranges = list(islice(lacking, room // costs.READ_AHEAD_RANGE))
            if not filling.take(job, ranges):
                started.append(filling)
                filling.start(idle)
                filling = _Batch(room // 2)
                filling.take(job, ranges)
                if len(started) == 2:
                    yield started[0].jobs
                    started.popleft().release(idle)
        started.append(filling)
        filling.start(idle)
        while started:
            yield started[0].jobs
            started.popleft().release(idle)
    finally:
        for batch in started:
            batch.release(idle)


def each_read_ahead(
    jobs: Iterable[_Job], reads: Callable[[_Job], Iterable[Extent]], room: int | None = None
) -> Generator[_Job]:
    """Yield the jobs of `read_ahead` one at a time. The default `room` suits the reading of headers."""
    if room is None:
        room = _ROOM_BESIDE_OTHERS if is_in_background() else _ROOM_FOR_HEADERS
    for batch in read_ahead(jobs, reads, room):
        yield from batch


@contextmanager
def fetched(*extents: Extent) -> Iterator[None]:
    """Keep a few short ranges in memory inside the block, for a reader that takes them in many small reads."""
    if not any(extent.file.remote for extent in extents):
        yield
        return
    with closing(each_read_ahead([extents], iter)) as batches:
        next(batches)
        yield


class RecordSeries:
    """Short records of one length all over a file, such as a zip's local headers, which are mostly read in order.

    Reading one from a remote file also fetches those that follow, and more of them each time.
    """

    def __init__(self, file: File, length: int, offsets: Iterable[int]) -> None:
        self._file, self._length, self._at_once = file, length, MOST_REQUESTS
        self._offsets = array("q")
        if file.remote:
            self._offsets.extend(sorted(offset for offset in offsets if 0 <= offset <= file.size - length))
        self._records, self._fetched = bytearray(length * len(self._offsets)), bytearray(len(self._offsets))

    def read(self, offset: int) -> bytearray:
        number = bisect_left(self._offsets, offset)
        if offset not in self._offsets[number : number + 1]:
            return self._file.read(offset, self._length)
        if not self._fetched[number]:
            lacking = (each for each in range(number, len(self._offsets)) if not self._fetched[each])
            for each in each_read_ahead(islice(lacking, self._at_once), lambda each: [self._extent(each)]):
                self._file.read_into(self._offsets[each], self._record(each))
                self._fetched[each] = True
            self._at_once *= 4
        return bytearray(self._record(number))

    def _extent(self, number: int) -> Extent:
        return Extent(self._file, self._offsets[number], self._length)

    def _record(self, number: int) -> memoryview:
        return memoryview(self._records)[number * self._length :][: self._length]


def read_each(
    places: Iterable[Place], read: Callable[[Place], _Result], memory: Callable[[_Result], int] | None
) -> Iterator[_Result]:
    """Yield `read(place)` for each place, in order. Remote places are read several at a time.

    `memory` gives the bytes that reading one result took, which limits how many are read at once.
    """
    pending: deque[Task[_Result]] = deque()
    width = 1 if memory else _MOST_FILES  # the first shows what one takes
    largest = 1

    def next_result() -> _Result:
        nonlocal width, largest
        result = pending[0].result()
        pending.popleft()
        if memory:
            largest = max(largest, memory(result))
            width = max(1, min(_MOST_FILES, _PARSING_ROOM // largest))
        return result

    try:
        for place in places:
            if not place.remote or is_in_background():  # where waiting for the other openers could be for ever
                yield read(place)
                continue
            pending.append(_openers.start(partial(copy_context().run, read, place)))
            while len(pending) >= width:
                yield next_result()
        while pending:
            yield next_result()
    finally:
        for task in pending:
            task.abandon()


def open_ahead(places: Iterable[Place]) -> None:
    """Open the remote places that exist, all at once. Each place caches its file, or the fact that it has none."""

    def try_to_open(place: Place) -> None:
        with suppress(NoSuchFileError):
            if place.parent.has(place.name) and not place.is_folder():
                place.open()

    list(read_each((place for place in places if place.remote), try_to_open, memory=None))


def open_in_case(places: Iterable[Place]) -> None:
    """Open places all at once and ignore failures, for files that may turn out not to be needed."""

    def try_to_open(place: Place) -> None:
        with suppress(SourceError):
            place.open()

    if not is_in_background():
        list(read_each(places, try_to_open, memory=None))

"""A temporary copy of remote ranges, for a reader that reads them many times."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BufferedRandom
from itertools import accumulate

from streamconv.core.files import Extent
from streamconv.errors import ResourceError, os_errors
from streamconv.storage.read_ahead import ByteRange, covered, each_read_ahead, merged, missing
from streamconv.storage.remote.ranges import RemoteFile
from streamconv.support.progress import Meter, Progress
from streamconv.support.text import MiB

_WIDEST_GAP = 1024  # enough for what a zip has between its members
_PIECE = MiB // 2
_SHARE_OF_THE_DISK = 0.8  # of what is free


class _CopiedRanges:
    """One file's ranges, which are stored end to end in the copy."""

    def __init__(self, runs: list[ByteRange], copy: BufferedRandom, start: int, lock: threading.Lock) -> None:
        self._runs, self._copy, self._lock = runs, copy, lock
        self._positions = list(accumulate((stop - first for first, stop in runs), initial=start))

    def covers(self, offset: int, length: int) -> bool:
        return covered(self._runs, offset) >= length

    def read_into(self, offset: int, buffer: memoryview) -> int:
        length = min(len(buffer), covered(self._runs, offset))
        if not length:
            return 0
        number = bisect_right(self._runs, offset, key=lambda run: run[0]) - 1
        with self._lock:
            self._copy.seek(self._positions[number] + offset - self._runs[number][0])
            return self._copy.readinto(buffer[:length])


class LocalCopy:
    """A temporary copy of the remote ones among `extents`. `fits` says whether the disk has room for its `size`."""

    def __init__(self, extents: Iterable[Extent]) -> None:
        wanted: dict[RemoteFile, set[ByteRange]] = {}
        for file, run in missing(extents):
            wanted.setdefault(file, set()).add(run)
        self._runs = merged(wanted, _WIDEST_GAP, spare=sum(file.size for file in wanted))
        self.size = sum(stop - start for runs in self._runs.values() for start, stop in runs)
        self.fits = not self.size or self.size <= _SHARE_OF_THE_DISK * _free_on_disk()

    @contextmanager
    def made(self, room: int, progress: Progress | None) -> Iterator[None]:
        """Fetch the copy if it fits, within `room` bytes of memory. Inside the block, the files read from it."""
        if not self.size or not self.fits:
            yield
            return
        held: dict[RemoteFile, _CopiedRanges] = {}
        lock, meter = threading.Lock(), Meter(self.size, progress)
        with tempfile.TemporaryFile() as copy:
            with os_errors(
                ResourceError, "the temporary folder", "Set TMPDIR to a writable folder that has enough free space."
            ):
                for piece in each_read_ahead(self._pieces(), lambda piece: [piece], room):
                    meter.advance(copy.write(piece.file.read(piece.offset, piece.length)))
                copy.flush()
            start = 0
            for file, runs in self._runs.items():
                held[file] = _CopiedRanges(runs, copy, start, lock)
                file.caches.append(held[file])
                start += sum(stop - first for first, stop in runs)
            try:
                yield
            finally:
                for file, cache in held.items():
                    file.caches.remove(cache)

    def _pieces(self) -> Iterator[Extent]:
        for file, runs in self._runs.items():
            for start, stop in runs:
                for offset in range(start, stop, _PIECE):
                    yield Extent(file, offset, min(_PIECE, stop - offset))


def _free_on_disk() -> int:
    """In the temporary folder. Nothing, if that is kept in memory."""
    import psutil

    try:
        folder = os.path.join(os.path.realpath(tempfile.gettempdir()), "")
        partitions = psutil.disk_partitions(all=True)
        mounts = [each for each in partitions if folder.startswith(os.path.join(each.mountpoint, ""))]
        innermost = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
        return 0 if innermost and innermost.fstype in ("tmpfs", "ramfs") else shutil.disk_usage(folder).free
    except OSError:
        return 0

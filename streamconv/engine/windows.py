"""Bounded windows onto a source file. Mapped pages count as resident, so each map is small and short-lived."""

import io
import mmap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from streamconv.core.files import File
from streamconv.core.plans import Budget
from streamconv.core.tensors import Array
from streamconv.core.views import Shape
from streamconv.engine import bus_errors
from streamconv.engine.ledger import Ledger
from streamconv.engine.tiles import even_cuts
from streamconv.errors import SourceError
from streamconv.storage.local import LocalFile

_MOST_OPEN = 6  # for each worker
Cut = tuple[slice, ...]


class Windows:
    """Reads source files for one thread, a bounded window at a time, and reports the bytes to the ledger."""

    def __init__(self, budget: Budget, ledger: Ledger) -> None:
        self.size, self.mapping, self._ledger = budget.window, budget.mmap, ledger
        self._streams: dict[File, io.FileIO] = {}
        self._opened = ExitStack()

    @cached_property
    def _buffer(self) -> Array:
        return np.empty(self.size, np.uint8)

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        """A few local files stay open until `close`, since an op reads each of its inputs once for every band."""
        if isinstance(file, LocalFile) and (file in self._streams or len(self._streams) < _MOST_OPEN):
            if file not in self._streams:
                self._streams[file] = self._opened.enter_context(file.opened())
            file.read_from(self._streams[file], offset, buffer)
        else:
            file.read_into(offset, buffer)
        self._ledger.count(file, offset, buffer)

    def close(self) -> None:
        self._streams.clear()
        self._opened.close()

    def read_for_crc(self, file: File, offset: int, length: int) -> None:
        """Read at most a window's worth of bytes, for the ledger alone."""
        with closing(self), self._descriptor(file) as descriptor, self._window(file, descriptor, offset, length):
            pass

    def visit(
        self,
        file: File,
        offset: int,
        shape: Shape,
        strides: Shape,
        dtype: np.dtype[Any],
        use: Callable[[Cut, Array], None],
    ) -> None:
        """Call `use` with each cut of a strided array in the file, whose values are gone when it returns."""
        strides = tuple(stride * dtype.itemsize for stride in strides)
        everything = tuple(slice(0, size) for size in shape)
        with self._descriptor(file) as descriptor:
            for cut, start, length in _cuts(everything, strides, dtype.itemsize, self.size):
                sizes = tuple(part.stop - part.start for part in cut)
                with self._window(file, descriptor, offset + start, length) as window:
                    use(cut, np.ndarray(sizes, dtype, buffer=window, strides=strides))
                del window  # which unmaps it, before the next is mapped

    @contextmanager
    def _window(self, file: File, descriptor: int | None, offset: int, length: int) -> Iterator[Array]:
        """These bytes of the file: mapped where that is possible, and otherwise read."""
        mapped = self._map(descriptor, offset, length)
        if mapped is None:
            self.read_into(file, offset, self._buffer[:length].data)
            yield self._buffer[:length]
            return
        with bus_errors.watching(mapped) as watch:
            try:
                self._ledger.count(file, offset, mapped[-length:].data)
                yield mapped[-length:]
            finally:  # a fault is also the cause of any error that its zeros have led to
                if watch.faulted:
                    file.check_unchanged()
                    raise SourceError(file, f"the disk failed near byte {offset:,}", "Check the disk, then run again.")

    @contextmanager
    def _descriptor(self, file: File) -> Iterator[int | None]:
        if self.mapping and isinstance(file, LocalFile):
            with file.opened() as stream:
                yield stream.fileno()
        else:
            yield None

    def _map(self, descriptor: int | None, offset: int, length: int) -> Array | None:
        """A map that ends with these bytes, and starts at the page boundary before them."""
        if descriptor is None or not self.mapping:
            return None
        lead = offset % mmap.ALLOCATIONGRANULARITY
        try:
            pages = mmap.mmap(descriptor, lead + length, access=mmap.ACCESS_READ, offset=offset - lead)
        except (OSError, ValueError):  # the file system cannot map, or the file shrank; a plain read says which
            self.mapping = False
            return None
        return np.frombuffer(pages, np.uint8)


def _cuts(cut: Cut, strides: Shape, element: int, limit: int) -> Iterator[tuple[Cut, int, int]]:
    """Pieces of a cut that each span at most `limit` bytes, with the offset and the length of that span."""
    sizes = [part.stop - part.start for part in cut]
    span = element + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if span <= limit:
        yield cut, sum(part.start * stride for part, stride in zip(cut, strides, strict=True)), span
        return
    divisible = [axis for axis, size in enumerate(sizes) if size > 1]
    axis = max(divisible, key=lambda axis: strides[axis])
    inner = span - (sizes[axis] - 1) * strides[axis]
    for part in even_cuts(sizes[axis], max(1, (limit - inner) // strides[axis] + 1)):  # each axis is cut only once
        yield from _cuts((*cut[:axis], part, *cut[axis + 1 :]), strides, element, limit)

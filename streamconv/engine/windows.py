"""Bounded windows onto a source file. Mapped pages count as resident, so each map is small and short-lived."""

import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property, partial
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

_MOST_OPEN = 1024  # files, for all workers together. They also take at most a quarter of what the process may open
_WORTH_MAPPING = 1 / 16  # of a window. Reading fewer bytes is quicker than mapping them
Cut = tuple[slice, ...]


class Windows:
    """Reads source files for one thread, a bounded window at a time, and reports the bytes to the ledger."""

    def __init__(self, budget: Budget, ledger: Ledger) -> None:
        self.size, self.mapping, self._ledger = budget.window, budget.mmap, ledger
        allowed = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1  # which means that there is no limit
        self._most_open = max(1, (min(_MOST_OPEN, allowed // 4) if allowed > 0 else _MOST_OPEN) // budget.workers)
        self._descriptors: dict[LocalFile, int] = {}
        self._is_check_due = False
        weakref.finalize(self, _close_all, self._descriptors)

    @cached_property
    def _buffer(self) -> Array:
        return np.empty(self.size, np.uint8)

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        """Fill the buffer from the file."""
        if isinstance(file, LocalFile):
            file.read_from(self._descriptor(file), offset, buffer)
        else:
            file.read_into(offset, buffer)
        self._ledger.count(file, offset, buffer)

    def check_next(self) -> None:
        """Confirm that the next file to be read has not changed. A file is otherwise checked only as it is opened."""
        self._is_check_due = True

    def close(self) -> None:
        """Close the files, which stay open until then. A later read opens them again."""
        _close_all(self._descriptors)

    def read_for_crc(self, file: File, offset: int, length: int) -> None:
        """Read at most a window's worth of bytes, for the ledger alone."""
        self._with_window(file, offset, length, lambda _: None)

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

        def use_cut(cut: Cut, window: Array) -> None:
            use(cut, np.ndarray([part.stop - part.start for part in cut], dtype, window, strides=strides))

        for cut, start, length in _cuts(everything, strides, dtype.itemsize, self.size):
            self._with_window(file, offset + start, length, partial(use_cut, cut))

    def _with_window(self, file: File, offset: int, length: int, use: Callable[[Array], None]) -> None:
        """Call `use` with these bytes of the file: mapped if they are many and that is possible, and otherwise read."""
        mapped = self._map(file, offset, length) if self.mapping and length >= _WORTH_MAPPING * self.size else None
        if mapped is None:
            self.read_into(file, offset, self._buffer[:length].data)
            use(self._buffer[:length])
            return
        with bus_errors.watching(mapped) as watch:
            try:
                self._ledger.count(file, offset, mapped[-length:].data)
                use(mapped[-length:])
            finally:  # a fault is also the cause of any error that its zeros have led to
                if watch.faulted:
                    file.check_unchanged()
                    advice = "Check the disk, and run the command again."
                    raise SourceError(file, f"the disk reported a read error near byte {offset:,}", advice)

    def _map(self, file: File, offset: int, length: int) -> Array | None:
        """A map that ends with these bytes, and starts at the page boundary before them."""
        if not isinstance(file, LocalFile):
            return None
        descriptor, lead = self._descriptor(file), offset % mmap.ALLOCATIONGRANULARITY
        try:
            pages = mmap.mmap(descriptor, lead + length, access=mmap.ACCESS_READ, offset=offset - lead)
        except (OSError, ValueError):  # the file system cannot map, or the file shrank; a plain read says which
            self.mapping = False
            return None
        return np.frombuffer(pages, np.uint8)

    def _descriptor(self, file: LocalFile) -> int:
        descriptor = self._descriptors.get(file)
        if descriptor is None:
            if len(self._descriptors) >= self._most_open:
                os.close(self._descriptors.popitem()[1])  # the newest, since the oldest rank is the next to be read
            descriptor = self._descriptors[file] = file.open_descriptor()
        elif self._is_check_due:
            file.check_unchanged()
        self._is_check_due = False
        return descriptor


def _close_all(descriptors: dict[LocalFile, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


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

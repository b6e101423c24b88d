"""Bounded windows onto a source file. Mapped pages count as resident, so each map is small and short-lived."""

import mmap
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from streamconv.engine import bus_errors
from streamconv.errors import SourceError
from streamconv.files import File, LocalFile
from streamconv.plans import Budget

Array = np.ndarray[Any, Any]


class Windows:
    """One thread's view of the sources."""

    def __init__(self, budget: Budget) -> None:
        self.size, self.mapping = budget.window, budget.mmap

    @cached_property
    def _buffer(self) -> Array:
        return np.empty(self.size, np.uint8)

    def maps(self, file: File) -> bool:
        return self.mapping and not file.remote

    def visit(self, file: File, offset: int, length: int, use: Callable[[Array], None]) -> None:
        """Call `use` with these bytes, which are gone when it returns."""
        mapped = self._map(file, offset, length) if self.maps(file) else None
        if mapped is None:
            file.read_into(offset, self._buffer[:length].data)
            use(self._buffer[:length])
            return
        with bus_errors.watching(mapped.ctypes.data, len(mapped)) as window:
            use(mapped[len(mapped) - length :])
        if window.faulted:
            file.check_unchanged()
            raise SourceError(
                file, f"the disk failed to give the bytes near {offset:,}", "Check the disk, then run again."
            )

    def _map(self, file: File, offset: int, length: int) -> Array | None:
        assert isinstance(file, LocalFile)
        lead = offset % mmap.ALLOCATIONGRANULARITY
        with file.opened() as stream:
            try:
                mapping = mmap.mmap(stream.fileno(), lead + length, access=mmap.ACCESS_READ, offset=offset - lead)
            except (OSError, ValueError):  # the file system cannot map, or the file shrank; a plain read says which
                self.mapping = False
                return None
        return np.frombuffer(mapping, np.uint8)

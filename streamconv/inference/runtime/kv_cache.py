"""What a pass leaves for the next one: keys and values, and the states of recurrent layers."""

import tempfile
from collections.abc import Hashable
from contextlib import AbstractContextManager

import numpy as np

from streamconv.core.tensors import Array
from streamconv.errors import ResourceError, os_errors


class KvCache:
    """Float32 arrays for up to `capacity` tokens. They grow with the layers, so they are in a temporary file."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._offsets: dict[Hashable, int] = {}
        self._end = 0
        with _disk_errors():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def extended(self, key: Hashable, entries: Array, start: int, first: int = 0) -> Array:
        """Store an entry for each token from `start`, and return those of all tokens from `first`."""
        size = entries[0].nbytes
        offset = self._offset(key, self.capacity * size)
        joined = np.empty((start - first + len(entries), *entries.shape[1:]), np.float32)
        joined[start - first :] = entries
        self._read(offset + first * size, joined[: start - first])
        self._write(offset + start * size, joined[start - first :])
        return joined

    def restore(self, key: Hashable, state: Array) -> None:
        """Overwrite a state with the one that was saved under this key, if there is one."""
        if key in self._offsets:
            self._read(self._offsets[key], state)

    def save(self, key: Hashable, state: Array) -> None:
        """Store a state, whose size does not depend on the number of tokens."""
        self._write(self._offset(key, state.nbytes), state)

    def close(self) -> None:
        with _disk_errors():
            self._file.close()

    def _offset(self, key: Hashable, size: int) -> int:
        if key not in self._offsets:
            self._offsets[key] = self._end
            self._end += size
        return self._offsets[key]

    def _read(self, offset: int, out: Array) -> None:
        with _disk_errors():
            self._file.seek(offset)
            self._file.readinto(out.data)

    def _write(self, offset: int, values: Array) -> None:
        with _disk_errors():
            self._file.seek(offset)
            self._file.write(values.data)
            self._file.flush()


def _disk_errors() -> AbstractContextManager[None]:
    return os_errors(ResourceError, "the temporary folder", "Free some space there, or set TMPDIR to another folder.")

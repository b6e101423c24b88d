"""Causal attention, and the keys and values of earlier passes."""

import tempfile
from contextlib import AbstractContextManager

import numpy as np

from streamconv.core.tensors import Array
from streamconv.engine.tiles import even_cuts
from streamconv.errors import ResourceError, os_errors

_SCORES = 1 << 17  # the most that are held at once


class Past:
    """The keys and values of up to `capacity` tokens. They grow with the layers, so they lie in a temporary file."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        with _disk_errors():
            self.file = tempfile.TemporaryFile()  # noqa: SIM115

    def extended(self, slot: int, start: int, entries: Array) -> Array:
        """Store one head's entries for the tokens from `start`, and return those of all tokens."""
        size = entries[0].nbytes
        with _disk_errors():
            self.file.seek(slot * self.capacity * size)
            earlier = np.frombuffer(self.file.read(start * size), np.float32)
            self.file.write(entries.data)
            self.file.flush()
        return np.concatenate([earlier.reshape(start, *entries.shape[1:]), entries])

    def close(self) -> None:
        with _disk_errors():
            self.file.close()


def _disk_errors() -> AbstractContextManager[None]:
    return os_errors(ResourceError, "the temporary folder", "Free some space there, or set TMPDIR to another folder.")


def attend(
    queries: Array, keys: Array, values: Array, *, layer: int, start: int, past: Past | None, window: int | None
) -> None:
    """Replace the queries, which are already scaled, with what they attend to. All are (token, head, feature)."""
    tokens, key_heads, _ = keys.shape
    group = queries.shape[1] // key_heads
    for head in range(key_heads):
        entries = np.stack([keys[:, head], values[:, head]], axis=1)
        if past:
            entries = past.extended(layer * key_heads + head, start, entries)
        for cut in even_cuts(tokens, max(1, _SCORES // (group * len(entries)))):
            own = queries[cut, head * group : (head + 1) * group]
            own[...] = _weighted_values(own, entries, start + cut.start, window)


def _weighted_values(queries: Array, entries: Array, position: int, window: int | None) -> Array:
    """For the heads that share one head of keys. The first query is at `position`."""
    tokens, heads, size = queries.shape
    first, stop = max(0, position - window + 1) if window else 0, position + tokens
    keys, values = entries[first:stop, 0], entries[first:stop, 1]
    scores = (queries.reshape(-1, size) @ keys.T).reshape(tokens, heads, -1)
    ages = np.arange(position, stop)[:, None, None] - np.arange(first, stop)
    np.copyto(scores, -np.inf, where=(ages < 0) | (ages >= (window or stop)))
    scores -= scores.max(axis=2, keepdims=True)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=2, keepdims=True)
    return np.asarray(scores.reshape(tokens * heads, -1) @ values).reshape(queries.shape)

"""Fill a box of an output tensor from its sources."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from streamconv.dtypes import F32
from streamconv.engine.casts import Overflow, bits
from streamconv.engine.sink import ALIGNMENT
from streamconv.engine.tiles import Patch
from streamconv.engine.transfer import Transfer
from streamconv.engine.windows import Array, Windows
from streamconv.errors import DataError
from streamconv.plans import Budget
from streamconv.tensors import BlockScales, Chunk, Part, as_stored
from streamconv.views import Pair, Shape, View, box_shape, clip, row_major


class _Move(NamedTuple):
    """One window's worth of copying."""

    patch: Patch
    out: Array
    part: Part
    chunk: Chunk
    pair: Pair

    def target(self, view: View) -> Array:
        at, strides = view.within([start for start, _ in self.patch.box], row_major(self.patch.shape))
        return _strided(self.out, at, view.shape, strides)


class Worker:
    """One thread's buffers, which it reuses for every tile."""

    def __init__(self, budget: Budget, *, plain: bool) -> None:
        self.windows, self.transfer = Windows(budget), Transfer(plain=plain)
        memory = np.empty(budget.tile + 2 * ALIGNMENT, np.uint8)
        self.buffer: Array = memory[-memory.ctypes.data % ALIGNMENT :]

    def fill(self, patch: Patch, at: int = 0) -> Array:
        """The patch's elements, as unsigned integers at byte `at` of the buffer."""
        out = self.buffer[at : at + patch.nbytes].view(bits(patch.recipe.dtype))
        self._fill(patch, out)
        return out

    def _fill(self, patch: Patch, out: Array) -> None:
        if patch.recipe.zeros:
            out.fill(0)
        for part in patch.recipe.parts:
            for swapped in clip(part.pair.swapped(), patch.box):
                for chunk in part.tensor.chunks:
                    for pair in clip(swapped.swapped(), chunk.box):
                        for piece in _windowed(pair, chunk, self.windows.size // part.tensor.dtype.size):
                            self._move(_Move(patch, out, part, chunk, piece))

    def _move(self, move: _Move) -> None:
        tensor, chunk, pair = move.part.tensor, move.chunk, move.pair
        first, strides = pair.source.within(chunk.origin, chunk.strides)
        offset, length = chunk.offset + first * tensor.dtype.size, _span(pair.source.shape, strides) * tensor.dtype.size
        if tensor.dtype == move.patch.recipe.dtype and not self.windows.maps(chunk.file):
            target = move.target(pair.target)
            if target.flags.c_contiguous and _is_row_major(pair.source.shape, strides):
                chunk.file.read_into(offset, target.data.cast("B"))
                return
        pieces = list(self._scaled(pair, tensor.scales)) if tensor.scales else [(pair, None)]
        self.windows.visit(chunk.file, offset, length, partial(self._copy, move, pieces, first))

    def _copy(self, move: _Move, pieces: Sequence[tuple[Pair, Array | None]], first: int, window: Array) -> None:
        source, target = move.part.tensor.dtype, move.patch.recipe.dtype
        for pair, scales in pieces:
            at, strides = pair.source.within(move.chunk.origin, move.chunk.strides)
            values = _strided(window.view(bits(source)), at - first, pair.source.shape, strides)
            try:
                self.transfer(move.target(pair.target), target, values, source, scales)
            except Overflow as overflow:
                cause = f"{move.part.name} holds {overflow.args[0]:.6g}, which would become infinite in {target.name}"
                raise DataError(move.chunk.file, cause, "Choose a wider --dtype, or keep the source's.") from None

    def _scaled(self, pair: Pair, scales: BlockScales) -> Iterator[tuple[Pair, Array | None]]:
        """The pair cut between rows of blocks, each piece with its elements' scales."""
        (height, width), (rows, columns) = scales.block, pair.source.box
        box = tuple(
            (start // side, (stop - 1) // side + 1)
            for (start, stop), side in zip((rows, columns), scales.block, strict=True)
        )
        grid = np.empty(box_shape(box), np.float32)
        self._fill(Patch(replace(as_stored("scales", scales.tensor), dtype=F32), box), grid.view(np.uint32).ravel())
        for row, factors in enumerate(grid, box[0][0]):
            for piece in clip(pair, ((row * height, (row + 1) * height), columns)):
                yield piece, np.broadcast_to(factors[_columns(piece.source) // width - box[1][0]], piece.source.shape)


def _strided(elements: Array, at: int, shape: Shape, strides: Shape) -> Array:
    """numpy checks these against the buffer's bounds. A scalar gets one axis, so that it can be indexed."""
    size = elements.itemsize
    return np.ndarray(shape or (1,), elements.dtype, elements, at * size, tuple(s * size for s in strides) or None)


def _span(shape: Shape, strides: Shape) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _is_row_major(shape: Shape, strides: Shape) -> bool:
    return all(size == 1 or ours == dense for size, ours, dense in zip(shape, strides, row_major(shape), strict=True))


def _windowed(pair: Pair, chunk: Chunk, limit: int) -> Iterator[Pair]:
    """Pieces whose sources each span at most `limit` elements of the file."""
    shape, (_, strides) = pair.source.shape, pair.source.within(chunk.origin, chunk.strides)
    span = _span(shape, strides)
    if span <= limit:
        yield pair
        return
    axis = max(range(len(shape)), key=lambda axis: strides[axis] * (shape[axis] > 1))
    inner = span - (shape[axis] - 1) * strides[axis]
    most = max(1, (limit - inner) // strides[axis] + 1)
    step = -(-shape[axis] // -(-shape[axis] // most))
    for start in range(0, shape[axis], step):
        yield from _windowed(pair.slice(axis, start, min(start + step, shape[axis])), chunk, limit)


def _columns(view: View) -> Array:
    """Each element's column in its matrix, in a shape that broadcasts to the view's."""
    columns = np.full((1,) * len(view.axes), view.start[1])
    for n, (base, step, size) in enumerate(view.axes):
        if base == 1:
            columns = columns + step * np.arange(size).reshape([-1 if m == n else 1 for m in range(len(view.axes))])
    return columns

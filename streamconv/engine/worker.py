"""Fill a box of an output tensor from its sources."""

import numpy as np
from msgspec.structs import replace

from streamconv.core.dtypes import F32, DType
from streamconv.core.plans import Budget
from streamconv.core.tensors import BlockScales, Chunk, Tensor, as_stored
from streamconv.core.views import Pair, Shape, View, box_shape, clip, row_major, whole
from streamconv.engine.casts import Overflow, bits
from streamconv.engine.scales import Grid, blocks_of
from streamconv.engine.sink import ALIGNMENT
from streamconv.engine.tiles import Patch, slices
from streamconv.engine.transfer import Transfer
from streamconv.engine.windows import Array, Cut, Windows
from streamconv.errors import DataError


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
        dtype, origin, strides = patch.recipe.dtype, [start for start, _ in patch.box], row_major(patch.shape)
        if patch.recipe.zeros:
            out.fill(0)
        for part in patch.recipe.parts:
            for swapped in clip(part.pair.swapped(), patch.box):
                for chunk in part.tensor.chunks:
                    for pair in clip(swapped.swapped(), chunk.box):
                        target = _strided(out, pair.target.shape, *pair.target.within(origin, strides))
                        try:
                            self._read(target, dtype, part.tensor, chunk, pair.source)
                        except Overflow as overflow:
                            cause = f"{part.name} holds {overflow}, which would become infinite in {dtype.name}"
                            raise DataError(
                                chunk.file, cause, "Choose a wider --dtype, or keep the source's."
                            ) from None

    def _read(self, out: Array, dtype: DType, tensor: Tensor, chunk: Chunk, view: View) -> None:
        first, strides = view.within(chunk.origin, chunk.strides)
        offset, strides = chunk.offset + first * tensor.dtype.size, strides or (1,)
        consecutive = out.flags.c_contiguous and _is_row_major(out.shape, strides)
        if consecutive and tensor.dtype == dtype and not self.windows.maps(chunk.file):
            chunk.file.read_into(offset, out.data.cast("B"))
            return
        grid = self._grid(tensor.scales, view) if tensor.scales else None

        def copy(cut: Cut, values: Array) -> None:
            if grid is None:
                self.transfer(out[cut], dtype, values, tensor.dtype)
                return
            window = view
            for axis, part in enumerate(cut):
                window = window.slice(axis, part.start, part.stop)
            for piece, scaling in grid.pieces(
                Pair(whole(values.shape), window), tensor.dtype, dtype, self.transfer.caster
            ):
                at = slices(piece.target.box)
                self.transfer(out[cut][at], dtype, values[at], tensor.dtype, scaling)

        self.windows.visit(chunk.file, offset, out.shape, strides, bits(tensor.dtype), copy)

    def _grid(self, scales: BlockScales, view: View) -> Grid:
        box = blocks_of(view, scales.block)
        factors = np.empty(box_shape(box), np.float32)
        self._fill(
            Patch(replace(as_stored("its scales", scales.tensor), dtype=F32), box), factors.view(np.uint32).ravel()
        )
        return Grid(factors, box, scales.block)


def _strided(elements: Array, shape: Shape, at: int, strides: Shape) -> Array:
    """numpy checks these against the buffer's bounds. A scalar gets one axis, so that it can be cut."""
    size = elements.itemsize
    return np.ndarray(shape or (1,), elements.dtype, elements, at * size, tuple(s * size for s in strides) or None)


def _is_row_major(shape: Shape, strides: Shape) -> bool:
    return all(size == 1 or ours == dense for size, ours, dense in zip(shape, strides, row_major(shape), strict=True))

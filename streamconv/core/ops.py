"""Arithmetic on tensors, a box at a time. numpy is imported only by `fill`, since planning does without it."""

from __future__ import annotations

from typing import overload

from msgspec.structs import replace

from streamconv.core.dtypes import F32, DType
from streamconv.core.tensors import Array, Computed, Floats, Need, Op, Stored, Tensor
from streamconv.core.views import Box, Shape


@overload
def transposed(matrix: Stored) -> Stored: ...
@overload
def transposed(matrix: Computed) -> Computed: ...
def transposed(matrix: Tensor) -> Tensor:
    """A stored matrix needs no op for this: its strides are swapped."""
    if isinstance(matrix, Computed):
        return Computed(matrix.shape[::-1], Transpose(matrix), matrix.dtype)
    chunks = (replace(c, shape=c.shape[::-1], strides=c.strides[::-1], origin=c.origin[::-1]) for c in matrix.chunks)
    return Stored(matrix.dtype, matrix.shape[::-1], tuple(chunks))


class Transpose(Op, frozen=True):
    matrix: Tensor

    verb = "transpose"

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        return [Need(self.matrix, box[::-1], dtype)]

    def fill(self, out: Array, box: Box, inputs: list[Array], floats: Floats) -> None:
        out[...] = inputs[0].T


class Cast(Op, frozen=True):
    """A tensor that is stored in another dtype than its model's, as ZeRO-3's weights are."""

    tensor: Tensor

    verb = "cast"

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        return [Need(self.tensor, box, dtype)]

    def fill(self, out: Array, box: Box, inputs: list[Array], floats: Floats) -> None:
        out[...] = inputs[0]


class Slice(Op, frozen=True):
    """`tensor[index]`, where the index is into its first axes."""

    tensor: Tensor
    index: Shape

    verb = "slice"

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        return [Need(self.tensor, (*((at, at + 1) for at in self.index), *box), dtype)]

    def fill(self, out: Array, box: Box, inputs: list[Array], floats: Floats) -> None:
        out[...] = inputs[0].reshape(out.shape)


class BlockScaled(Op, frozen=True):
    """A matrix of 8-bit floats, each times the scale of its block."""

    codes: Tensor
    scales: Tensor
    block: tuple[int, int]

    verb = "dequantize"

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        return [Need(self.codes, box, self.codes.dtype), Need(self.scales, self._blocks(box), F32)]

    def fill(self, out: Array, box: Box, inputs: list[Array], floats: Floats) -> None:
        """A block has only 256 possible values, so it gets a table of their results, and each code is looked up."""
        import numpy as np

        codes, scales = inputs[0], inputs[1].view(np.float32)
        (top, _), (left, right) = box
        (first_row, _), (first_column, _) = self._blocks(box)
        height, width = self.block
        table_starts = (np.arange(left, right) // width - first_column) * 256
        for row, factors in enumerate(scales, first_row):
            rows = slice(max(0, row * height - top), (row + 1) * height - top)
            tables = floats.rounded(np.outer(factors, floats.every_value(self.codes.dtype)).ravel())
            floats.look_up(out[rows], tables, codes[rows], table_starts)

    def _blocks(self, box: Box) -> Box:
        sides = zip(box, self.block, strict=True)
        return tuple((start // side, (stop - 1) // side + 1) for (start, stop), side in sides)

"""The ops that quantize a matrix to FP8: one makes a scale for each block, and the other the codes.

A block is some rows by some columns. Quantizing by channel makes each whole row a block.
"""

from __future__ import annotations

from msgspec.structs import replace

from streamconv.core.dtypes import F8_E4M3, F16, F32, DType
from streamconv.core.ops.dequantize import Coding, Dequantize
from streamconv.core.tensors import Array, Computed, Need, Op, OpContext, Recipe, Tensor, UnusableValues, copy_of
from streamconv.core.views import Box, Shape, covering_blocks
from streamconv.memory import costs

LARGEST_CODE = 448


class Fp8Scales(Op, frozen=True):
    """Each block's largest magnitude over the largest code, rounded to `dtype`. No scale is zero."""

    values: Recipe
    block: Shape  # the last block on an axis may be partial
    dtype: DType

    verb = "scale"

    def fixed_dtype(self) -> DType:
        return self.dtype

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        axes = zip(box, self.block, self.values.shape, strict=True)
        covered = tuple((start * side, min(stop * side, size)) for (start, stop), side, size in axes)
        return [Need(self.values, covered, _read_as(self.values))]

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        import numpy as np

        # Without their signs, floats are in the order of their bits, and NaN is the largest.
        magnitudes, (height, width) = inputs[0], self.block
        np.bitwise_and(magnitudes, np.iinfo(magnitudes.dtype).max >> 1, out=magnitudes)
        if height > 1:
            magnitudes = np.stack([magnitudes[at : at + height].max(0) for at in range(0, len(magnitudes), height)])
        largest = np.maximum.reduceat(magnitudes, np.arange(0, magnitudes.shape[1], width), axis=1)
        least = np.finfo(np.float16).smallest_subnormal if self.dtype == F16 else np.finfo(np.float32).tiny
        for at, _ in context.pieces(box):
            peaks = context.widened(largest[at], _read_as(self.values))
            if not np.isfinite(peaks).all():
                advice = "The training may have diverged. Convert an earlier checkpoint."
                raise UnusableValues("contains NaN or infinity, which cannot be quantized", advice)
            context.round_into(out[at], np.where(peaks == 0, 1, np.maximum(peaks / LARGEST_CODE, least)))

    def scratch(self) -> int:
        return costs.KERNEL


class Fp8Codes(Op, frozen=True):
    """Each value over its block's scale as that is stored, clamped and rounded to nearest even."""

    values: Recipe
    scales: Computed
    block: Shape

    verb = "quantize"

    def fixed_dtype(self) -> DType:
        return F8_E4M3

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        # The scales come first, so that the values that they read are freed before these are read.
        return [Need(self.scales, covering_blocks(box, self.block), F32), Need(self.values, box, _read_as(self.values))]

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        import numpy as np

        scales, read_as = inputs[0].view(np.float32), _read_as(self.values)
        rows, columns = (np.arange(*span) // side - span[0] // side for span, side in zip(box, self.block, strict=True))
        for (down, across), _ in context.pieces(box, together=4):
            values = context.widened(inputs[1][down, across], read_as)
            if scales.shape[1] == 1:
                values /= scales[rows[down]]
            else:  # the rows of one block share a vector of divisors
                first, last = rows[down][[0, -1]]
                ends = np.searchsorted(rows[down], np.arange(first, last) + 1)
                for band, own in zip(np.split(values, ends), scales[first : last + 1], strict=True):
                    band /= own[columns[across]]
            context.round_into(out[down, across], values.clip(-LARGEST_CODE, LARGEST_CODE, out=values))

    def scratch(self) -> int:
        return costs.SCALING

    def decoded(self, codes: Tensor, scales: Tensor) -> Computed:
        """Return the values that codes and scales of this op's form stand for."""
        return Computed(self.values.shape, Dequantize(codes, Coding("float8", 8), scales, self.block))


def _read_as(values: Recipe) -> DType:
    return values.dtype if values.dtype.size == 2 else F32


def codes_and_scales(matrix: Recipe, block: Shape, scale_dtype: DType, scale_name: str) -> tuple[Recipe, Recipe]:
    """Return the recipes for a floating matrix in FP8. The codes keep its name."""
    grid = tuple(-(-size // side) for size, side in zip(matrix.shape, block, strict=True))
    scales = Computed(grid, Fp8Scales(matrix, block, scale_dtype))
    codes = Computed(matrix.shape, Fp8Codes(matrix, scales, block))
    return copy_of(matrix.name, codes), replace(copy_of(matrix.name, scales), name=scale_name)


def rounded(codes: Recipe) -> Computed:
    """Return the values that the codes from `codes_and_scales` dequantize to."""
    made = codes.parts[0].tensor
    assert isinstance(made, Computed) and isinstance(made.op, Fp8Codes)
    return made.op.decoded(made, made.op.scales)

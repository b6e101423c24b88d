"""The ops that undo quantization. Every scheme is one rule: the code's value, minus a zero point, times a scale.

Their arithmetic is in decoding.py, which imports numpy, and so is imported only by `fill`.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from streamconv.core.dtypes import F32, DType
from streamconv.core.tensors import Array, Need, Op, OpContext, Tensor
from streamconv.core.views import Box, Shape


class Coding(NamedTuple):
    """How a row's values lie in its bytes: end to end from the lowest bit, each a code of `bits` bits.

    float8        as the tensor's dtype says
    e2m1          4-bit floats
    e2m1+0        the same, but with no negative zero
    signed        two's complement
    offset        unsigned, minus half their range
    """

    kind: Literal["float8", "e2m1", "e2m1+0", "signed", "offset"]
    bits: int

    def words(self, count: int, dtype: DType) -> int:
        """How many elements of this dtype hold the first `count` codes of a row."""
        return -(-count * self.bits // (8 * dtype.size))

    def stored(self, box: Box, dtype: DType) -> Box:
        """The elements of this dtype that hold a box of codes."""
        start, stop = box[-1]
        return (*box[:-1], (start * self.bits // (8 * dtype.size), self.words(stop, dtype)))


class Unpack(Op, frozen=True):
    """The values of codes, unscaled, as zero points are."""

    codes: Tensor
    coding: Coding

    verb = "unpack"

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        return [Need(self.codes, self.coding.stored(box, self.codes.dtype), self.codes.dtype)]

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        from streamconv.core.ops.dequantize_kernels import unpack

        unpack(self, out, box, inputs, context)


class Dequantize(Op, frozen=True):
    """(value - zero point) * scale, in float32. Each block of the tensor has one scale, and perhaps a zero point."""

    codes: Tensor
    coding: Coding
    scales: Tensor
    block: Shape  # the last block on an axis may be partial
    zero_points: Tensor | None = None  # shaped as the scales are
    second_scale: Tensor | None = None  # one for everything, or for each matrix of a stack; it applies to the scales
    divides: bool = False  # whether the second scale divides them, or multiplies
    groups: Tensor | None = None  # for each column, its block. If any is -1, the blocks are in plain order
    name: str = "a tensor of scales"  # for messages

    verb = "dequantize"

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        blocks = self.blocks(box)
        needs = [
            Need(self.codes, self.coding.stored(box, self.codes.dtype), self.codes.dtype),
            Need(self.scales, blocks, self.scales.dtype),
        ]
        if self.zero_points:
            needs.append(Need(self.zero_points, blocks, F32))
        if self.second_scale:
            sides = zip(box, self.second_scale.shape, strict=True)
            needs.append(Need(self.second_scale, tuple((0, 1) if size == 1 else side for side, size in sides), F32))
        if self.groups:
            needs.append(Need(self.groups, ((0, self.groups.shape[0]),), self.groups.dtype))
        return needs

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        from streamconv.core.ops.dequantize_kernels import dequantize

        dequantize(self, out, box, inputs, context)

    def blocks(self, box: Box) -> Box:
        """The box of scales that a box of values needs."""
        sides = zip(box, self.block, strict=True)
        blocks = tuple((start // side, (stop - 1) // side + 1) for (start, stop), side in sides)
        return (*blocks[:-1], (0, self.scales.shape[-1])) if self.groups else blocks

"""The ops that undo quantization. Every scheme is one rule: the code's value, minus a zero point, times a scale.

Their arithmetic is in dequantize_kernels.py. That imports numpy, so it is imported only when an op runs.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from streamconv.core.dtypes import F32, DType
from streamconv.core.tensors import Array, Need, Op, OpContext, Tensor, first_file
from streamconv.core.views import Box, Shape, covering_blocks
from streamconv.errors import DataError
from streamconv.memory import costs

NON_FINITE_SCALE = "has a scale that is NaN or infinite", "Download the file again, or quantize the model again."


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

    def first_bit(self, box: Box, dtype: DType) -> int:
        """The bit of a row at which the `stored` elements of this box start."""
        return self.stored(box, dtype)[-1][0] * 8 * dtype.size


class Unpack(Op, frozen=True):
    """Decodes packed codes to their unscaled values, as is needed for zero points."""

    codes: Tensor
    coding: Coding

    verb = "unpack"

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        return [Need(self.codes, self.coding.stored(box, self.codes.dtype), self.codes.dtype)]

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        from streamconv.core.ops.dequantize_kernels import Codes

        stored = self.codes.dtype
        codes = Codes(inputs[0], stored, *self.coding, self.coding.first_bit(box, stored), box)
        for at, piece in context.pieces(box):
            context.round_into(out[at], codes.values(piece))

    def scratch(self) -> int:
        return costs.KERNEL


class Dequantize(Op, frozen=True):
    """Computes (value - zero point) * scale in float32. Each block has one scale, and perhaps a zero point."""

    codes: Tensor
    coding: Coding
    scales: Tensor
    block: Shape  # the last block on an axis may be partial
    zero_points: Tensor | None = None  # shaped as the scales are
    second_scale: Tensor | None = None  # one for everything, or for each matrix of a stack; it applies to the scales
    divides: bool = False  # whether the second scale divides them, or multiplies
    groups: Tensor | None = None  # for each column, its block. If any is -1, the blocks are in plain order
    factor: float = 1  # multiplies each value last
    name: str = "a tensor of scales"  # for messages

    verb = "dequantize"
    fills_columns = True

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        blocks = covering_blocks(box, self.block)
        if self.groups:  # any column may be in any block
            blocks = (*blocks[:-1], (0, self.scales.shape[-1]))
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
        from streamconv.core.ops.dequantize_kernels import BlockScales, Codes, NonFiniteScale, dequantize

        stored, arrays = self.codes.dtype, iter(inputs)
        codes = Codes(next(arrays), stored, *self.coding, self.coding.first_bit(box, stored), box)
        blocks = BlockScales(
            next(arrays),
            self.scales.dtype,
            self.block,
            box,
            context,
            corner=tuple(start for start, _ in self.needs(box, F32)[1].box),
            zero_points=next(arrays).view("f4") if self.zero_points else None,
            second=next(arrays).view("f4") if self.second_scale else None,
            divides=self.divides,
            factor=self.factor,
            groups=self._checked_groups(self.groups, next(arrays)) if self.groups else None,
        )
        try:
            dequantize(out, box, codes, blocks, context)
        except NonFiniteScale:
            cause, advice = NON_FINITE_SCALE
            raise DataError(first_file(self.scales), f"{self.name} {cause}", advice) from None

    def scratch(self) -> int:
        return costs.SCALING

    def _checked_groups(self, tensor: Tensor, stored: Array) -> Array | None:
        """Each column's block, or None if the blocks are in plain order."""
        groups, count = stored.view(f"<i{stored.itemsize}"), self.scales.shape[-1]
        if groups.min() < -1 or groups.max() >= count:
            cause = f"a weight_g_idx tensor refers to a group that does not exist (the weight has {count} groups)"
            raise DataError(first_file(tensor), cause, "Download or save the file again.")
        return None if groups.min() == -1 else groups

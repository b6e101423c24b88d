"""The ops that quantize to ggml's block types, and dequantize from them.

Their arithmetic is in core/ggml/. That imports numpy, so it is imported only when an op runs.
"""

from __future__ import annotations

from streamconv.core.dtypes import BF16, F32, DType
from streamconv.core.tensors import (
    Array,
    Computed,
    Need,
    Op,
    OpContext,
    Recipe,
    Stored,
    UnusableValues,
    copy_of,
    first_file,
)
from streamconv.core.views import Box, box_shape, covering_blocks, position
from streamconv.errors import DataError
from streamconv.memory import costs, process

_TOGETHER = 4  # pieces that are encoded at once. With fewer, threads would spend their time waiting for the GIL


class QuantizeBlocks(Op, frozen=True):
    """Encodes floating values as blocks of `dtype`, which lie along their last axis."""

    values: Recipe
    dtype: DType

    verb = "quantize"

    def fixed_dtype(self) -> DType:
        return self.dtype

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        return [Need(self.values, self._values_in(box), self._read_as)]

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        import numpy as np

        from streamconv.core.ggml.table import BLOCK_TYPES

        process.reuse_freed_memory(self.scratch())
        block_type, size = BLOCK_TYPES[self.dtype], self.dtype.block
        grouped = inputs[0].reshape(*out.shape, size)
        for at, piece in context.pieces(box, _TOGETHER / size):
            elements = grouped[at].reshape(-1, size)
            blocks = np.empty(len(elements), block_type.layout)
            block_type.encode(self._encodable(elements, context), blocks)
            if (number := block_type.first_unusable(blocks)) is not None:
                raise self._refusal(position(piece, number), context.widened(elements[number], self._read_as))
            out[at] = blocks.view(out.dtype).reshape(box_shape(piece))

    def scratch(self) -> int:
        return costs.QUANTIZING + (0 if self._read_as in (BF16, F32) else costs.QUANTIZING_WIDENED)

    @property
    def _read_as(self) -> DType:
        return self.values.dtype if self.values.dtype.size <= F32.size else F32

    def _values_in(self, box: Box) -> Box:
        start, stop = box[-1]
        return (*box[:-1], (start * self.dtype.block, stop * self.dtype.block))

    def _encodable(self, elements: Array, context: OpContext) -> Array:
        """Raw elements as an encoder takes them: bfloat16 as it is, and any other type as float32."""
        import numpy as np

        if self._read_as in (BF16, F32):
            return elements if self._read_as == BF16 else elements.view(np.float32)
        floats = np.empty(elements.shape, np.float32)
        for at, _ in context.pieces(tuple((0, size) for size in elements.shape)):
            floats[at] = context.widened(elements[at], self._read_as)
        return floats

    def _refusal(self, block: list[int], values: Array) -> DataError:
        """The error for the block at this position, which names the source of its worst value."""
        column = int(abs(values).argmax())  # NaN counts as the largest
        value = float(values[column])
        part = self.values.part_at([*block[:-1], block[-1] * self.dtype.block + column])
        if abs(value) < float("inf"):
            cause = f"{part.name} contains {value:.6g}, which is too large for the float16 scales of {self.dtype.code}"
            advice = "Check that the training did not diverge, or remove --quantize."
        else:
            cause = f"{part.name} contains {value}, which cannot be quantized"
            advice = "Convert a checkpoint whose weights are finite, such as one from before the training diverged."
        return DataError(first_file(part.tensor), cause, advice)


class DequantizeBlocks(Op, frozen=True):
    """Decodes blocks to the float32 values that ggml gives."""

    blocks: Stored

    verb = "dequantize"

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        return [Need(self.blocks, self._covering(box), self.blocks.dtype)]

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        import numpy as np

        from streamconv.core.ggml.table import BLOCK_TYPES

        dtype = self.blocks.dtype
        block_type, corner = BLOCK_TYPES[dtype], self._covering(box)
        if block_type.first_unusable(inputs[0].reshape(-1).view(block_type.layout)) is not None:
            advice = "Download the file again, or quantize the model again."
            raise UnusableValues(f"has a {dtype.code} block whose scale is NaN or infinite", advice)
        for at, piece in context.pieces(corner, 1 / dtype.block):
            blocks = inputs[0][at].reshape(-1).view(block_type.layout)
            first, end = (each * dtype.block for each in piece[-1])
            start, stop = max(first, box[-1][0]), min(end, box[-1][1])
            target = out[(*at[:-1], slice(start - box[-1][0], stop - box[-1][0]))]
            if target.itemsize == F32.size and target.flags.c_contiguous and (start, stop) == (first, end):
                block_type.decode(blocks, target.view(np.float32))
            else:
                values = np.empty((*box_shape(piece)[:-1], end - first), np.float32)
                block_type.decode(blocks, values)
                context.round_into(target, values[..., start - first : stop - first])
                del values

    def scratch(self) -> int:
        return costs.DEQUANTIZING

    def _covering(self, box: Box) -> Box:
        return (*box[:-1], *covering_blocks(box[-1:], (self.blocks.dtype.block,)))


def quantized(recipe: Recipe, dtype: DType) -> Recipe:
    """Return the recipe for a floating recipe's values in a block type. Its rows must be a whole number of blocks."""
    shape = dtype.stored_shape(recipe.shape)
    assert shape is not None, "a row would end inside a block"
    return copy_of(recipe.name, Computed(shape, QuantizeBlocks(recipe, dtype)))


def dequantized(stored: Stored) -> Computed:
    """Return the values of a tensor of one of the block types in `DEQUANTIZED`."""
    return Computed(stored.dtype.logical_shape(stored.shape), DequantizeBlocks(stored))

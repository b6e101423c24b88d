"""The op that undoes bitsandbytes' 4-bit quantization. numpy is imported only when it runs.

bitsandbytes flattens a weight before it cuts it into blocks, so a block may cross rows, and the last may be short. A
byte holds two codes, the first in its high half.
"""

from __future__ import annotations

from math import prod
from operator import mul
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from streamconv.core.dtypes import F32, U8, DType
from streamconv.core.ops.dequantize import NON_FINITE_SCALE, Coding
from streamconv.core.tensors import Array, Need, Op, OpContext, Tensor, UnusableValues
from streamconv.core.views import Box, box_shape, covering_blocks, row_major
from streamconv.memory import costs

_BlockSize = Literal[32, 64, 128, 256, 512, 1024, 2048, 4096]
_NIBBLES = Coding("offset", 4)  # only for where they lie


class Blocking(Struct, frozen=True):
    """The part of a quant state that says how a weight was cut. All of a model's layers usually have the same."""

    shape: Annotated[tuple[Annotated[int, Meta(gt=0)], ...], Meta(min_length=1, max_length=8)]
    blocksize: _BlockSize
    nested_blocksize: _BlockSize | None = None


class QuantState(Blocking, frozen=True):
    """The JSON that a weight's `quant_state` tensor holds."""

    nested_offset: float | None = None

    def __post_init__(self) -> None:
        if (self.nested_offset is None) != (self.nested_blocksize is None):
            raise ValueError("it has only one of `nested_blocksize` and `nested_offset`")

    @property
    def blocking(self) -> Blocking:
        return Blocking(self.shape, self.blocksize, self.nested_blocksize)


class NestedScales(NamedTuple):
    """What decodes block scales that are themselves quantized, to 8 bits."""

    absmax: Tensor
    quant_map: Tensor


class DequantizeBlockwise(Op, frozen=True):
    """Computes quant_map[code] * scale in float32. Every input is a vector, and has bitsandbytes' name."""

    codes: Tensor  # bytes, whichever dtype they are labelled with
    absmax: Tensor  # each block's scale, or if `nested` its code
    quant_map: Tensor
    quant_state: Tensor
    nested: NestedScales | None
    blocking: Blocking  # which the plan may have taken from a like weight's quant state

    verb = "dequantize"

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        size, blocks = self.blocking.blocksize, self._blocks(box)
        [(first, end)] = blocks
        values = ((first * size, min(end * size, prod(self.blocking.shape))),)
        needs = [
            Need(self.codes, _NIBBLES.stored(values, self.codes.dtype), self.codes.dtype),
            Need(self.quant_map, ((0, 16),), F32),
            Need(self.quant_state, ((0, self.quant_state.shape[0]),), U8),
            Need(self.absmax, blocks, U8 if self.nested else F32),
        ]
        if self.nested and self.blocking.nested_blocksize:
            needs.append(Need(self.nested.absmax, covering_blocks(blocks, (self.blocking.nested_blocksize,)), F32))
            needs.append(Need(self.nested.quant_map, ((0, 256),), F32))
        return needs

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        import numpy as np

        codes, quant_map, state, *of_scales = inputs
        size, [(first, _)] = self.blocking.blocksize, self._blocks(box)
        scales = self._scales(self._checked(state), first, *of_scales)
        table = quant_map.view("f4")
        if not (np.isfinite(scales).all() and np.isfinite(table).all()):
            raise UnusableValues(*NON_FINITE_SCALE)
        blocks = _Blocks(codes.view("u1"), table, scales, size)
        strides = row_major(self.blocking.shape)
        # A run is the values of the box that are consecutive in the weight. Each may share two blocks with others.
        axis = max((axis for axis, side in enumerate(box) if side != (0, self.blocking.shape[axis])), default=0)
        run = prod(box_shape(box[axis:]))
        for at, piece in context.pieces(box, together=run / (run + 2 * size) if axis else 1):
            starts = np.array(sum(start * stride for (start, _), stride in zip(piece, strides, strict=True)))
            for length, stride in zip(box_shape(piece[:axis]), strides, strict=False):
                starts = np.add.outer(starts, np.arange(length) * stride)
            values = blocks.runs(starts.reshape(-1) - first * size, prod(box_shape(piece[axis:])))
            context.round_into(out[at], values.reshape(box_shape(piece)))

    def scratch(self) -> int:
        return costs.BLOCKWISE

    def _blocks(self, box: Box) -> Box:
        """The blocks from that of the box's first value to that of its last."""
        strides = row_major(self.blocking.shape)
        first, last = (sum(map(mul, corner, strides)) for corner in zip(*((a, b - 1) for a, b in box), strict=True))
        return covering_blocks(((first, last + 1),), (self.blocking.blocksize,))

    def _checked(self, stored: Array) -> QuantState:
        try:
            state = msgspec.json.decode(stored.data, type=QuantState)
        except (ValueError, msgspec.MsgspecError) as error:
            raise UnusableValues(f"has a damaged quant_state: {error}", "Fetch or save the file again.") from None
        if state.blocking != self.blocking:
            cause = "has another shape or block size than the weights of its name in other layers"
            raise UnusableValues(cause, "Download the model, and convert that folder.")
        return state

    def _scales(self, state: QuantState, first: int, absmax: Array, *nested: Array) -> Array:
        """The float32 scales of the blocks from the `first` on."""
        if not state.nested_blocksize:
            return absmax.view("f4")
        factors, table = (each.view("f4") for each in nested)
        scales: Array = table[absmax]
        scales *= factors.repeat(state.nested_blocksize)[first % state.nested_blocksize :][: len(scales)]
        scales += scales.dtype.type(state.nested_offset)
        return scales


class _Blocks:
    """Decodes consecutive blocks of `size` values, a byte at a time."""

    def __init__(self, codes: Array, quant_map: Array, scales: Array, size: int) -> None:
        import numpy as np

        if lacking := len(scales) * size // 2 - len(codes):  # the weight's last block is short
            codes = np.pad(codes, (0, lacking))
        self._codes, self._scales, self._size = codes.reshape(len(scales), -1), scales, size
        self._pairs = np.stack([quant_map.repeat(16), np.tile(quant_map, 16)], axis=1).view("u8").reshape(256)

    def runs(self, starts: Array, length: int) -> Array:
        """A row of `length` values from each of the `starts`."""
        import numpy as np

        firsts, offsets = np.divmod(starts, self._size)
        count = -(-(int(offsets.max()) + length) // self._size)
        if len(starts) == 1:
            return self._decoded(slice(firsts[0], firsts[0] + count))[offsets[0] :][:length]
        values = self._decoded(np.add.outer(firsts, np.arange(count)).reshape(-1).clip(max=len(self._scales) - 1))
        every_run = np.lib.stride_tricks.sliding_window_view(values, length)
        return np.asarray(every_run[np.arange(len(starts)) * count * self._size + offsets])

    def _decoded(self, blocks: slice | Array) -> Array:
        values: Array = self._pairs.take(self._codes[blocks], mode="clip").view("f4")  # the quickest mode
        values *= self._scales[blocks, None]
        return values.reshape(-1)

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
from streamconv.core.views import Box, Shape, box_shape, covering_blocks, row_major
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
        decoder, axis = self.decoder(box, inputs), _first_axis_of_runs(box, self.blocking.shape)
        run = prod(box_shape(box[axis:]))  # each may share two blocks with others, which are decoded whole
        for at, piece in context.pieces(box, together=run / (run + 2 * self.blocking.blocksize) if axis else 1):
            context.round_into(out[at], decoder.values(piece))

    def decoder(self, box: Box, inputs: list[Array]) -> BlockDecoder:
        """What gives any piece of the box in float32, from the arrays for its `needs`."""
        import numpy as np

        codes, quant_map, state, *of_scales = inputs
        [(first, _)] = self._blocks(box)
        scales, table = self._scales(self._checked(state), first, *of_scales), quant_map.view("f4")
        if not (np.isfinite(scales).all() and np.isfinite(table).all()):
            raise UnusableValues(*NON_FINITE_SCALE)
        return BlockDecoder(codes.view("u1"), table, scales, self.blocking, first)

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
            raise UnusableValues(f"has a damaged quant_state: {error}", "Download or save the file again.") from None
        if state.blocking != self.blocking:
            cause = "has a different shape or block size from the same weight in other layers"
            raise UnusableValues(cause, "Download the model, and convert the local folder.")
        return state

    def _scales(self, state: QuantState, first: int, absmax: Array, *nested: Array) -> Array:
        """The float32 scales of the blocks from the `first` on."""
        if not state.nested_blocksize:
            return absmax.view("f4")
        factors, table = (each.view("f4") for each in nested)
        scales: Array = table.take(absmax, mode="clip")
        scales *= factors.repeat(state.nested_blocksize)[first % state.nested_blocksize :][: len(scales)]
        scales += scales.dtype.type(state.nested_offset)
        return scales


class BlockDecoder:
    """Decodes a weight's blocks from the `first` on, a byte at a time."""

    def __init__(self, codes: Array, quant_map: Array, scales: Array, blocking: Blocking, first: int) -> None:
        import numpy as np

        self._shape, self._strides, self._size = blocking.shape, row_major(blocking.shape), blocking.blocksize
        if lacking := len(scales) * self._size // 2 - len(codes):  # the weight's last block is short
            codes = np.pad(codes, (0, lacking))
        self._codes, self._scales, self._origin = codes.reshape(len(scales), -1), scales[:, None], first * self._size
        pairs = np.empty((16, 16, 2), np.float32)
        pairs[..., 0], pairs[..., 1] = quant_map[:, None], quant_map
        self._pairs = pairs.view("u8").reshape(256)

    def values(self, piece: Box) -> Array:
        """The piece in float32."""
        shape, axis = box_shape(piece), _first_axis_of_runs(piece, self._shape)
        start = sum(low * stride for (low, _), stride in zip(piece, self._strides, strict=True)) - self._origin
        length = prod(shape[axis:])
        if length < prod(shape):
            return self._runs(start, shape[:axis], length).reshape(shape)
        blocks = slice(start // self._size, -(-(start + length) // self._size))
        return self._decoded(self._codes[blocks], self._scales[blocks])[start % self._size :][:length].reshape(shape)

    def _runs(self, start: int, counts: Shape, length: int) -> Array:
        """Runs of `length` values, one for each index into the first axes, which have these `counts`."""
        import numpy as np

        starts = np.array([start])
        for count, stride in zip(counts, self._strides, strict=False):
            starts = np.add.outer(starts, np.arange(0, count * stride, stride)).reshape(-1)
        firsts, offsets = np.divmod(starts, self._size)
        latest = int(offsets.max())
        blocks = np.add.outer(firsts, np.arange(-(-(latest + length) // self._size)))
        values = self._decoded(*(each.take(blocks, axis=0, mode="clip") for each in (self._codes, self._scales)))
        rows = values.reshape(len(starts), -1)
        if offsets.min() == latest:  # as where the weight's rows are whole blocks
            return rows[:, latest : latest + length]
        windows = np.ndarray((len(rows), latest + 1, length), rows.dtype, rows, 0, (*rows.strides, rows.itemsize))
        return np.asarray(windows[np.arange(len(rows)), offsets])

    def _decoded(self, codes: Array, scales: Array) -> Array:
        values: Array = self._pairs.take(codes, mode="clip").view("f4")  # the quickest mode
        values *= scales
        return values.reshape(-1)


def _first_axis_of_runs(box: Box, shape: Shape) -> int:
    """The axis from which on the box's values are consecutive in the tensor: the last that it does not span."""
    return max((axis for axis, side in enumerate(box) if side != (0, shape[axis])), default=0)

"""The arithmetic of the ops in dequantize.py, a piece at a time, so that no temporary outgrows the CPU's cache.

Values are decoded, scaled and rounded. But 4-bit codes must be looked up anyway. So where a box has few different
scales, each gets a table of rounded results. Both ways do the same float32 arithmetic, and give the same bits.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cache

import numpy as np

from streamconv.core.casts import Overflow, widen
from streamconv.core.dtypes import DType
from streamconv.core.ops.structural import swapped
from streamconv.core.tensors import Array, OpContext
from streamconv.core.views import Box, Shape, box_shape, covering_blocks

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_NIBBLES = np.arange(256)[:, None] >> np.array([0, 4]) & 15  # the two codes in each byte
_TOGETHER = 4  # pieces at once. With fewer, threads would spend their time waiting for the GIL
_USES_OF_AN_ENTRY = 4  # below this, making tables costs more than it saves


class NonFiniteScale(Exception):
    """Raised for a scale that is NaN or infinite."""


def dequantize(out: Array, box: Box, codes: Codes, blocks: BlockScales, context: OpContext) -> None:
    """Write a box of dequantized values, by lookup tables if those pay off, and otherwise by arithmetic."""
    # The tables may be as large as the codes, for which the engine has left room.
    entries = min(out.size // _USES_OF_AN_ENTRY, codes.nbytes // out.itemsize)
    tabled = blocks.table_scales(entries // 512) if codes.bits == 4 else None
    if tabled is not None:
        with suppress(Overflow, NonFiniteScale):  # which may be in a part of the tables that no code asks for
            _look_up(out, box, codes, blocks, tabled, context)
            return
    _calculate(out, box, codes, blocks, context)


class Codes:
    """Reads the packed codes of a box, as bytes that hold two codes of 4 bits or else one code."""

    def __init__(self, words: Array, dtype: DType, kind: str, bits: int, first_bit: int, box: Box) -> None:
        """`words` are stored elements of `dtype`, from `first_bit` of each row. `kind` and `bits` are a `Coding`."""
        self._bytes, self._dtype, self._first_bit, self._box = words.view(np.uint8), dtype, first_bit, box
        self.kind, self.bits, self.nbytes = kind, bits, words.nbytes
        self.in_a_byte = 2 if bits == 4 else 1

    def bytes(self, piece: Box) -> Array:
        """The first and the last of a row may hold a code that lies outside the piece."""
        rows = (slice(low - at, high - at) for (low, high), (at, _) in zip(piece[:-1], self._box, strict=False))
        first, end = (column * self.bits - self._first_bit for column in piece[-1])
        packed = self._bytes[(*rows, slice(first // 8, -(-end // 8)))]
        if self.bits in (4, 8):
            return packed
        # A code of another width may straddle two bytes, so each is cut from a 16-bit word.
        words = packed.astype(np.uint16)
        words[..., :-1] |= words[..., 1:] << 8
        places = np.arange(first, end, self.bits) - first // 8 * 8
        return np.asarray(words.take(places // 8, axis=-1) >> (places % 8).astype(np.uint16), np.uint8)

    def look_up(self, out: Array, table: Array, indices: Array, piece: Box) -> None:
        """Write the piece's elements, from a table that has a row for each index."""
        start, stop = piece[-1]
        # "wrap" is the quickest mode, and no index is out of bounds.
        if out.flags.c_contiguous and start % self.in_a_byte == stop % self.in_a_byte == 0:
            table.take(indices, axis=0, mode="wrap", out=out.reshape(*indices.shape, self.in_a_byte))
        else:
            rows = table.take(indices, axis=0, mode="wrap").reshape(*indices.shape[:-1], -1)
            out[...] = rows[..., start % self.in_a_byte :][..., : stop - start]

    def values(self, piece: Box) -> Array:
        """The piece in float32, as a new array."""
        if self.kind == "float8":
            return widen(self.bytes(piece), self._dtype)
        if self.kind == "signed":
            return self.bytes(piece).view(np.int8).astype(np.float32)
        values = np.empty(box_shape(piece), np.float32)
        self.look_up(values, _byte_values(self.kind, self.bits), self.bytes(piece), piece)
        return values


@cache
def _byte_values(kind: str, bits: int) -> Array:
    """For each byte, the float32 values of the one or two codes in it."""
    values = {
        "e2m1": np.concatenate([_E2M1, -_E2M1]),
        "e2m1+0": np.concatenate([_E2M1, 0 - _E2M1]),
        "offset": np.arange(1 << bits, dtype=np.float32) - (1 << bits - 1),
    }[kind]
    return np.asarray(values[_NIBBLES if bits == 4 else np.arange(256)[:, None] % len(values)])


class BlockScales:
    """The scales, as they are stored, and any zero points of the blocks that a box touches.

    `corner` is the index of the first block in `scales`. The other keywords are the arrays for `Dequantize`'s fields.
    """

    def __init__(
        self,
        scales: Array,
        dtype: DType,
        block: Shape,
        box: Box,
        context: OpContext,
        *,
        corner: Shape,
        zero_points: Array | None,
        second: Array | None,
        divides: bool,
        factor: float,
        groups: Array | None,
    ) -> None:
        self.scales, self.zero_points = scales, zero_points
        self._dtype, self._block, self._box, self._context, self._corner = dtype, block, box, context, corner
        self._second, self._divides, self._groups, self._factor = second, divides, groups, factor

    def finished(self, products: Array) -> Array:
        """Products of codes and scales, multiplied in place by the last factor."""
        if self._factor != 1:
            products *= np.float32(self._factor)
        return products

    def of(self, grid: Array, piece: Box) -> Array:
        """The entries of the piece's blocks, from an array that is shaped as the scales are."""
        sides = zip(self._blocks(piece), self._corner, strict=True)
        return grid[tuple(slice(start - at, stop - at) for (start, stop), at in sides)]

    def _blocks(self, piece: Box) -> Box:
        blocks = covering_blocks(piece, self._block)
        return blocks if self._groups is None else (*blocks[:-1], (0, self.scales.shape[-1]))

    def apply(
        self,
        function: np.ufunc,
        out: Array,
        entries: Array,
        piece: Box,
        in_a_byte: int = 1,
        *,
        by_columns: bool = False,
    ) -> None:
        """Combine each of the piece's elements or bytes, in place, with its block's entry. `out` is contiguous.

        `by_columns` means that the last two axes of both arrays are swapped. Entries are broadcast where that is quick,
        since repeating them holds the GIL.
        """
        axes = tuple(range(len(piece)))
        for axis, in_piece in reversed(list(enumerate(swapped(axes) if by_columns else axes))):
            (start, stop), side = piece[in_piece], self._block[in_piece]
            if in_piece == axes[-1]:
                if self._groups is not None:
                    entries = entries.take(self._groups[start:stop], axis=-1)
                    continue
                start, stop, side = start // in_a_byte, -(-stop // in_a_byte), side // in_a_byte
            if side == 1 or entries.shape[axis] == 1:
                continue
            if start % side == stop % side == 0 and axis < axes[-1]:
                out = out.reshape(*out.shape[:axis], -1, side, *out.shape[axis + 1 :])
                entries = entries[(slice(None),) * (axis + 1) + (None,)]
            elif start % side == stop % side == 0:
                entries = entries.repeat(side, axis=axis)
            else:
                edges = np.arange(start // side, -(-stop // side) + 1) * side
                entries = entries.repeat(np.diff(edges.clip(start, stop)), axis=axis)
        function(out, entries, out=out)

    def factors(self, scales: Array, piece: Box) -> Array:
        """Stored scales from this piece as float32, with the second scale applied."""
        factors = widen(scales, self._dtype)
        if self._second is not None:
            factors = self._with_second_scale(factors, piece)
        if not np.isfinite(factors).all():
            raise NonFiniteScale
        return factors

    def _with_second_scale(self, factors: Array, piece: Box) -> Array:
        assert self._second is not None
        sides = zip(piece, self._box, self._second.shape, strict=True)
        own = [slice(None) if size == 1 else slice(low - at, high - at) for (low, high), (at, _), size in sides]
        second = self._second[tuple(own)]
        if second.size == 1:
            second = second.reshape(())
        return np.asarray(factors / second if self._divides else factors * second)

    def table_scales(self, most: int) -> Array | None:
        """All stored scales from the least to the greatest, if at most this many tables can serve the box."""
        bytes_are_shared = self._block[-1] % 2 or self._groups is not None
        has_second_scales = self._second is not None and self._second.size > 1
        if self.scales.itemsize > 2 or self.zero_points is not None or bytes_are_shared or has_second_scales:
            return None
        least, greatest = int(self.scales.min()), int(self.scales.max())
        return np.arange(least, greatest + 1, dtype=self.scales.dtype) if greatest - least < most else None


def _calculate(out: Array, box: Box, codes: Codes, blocks: BlockScales, context: OpContext) -> None:
    for at, piece in context.pieces(box, _TOGETHER):
        values = codes.values(piece)
        if blocks.zero_points is not None:
            blocks.apply(np.subtract, values, blocks.of(blocks.zero_points, piece), piece)
        blocks.apply(np.multiply, values, blocks.factors(blocks.of(blocks.scales, piece), piece), piece)
        context.round_into(out[at], blocks.finished(values))


def _look_up(out: Array, box: Box, codes: Codes, blocks: BlockScales, scales: Array, context: OpContext) -> None:
    factors, byte_values = blocks.factors(scales, box), _byte_values(codes.kind, codes.bits)
    results = np.empty((len(scales), 16), out.dtype)
    context.round_into(results, blocks.finished(byte_values[:16, 0] * factors[:, None]))
    pairs = results.take(_NIBBLES, axis=1).reshape(-1, 2)
    index_type = np.uint16 if len(scales) <= 256 else np.uint32
    # A transpose moves a quarter as many bytes before the lookup as after it.
    by_columns = out.ndim > 1 and out.strides[-2] < out.strides[-1]
    for at, piece in context.pieces(box, _TOGETHER):
        packed, stored = codes.bytes(piece), blocks.of(blocks.scales, piece)
        if by_columns:
            packed, stored = _transposed(packed, context), stored.swapaxes(-1, -2).copy()
        starts = (stored - scales[0]).astype(index_type, copy=False)
        starts <<= 8
        indices = packed.astype(index_type)  # adding the bytes as they are takes longer
        blocks.apply(np.add, indices, starts, piece, 2, by_columns=by_columns)
        if by_columns:
            _look_up_rows(out[at].swapaxes(-1, -2), pairs, indices, skipped=piece[-1][0] % 2)
        else:
            codes.look_up(out[at], pairs, indices, piece)


def _transposed(elements: Array, context: OpContext) -> Array:
    result = np.empty(swapped(elements.shape), elements.dtype)
    context.copy(result, elements.swapaxes(-1, -2))
    return result


def _look_up_rows(out: Array, pairs: Array, indices: Array, skipped: int) -> None:
    """Write two rows of `out` for each row of indices, but for the first if that is `skipped`."""
    words = pairs.view(f"<u{2 * out.itemsize}").reshape(-1).take(indices, mode="wrap")
    lows, highs = out[..., skipped::2, :], out[..., 1 - skipped :: 2, :]
    lows[...] = words[..., skipped:, :]  # narrowing keeps the low half
    words >>= 8 * out.itemsize
    highs[...] = words[..., : highs.shape[-2], :]

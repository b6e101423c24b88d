"""The arithmetic of the ops in dequantize.py, a piece at a time, so that no temporary outgrows the CPU's cache.

A byte has only 256 values. So where a box has few different scales, each gets a table of rounded results, and every
byte is looked up. Otherwise every value is computed. Both ways do the same float32 arithmetic, and give the same bits.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from streamconv.core.dtypes import DType
from streamconv.core.tensors import Array, OpContext
from streamconv.core.views import Box, Shape, box_shape, covering_blocks, whole

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_USES_OF_AN_ENTRY = 4  # below this, making tables costs more than it saves


class NonFiniteScale(Exception):
    """Raised for a scale that is NaN or infinite."""


def dequantize(out: Array, box: Box, codes: Codes, blocks: BlockScales, context: OpContext) -> None:
    """Write a box of dequantized values, by lookup tables if those pay off, and otherwise by arithmetic."""
    # The tables may be as large as the codes, for which the engine has left room.
    entries = min(out.size // _USES_OF_AN_ENTRY, codes.nbytes // out.itemsize)
    tabled = blocks.table_scales(entries // codes.byte_values.size, codes.in_a_byte)
    if tabled is None:
        _calculate(out, box, codes, blocks, context)
    else:
        _look_up(out, box, codes, blocks, tabled, context)


class Codes:
    """Reads the packed codes of a box, as bytes that hold two codes of 4 bits or else one code."""

    def __init__(
        self, words: Array, dtype: DType, kind: str, bits: int, first_bit: int, box: Box, context: OpContext
    ) -> None:
        """`words` are stored elements of `dtype`, from `first_bit` of each row. `kind` and `bits` are a `Coding`."""
        self._bytes, self._bits, self._first_bit, self._box = words.view(np.uint8), bits, first_bit, box
        self.nbytes = words.nbytes
        self.in_a_byte = 2 if bits == 4 else 1
        values, every_byte = _values(kind, bits, dtype, context), np.arange(256)
        shifts = bits * np.arange(self.in_a_byte)
        self.byte_values: Array = values[(every_byte[:, None] >> shifts) % len(values)]

    def bytes(self, piece: Box) -> Array:
        """The first and the last of a row may hold a code that lies outside the piece."""
        rows = (slice(low - at, high - at) for (low, high), (at, _) in zip(piece[:-1], self._box, strict=False))
        first, end = (column * self._bits - self._first_bit for column in piece[-1])
        packed = self._bytes[(*rows, slice(first // 8, -(-end // 8)))]
        if self._bits in (4, 8):
            return packed
        # A code of another width may straddle two bytes, so each is cut from a 16-bit word.
        words = packed.astype(np.uint16)
        words[..., :-1] |= words[..., 1:] << 8
        places = np.arange(first, end, self._bits) - first // 8 * 8
        return np.asarray(words.take(places // 8, axis=-1) >> (places % 8).astype(np.uint16), np.uint8)

    def look_up(self, out: Array, table: Array, indices: Array, piece: Box) -> None:
        """Write the piece's elements, from a table that has a row for each index."""
        start, stop = piece[-1]
        # "clip" is the quickest mode, and no index is out of bounds.
        if out.flags.c_contiguous and start % self.in_a_byte == stop % self.in_a_byte == 0:
            table.take(indices, axis=0, mode="clip", out=out.reshape(*indices.shape, self.in_a_byte))
        else:
            rows = table.take(indices, axis=0, mode="clip").reshape(*indices.shape[:-1], -1)
            out[...] = rows[..., start % self.in_a_byte :][..., : stop - start]

    def values(self, piece: Box) -> Array:
        values = np.empty(box_shape(piece), np.float32)
        self.look_up(values, self.byte_values, self.bytes(piece), piece)
        return values


def _values(kind: str, bits: int, dtype: DType, context: OpContext) -> Array:
    """The float32 value of each code."""
    codes = np.arange(1 << bits, dtype=np.uint8)
    match kind:
        case "float8":
            return context.widened(codes, dtype).copy()
        case "e2m1":
            return np.concatenate([_E2M1, -_E2M1])
        case "e2m1+0":
            return np.concatenate([_E2M1, 0 - _E2M1])
        case "signed":
            return codes.view(np.int8).astype(np.float32)
        case "offset":
            return codes.astype(np.float32) - len(codes) // 2
    raise ValueError(kind)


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

    def spread(self, entries: Array, piece: Box, in_a_byte: int = 1) -> Array:
        """Each block's entry, repeated for each of its elements or bytes, unless broadcasting will do that."""
        for axis in reversed(range(len(piece))):
            (start, stop), side = piece[axis], self._block[axis]
            if axis == len(piece) - 1:
                if self._groups is not None:
                    entries = entries.take(self._groups[start:stop], axis=-1)
                    continue
                start, stop, side = start // in_a_byte, -(-stop // in_a_byte), side // in_a_byte
            if side == 1 or entries.shape[axis] == 1:
                continue
            if start % side == stop % side == 0:
                entries = entries.repeat(side, axis=axis)
            else:
                edges = np.arange(start // side, -(-stop // side) + 1) * side
                entries = entries.repeat(np.diff(edges.clip(start, stop)), axis=axis)
        return entries

    def factors(self, scales: Array, piece: Box) -> Array:
        """Stored scales from this piece as float32, with the second scale applied."""
        factors = self._context.widened(scales, self._dtype).copy()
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

    def table_scales(self, most: int, in_a_byte: int) -> Array | None:
        """The different stored scales, in order, if at most this many tables can serve the box."""
        bytes_are_shared = self._block[-1] % in_a_byte or self._groups is not None
        has_second_scales = self._second is not None and self._second.size > 1
        if not most or self.zero_points is not None or bytes_are_shared or has_second_scales:
            return None
        if self.scales.size <= most:
            return np.unique(self.scales)
        if self.scales.itemsize > 2:
            return None
        seen = np.zeros(1 << 8 * self.scales.itemsize, bool)
        for at, _ in self._context.pieces(whole(self.scales.shape).box):
            seen[self.scales[at].astype(np.intp)] = True
        return np.flatnonzero(seen).astype(self.scales.dtype) if np.count_nonzero(seen) <= most else None


def _calculate(out: Array, box: Box, codes: Codes, blocks: BlockScales, context: OpContext) -> None:
    for at, piece in context.pieces(box):
        values = codes.values(piece)
        if blocks.zero_points is not None:
            values -= blocks.spread(blocks.of(blocks.zero_points, piece), piece)
        values *= blocks.spread(blocks.factors(blocks.of(blocks.scales, piece), piece), piece)
        context.round_into(out[at], blocks.finished(values))


def _look_up(out: Array, box: Box, codes: Codes, blocks: BlockScales, scales: Array, context: OpContext) -> None:
    factors = blocks.factors(scales, box)
    tables = np.empty((len(scales), *codes.byte_values.shape), out.dtype)
    for at, _ in context.pieces(whole(tables.shape).box):
        context.round_into(tables[at], blocks.finished(codes.byte_values * factors[at[0], None, None]))
    rows = tables.reshape(-1, codes.in_a_byte)
    start_of = _table_starts(scales)
    for at, piece in context.pieces(box, together=codes.in_a_byte):
        starts = blocks.spread(start_of(blocks.of(blocks.scales, piece)), piece, codes.in_a_byte)
        indices = codes.bytes(piece).astype(starts.dtype)  # adding the bytes as they are takes twice as long
        indices += starts
        codes.look_up(out[at], rows, indices, piece)


def _table_starts(scales: Array) -> Callable[[Array], Array]:
    """From stored scales to the first rows of their tables. `scales` are those that have one, in order."""
    firsts = (np.arange(len(scales)) * 256).astype(np.uint16 if len(scales) <= 256 else np.uint32)
    if scales.itemsize > 2:
        return lambda stored: firsts[np.searchsorted(scales, stored)]
    by_bits = np.zeros(int(scales[-1]) + 1, firsts.dtype)
    by_bits[scales] = firsts
    return by_bits.take

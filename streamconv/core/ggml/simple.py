"""The types with 32 values and one scale in a block. Their encoders give exactly ggml's bytes."""

from typing import ClassVar

import numpy as np

from streamconv.core.ggml import types
from streamconv.core.ggml.block_type import BlockType, Plane, expand, halves, ratio, widened
from streamconv.core.tensors import Array

_LOW, _FIFTH = Plane("qs", bits=4, run=16), Plane("qh", bits=1, run=1)
_DOUBLED_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)
_LOW_CODES = np.uint64(0x0F0F0F0F0F0F0F0F)
_LARGEST_EXPONENT = 252  # with which every code is a finite float32
_ROUNDER = np.float32(3 << 22)  # adding it leaves a small number's nearest integer in the lowest bits


class Q8_0(BlockType):
    """A value is d * code, and the largest magnitude has the code 127 or -127."""

    dtype = types.Q8_0
    layout = np.dtype([("d", "<f2"), ("qs", "V32")])

    def encode(self, values: Array, blocks: Array) -> None:
        patterns = values.view(f"u{values.itemsize}")
        scales = _floats(_greatest(patterns & (_sign_bit(values) - 1))) / 127
        blocks["d"] = halves(scales)
        steps = _in_steps(widened(values), scales)
        words = steps.view(np.uint32)
        words |= 1  # this moves only a tie across a boundary, so that it rounds away from zero
        steps += _ROUNDER
        blocks["qs"] = words.astype(np.uint8).view("V32")

    def decode(self, blocks: Array, values: Array) -> None:
        expand(values, np.array(blocks["qs"]).view(np.int8), blocks["d"])


class _Centred(BlockType):
    """A value is d * (code - zero). The first value of the largest magnitude has the code 0."""

    zero: ClassVar[int]

    def encode(self, values: Array, blocks: Array) -> None:
        scales = _peaks(values) / -self.zero
        blocks["d"] = halves(scales)
        steps = _in_steps(widened(values), scales, self.zero + 0.5)
        codes = steps.astype(np.uint8)
        del steps
        codes -= (codes == 2 * self.zero).view(np.uint8)  # the peak's opposite is one past the last code
        self._store(blocks, codes)

    def decode(self, blocks: Array, values: Array) -> None:
        expand(values, self._codes(blocks, self.zero), blocks["d"])


class Q4_0(_Centred):
    """Four bits for each value, around zero."""

    dtype = types.Q4_0
    layout = np.dtype([("d", "<f2"), ("qs", "V16")])
    planes = (_LOW,)
    zero = 8


class Q5_0(_Centred):
    """Five bits for each value, around zero."""

    dtype = types.Q5_0
    layout = np.dtype([("d", "<f2"), ("qh", "V4"), ("qs", "V16")])
    planes = (_LOW, _FIFTH)
    zero = 16


class _Ranged(BlockType):
    """A value is d * code + m, and the codes span the block's range."""

    def encode(self, values: Array, blocks: Array) -> None:
        floats = widened(values)
        lows, highs = _greatest(floats, np.minimum), _greatest(floats)
        if (zeros := np.flatnonzero(lows == 0)).size:  # ggml keeps the sign of the first zero
            rows = floats.reshape(-1, 32)[zeros]
            lows[zeros] = rows[np.arange(zeros.size), (rows == 0).argmax(axis=1)]
            del rows
        scales = np.abs(highs - lows) / self.top
        blocks["d"], blocks["m"] = halves(scales), halves(lows)
        floats -= lows.repeat(32)
        self._store(blocks, _in_steps(floats, scales, 0.5).astype(np.uint8))

    def decode(self, blocks: Array, values: Array) -> None:
        expand(values, self._codes(blocks), blocks["d"], blocks["m"])


class Q4_1(_Ranged):
    """Four bits for each value, from the block's least."""

    dtype = types.Q4_1
    layout = np.dtype([("d", "<f2"), ("m", "<f2"), ("qs", "V16")])
    planes = (_LOW,)


class Q5_1(_Ranged):
    """Five bits for each value, from the block's least."""

    dtype = types.Q5_1
    layout = np.dtype([("d", "<f2"), ("m", "<f2"), ("qh", "V4"), ("qs", "V16")])
    planes = (_LOW, _FIFTH)


class MXFP4(BlockType):
    """A value is a 4-bit float times 2 ** (e - 127). Its blocks are only made from another file's, by `repack`."""

    dtype = types.MXFP4
    layout = np.dtype([("e", "u1"), ("qs", "V16")])
    planes = (_LOW,)

    def repack(self, pairs: Array, exponents: Array, blocks: Array) -> None:
        """Fill the blocks from bytes that each hold two neighbouring codes, the first in the low bits."""
        first, second = np.ascontiguousarray(pairs).view(np.uint64).reshape(-1, 2).T  # each block's two halves
        even, odd = first & _LOW_CODES | (second & _LOW_CODES) << 4, first >> 4 & _LOW_CODES | second & ~_LOW_CODES
        packed = odd.view(np.uint8).astype("<u2") << 8
        packed |= even.view(np.uint8)
        blocks["e"], blocks["qs"] = exponents.reshape(-1), packed.view("V16")

    def decode(self, blocks: Array, values: Array) -> None:
        halved = np.ldexp(np.float32(1), blocks["e"].astype(np.int32) - 128)
        expand(values, _DOUBLED_E2M1[self._codes(blocks)], halved)  # `take` would widen all the codes first

    def first_unusable(self, blocks: Array) -> int | None:
        return int(blocks["e"].argmax()) if blocks["e"].max() > _LARGEST_EXPONENT else None


def _in_steps(floats: Array, scales: Array, addend: float = 0) -> Array:
    """Multiply the values in place by the reciprocals of their unrounded scales, as ggml does, and add a constant."""
    reciprocals = ratio(1, scales)
    floats *= reciprocals.repeat(32)
    if addend:
        floats += addend
    if (overflowed := np.isinf(reciprocals)).any():  # d is 0 in float16. ggml's codes are then 0 on x86-64
        floats.reshape(-1, 32)[overflowed] = 0
    return floats


def _greatest(values: Array, greater: np.ufunc = np.maximum) -> Array:
    """The greatest of each 32 values. Comparing whole shifted vectors is much faster than reducing a short axis."""
    values, width = values.reshape(-1), 32
    for shift in (16, 8, 4, 2, 1):
        if 2 * shift * values.itemsize == 16:  # only the first 16 bytes of each block still count
            values, width = values.view("V16")[:: 16 // shift].copy().view(values.dtype), 2 * shift
        result = np.empty_like(values)
        greater(values[:-shift], values[shift:], out=result[:-shift])
        values = result
    return values[::width].copy()


def _peaks(values: Array) -> Array:
    """Each block's first value of the largest magnitude, with its sign. That of a block of zeros is +0."""
    patterns, sign = values.view(f"u{values.itemsize}"), _sign_bit(values)
    # As unsigned integers, negative values come last. As signed integers, positive ones do.
    negative, positive = _greatest(patterns), _greatest(values.view(f"i{values.itemsize}")).view(patterns.dtype)
    below, above = negative & (sign - 1), positive & (sign - 1)
    peaks = np.where(below > above, negative, positive)
    ties = np.flatnonzero((below == above) & (negative != positive) & (above > 0))
    rows = patterns[ties]
    peaks[ties] = rows[np.arange(ties.size), (rows & (sign - 1)).argmax(axis=1)]
    return _floats(peaks) + 0


def _sign_bit(values: Array) -> int:
    return 1 << (8 * values.itemsize - 1)


def _floats(patterns: Array) -> Array:
    return widened(patterns) if patterns.itemsize == 2 else patterns.view(np.float32)

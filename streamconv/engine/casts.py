"""Casts between number types, on their bits as unsigned integers, equal to torch's but for NaN payloads.

Like torch, everything goes through float32 and rounds to nearest even. Unlike torch, so do casts to integers.
"""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from streamconv.core.dtypes import BF16, F8_E4M3, F8_E8M0, F16, F32, F64, DType
from streamconv.core.tensors import Array
from streamconv.engine.tiles import boxes, slices

Converter = Callable[[Array, Array], object]  # given the output, then the values
BLOCK = 1 << 17  # elements at a time: few enough to stay in the cache, many enough to spend the time outside the GIL
_INFINITY = {F8_E4M3: 0x7F, BF16: 0x7F80, F16: 0x7C00, F32: 0x7F800000}
_HALF_NORMAL = 127 - 14  # the exponent field, in float32, of the least normal float16
_HALF_TOO_LARGE = 0x477FF000  # the least float32 that rounds to an infinite float16
# Mantissa bits, exponent bias, and the codes that are not finite.
_FLOAT8: dict[str, tuple[int, int, dict[int, float]]] = {
    "F8_E4M3": (3, 7, {0x7F: np.nan, 0xFF: np.nan}),
    "F8_E5M2": (2, 15, dict.fromkeys((0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF), np.nan) | {0x7C: np.inf, 0xFC: -np.inf}),
    "F8_E4M3FNUZ": (3, 8, {0x80: np.nan}),
    "F8_E5M2FNUZ": (2, 16, {0x80: np.nan}),
}


class Overflow(Exception):
    """Raised for a value that a dtype cannot hold. Its text is that value."""


def bits(dtype: DType) -> np.dtype[Any]:
    """Return the numpy dtype in which raw elements travel: an unsigned integer of their size, or a void for blocks."""
    return np.dtype(f"V{dtype.size}" if dtype.block > 1 else f"<u{dtype.size}")


def is_lossless(source: DType, target: DType) -> bool:
    """Return whether a cast between these floating types keeps every value."""
    return source == target or (target == F32 and source != F64) or (source.code in _FLOAT8 and target.size > 1)


def can_overflow(source: DType, target: DType) -> bool:
    """Return whether a cast between these floating types can make a finite value infinite or NaN."""
    return not is_lossless(source, target) and (source != F16 or target.size == 1)


class Caster:
    """Casts arrays of at most BLOCK elements, in scratch arrays that belong to one thread."""

    _floats: Array = np.empty(0, np.float32)  # `widen` replaces it with one that is long enough

    @cached_property
    def _words(self) -> Array:
        return np.empty(BLOCK + 2, np.uint32)  # with room for `_shifted_words`

    @cached_property
    def _shifted_words(self) -> Array:
        """`_words` from its third byte on, so that the low half of each word here is the high half of one there."""
        return self._words.view(np.uint16)[1:-1].view(np.uint32)

    @cached_property
    def _indices(self) -> Array:
        return np.empty(BLOCK, np.intp)

    def converter(self, target: DType, source: DType) -> Converter:
        """Return the function that casts one block. It is chosen once, as Python between numpy calls holds the GIL."""
        if source == target:
            return np.copyto
        if source.is_packed or target.is_packed:
            raise TypeError(f"only an op can convert {source.name} to {target.name}")
        if target == F32:
            return lambda out, values: self.widen(values, source, out.view(np.float32))
        if source.size <= 2 and target.floating:
            return partial(self._look_up, _table(source, target))
        return lambda out, values: self.narrow(out, target, self.widen(values, source))

    def refuse_overflow(self, out: Array, target: DType, values: Array, source: DType) -> None:
        """Raise `Overflow` if a finite one of the `values` was cast to an element of `out` that is not finite."""
        before = values.view("<f8") if source == F64 else self.widen(values, source)
        lost = np.isfinite(before) & non_finite(out, target)
        if lost.any():
            raise Overflow(f"{before[lost][0]:.6g}")

    def widen(self, values: Array, source: DType, out: Array | None = None) -> Array:
        """Return raw elements as float32 values: in `out` if it is given, or else in scratch that is soon reused."""
        if source == F32 and out is None:
            return values.view(np.float32)
        if out is None:
            if len(self._floats) <= values.size:
                self._floats = np.empty(max(values.size, BLOCK) + 1, np.float32)
            out = _like(self._floats, values)
            if source == BF16:  # a word that is written two bytes on is one float's high half, and the next one's low
                self._floats[0] = 0
                _like(self._floats.view(np.uint16)[1:-1].view(np.uint32), values)[...] = values
                return out
        if source == BF16:
            words = out.view(np.uint32)
            words[...] = values
            np.left_shift(words, 16, out=words)
        elif source in (F32, F64):
            out[...] = values.view(f"<f{source.size}")
        elif source.is_integer:
            out[...] = values.view(source.name)
        else:
            self._look_up(every_value(source), out, values)
        return out

    def narrow(self, out: Array, target: DType, floats: Array) -> None:
        """Write float32 values as raw elements of `target`. Raises `Overflow` if an integer type cannot hold one."""
        if target == BF16:
            self._narrow_to_bfloat(out, floats)
        elif target.is_integer:
            self._narrow_to_integer(out.view(target.name), floats)
        elif not target.floating:
            raise TypeError(f"nothing rounds to {target.name}, so an op must write its bits itself")
        elif target.size == 1:
            self._narrow_to_float8(out, target, floats.view(np.uint32))
        elif target != F16 or not self._narrow_to_half(out, floats.view(np.uint32)):
            out.view(f"<f{target.size}")[...] = floats

    def _narrow_to_bfloat(self, out: Array, floats: Array) -> None:
        sums, halves = _like(self._words, floats), self._indices.view(np.uint16)
        highs, lows = _like(halves, floats), _like(halves[BLOCK:], floats)
        # Adding half rounds ties up. Only a tie leaves the low half zero, and clearing its last bit makes it even.
        np.add(floats.view(np.uint32), 0x8000, out=sums)
        lows[...] = sums
        np.sign(lows, out=lows)
        np.bitwise_or(lows, 0xFFFE, out=lows)
        highs[...] = _like(self._shifted_words, floats)
        np.bitwise_and(highs, lows, out=out)
        if np.isnan(floats.max()):
            out[np.isnan(floats)] = 0x7FC0

    def _narrow_to_integer(self, out: Array, floats: Array) -> None:
        rounded, limits = np.rint(floats, out=_like(self._words.view(np.float32), floats)), np.iinfo(out.dtype)
        for extreme in (float(rounded.min()), float(rounded.max())):
            if not limits.min <= extreme <= limits.max:  # also true of NaN
                raise Overflow(f"{extreme:.6g}")
        out[...] = rounded

    def _narrow_to_float8(self, out: Array, target: DType, words: Array) -> None:
        """Look up each value's high 16 bits, with the lowest set if any of the other 16 is.

        That bit is all that rounding needs of them: whether the value is exactly halfway between two codes.
        """
        highs = _like(self._words, words)
        np.bitwise_and(words, 0xFFFF, out=highs)
        np.add(highs, 0xFFFF, out=highs)
        np.bitwise_or(highs, words, out=highs)
        np.right_shift(highs, 16, out=highs)
        self._look_up(_float8_codes(target), out, highs)

    def _look_up(self, table: Array, out: Array, codes: Array) -> None:
        indices = _like(self._indices, codes)
        indices[...] = codes
        if out.flags.c_contiguous:
            table.take(indices, out=out, mode="clip")  # the quickest mode; no code is out of bounds
        else:  # numpy would copy it in and out again
            out[...] = table.take(indices, out=_like(self._words.view(out.dtype), codes), mode="clip")

    def _narrow_to_half(self, out: Array, words: Array) -> bool:
        """Twice as quick as numpy's cast, which takes an element at a time. False if any value is too large.

        Each magnitude is added to a float whose last place is the result's, so that the processor rounds it. That
        float's low bits already hold the result's exponent, so the sum's low 16 bits are the float16.
        """
        sums, addends = _like(self._words, words), _like(self._indices.view(np.uint32), words)
        np.bitwise_and(words, 0x7FFFFFFF, out=sums)
        if sums.max(initial=0) >= _HALF_TOO_LARGE:
            return False
        np.right_shift(sums, 23, out=addends)
        np.maximum(addends, _like(_least_exponents(), words), out=addends)
        np.multiply(addends, (1 << 23) + (1 << 10), out=addends)
        np.add(addends, (13 << 23) - (_HALF_NORMAL << 10), out=addends)
        np.add(sums.view(np.float32), addends.view(np.float32), out=sums.view(np.float32))
        halves, signs = (_like(half, words) for half in self._indices.view(np.uint16).reshape(2, -1))
        halves[...] = sums
        signs[...] = np.right_shift(words, 16, out=sums)
        np.bitwise_or(halves, np.bitwise_and(signs, 0x8000, out=signs), out=out)
        return True


def non_finite(values: Array, dtype: DType) -> Array:
    """Return which raw elements of a floating type of up to 32 bits are infinite or NaN."""
    if dtype.size == 1:
        return np.asarray(~np.isfinite(every_value(dtype))[values])
    return np.asarray((values << 1) >= _INFINITY[dtype] << 1)  # the shift drops the sign


def all_finite(values: Array, dtype: DType) -> bool:
    """Return whether all raw elements of a floating type of up to 32 bits are finite."""
    if dtype not in _INFINITY:
        return not any(non_finite(values[slices(box)], dtype).any() for box in boxes(values.shape, BLOCK))
    # Two reductions and no temporary: the signed one sees only positive values.
    signed, sign = values.view(f"<i{dtype.size}"), 1 << (dtype.bits - 1)
    return max(int(signed.max()), int(values.max()) - sign) < _INFINITY[dtype]


def _like(scratch: Array, array: Array) -> Array:
    return scratch[: array.size].reshape(array.shape)


@cache
def _least_exponents() -> Array:
    return np.full(BLOCK, _HALF_NORMAL, np.uint32)  # numpy's maximum with a scalar is several times slower


@cache
def every_value(dtype: DType) -> Array:
    """Return a table of the float32 value of every bit pattern of float16 or of an 8-bit float."""
    codes = np.arange(1 << dtype.bits)
    if dtype == F16:
        return codes.astype(np.uint16).view(np.float16).astype(np.float32)
    if dtype.code == "F8_E8M0":
        return np.append(np.ldexp(1.0, codes[:-1] - 127), np.nan).astype(np.float32)
    width, bias, special = _FLOAT8[dtype.code]
    exponents, mantissas = np.divmod(codes % 128, 1 << width)
    leading_ones = np.where(exponents > 0, 2.0**width, 0)  # a subnormal has none
    values = np.ldexp(mantissas + leading_ones, np.maximum(exponents, 1) - bias - width)
    values[128:] *= -1
    values[list(special)] = list(special.values())
    return np.asarray(values, np.float32)


@cache
def _float8_codes(dtype: DType) -> Array:
    """The nearest code of an 8-bit type for every bfloat16, by its bits. What is too large gets a non-finite code."""
    highs = np.arange(1 << 16, dtype=np.uint32)
    magnitudes = highs & 0x7FFF
    if dtype == F8_E8M0:  # only an exponent. As in torch, ties round up, except to the least normal float32
        return np.asarray(np.minimum((magnitudes + 0x3F + (magnitudes >= 0x80)) >> 7, 0xFF), np.uint8)
    width, bias, special = _FLOAT8[dtype.code]
    beyond = min(special)  # the code after the largest finite one
    exponents = np.maximum(magnitudes.astype(np.int32) >> 7, 128 - bias) - 127  # subnormals have the least
    with np.errstate(all="ignore"):
        steps = np.rint(np.ldexp((magnitudes << 16).view(np.float32), width - exponents))
    codes = np.fmin(steps + ((exponents + bias - 1) << width), beyond).astype(np.uint8)
    signs = (highs >> 15 << 7).astype(np.uint8)
    if beyond == 0x80:  # its one NaN takes the place of negative zero
        return np.asarray(np.where(codes == 0, codes, codes | signs))
    codes[magnitudes > _INFINITY[BF16]] = 0x7F
    return np.asarray(codes | signs)


@cache
def _table(source: DType, target: DType) -> Array:
    codes, caster = np.arange(1 << source.bits, dtype=bits(source)), Caster()
    table = np.empty(len(codes), bits(target))
    with np.errstate(all="ignore"):
        caster.narrow(table, target, caster.widen(codes, source))
    return table

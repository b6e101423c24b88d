"""Casts between number types, on their bits as unsigned integers, equal to torch's but for NaN payloads.

Like torch, everything goes through float32 and rounds to nearest even. Unlike torch, so do casts to integers.

numkong does the rounding. It is right for values that are finite in both types. It turns some NaNs into numbers and
saturates in FP8, differently on each processor, so the results for all other values are written here.
"""

from functools import cache
from typing import Any

import numkong
import numpy as np

from streamconv.core.dtypes import BF16, F8_E4M3, F8_E8M0, F16, F32, F64, DType
from streamconv.core.tensors import Array

_NUMKONG_NAMES: dict[DType, Any] = {F32: "f32", BF16: "bf16", F16: "f16", F8_E4M3: "e4m3"}
# Each source and target that numkong is given. On Arm it takes bfloat16 to float32 or to FP8 through float16, which
# loses values, and its E5M2 loses infinities.
_BY_NUMKONG = {
    *((F32, target) for target in (BF16, F16, F8_E4M3)),
    *((F8_E4M3, target) for target in (BF16, F16, F32)),
    *((BF16, F16), (F16, BF16), (F16, F32)),
}
_INFINITY = {F8_E4M3: 0x7F, BF16: 0x7F80, F16: 0x7C00, F32: 0x7F800000}  # the least magnitude that is not finite
# For a source and a target, the least magnitude that rounds past the target's largest value.
_TOO_LARGE = {(F32, BF16): 0x7F7F8000, (F32, F16): 0x477FF000, (F32, F8_E4M3): 0x43E80001, (BF16, F16): 0x4780}
# Mantissa bits, exponent bias, and the codes that are not finite.
_FLOAT8: dict[str, tuple[int, int, dict[int, float]]] = {
    "F8_E4M3": (3, 7, {0x7F: np.nan, 0xFF: np.nan}),
    "F8_E5M2": (2, 15, dict.fromkeys((0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF), np.nan) | {0x7C: np.inf, 0xFC: -np.inf}),
    "F8_E4M3FNUZ": (3, 8, {0x80: np.nan}),
    "F8_E5M2FNUZ": (2, 16, {0x80: np.nan}),
}
_EXAMINED_AT_ONCE = 1 << 15  # elements of an array that has values which are not finite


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


def cast(out: Array, target: DType, values: Array, source: DType, *, checked: bool = True) -> None:
    """Write raw elements of `source` as those of `target`. Temporaries may take 4 bytes for each, and `out`'s size.

    A finite value that is too large raises `Overflow`, or unless it is `checked` becomes infinite, or NaN in FP8.
    """
    if source == target:
        out[...] = values
    elif (source, target) in _BY_NUMKONG:
        _by_numkong(out, target, values, source, checked)
    elif source.is_packed or target.is_packed:
        raise TypeError(f"only an op can convert {source.name} to {target.name}")
    elif target == F32:
        _to_float32(out.view(np.float32), values, source, checked)
    elif source != F32:
        cast(out, target, widen(values, source, checked=checked).view(np.uint32), F32, checked=checked)
    elif target == F64:
        out.view("<f8")[...] = values.view(np.float32)
    elif target.is_integer:
        _to_integer(out.view(target.name), values.view(np.float32))
    else:
        raise TypeError(f"nothing rounds to {target.name}, so an op must write its bits itself")


def widen(values: Array, source: DType, *, checked: bool = True) -> Array:
    """Return raw elements as float32 values: a view of those that are float32, and otherwise a new array."""
    if source == F32:
        return values.view(np.float32)
    if source == BF16:
        # Written two bytes late, each zero-extended value is the high half of a word, and its zeros the next one's low.
        halves = np.empty(2 * values.size + 1, np.uint16)
        halves[0] = 0
        halves[1:].view(np.uint32).reshape(values.shape)[...] = values
        return halves[:-1].view(np.float32).reshape(values.shape)
    words = np.empty(values.shape, np.uint32)
    cast(words, F32, values, source, checked=checked)
    return words.view(np.float32)


def narrow(floats: Array, target: DType) -> Array:
    """Return float32 values as raw elements of a floating type. Those that are too large are not finite there."""
    out = np.empty(floats.shape, bits(target))
    cast(out, target, floats.view(np.uint32), F32, checked=False)
    return out


def non_finite(values: Array, dtype: DType) -> Array:
    """Return which raw elements of a floating type of up to 32 bits are infinite or NaN."""
    if dtype not in _INFINITY:
        return np.asarray(~np.isfinite(_every_value(dtype))[values])
    return np.asarray((values << 1) >= _INFINITY[dtype] << 1)  # the shift drops the sign


def all_finite(values: Array, dtype: DType) -> bool:
    """Return whether all raw elements of a floating type of up to 32 bits are finite."""
    if dtype not in _INFINITY:
        return not non_finite(values, dtype).any()
    return _largest_magnitude(values) < _INFINITY[dtype]


def _largest_magnitude(values: Array) -> int:
    """The highest of floats' bits without their signs. As signed integers the positive ones come last."""
    if not values.size:
        return 0
    negative = int(np.maximum.reduce(values, None)) - (1 << 8 * values.itemsize - 1)
    return max(negative, int(np.maximum.reduce(values.view(f"<i{values.itemsize}"), None)))


def _by_numkong(out: Array, target: DType, values: Array, source: DType, checked: bool) -> None:
    if not values.size:
        return
    if values.strides[-1] != values.itemsize:  # numkong would take them one at a time
        values = values.copy()
    dense = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
    limit = _TOO_LARGE.get((source, target), _INFINITY[source])
    largest = _largest_magnitude(values)  # first, since numpy brings them into the cache much faster than numkong
    numkong.astype(_tensor(values, source), _NUMKONG_NAMES[target], out=_tensor(dense, target))
    if largest >= limit:
        for start in range(0, values.size, _EXAMINED_AT_ONCE):
            run = slice(start, start + _EXAMINED_AT_ONCE)
            elements = values.flat[run]
            beyond = (elements << 1) >= limit << 1
            dense.reshape(-1)[run][beyond] = _non_finite_results(elements[beyond], source, target, checked)
    if dense is not out:
        out[...] = dense


def _tensor(elements: Array, dtype: DType) -> numkong.Tensor:
    """The same memory under its true type, which numpy has no name for."""
    address = elements.__array_interface__["data"][0]
    return numkong.from_pointer(address, elements.shape, _NUMKONG_NAMES[dtype], strides=elements.strides)


def _non_finite_results(elements: Array, source: DType, target: DType, checked: bool) -> Array:
    """What elements become that are NaN, infinite or too large. These bits are part of the stored outputs."""
    floats = widen(elements, source) if source in (F32, BF16) else _every_value(source)[elements]
    if checked and (finite := np.isfinite(floats)).any():
        raise Overflow(f"{floats[finite][0]:.6g}")
    signs = np.signbit(floats).astype(bits(target)) << target.bits - 1
    if target == F8_E4M3:
        return np.asarray(signs | _INFINITY[target])
    if target == BF16:
        return np.where(np.isnan(floats), 0x7FC0, signs | _INFINITY[target])
    with np.errstate(all="ignore"):
        return floats.astype(f"<f{target.size}").view(bits(target))


def _to_float32(out: Array, values: Array, source: DType, checked: bool) -> None:
    if source == BF16:
        out[...] = widen(values, BF16)
    elif source == F64:
        doubles = values.view("<f8")
        with np.errstate(all="ignore"):
            out[...] = doubles
        if checked and (lost := np.isinf(out) & np.isfinite(doubles)).any():
            raise Overflow(f"{doubles[lost][0]:.6g}")
    elif source.is_integer:
        out[...] = values.view(source.name)
    else:
        out[...] = _every_value(source)[values]


def _to_integer(out: Array, floats: Array) -> None:
    rounded, limits = np.rint(floats), np.iinfo(out.dtype)
    for extreme in (float(rounded.min()), float(rounded.max())):
        if not limits.min <= extreme <= limits.max:  # also true of NaN
            raise Overflow(f"{extreme:.6g}")
    out[...] = rounded


@cache
def _every_value(dtype: DType) -> Array:
    """The float32 value of every bit pattern of float16 or of an 8-bit float."""
    codes = np.arange(1 << dtype.bits)
    if dtype == F16:
        with np.errstate(invalid="ignore"):  # which Arm raises for a signalling NaN
            return codes.astype(np.uint16).view(np.float16).astype(np.float32)
    if dtype == F8_E8M0:
        return np.append(np.ldexp(1.0, codes[:-1] - 127), np.nan).astype(np.float32)
    width, bias, special = _FLOAT8[dtype.code]
    exponents, mantissas = np.divmod(codes % 128, 1 << width)
    leading_ones = np.where(exponents > 0, 2.0**width, 0)  # a subnormal has none
    values = np.ldexp(mantissas + leading_ones, np.maximum(exponents, 1) - bias - width)
    values[128:] *= -1
    values[list(special)] = list(special.values())
    return np.asarray(values, np.float32)

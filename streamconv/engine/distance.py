"""Measure how far two tensors are apart, whatever their dtypes.

Elements are compared as numbers, exactly: so -0.0 equals 0.0, and a bfloat16 its widening to float32. NaN equals NaN.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from streamconv.core.casts import bits, is_lossless, narrow, widen
from streamconv.core.dtypes import BF16, F16, F32, F64, DType
from streamconv.core.plans import is_transposed
from streamconv.core.tensors import Array, Recipe
from streamconv.core.views import Box, Shape, position
from streamconv.engine.blas import blas_on_one_thread
from streamconv.engine.comparison import Counterparts, blocks, count_non_finite, side_by_side
from streamconv.engine.pool import Engine
from streamconv.engine.tiles import BLOCK

_BLOCK = BLOCK // 4  # since several arrays of float64 are held at once
_EXACT_IN_FLOAT64 = 1 << 53
_LOW_BITS = 0x7FF  # without which any 64-bit integer is exact in float64


class Rounding(NamedTuple):
    """A possible explanation of a difference: one tensor is the other, rounded to nearest in this dtype."""

    second_from_first: bool
    dtype: DType


class TensorDistance(Struct, gc=False):
    """How far apart two tensors or tiles are. Sizes and norms cover the elements that are finite in both."""

    differing: int = 0
    non_finite: int = 0  # of those, the ones that are NaN or infinite on either side
    shared_non_finite: int = 0  # elements that are the same NaN or infinity on both
    largest: float = 0.0
    at: Shape | None = None  # where that is; or else the first that differs
    norm: float = 0.0  # of the differences
    first_norm: float = 0.0
    roundings: tuple[Rounding, ...] | None = None  # those that explain it; None if it was equal, and so not measured

    def add(self, other: "TensorDistance") -> None:
        if other.differing and (self.at is None or other.largest > self.largest):
            self.largest, self.at = other.largest, other.at
        self.differing += other.differing
        self.non_finite += other.non_finite
        self.shared_non_finite += other.shared_non_finite
        self.norm = math.hypot(self.norm, other.norm)
        self.first_norm = math.hypot(self.first_norm, other.first_norm)
        if self.roundings is None or other.roundings is None:
            self.roundings = None
        else:
            self.roundings = tuple(each for each in self.roundings if each in other.roundings)


def has_numbers(dtype: DType) -> bool:
    """Return whether its elements are numbers. Packed types are compared only as bytes or as whole blocks."""
    return not dtype.is_packed


@blas_on_one_thread()
def measure(engine: Engine, pairs: Sequence[Counterparts], advance: Callable[[int], None]) -> dict[str, TensorDistance]:
    """Return each pair's distance. Equal tiles are skipped, and read again only if their tensor differs elsewhere."""
    found = _totals(engine, pairs, advance, skip_equal=True)
    partly_equal = [pair for pair in pairs if found[pair.name].differing and found[pair.name].roundings is None]
    return found | _totals(engine, partly_equal, lambda _: None, skip_equal=False)


def _totals(
    engine: Engine, pairs: Sequence[Counterparts], advance: Callable[[int], None], *, skip_equal: bool
) -> dict[str, TensorDistance]:
    # Two matrices that are both stored transposed are compared as they lie, which spares transposing either.
    flipped = {pair.name for pair in pairs if _lies_transposed(pair.first) and _lies_transposed(pair.second)}
    as_stored = (_transposed(pair) if pair.name in flipped else pair for pair in pairs)
    totals: dict[str, TensorDistance] = {}
    for name, distance in side_by_side(engine, as_stored, partial(_of_a_tile, skip_equal), advance):
        if distance.at and name in flipped:
            distance.at = distance.at[::-1]
        if totals.setdefault(name, distance) is not distance:
            totals[name].add(distance)
    return {pair.name: totals.get(pair.name) or TensorDistance() for pair in pairs}


def _lies_transposed(recipe: Recipe) -> bool:
    return len(recipe.shape) == 2 and bool(recipe.parts) and all(map(is_transposed, recipe.parts))


def _transposed(pair: Counterparts) -> Counterparts:
    return Counterparts(pair.name, pair.first.transposed(), pair.second.transposed(), pair.shape[::-1])


def _of_a_tile(skip_equal: bool, pair: Counterparts, box: Box, first: Array, second: Array) -> TensorDistance:
    dtypes = pair.first.dtype, pair.second.dtype
    with np.errstate(all="ignore"):
        if skip_equal and (equal := _if_equal(first, second, dtypes)):
            return equal
        total = TensorDistance(roundings=_possible_roundings(*dtypes))
        for start, ours, theirs in blocks(first, second, _BLOCK):
            distance = _of_a_block(ours, theirs, dtypes, total.roundings or ())
            if distance.at:
                distance.at = tuple(position(box, start + distance.at[0]))
            total.add(distance)
    return total


def _if_equal(first: Array, second: Array, dtypes: tuple[DType, DType]) -> TensorDistance | None:
    """The distance, if the tiles have the same bits, or would have in float32."""
    dtype = dtypes[0] if dtypes[0] == dtypes[1] else F32
    if dtypes[0] != dtypes[1] and not all(each.floating and each != F64 for each in dtypes):
        return None
    found = TensorDistance()
    for _, ours, theirs in blocks(first, second):
        if dtypes[0] != dtypes[1]:
            ours = widen(ours, dtypes[0]).view(bits(F32))
            theirs = widen(theirs, dtypes[1]).view(bits(F32))
        if not np.array_equal(ours, theirs):
            return None
        found.shared_non_finite += sum(count_non_finite(ours, dtype))
    return found


def _of_a_block(
    first: Array, second: Array, dtypes: tuple[DType, DType], roundings: tuple[Rounding, ...]
) -> TensorDistance:
    if dtypes[0].block > 1:
        changed = np.flatnonzero(first != second)
        return TensorDistance(differing=len(changed), at=(int(changed[0]),) if len(changed) else None, roundings=())
    (ours, our_rest), (theirs, their_rest) = _numbers(first, dtypes[0]), _numbers(second, dtypes[1])
    found = TensorDistance(roundings=tuple(each for each in roundings if _explains(each, ours, theirs)))
    gaps = ours - theirs
    if our_rest is not None:
        gaps = gaps + our_rest
    if their_rest is not None:
        gaps = gaps - their_rest
    gaps = np.abs(gaps)
    at = int(gaps.argmax())  # which finds a NaN too
    if not math.isfinite(gaps[at]):
        special = ~(np.isfinite(ours) & np.isfinite(theirs))
        unequal = special & ~_same(ours, theirs)
        found.non_finite = int(np.count_nonzero(unequal))
        found.shared_non_finite = int(np.count_nonzero(special)) - found.non_finite
        gaps[special], ours = 0, np.where(special, 0, ours)
        at = int(gaps.argmax() if gaps.any() else unequal.argmax())
    found.differing = found.non_finite + int(np.count_nonzero(gaps != 0))
    found.largest, found.at = float(gaps[at]), (at,) if found.differing else None
    found.norm, found.first_norm = _norm(gaps), _norm(ours)
    return found


def _numbers(elements: Array, dtype: DType) -> tuple[Array, Array | None]:
    """The elements in float64 or complex128, and for 64-bit integers the rest that this cannot hold."""
    if dtype == F64:
        return elements.view("<f8"), None
    if dtype.floating:
        return widen(elements, dtype).astype(np.float64), None
    if dtype.code == "C64":
        return elements.view("<c8").astype(np.complex128), None
    integers = elements.view(f"<i{dtype.size}") if dtype.code.startswith("I") else elements
    numbers = integers.astype(np.float64)
    if dtype.bits < 64:
        return numbers, None
    rest = (integers & _LOW_BITS) * (np.abs(numbers) >= _EXACT_IN_FLOAT64)
    return (integers - rest).astype(np.float64), rest.astype(np.float64)


def _same(ours: Array, theirs: Array) -> Array:
    return np.asarray((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)))


def _norm(values: Array) -> float:
    norm = math.sqrt(np.vdot(values, values).real)
    if 1e-140 < norm < math.inf:
        return norm
    largest = float(np.abs(values).max())  # the squares of a float64 tensor may underflow or overflow
    if not 0 < largest < math.inf:
        return largest
    scaled = values / largest
    return largest * math.sqrt(np.vdot(scaled, scaled).real)


def _possible_roundings(first: DType, second: DType) -> tuple[Rounding, ...]:
    """The likeliest first: a tensor is usually rounded to the dtype that it is stored in."""
    if not (first.floating and second.floating):
        return ()
    found = []
    for second_from_first, source, result in ((True, first, second), (False, second, first)):
        for dtype in (BF16, F16, F32):
            if not is_lossless(source, dtype) and (result == F64 or is_lossless(dtype, result)):
                found.append((dtype != result, Rounding(second_from_first, dtype)))
    return tuple(rounding for _, rounding in sorted(found, key=lambda entry: entry[0]))


def _explains(rounding: Rounding, first: Array, second: Array) -> bool:
    source, result = (first, second) if rounding.second_from_first else (second, first)
    rounded = widen(narrow(source.astype(np.float32), rounding.dtype), rounding.dtype)
    return bool(np.array_equal(rounded, result) or _same(rounded, result).all())

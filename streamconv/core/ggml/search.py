"""Choose the scales and codes of the K types, by a short search.

1. Each group's values become integer positions in its range.
2. The positions are rounded to each of a few grids. A least-squares fit to the codes gives a scale, and its error.
3. The best scales are rounded to the integers that a block stores.
4. The values themselves are rounded, with the scales as they are stored.

Every sum over a group is of integers. So it is exact in any order, and 16-bit integers halve the memory traffic. The
rest is float32 arithmetic on single elements, which gives the same bits on any machine.
"""

from typing import NamedTuple

import numpy as np

from streamconv.core.ggml.block_type import halves, ratio
from streamconv.core.tensors import Array

_LEAST_RANGE = 1e-30  # it keeps reciprocals finite, and is far below anything that a float16 scale can show


class Grids(NamedTuple):
    """Up to eight grids. On each, the code of a position is (position + start) // step.

    They were chosen for the least error on real weights and on several distributions. A group's size * its largest code
    * half a step must be under 32,768, for `_moments` to be exact.
    """

    span: int  # the position of a group's farthest value
    steps: tuple[int, ...]
    starts: tuple[int, ...]


def fit_with_minimum(values: Array, top: int, grids: Grids) -> tuple[Array, Array, Array, Array, Array]:
    """Return d and dmin for each block, a 6-bit scale and minimum for each group of 32, and codes from 0 to `top`."""
    columns = _columns(values, 32)
    lows = np.minimum(columns.min(axis=0), 0)  # a minimum is subtracted, so the range must reach down to zero
    units = np.maximum(columns.max(axis=0) - lows, _LEAST_RANGE) / grids.span
    origins = lows - units / 2  # so that truncating gives the nearest position
    columns -= origins
    columns *= 1 / units
    slopes, intercepts, means = _best_lines(columns.astype(np.int16), grids, highest=-lows / units)
    scales, minimums = slopes * units, -lows - intercepts * units
    d, each_d = _unit(scales, groups=8, top=63)
    dmin, each_dmin = _unit(np.maximum(minimums, 0), groups=8, top=63)
    factors = np.rint(ratio(scales, each_d))
    minimums += (factors * each_d - scales) * means  # rounding the scale has moved the group's mean, so move it back
    shifts = np.rint(ratio(minimums, each_dmin)).clip(0, 63)
    reciprocals = ratio(1, factors * each_d)
    columns *= units * reciprocals
    columns += (origins + shifts * each_dmin) * reciprocals + 0.5
    factors, shifts = (each.astype(np.uint8).reshape(-1, 8) for each in (factors, shifts))
    return d, dmin, factors, shifts, _codes(columns, top)


def fit_around_zero(values: Array, grids: Grids) -> tuple[Array, Array, Array]:
    """Return d for each block, a signed 8-bit scale for each group of 16, and codes from 0 to 63, with zero at 32."""
    columns = _columns(values, 16)
    lows, highs = columns.min(axis=0), columns.max(axis=0)
    # The value of the largest magnitude goes on the negative side, which has one more code.
    units = np.copysign(np.maximum(np.maximum(highs, -lows), _LEAST_RANGE), -(highs + lows)) / grids.span
    columns *= 1 / units
    squares, products = _moments(columns.astype(np.int16), grids, centred=True)
    # That value counts twice in the fit, because a model's output is more sensitive to its large weights.
    steps, starts = np.array([grids.steps, grids.starts], np.float32)[:, :, None]
    peak_codes = np.floor((starts - grids.span) / steps)
    squares += peak_codes * peak_codes
    products -= peak_codes * grids.span
    slopes = products / squares
    products *= slopes  # the squares that a fit explains
    products *= np.maximum(lows / units, highs / units) < 32 * steps - starts  # a grid that needs the code +32 is out
    scales = slopes.take(_best(products)) * units
    d, each_d = _unit(np.abs(scales), groups=16, top=127)
    factors = np.rint(ratio(scales, each_d))
    columns *= ratio(units, factors * each_d)
    columns += 32.5
    return d, factors.astype(np.int8).reshape(-1, 16), _codes(columns, 63)


def _best_lines(positions: Array, grids: Grids, highest: Array) -> tuple[Array, Array, Array]:
    """Fit position = slope * code + intercept on each grid, with an intercept of at most `highest`.

    Returns the slope and the intercept of each group's best fit, and the mean of its codes.
    """
    count, total = len(positions), np.add.reduce(positions.view(np.uint16), dtype=np.uint16).astype(np.float32)
    squares, products, sums = _moments(positions, grids, centred=False)
    intercepts = (squares * total - sums * products) / (count * squares - sums * sums).clip(1, np.inf)
    np.minimum(intercepts, highest, out=intercepts)
    products -= intercepts * sums
    slopes = products / squares.clip(1, np.inf)
    best = _best(slopes * products + intercepts * (2 * total - count * intercepts))  # the squares that a fit explains
    return slopes.take(best), intercepts.take(best), sums.take(best) / count


def _moments(positions: Array, grids: Grids, *, centred: bool) -> Array:
    """For each grid and group, the sums of code * code, of code * position and, unless it is `centred`, of code."""
    moments = np.empty((2 if centred else 3, len(grids.steps), positions.shape[1]), np.int16)
    codes = np.empty_like(positions)
    for number, (step, start) in enumerate(zip(grids.steps, grids.starts, strict=True)):
        np.add(positions, start, out=codes)
        codes //= step
        np.einsum("ij,ij->j", codes, codes, out=moments[0, number])
        np.einsum("ij,ij->j", codes, positions, out=moments[1, number])
        if not centred:
            np.add.reduce(codes, out=moments[2, number])
    del codes

    def estimate(moments: Array) -> Array:
        """The sum of code * position, if each position were in the middle of its step."""
        steps, starts = np.array([grids.steps, grids.starts], moments.dtype)[:, :, None]
        return np.asarray(steps * moments[0] if centred else steps * moments[0] + (steps // 2 - starts) * moments[2])

    # That sum has wrapped around. Its distance from the estimate fits in 16 bits, and so gives it exactly.
    moments[1] -= estimate(moments)
    floats = moments.astype(np.float32)
    floats[1] += estimate(floats)
    return floats


def _best(scores: Array) -> Array:
    """The flat index of each column's best score. It is far faster than `argmax` to put the row in the lowest bits."""
    rows, columns = (np.arange(size, dtype=np.int32) for size in scores.shape)
    ranked = scores.view(np.int32) & ~7
    ranked |= rows[:, None]
    return np.asarray((ranked.max(axis=0) & 7) * len(columns) + columns, np.intp)


def _unit(magnitudes: Array, groups: int, top: int) -> tuple[Array, Array]:
    """The float16 of which each block's largest magnitude is `top` times, and that as float32 for each group."""
    largest = magnitudes.reshape(-1, groups).T.copy().max(axis=0)
    units = halves(largest / top + 2.0**-25)  # a subnormal is coarse, so it is rounded up, or factors would not fit
    return units, units.astype(np.float32).repeat(groups)


def _columns(values: Array, group: int) -> Array:
    """The values as float32, with each group as a column, so that all arithmetic runs along long rows."""
    count = values.size // group
    # Two transposes, of 16 bytes and then of 4, are faster than one.
    words = values.reshape(count, group).view("V16").T.copy().view(np.uint32)
    words = words.reshape(-1, count, 4).transpose(0, 2, 1).copy().reshape(-1, count)
    if values.dtype == np.float32:
        return words.view(np.float32)
    columns = np.empty((group, count), np.uint32)
    np.left_shift(words, 16, out=columns[0::2])
    np.bitwise_and(words, 0xFFFF0000, out=columns[1::2])
    return columns.view(np.float32)


def _codes(columns: Array, top: int) -> Array:
    """Clip and truncate the columns to codes, and return those as bytes in the values' order."""
    words = columns.clip(0, top, out=columns).astype(np.uint16)
    for wider in (np.uint16, np.uint32):  # join four rows into one, which leaves a quarter as much to transpose
        joined = np.left_shift(words[1::2], 4 * np.dtype(wider).itemsize, dtype=wider)
        joined |= words[0::2]
        words = joined
    codes = np.empty(words.shape[::-1], np.uint32)
    np.positive(words, out=codes.T, order="C")  # a copy, which unlike an assignment runs along the long rows
    return codes.reshape(-1).view(np.uint8)

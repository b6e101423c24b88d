"""The search for the scales of the K types."""

from typing import NamedTuple

import numpy as np

from streamconv.core.ggml.block_type import halves, ratio
from streamconv.core.tensors import Array


class Grids(NamedTuple):
    """The grids that are tried for a group. On each, a position's code is (position + start) // step."""

    top: int  # the highest code
    span: int  # the position of the group's extreme value
    steps: tuple[int, ...]
    starts: tuple[int, ...]


def fit_with_minimum(values: Array, grids: Grids) -> tuple[Array, Array, Array, Array, Array]:
    """Return d and dmin for each block, a scale and a minimum for each group of 32, and the codes."""
    columns = _columns(values, 32)
    lows = np.minimum(columns.min(axis=0), 0)
    ranges = columns.max(axis=0) - lows
    units = np.maximum(ranges, 1e-30) / grids.span
    columns -= lows
    columns *= 1 / units
    positions = columns.astype(np.int16)
    total = positions.sum(axis=0, dtype=np.uint16).astype(np.float32)
    sums, squares, products = _moments(positions, grids)
    del positions
    offsets = (squares * total - sums * products) / np.maximum(32 * squares - sums * sums, 1)
    offsets = np.minimum(offsets, -lows / units)
    products -= offsets * sums
    slopes = products / np.maximum(squares, 1)
    best = _best(slopes * products + offsets * (2 * total - 32 * offsets))
    scales, means = slopes.take(best) * units, sums.take(best) / 32
    minimums = -lows - (offsets.take(best) + 0.5) * units
    d, each_d = _unit(scales, 8, 63)
    dmin, each_dmin = _unit(np.maximum(minimums, 0), 8, 63)
    factors = np.rint(ratio(scales, each_d)).clip(0, 63)
    minimums += (factors * each_d - scales) * means
    shifts = np.rint(ratio(minimums, each_dmin)).clip(0, 63)
    reciprocals = ratio(1, factors * each_d)
    columns *= units * reciprocals
    columns += (lows + shifts * each_dmin) * reciprocals + 0.5
    return d, dmin, _bytes(factors, 8), _bytes(shifts, 8), _codes(columns, grids.top)


def fit_around_zero(values: Array, grids: Grids) -> tuple[Array, Array, Array]:
    """Return d for each block, a signed scale for each group of 16, and the codes."""
    columns = _columns(values, 16)
    lows, highs = columns.min(axis=0), columns.max(axis=0)
    units = np.copysign(np.maximum(np.maximum(highs, -lows), 1e-30), -(highs + lows)) / grids.span
    columns *= 1 / units
    _, squares, products = _moments(columns.astype(np.int16), grids)
    slopes = products / np.maximum(squares, 1)
    scales = slopes.take(_best(slopes * products)) * units
    d, each_d = _unit(np.abs(scales), 16, 127)
    factors = np.rint(ratio(scales, each_d)).clip(-128, 127)
    columns *= ratio(units, factors * each_d)
    columns += 32.5
    return d, _bytes(factors, 16), _codes(columns, 63)


def _moments(positions: Array, grids: Grids) -> Array:
    moments = np.empty((3, len(grids.steps), positions.shape[1]), np.int16)
    codes = np.empty_like(positions)
    for step, start, sums, squares, products in zip(grids.steps, grids.starts, *moments, strict=True):
        np.add(positions, start, out=codes)
        codes //= step
        np.add.reduce(codes, axis=0, out=sums)
        np.einsum("ij,ij->j", codes, codes, out=squares)
        np.einsum("ij,ij->j", codes, positions, out=products)
    steps, starts = np.array([grids.steps, grids.starts], np.int16)[:, :, None]
    moments[2] -= steps * moments[1] + (steps // 2 - starts) * moments[0]
    floats = moments.astype(np.float32)
    floats[2] += steps * floats[1] + (steps // 2 - starts) * floats[0]
    return floats


def _best(scores: Array) -> Array:
    ranked = scores.view(np.int32) & ~7 | np.arange(len(scores), dtype=np.int32)[:, None]
    return np.asarray((ranked.max(axis=0) & 7) * scores.shape[1] + np.arange(scores.shape[1]))


def _unit(magnitudes: Array, groups: int, top: int) -> tuple[Array, Array]:
    units = halves(magnitudes.reshape(-1, groups).T.copy().max(axis=0) / top + 2.0**-25)
    return units, units.astype(np.float32).repeat(groups)


def _bytes(factors: Array, groups: int) -> Array:
    return factors.astype(np.int8).reshape(-1, groups)


def _columns(values: Array, group: int) -> Array:
    """The values as float32, with each group as a column, so that all arithmetic runs along long rows."""
    count = values.size // group
    lanes = values.reshape(count, group).view("V16").T.copy().view(np.uint32)
    words = lanes.reshape(-1, count, 4).transpose(0, 2, 1).copy().reshape(-1, count)
    del lanes
    if values.dtype == np.float32:
        return words.view(np.float32)
    columns = np.empty((group, count), np.uint32)
    np.left_shift(words, 16, out=columns[0::2])
    np.bitwise_and(words, 0xFFFF0000, out=columns[1::2])
    return columns.view(np.float32)


def _codes(columns: Array, top: int) -> Array:
    """Clip and truncate the columns to codes, and return those as bytes in the values' order."""
    words = columns.clip(0, top, out=columns).astype(np.uint16)
    pairs = words[1::2] << 8
    pairs |= words[0::2]
    del words
    fours = pairs[1::2].astype(np.uint32)
    fours <<= 16
    fours |= pairs[0::2]
    codes = np.empty(fours.shape[::-1], np.uint32)
    np.positive(fours, out=codes.T, order="C")
    return codes.reshape(-1).view(np.uint8)

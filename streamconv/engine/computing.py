"""Run an op: fetch what a box of a computed tensor needs, and have the op fill that box."""

from collections.abc import Callable, Iterator
from math import prod

import numpy as np
from msgspec.structs import replace

from streamconv.core.dtypes import F32, DType
from streamconv.core.ops.structural import Transpose, swapped
from streamconv.core.tensors import Array, Computed, Need, Recipe, copy_of
from streamconv.core.views import Box, box_shape, in_tensor
from streamconv.engine.casts import BLOCK, Overflow, all_finite, bits, infinite
from streamconv.engine.tiles import Patch, boxes, slices
from streamconv.engine.transfer import Transfer

Fill = Callable[[Patch, Array], None]


class Rounding:
    """The engine's `Floats`, for results of one dtype."""

    def __init__(self, dtype: DType, transfer: Transfer, read: Callable[[Need], Array], room: int) -> None:
        self.dtype, self.transfer, self._read, self.room = dtype, transfer, read, room

    def read(self, need: Need) -> Array:
        return self._read(need)

    def widened(self, elements: Array, dtype: DType) -> Array:
        return self.transfer.caster.widen(elements, dtype)

    def round_into(self, out: Array, values: Array) -> None:
        for at in map(slices, boxes(values.shape, BLOCK)):
            self.transfer.caster.narrow(out[at], self.dtype, values[at])

    def copy(self, out: Array, elements: Array) -> None:
        self.transfer(out, self.dtype, elements, self.dtype)

    def pieces(self, box: Box, together: int = 1) -> Iterator[tuple[tuple[slice, ...], Box]]:
        for inner in boxes(box_shape(box), BLOCK * together):
            yield slices(inner), in_tensor(box, inner)


def bands(tensor: Computed, box: Box, dtype: DType, allowance: int, *, held: bool) -> Iterator[Box]:
    """The box, cut so that a band's inputs take about `allowance` bytes, with its result if that must be `held`."""
    elements = prod(box_shape(box))
    cost = sum(prod(box_shape(need.box)) * need.dtype.size for need in tensor.op.needs(box, dtype))
    if held:
        cost += elements * dtype.size
    limit = max(1, elements * allowance // max(1, cost))
    if isinstance(tensor.op, Transpose):  # cut between its input's rows, so that each of those is visited once
        return (in_tensor(box, swapped(band)) for band in boxes(swapped(box_shape(box)), limit))
    return (in_tensor(box, band) for band in boxes(box_shape(box), limit))


def compute(
    out: Array, dtype: DType, name: str, tensor: Computed, box: Box, fill: Fill, transfer: Transfer, room: int
) -> None:
    """Write a box of the tensor. An element that is infinite, and is not in float32, is an overflow."""
    inputs = [_fetch(name, need, fill) for need in tensor.op.needs(box, dtype)]
    with np.errstate(all="ignore"):
        tensor.op.fill(out, box, inputs, Rounding(dtype, transfer, lambda need: _fetch(name, need, fill), room))
    del inputs
    if not tensor.op.rounds or dtype.size >= F32.size or all_finite(out, dtype):
        return
    for inner in boxes(box_shape(box), BLOCK):
        exact = _fetch(name, Need(tensor, in_tensor(box, inner), F32), fill).view(np.float32)
        lost = np.isfinite(exact) & infinite(out[slices(inner)], dtype)
        if lost.any():
            raise Overflow(f"{exact[lost][0]:.6g}")


def _fetch(name: str, need: Need, fill: Fill) -> Array:
    elements = np.empty(box_shape(need.box) or (1,), bits(need.dtype))  # a scalar gets one axis, as its place has
    recipe = need.tensor if isinstance(need.tensor, Recipe) else copy_of(name, need.tensor)
    fill(Patch(replace(recipe, dtype=need.dtype), need.box), elements.reshape(-1))
    return elements

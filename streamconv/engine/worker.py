"""Fill a box of an output tensor, by reading its stored sources and running the ops of its computed ones."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod

import numpy as np
from msgspec.structs import replace

from streamconv.core.dtypes import F32, DType
from streamconv.core.files import File
from streamconv.core.ops.structural import swapped
from streamconv.core.plans import Budget
from streamconv.core.tensors import (
    Array,
    Chunk,
    Computed,
    Need,
    Part,
    Recipe,
    Stored,
    UnusableValues,
    copy_of,
    first_file,
    fixed_dtype_of,
)
from streamconv.core.views import (
    Box,
    Pair,
    Shape,
    View,
    box_shape,
    clip,
    from_corner,
    in_tensor,
    position,
    row_major,
    whole,
)
from streamconv.engine.casts import BLOCK, Overflow, all_finite, bits, non_finite
from streamconv.engine.ledger import Ledger
from streamconv.engine.sink import ALIGNMENT
from streamconv.engine.tiles import Overlaps, Patch, boxes, slices
from streamconv.engine.transfer import Transfer
from streamconv.engine.windows import Cut, Windows
from streamconv.errors import DataError

_CHECKED_AT_ONCE = 2 * BLOCK  # elements, so that the second of two passes finds them in the cache


class Worker:
    """Fills patches for one thread, in buffers that it reuses for every tile."""

    def __init__(self, budget: Budget, *, plain: bool, ledger: Ledger | None = None) -> None:
        self.windows, self.transfer = Windows(budget, ledger or Ledger()), Transfer(plain=plain)
        self._parts = Overlaps[Part](lambda part: part.pair.target.box)
        self._chunks = Overlaps[Chunk](lambda chunk: chunk.box)
        memory = np.empty(budget.tile + 2 * ALIGNMENT, np.uint8)
        self.buffer: Array = memory[-memory.ctypes.data % ALIGNMENT :]

    def fill(self, patch: Patch, at: int = 0) -> Array:
        """The patch's elements, as unsigned integers at byte `at` of the buffer."""
        out = self.buffer[at : at + patch.nbytes].view(bits(patch.recipe.dtype))
        try:
            self._fill(patch, out)
        finally:
            self.windows.close()
        if patch.recipe.finite and (number := _first_non_finite(out, patch.recipe.dtype)) is not None:
            raise _non_finite_error(patch, number)
        return out

    def _fill(self, patch: Patch, out: Array) -> None:
        origin, strides = [start for start, _ in patch.box], row_major(patch.shape)

        def place(view: View) -> Array:
            return _strided(out, view.shape, *view.within(origin, strides))

        if patch.recipe.zeros:
            out.view(np.uint8).fill(0)
        for part in self._parts.candidates(patch.recipe.parts, patch.box):
            for piece in clip(part.pair.swapped(), patch.box):
                self._copy(part, piece.swapped(), place, patch.recipe.dtype)

    def _copy(self, part: Part, pair: Pair, place: Callable[[View], Array], dtype: DType) -> None:
        """Copy `pair`, which lies within the part's own, to where `place` says that its target is."""
        tensor = part.tensor
        try:
            if isinstance(tensor, Stored):
                for chunk in self._chunks.candidates(tensor.chunks, pair.source.box):
                    for inside in clip(pair, chunk.box):
                        self._read(place(inside.target), dtype, tensor, chunk, inside.source)
            else:
                self._compute(part.name, tensor, pair.flattened(), place, dtype)
        except Overflow as overflow:
            raise _overflow_error(part, dtype, str(overflow)) from None
        except UnusableValues as error:
            cause, advice = error.args
            raise DataError(first_file(tensor), f"{part.name} {cause}", advice) from None

    def _compute(self, name: str, tensor: Computed, pair: Pair, place: Callable[[View], Array], dtype: DType) -> None:
        """Compute a band at a time: straight into its place if possible, and otherwise through a buffer.

        A result of a fixed dtype is computed in that, and then cast like a stored tensor.
        """
        box, computed_as = pair.source.box, tensor.op.fixed_dtype() or dtype
        direct = computed_as == dtype and pair.source.axes == whole(box_shape(box)).axes
        for band in _bands(tensor, box, computed_as, self.windows.size, held=not direct):
            if direct:
                self._run_op(place(pair.target)[slices(from_corner(box, band))], dtype, name, tensor, band)
                continue
            values = np.empty(box_shape(band) or (1,), bits(computed_as))
            self._run_op(values, computed_as, name, tensor, band)
            for inside in clip(pair, band):
                at = inside.source.within([start for start, _ in band], row_major(box_shape(band)))
                self.transfer(place(inside.target), dtype, _strided(values, inside.source.shape, *at), computed_as)
            del values  # before the next band's is made

    def _run_op(self, out: Array, dtype: DType, name: str, tensor: Computed, box: Box) -> None:
        """Write a box of the tensor. An element that is finite in float32 and not in `dtype` is an overflow."""
        op, is_fixed = tensor.op, tensor.op.fixed_dtype() is not None
        inputs = [self._fetch(name, need) for need in op.needs(box, dtype)]
        context = _WorkerContext(dtype, is_fixed, self.transfer, partial(self._fetch, name), self.windows.size)
        with np.errstate(all="ignore"):
            op.fill(out, box, inputs, context)
        del inputs
        if is_fixed or not op.rounds or not _is_narrow_float(dtype) or all_finite(out, dtype):
            return
        # An op may round values that it does not use, as in a lookup table, so only its result can be judged.
        for inner in boxes(box_shape(box), BLOCK):
            exact = self._fetch(name, Need(tensor, in_tensor(box, inner), F32))
            self.transfer.caster.refuse_overflow(out[slices(inner)], dtype, exact, F32)

    def _fetch(self, name: str, need: Need) -> Array:
        elements = np.empty(box_shape(need.box) or (1,), bits(need.dtype))  # a scalar gets one axis, as its place has
        tensor = (need.tensor.copied or need.tensor) if isinstance(need.tensor, Recipe) else need.tensor
        if (
            isinstance(tensor, Stored)
            and tensor.dtype == need.dtype
            and isinstance(tensor.where, File)
            and elements.size
        ):
            # The usual input needs no clipping, whose Python would keep the other workers waiting for the GIL.
            view = View(tuple(start for start, _ in need.box), whole(box_shape(need.box)).axes)
            self._read(elements, need.dtype, tensor, tensor.chunks[0], view)
            return elements
        recipe = need.tensor if isinstance(need.tensor, Recipe) else copy_of(name, need.tensor)
        self._fill(Patch(replace(recipe, dtype=need.dtype), need.box), elements.reshape(-1))
        return elements

    def _read(self, out: Array, dtype: DType, tensor: Stored, chunk: Chunk, view: View) -> None:
        first, strides = view.within(chunk.origin, chunk.strides)
        offset, strides = chunk.offset + first * tensor.dtype.size, strides or (1,)
        consecutive = out.flags.c_contiguous and _is_row_major(out.shape, strides)
        if consecutive and tensor.dtype == dtype:  # quicker than mapping it, at any length
            self.windows.read_into(chunk.file, offset, out.data.cast("B"))
            return

        def copy(cut: Cut, values: Array) -> None:
            self.transfer(out[cut], dtype, values, tensor.dtype)

        self.windows.visit(chunk.file, offset, out.shape, strides, bits(tensor.dtype), copy)


def _strided(elements: Array, shape: Shape, at: int, strides: Shape) -> Array:
    """numpy checks these against the buffer's bounds. A scalar gets one axis, so that it can be cut."""
    size = elements.itemsize
    return np.ndarray(shape or (1,), elements.dtype, elements, at * size, tuple(s * size for s in strides) or None)


def _is_row_major(shape: Shape, strides: Shape) -> bool:
    return all(size == 1 or ours == dense for size, ours, dense in zip(shape, strides, row_major(shape), strict=True))


class _WorkerContext:
    """The engine's `OpContext`, for results of one dtype."""

    def __init__(
        self, dtype: DType, is_fixed: bool, transfer: Transfer, read: Callable[[Need], Array], room: int
    ) -> None:
        self.dtype, self.transfer, self._read, self.room = dtype, transfer, read, room
        # A result of a fixed dtype has no float32 form with which it could be compared afterwards.
        self._checks_overflow = is_fixed and _is_narrow_float(dtype)

    def read(self, need: Need) -> Array:
        return self._read(need)

    def widened(self, elements: Array, dtype: DType) -> Array:
        return self.transfer.caster.widen(elements, dtype)

    def round_into(self, out: Array, values: Array) -> None:
        caster = self.transfer.caster
        for at in [...] if 0 < values.size <= BLOCK else map(slices, boxes(values.shape, BLOCK)):
            floats = values[at].astype(np.float32, copy=False)
            caster.narrow(out[at], self.dtype, floats)
            if self._checks_overflow and not all_finite(out[at], self.dtype):
                caster.refuse_overflow(out[at], self.dtype, floats, F32)

    def copy(self, out: Array, elements: Array) -> None:
        self.transfer(out, self.dtype, elements, self.dtype)

    def pieces(self, box: Box, together: float = 1) -> Iterator[tuple[tuple[slice, ...], Box]]:
        for inner in boxes(box_shape(box), int(BLOCK * together)):
            yield slices(inner), in_tensor(box, inner)


def _bands(tensor: Computed, box: Box, dtype: DType, allowance: int, *, held: bool) -> Iterator[Box]:
    """The box, cut so that a band's inputs take about `allowance` bytes, with its result if that must be `held`."""
    elements = prod(box_shape(box))
    cost = sum(prod(box_shape(need.box)) * need.dtype.size for need in tensor.op.needs(box, dtype))
    if held:
        cost += elements * dtype.size
    limit = max(1, elements * allowance // max(1, cost))
    if tensor.op.transposes:  # cut between its input's rows, so that each of those is visited once
        return (in_tensor(box, swapped(band)) for band in boxes(swapped(box_shape(box)), limit))
    return (in_tensor(box, band) for band in boxes(box_shape(box), limit))


def _is_narrow_float(dtype: DType) -> bool:
    return dtype.floating and dtype.size < F32.size


def _overflow_error(part: Part, dtype: DType, value: str) -> DataError:
    if fixed := fixed_dtype_of(part.tensor):
        cause = f"{part.name} gives {value}, which does not fit in {fixed.name}"
        advice = "Check the source for NaN and for very large values, or leave this tensor unquantized."
    else:
        cause = f"{part.name} holds {value}, which would become infinite in {dtype.name}"
        advice = "Choose a wider --dtype, or keep the source's."
    return DataError(first_file(part.tensor), cause, advice)


def _first_non_finite(elements: Array, dtype: DType) -> int | None:
    """The number of the first value that is NaN or infinite, or of the first block that has such a scale."""
    if dtype.block > 1:
        from streamconv.core.ggml.table import BLOCK_TYPES

        return BLOCK_TYPES[dtype].first_unusable(elements.view(BLOCK_TYPES[dtype].layout))
    for start in range(0, len(elements), _CHECKED_AT_ONCE):
        if not all_finite(piece := elements[start : start + _CHECKED_AT_ONCE], dtype):
            return start + int(non_finite(piece, dtype).argmax())
    return None


def _non_finite_error(patch: Patch, number: int) -> DataError:
    part = patch.recipe.part_at(position(patch.box, number))
    cause = f"{part.name} holds a NaN or an infinity, with which the model cannot run"
    return DataError(first_file(part.tensor), cause, "The training may have diverged. Convert an earlier checkpoint.")

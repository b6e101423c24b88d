"""Fill a box of an output tensor, by reading its stored sources and running the ops of its computed ones."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from math import prod

import numpy as np
from msgspec.structs import replace

from streamconv.core.casts import Overflow, all_finite, bits, non_finite, widen
from streamconv.core.dtypes import F32, DType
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
)
from streamconv.engine.ledger import Ledger
from streamconv.engine.sink import ALIGNMENT
from streamconv.engine.tiles import BLOCK, Overlaps, Patch, boxes, slices
from streamconv.engine.transfer import transfer
from streamconv.engine.windows import Cut, Windows
from streamconv.errors import DataError
from streamconv.memory import process

_CHECKED_AT_ONCE = 2 * BLOCK  # elements, so that the second of two passes finds them in the cache


def tile_buffer(budget: Budget) -> Array:
    """Return aligned bytes that hold a tile from any place in their first page."""
    memory = np.empty(budget.tile + 2 * ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :]


class Worker:
    """Fills patches for one thread, in its `buffer`."""

    def __init__(
        self, budget: Budget, buffer: Array | None = None, *, plain: bool, ledger: Ledger | None = None
    ) -> None:
        self.windows, self.transfer = Windows(budget, ledger or Ledger()), partial(transfer, plain=plain)
        self._parts = Overlaps[Part](lambda part: part.pair.target.box)
        self._chunks = Overlaps[Chunk](lambda chunk: chunk.box)
        process.reuse_freed_memory(2 * budget.window)
        self.buffer = tile_buffer(budget) if buffer is None else buffer

    def fill(self, patch: Patch, at: int = 0, buffer: Array | None = None) -> Array:
        """The patch's elements, as unsigned integers at byte `at` of this buffer, or else of the worker's own."""
        out = (self.buffer if buffer is None else buffer)[at : at + patch.nbytes].view(bits(patch.recipe.dtype))
        self._fill(patch, out)
        if patch.recipe.finite and (number := _first_non_finite(out, patch.recipe.dtype)) is not None:
            raise _non_finite_error(patch, number)
        return out

    def _fill(self, patch: Patch, out: Array) -> None:
        if isinstance(copied := patch.recipe.copied, Stored):
            # The usual tensor needs no clipping, whose Python would keep the other workers waiting for the GIL.
            try:
                self._read_box(out.reshape(patch.shape or (1,)), patch.recipe.dtype, copied, patch.box)
            except Overflow as overflow:
                raise _overflow_error(patch.recipe.parts[0], patch.recipe.dtype, str(overflow)) from None
            return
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
            if isinstance(tensor, Stored) and _is_a_box(pair.source):
                self._read_box(place(pair.target), dtype, tensor, pair.source.box)
            elif isinstance(tensor, Stored):
                for chunk in self._chunks.candidates(tensor.chunks, pair.source.box):
                    for inside in clip(pair, chunk.box):
                        first, strides = inside.source.within(chunk.origin, chunk.strides)
                        self._read(place(inside.target), dtype, tensor, chunk, first, strides)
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
        direct = computed_as == dtype and _is_a_box(pair.source)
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
        inputs = [self._fetch(name, need) for need in tensor.op.needs(box, dtype)]
        context = _WorkerContext(dtype, self.transfer, partial(self._fetch, name), self.windows.size)
        with np.errstate(all="ignore"):
            tensor.op.fill(out, box, inputs, context)

    def _fetch(self, name: str, need: Need) -> Array:
        elements = np.empty(box_shape(need.box) or (1,), bits(need.dtype))  # a scalar gets one axis, as its place has
        if isinstance(need.tensor, Stored) and need.tensor.dtype == need.dtype:
            self._read_box(elements, need.dtype, need.tensor, need.box)
            return elements
        recipe = need.tensor if isinstance(need.tensor, Recipe) else copy_of(name, need.tensor)
        self._fill(Patch(replace(recipe, dtype=need.dtype), need.box), elements.reshape(-1))
        return elements

    def _read_box(self, out: Array, dtype: DType, tensor: Stored, box: Box) -> None:
        for chunk in self._chunks.candidates(tensor.chunks, box):
            first, cut = 0, []
            for (start, stop), origin, size, stride in zip(box, chunk.origin, chunk.shape, chunk.strides, strict=True):
                low, high = start if start > origin else origin, stop if stop < origin + size else origin + size
                if low >= high:
                    break
                first += (low - origin) * stride
                cut.append(slice(low - start, high - start))
            else:
                self._read(out[tuple(cut)], dtype, tensor, chunk, first, chunk.strides)

    def _read(self, out: Array, dtype: DType, tensor: Stored, chunk: Chunk, first: int, strides: Shape) -> None:
        """Read the chunk's elements that lie at these strides from its `first`."""
        offset, strides = chunk.offset + first * tensor.dtype.size, strides or (1,)
        order = _order_if_consecutive(out.shape, strides) if tensor.dtype == dtype else None
        if order and (run := out.transpose(order)).flags.c_contiguous:  # quicker than mapping it, at any length
            self.windows.read_into(chunk.file, offset, run.data.cast("B"))
            return

        def copy(cut: Cut, values: Array) -> None:
            self.transfer(out[cut], dtype, values, tensor.dtype)

        self.windows.visit(chunk.file, offset, out.shape, strides, bits(tensor.dtype), copy)


def _strided(elements: Array, shape: Shape, at: int, strides: Shape) -> Array:
    """numpy checks these against the buffer's bounds. A scalar gets one axis, so that it can be cut."""
    size = elements.itemsize
    return np.ndarray(shape or (1,), elements.dtype, elements, at * size, tuple(s * size for s in strides) or None)


def _is_a_box(view: View) -> bool:
    """Whether the view has a box of its tensor, in that tensor's own order."""
    return len(view.axes) == len(view.start) and all(axis[:2] == (n, 1) for n, axis in enumerate(view.axes))


@lru_cache(256)
def _order_if_consecutive(shape: Shape, strides: Shape) -> Shape | None:
    """The axes from the slowest to the fastest, or None unless the elements lie end to end in that order."""
    order = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
    dense = row_major(tuple(shape[axis] for axis in order))
    return order if all(shape[axis] == 1 or strides[axis] == dense[n] for n, axis in enumerate(order)) else None


class _WorkerContext:
    """The engine's `OpContext`, for results of one dtype."""

    def __init__(
        self,
        dtype: DType,
        transfer: Callable[[Array, DType, Array, DType], None],
        read: Callable[[Need], Array],
        room: int,
    ) -> None:
        self.dtype, self.transfer, self._read, self.room = dtype, transfer, read, room

    def read(self, need: Need) -> Array:
        return self._read(need)

    def widened(self, elements: Array, dtype: DType) -> Array:
        return widen(elements, dtype)

    def round_into(self, out: Array, values: Array) -> None:
        self.transfer(out, self.dtype, values.astype(np.float32, copy=False).view(np.uint32), F32)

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


def _overflow_error(part: Part, dtype: DType, value: str) -> DataError:
    if fixed := fixed_dtype_of(part.tensor):
        cause = f"{part.name} produces the value {value}, which does not fit in {fixed.name}"
        advice = "Check the source for NaN and for very large values, or leave this tensor unquantized."
    else:
        cause = f"{part.name} contains {value}, which would overflow to infinity in {dtype.name}"
        advice = "Use a --dtype with a wider range, such as bf16 or float32, or remove --dtype."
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
    cause = f"{part.name} contains NaN or infinity, so the model could not run"
    return DataError(first_file(part.tensor), cause, "The training may have diverged. Convert an earlier checkpoint.")

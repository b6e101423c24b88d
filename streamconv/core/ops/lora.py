"""The op that merges a LoRA adapter. numpy is imported only when it runs, since planning must not import it."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import product

from streamconv.core.dtypes import F32, DType
from streamconv.core.ops.dequantize_blockwise import DequantizeBlockwise
from streamconv.core.tensors import Array, Computed, Need, Op, OpContext, Recipe
from streamconv.core.views import Box, box_shape
from streamconv.memory import costs

HIGHEST_RANK = 8192
_MOST_PRODUCTS = 1 << 18  # in one call to BLAS. Up to this many, OpenBLAS uses no further thread and next to no memory
_STRIP, _STRIP_WIDTH = 1 << 18, 8192  # elements that are summed and rounded at a time, within the CPU's cache
_NORMED, _NORMED_WIDTH = 1 << 17, 2048  # the same for DoRA's norms, whose last bits depend on these
_KEPT_GAINS = 16
_LONGEST_BLOCK = 128  # of a base that is decoded by strips. Each row of a strip decodes up to two more than it uses

_Range = tuple[int, int]


class LowRank(Op, frozen=True):
    """`base + scale * (left @ right)`. With `magnitudes`, as DoRA has them, each row or column then gets that norm.

    How BLAS adds depends on the shapes that it is given. So the product is always made of whole blocks of one fixed
    grid, and a box takes from them what it needs.
    """

    base: Recipe
    left: Recipe
    right: Recipe
    scale: float
    magnitudes: Recipe | None = None
    output_axis: int = 0  # along which the magnitudes lie

    verb = "merge LoRA"

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        """The factors are not among them: at a high rank, one alone can outweigh a band."""
        return self._quantized.needs(box, F32) if self._quantized else [Need(self.base, box, self.base.dtype)]

    @property
    def _quantized(self) -> DequantizeBlockwise | None:
        """The op of a base in 4 bits. Decoding that a strip at a time spares writing a band of float32 to memory."""
        if not isinstance(tensor := self.base.copied, Computed) or self.base.dtype != F32:
            return None
        op = tensor.op
        return op if isinstance(op, DequantizeBlockwise) and op.blocking.blocksize <= _LONGEST_BLOCK else None

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        gains = self._gains_in(box, context) if self.magnitudes else None
        for at, sums in self._sums(box, inputs, context):
            if gains is not None:
                sums *= gains[at[0], None] if self.output_axis == 0 else gains[at[1]]
            context.round_into(out[at], sums)

    def scratch(self) -> int:
        """A strip of products and one of the base, and DoRA's norms. `memory_for_gains` counts those that are kept."""
        return 2 * _STRIP * F32.size + (costs.DORA_NORMS if self.magnitudes else 0)

    def _gains_in(self, box: Box, context: OpContext) -> Array:
        """A box of whole rows works out its own, so that no worker waits for another to read the whole matrix."""
        if self.output_axis == 0 and box[1] == (0, self.base.shape[1]):
            return self.gains(box[0], context)
        return _gains_of(self).get(context)[slice(*box[self.output_axis])]

    def gains(self, rows: _Range, context: OpContext) -> Array:
        """Each magnitude over the norm that it replaces, in these rows. They are read in boxes of a fixed size."""
        import numpy as np

        assert self.magnitudes is not None
        width, axis = self.base.shape[1], self.output_axis
        covered = (rows, (0, width))
        squares = np.zeros(box_shape(covered)[axis], np.float64)
        columns = min(width, _NORMED_WIDTH)
        for box in product(_cut(rows, _NORMED // columns), _cut((0, width), columns)):
            values = np.empty(box_shape(box), np.float32)
            for at, sums in self._sums(box, list(map(context.read, self.needs(box, F32))), context):
                np.square(sums, out=values[at])
            squares[_slices(box, covered)[axis]] += values.sum(axis=1 - axis, dtype=np.float64)
        magnitudes = context.read(Need(self.magnitudes, (covered[axis],), F32)).view(np.float32)
        magnitudes /= np.sqrt(squares, out=squares)
        return magnitudes

    def _sums(self, box: Box, inputs: list[Array], context: OpContext) -> Iterator[tuple[tuple[slice, slice], Array]]:
        """The box in float32, a strip at a time, each with its place in the box."""
        decoder = self._quantized.decoder(box, inputs) if self._quantized else None
        (top, bottom), (left, right) = box
        for covered, products in self._products(box, context):
            (start, stop), (first, end) = covered
            inside = (max(start, top), min(stop, bottom)), (max(first, left), min(end, right))
            at = _slices(inside, box)
            sums = products[_slices(inside, covered)]
            if self.scale != 1:
                sums *= self.scale
            sums += decoder.values(inside) if decoder else context.widened(inputs[0][at], self.base.dtype)
            yield at, sums

    def _products(self, box: Box, context: OpContext) -> Iterator[tuple[Box, Array]]:
        """Strips of `left @ right` that are whole blocks and cover the box. Each is gone when the next comes."""
        import numpy as np

        rank = self.left.shape[1]
        height, width = _block(rank)
        rows, columns = _whole_blocks(box[0], height), _whole_blocks(box[1], width)
        strip_width = min(_STRIP_WIDTH, columns[1] - columns[0])
        strip_height = _multiple_below(_STRIP // strip_width, height)
        buffer = np.empty(strip_height * strip_width, np.float32)
        # Two panels are held, one of them perhaps twice while it is padded, and the last while the next is read.
        length = context.room // (4 * rank * F32.size)
        for panel_rows in _cut(rows, _multiple_below(length, height)):
            left = _panel(self.left, (panel_rows, (0, rank)), context)
            for panel_columns in _cut(columns, _multiple_below(length, width)):
                right = _panel(self.right, ((0, rank), panel_columns), context)
                for strip in product(_cut(panel_rows, strip_height), _cut(panel_columns, strip_width)):
                    down, across = _slices(strip, (panel_rows, panel_columns))
                    shape = box_shape(strip)
                    products = buffer[: shape[0] * shape[1]].reshape(shape)
                    # numpy calls BLAS once for each pair of blocks, without the GIL.
                    np.matmul(
                        left[down].reshape(-1, 1, height, rank),
                        right[:, across].reshape(rank, -1, width).swapaxes(0, 1),
                        out=products.reshape(-1, height, shape[1] // width, width).swapaxes(1, 2),
                    )
                    yield strip, products


class _Gains:
    """Caches all of one op's gains. The first worker to ask computes them."""

    def __init__(self, op: LowRank) -> None:
        self._op, self._lock = op, threading.Lock()
        self._values: Array | None = None

    def get(self, context: OpContext) -> Array:
        with self._lock:
            if self._values is None:
                self._values = self._op.gains((0, self._op.base.shape[0]), context)
            return self._values


_gains_of = lru_cache(_KEPT_GAINS)(_Gains)


def memory_for_gains(lengths: Iterable[int]) -> int:
    """Return the most memory that DoRA's norms take, given each matrix's number of magnitudes."""
    longest = sorted(lengths, reverse=True)[:_KEPT_GAINS]
    return costs.DORA_GAIN_COPIES * F32.size * sum(longest)


def _block(rank: int) -> tuple[int, int]:
    """The shape of the grid's blocks: 32 x 256 up to a rank of 32, then narrower, and from 512 on lower too."""
    height, width = 32, 256
    while height * width * rank > _MOST_PRODUCTS:
        if width > 16:
            width //= 2
        else:
            height //= 2
    return height, width


def _panel(factor: Recipe, box: Box, context: OpContext) -> Array:
    """A box of a factor, with zeros where it reaches past the end."""
    import numpy as np

    inside = tuple((start, min(stop, size)) for (start, stop), size in zip(box, factor.shape, strict=True))
    values = context.read(Need(factor, inside, F32)).view(np.float32)
    if inside == box:
        return values
    padded = np.zeros(box_shape(box), np.float32)
    padded[_slices(inside, box)] = values
    return padded


def _whole_blocks(span: _Range, side: int) -> _Range:
    start, stop = span
    return start - start % side, stop + -stop % side


def _multiple_below(limit: int, side: int) -> int:
    """The largest multiple of `side` up to `limit`, but at least `side`."""
    return max(side, limit - limit % side)


def _cut(span: _Range, step: int) -> list[_Range]:
    start, stop = span
    return [(at, min(at + step, stop)) for at in range(start, stop, step)]


def _slices(inner: Box, outer: Box) -> tuple[slice, slice]:
    """Where one box of a matrix lies in another."""
    ((start, stop), (first, end)), ((top, _), (left, _)) = inner, outer
    return slice(start - top, stop - top), slice(first - left, end - left)

"""Copy one strided array into another, casting on the way."""

from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

from streamconv.core.casts import cast
from streamconv.core.dtypes import BF16, F8_E4M3, F16, F32, DType
from streamconv.core.tensors import Array
from streamconv.core.views import Shape
from streamconv.engine.tiles import BLOCK, boxes, even_cuts, slices

_USUAL = (BF16, F32, F16, F8_E4M3)  # a cast from another type has larger temporaries
_ROWS, _ROW_BYTES = 256, 4096  # of a block to transpose
_WORD = 8  # bytes
# Rows a power of two apart share cache sets, which slows a transpose tenfold. Padding them avoids it.
_PADDING = 32
_CLASHING = 256  # only rows whose bytes are a multiple of this need it
_NARROWEST = 16  # below this, blocking costs more than it saves


def transfer(out: Array, target: DType, values: Array, source: DType, *, plain: bool = False) -> None:
    """Do `out[...] = values` for raw elements. A `plain` copy lets numpy transpose, so it can check the fast way."""
    if not plain and not (out.flags.c_contiguous and values.flags.c_contiguous) and out.itemsize in (1, 2, 4):
        along, across = _fastest_axis(values.shape, values.strides), _fastest_axis(out.shape, out.strides)
        if along != across and min(out.shape[along], out.shape[across]) >= _NARROWEST:
            # In this order the source is row-major, and the output column-major.
            order = [*(axis for axis in range(out.ndim) if axis not in (along, across)), across, along]
            _transpose(out.transpose(order), target, values.transpose(order), source)
            return
    _cast_in_pieces(out, target, values, source)


def _cast_in_pieces(out: Array, target: DType, values: Array, source: DType) -> None:
    """A piece is as long as its temporaries allow, since each call may have to wait for the GIL."""
    is_dense = out.flags.c_contiguous and values.flags.c_contiguous
    at_once = BLOCK * (1 if source not in _USUAL else 4 if is_dense else 2)
    if source == target or out.size <= at_once:
        cast(out, target, values, source)
        return
    for at in map(slices, boxes(out.shape, at_once)):
        cast(out[at], target, values[at], source)


def _transpose(out: Array, target: DType, values: Array, source: DType) -> None:
    columns = even_cuts(out.shape[-1], _ROW_BYTES // out.itemsize, multiple=_WORD)
    rows = even_cuts(out.shape[-2], _ROWS * _ROW_BYTES // (columns[0].stop * out.itemsize))
    scratch = np.empty(rows[0].stop * (columns[0].stop + _PADDING), out.dtype)
    at: Any
    for at in product(*map(range, out.shape[:-2]), rows, columns):
        block = values[at]
        if source != target or block.strides[0] % _CLASHING == 0 or block.strides[1] != block.itemsize:
            height, width = block.shape
            pitch = width if width * out.itemsize % _CLASHING else width + _PADDING
            block = scratch[: height * pitch].reshape(height, pitch)[:, :width]
            _cast_in_pieces(block, target, values[at], source)
        _transpose_by_words(out[at].T, block)


def _transpose_by_words(out: Array, block: Array) -> None:
    """Do `out[...] = block.T`. numpy transposes an item at a time, whatever its size, so it is given whole words.

    A word has elements for several rows of `out`. Narrowing, which numpy does by vectors, takes the lowest from each
    word, and the same words read from one element later give the next. OpenCV's transpose is no faster than this.
    """
    height, together = len(block), _WORD // block.itemsize
    count = block.shape[1] // together
    width = count * together
    words = np.empty(count * height + 1, np.uint64)
    words[:-1].reshape(count, height)[...] = block[:, :width].view(np.uint64).T
    shifted = np.ndarray((count, together, height), np.uint64, words, 0, (_WORD * height, block.itemsize, _WORD))
    out[:width].reshape(shifted.shape)[...] = shifted
    if width < len(out):
        out[width:] = block[:, width:].T


@lru_cache(256)
def _fastest_axis(shape: Shape, strides: Shape) -> int:
    return min(range(len(shape)), key=lambda axis: (shape[axis] == 1 or not strides[axis], strides[axis]))

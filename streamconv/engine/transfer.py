"""Copy one strided array into another, casting on the way."""

from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from streamconv.core.dtypes import DType
from streamconv.core.tensors import Array
from streamconv.engine.casts import BLOCK, Caster
from streamconv.engine.tiles import boxes, slices
from streamconv.engine.windows import even_cuts

_ROWS, _COLUMNS = 128, 1024
# Rows a power of two apart share cache sets, which slows a transpose tenfold. Padding them avoids it at any width.
_PADDING = 32
_NARROWEST = 16  # below this, blocking costs more than it saves


class Transfer:
    """One thread's copier. The `plain` one leaves transposing to numpy, so that it can check the fast one."""

    def __init__(self, *, plain: bool) -> None:
        self.plain, self.caster = plain, Caster()

    @cached_property
    def _scratch(self) -> Array:
        return np.empty(_ROWS * (_COLUMNS + _PADDING) * 4, np.uint8)

    def __call__(self, out: Array, target: DType, values: Array, source: DType) -> None:
        along, across = _fastest_axis(values), _fastest_axis(out)
        if self.plain or along == across or min(out.shape[along], out.shape[across]) < _NARROWEST or target.size > 4:
            self._convert(out, target, values, source)
            return
        # In this order the source is row-major, and the output column-major.
        order = [*(axis for axis in range(out.ndim) if axis not in (along, across)), across, along]
        out, values = out.transpose(order), values.transpose(order)
        scratch = self._scratch.view(out.dtype)[: _ROWS * (_COLUMNS + _PADDING)].reshape(_ROWS, -1)
        rows, columns = even_cuts(out.shape[-2], _ROWS), even_cuts(out.shape[-1], _COLUMNS)
        at: Any
        for at in product(*map(range, out.shape[:-2]), rows, columns):
            block = values[at]
            padded = scratch[: block.shape[0], : block.shape[1]]
            self._convert(padded, target, block, source)
            out[at] = padded

    def _convert(self, out: Array, target: DType, values: Array, source: DType) -> None:
        if source == target:
            out[...] = values
            return
        for at in map(slices, boxes(out.shape, BLOCK)):
            self.caster.cast(out[at], target, values[at], source)


def _fastest_axis(array: Array) -> int:
    return min(
        range(array.ndim), key=lambda axis: (array.shape[axis] == 1 or not array.strides[axis], array.strides[axis])
    )

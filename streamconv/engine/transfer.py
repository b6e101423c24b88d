"""Copy one strided array into another, casting on the way."""

from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from streamconv.core.dtypes import DType
from streamconv.core.tensors import Array
from streamconv.engine.casts import BLOCK, Caster, Converter, all_finite, can_overflow
from streamconv.engine.tiles import boxes, even_cuts, slices

_ROWS, _COLUMNS = 128, 1024
# Rows a power of two apart share cache sets, which slows a transpose tenfold. Padding them avoids it.
_PADDING = 32
_CLASHING = 256  # only rows whose bytes are a multiple of this need it, and casts are quicker without
_NARROWEST = 16  # below this, blocking costs more than it saves


class Transfer:
    """Copies and casts arrays for one thread. A `plain` one lets numpy transpose, so it can check the fast way."""

    def __init__(self, *, plain: bool) -> None:
        self.plain, self.caster = plain, Caster()

    @cached_property
    def _scratch(self) -> Array:
        return np.empty(_ROWS * (_COLUMNS + _PADDING) * 4, np.uint8)

    def __call__(self, out: Array, target: DType, values: Array, source: DType) -> None:
        along, across = _fastest_axis(values), _fastest_axis(out)
        is_thick = along != across and min(out.shape[along], out.shape[across]) >= _NARROWEST
        transposing = is_thick and not self.plain and target.size in (1, 2, 4)
        if source == target and not transposing:
            out[...] = values
            return
        convert = self.caster.converter(target, source)
        with np.errstate(all="ignore"):
            if transposing:
                # In this order the source is row-major, and the output column-major.
                order = [*(axis for axis in range(out.ndim) if axis not in (along, across)), across, along]
                self._transpose(out.transpose(order), values.transpose(order), convert)
            else:
                for at in map(slices, boxes(out.shape, BLOCK)):
                    convert(out[at], values[at])
            if target.floating and can_overflow(source, target) and not all_finite(out, target):
                for at in map(slices, boxes(out.shape, BLOCK)):
                    self.caster.refuse_overflow(out[at], target, values[at], source)

    def _transpose(self, out: Array, values: Array, convert: Converter) -> None:
        scratch = self._scratch.view(out.dtype)
        rows, columns = even_cuts(out.shape[-2], _ROWS), even_cuts(out.shape[-1], _COLUMNS)
        at: Any
        for at in product(*map(range, out.shape[:-2]), rows, columns):
            block = values[at]
            height, width = block.shape
            pitch = width if width * out.itemsize % _CLASHING else width + _PADDING
            padded = scratch[: height * pitch].reshape(height, pitch)[:, :width]
            convert(padded, block)
            out[at] = padded


def _fastest_axis(array: Array) -> int:
    return min(
        range(array.ndim), key=lambda axis: (array.shape[axis] == 1 or not array.strides[axis], array.strides[axis])
    )

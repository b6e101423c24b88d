"""Read a small box of a tensor at once, beside the passes: a norm, an embedding's row, a reference's values."""

import threading

import numpy as np
from msgspec.structs import replace

from streamconv.core.dtypes import F32, DType
from streamconv.core.plans import Budget
from streamconv.core.tensors import Array, Recipe
from streamconv.core.views import Box, box_shape, in_tensor
from streamconv.engine.casts import bits
from streamconv.engine.tiles import Patch, boxes, slices
from streamconv.engine.worker import Worker

_TILE = 1 << 18


class Reader:
    """Any thread may use it."""

    def __init__(self, *, mmap: bool) -> None:
        budget = Budget(limit=0, peak=0, workers=1, tile=_TILE, window=_TILE, mmap=mmap)
        self._worker = Worker(budget, plain=False)
        self._lock = threading.Lock()

    def floats(self, recipe: Recipe, box: Box | None = None) -> Array:
        return self.elements(recipe, F32, box).view(np.float32)

    def rows(self, matrix: Recipe, numbers: Array) -> Array:
        out = np.empty((len(numbers), matrix.shape[1]), np.float32)
        for number in set(numbers.tolist()):
            out[numbers == number] = self.floats(matrix, ((number, number + 1), (0, matrix.shape[1])))
        return out

    def elements(self, recipe: Recipe, dtype: DType, box: Box | None = None) -> Array:
        """The box, or else the whole tensor, in that dtype and as unsigned integers of its size."""
        box = box or tuple((0, size) for size in recipe.shape)
        recipe, out = replace(recipe, dtype=dtype), np.empty(box_shape(box), bits(dtype))
        with self._lock:
            for inner in boxes(out.shape, _TILE // dtype.size):
                patch = Patch(recipe, in_tensor(box, inner))
                out[slices(inner)] = self._worker.fill(patch).reshape(patch.shape)
        return out

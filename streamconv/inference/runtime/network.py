"""A model as the forward passes see it, and a reader for its small tensors."""

import threading
from contextlib import closing
from math import prod
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from streamconv.architectures import moe
from streamconv.architectures.base import HEAD, Architecture
from streamconv.core.casts import bits
from streamconv.core.config import Config
from streamconv.core.dtypes import F32, DType
from streamconv.core.names import LAYER
from streamconv.core.plans import Budget
from streamconv.core.tensors import Array, Recipe
from streamconv.core.views import Box, box_shape, in_tensor
from streamconv.engine.tiles import Patch, boxes, slices
from streamconv.engine.worker import Worker


def is_routed(name: str) -> bool:
    """Return whether the weight is a routed expert's, which only some tokens use."""
    return ".experts." in name


class Network(Struct, frozen=True):
    """A model to run: its architecture, its config and its weights."""

    architecture: Architecture
    config: Config
    tensors: dict[str, Recipe]  # unfused, in order of layers and experts; without the head, when it is tied

    @property
    def embedding(self) -> Recipe:
        return self.tensors[self.architecture.embedding]

    @property
    def head(self) -> Recipe:
        return self.tensors.get(HEAD, self.embedding)

    @property
    def vocabulary(self) -> int:
        return self.embedding.shape[0]

    @property
    def width(self) -> int:
        return self.embedding.shape[1]

    @property
    def layers(self) -> int:
        return self.architecture.counts_in(self.config)[LAYER]

    @property
    def context(self) -> int:
        """The most tokens that it takes."""
        return int(self.config[self.architecture.context_key])

    @property
    def widest(self) -> int:
        """The most features that a token has at once inside a layer."""
        return self.architecture.widest(self.config)

    @property
    def active_parameters(self) -> int:
        """How many parameters one token uses."""
        expert_count = self.architecture.counts_in(self.config).get(moe.EXPERT)
        share = self.config[moe.TOP_K] / expert_count if expert_count else 1
        sizes = (prod(recipe.shape) * (share if is_routed(name) else 1) for name, recipe in self.tensors.items())
        return int(sum(sizes))

    def settings(self) -> dict[str, Any]:
        """Return its config.json. Raise if no config gives a value that changes the output."""
        return self.architecture.hf_config(self.config)


_TILE = 1 << 18


class BoxReader:
    """Reads a small box of a tensor at once, such as a norm or an embedding's row. Any thread may use it."""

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
        with self._lock, closing(self._worker.windows):
            for inner in boxes(out.shape, _TILE // dtype.size):
                patch = Patch(recipe, in_tensor(box, inner))
                out[slices(inner)] = self._worker.fill(patch).reshape(patch.shape)
        return out

"""`open`: a source's model as a mapping of tensors, each of which is read only when it is indexed."""

from __future__ import annotations

import copy
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from streamconv.core.casts import bits
from streamconv.core.dtypes import BF16, F32, DType
from streamconv.core.notes import Note
from streamconv.core.reshape import viewed
from streamconv.core.tensors import Array, Recipe, chunks_of
from streamconv.core.views import Axis, Shape, View
from streamconv.engine.session import reading
from streamconv.engine.tiles import Tile, slices, tiles
from streamconv.engine.worker import Worker
from streamconv.errors import UsageError
from streamconv.layout.config.questions import require_answered
from streamconv.memory import guard
from streamconv.model.open_source import OpenedSource
from streamconv.model.resolve import Purpose
from streamconv.options import Options
from streamconv.outputs.side_files import transformers_config
from streamconv.planning.budget import make_budget
from streamconv.support.text import counted
from streamconv.transforms.context import Dequantizing, TransformContext
from streamconv.transforms.pipeline import Pipeline


class OpenModel(Mapping[str, "LazyTensor"]):
    """A model's tensors by name, with its `config`. Close it, or use it in a `with` statement, to end its threads.

    `config` is what `convert` would write as config.json, and is empty for plain tensors. `ties` maps each tied name to
    its original; those names can be looked up, but are not listed. Threads may share an open model.
    """

    config: dict[str, Any]
    ties: dict[str, str]
    notes: list[Note]

    def __init__(self, opened: OpenedSource, options: Options) -> None:
        opened.require_no_unmerged_adapter(options)
        dequantize: Dequantizing = "yes" if options.cast else "where possible"
        with guard.limit_to(options.max_memory):
            model = Pipeline(TransformContext(options=options, opened=opened, dequantize=dequantize)).model(
                Purpose.WRITE
            )
        if model.is_mapped and model.layout:
            require_answered(model.layout, model.config, model.unread)
        self.config, self.notes = copy.deepcopy(dict(transformers_config(model))), model.all_notes
        self._recipes = {at + name: each for at, part in model.parts.items() for name, each in part.tensors.items()}
        ties = (model.binding.ties if model.has_class else {}) | model.ties
        self.ties = {name: first for name, first in ties.items() if name not in self and first in self}
        self._where, self._lock = opened.named, threading.Lock()
        budget = make_budget(opened.sources, self._recipes.values(), options)
        session = reading(
            opened.sources, budget, model.all_checks, crcs="none" if options.ignore_checksums else "as read"
        )
        self._engine = session.__enter__()
        # Each read looks for changes itself, so the session is left as after an interruption, without that last step.
        self._end = weakref.finalize(self, session.__exit__, GeneratorExit, None, None)

    def __getitem__(self, name: str) -> LazyTensor:
        if (recipe := self._recipes.get(name) or self._recipes.get(self.ties.get(name, ""))) is None:
            raise KeyError(name)
        return LazyTensor(self, name, recipe)

    def __contains__(self, name: object) -> bool:
        return name in self._recipes

    def __iter__(self) -> Iterator[str]:
        return iter(self._recipes)

    def __len__(self) -> int:
        return len(self._recipes)

    def __repr__(self) -> str:
        return f"<OpenModel of {self._where}: {counted(len(self), 'tensor')}>"

    def __enter__(self) -> OpenModel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the worker threads. Arrays that have been read stay valid."""
        with self._lock:
            self._end()

    def _read(self, recipe: Recipe) -> Array:
        """All of a recipe's values, made a tile at a time."""
        dtype = _numpy_dtype(recipe.dtype)
        result = np.empty(recipe.shape or (1,), bits(dtype))

        def fill(worker: Worker, tile: Tile) -> None:
            for patch in tile.patches:
                place = result[slices(patch.box)]
                worker.transfer(place, dtype, worker.fill(patch).reshape(place.shape), recipe.dtype)

        with self._lock:
            if not self._end.alive:
                raise UsageError(
                    self._where,
                    "the model has been closed",
                    "Read its tensors inside the `with` block, or open it again.",
                )
            try:
                for run, _ in self._engine.runs([recipe], 0):
                    list(self._engine.map_tiles(fill, tiles(run, 0, self._engine.budget.tile)))
            finally:
                self._engine.halt()
            for file in {chunk.file for chunk in chunks_of(recipe)}:
                file.check_unchanged()
        return result.view("u1" if dtype.is_packed else dtype.name).reshape(recipe.shape)


class LazyTensor:
    """One tensor of an open model. Index it as a numpy array, with integers, slices and `...`, to read those values."""

    def __init__(self, model: OpenModel, name: str, recipe: Recipe) -> None:
        self._model, self._recipe = model, recipe
        self.name, self.shape = name, recipe.shape
        self.dtype = recipe.dtype.name  # in the model. numpy lacks bfloat16 and FP8, so those are read as float32

    def __repr__(self) -> str:
        return f"<LazyTensor {self.name}: {self.dtype} {list(self.shape)}>"

    def __getitem__(self, key: Any) -> Array:
        ranges, afterwards = _selection(key if isinstance(key, tuple) else (key,), self.shape)
        axes = tuple(Axis(base, each.step, len(each)) for base, each in enumerate(ranges))
        view = View(tuple(each.start for each in ranges), axes)
        values: Array = self._model._read(viewed(self._recipe, view))[afterwards]
        return values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def numpy(self) -> Array:
        """Read all of it."""
        return self._model._read(self._recipe)


def _numpy_dtype(dtype: DType) -> DType:
    """The type in which its values are given. float32 holds those of the floats that numpy lacks exactly."""
    if dtype == BF16 or (dtype.floating and dtype.size == 1):
        return F32
    return dtype


def _selection(key: tuple[Any, ...], shape: Shape) -> tuple[list[range], tuple[Any, ...]]:
    """What an index selects on each axis, in ascending order; and the index that then drops or reverses axes."""
    whole_axes = len(shape) - sum(each is not Ellipsis for each in key)
    at = next((place for place, each in enumerate(key) if each is Ellipsis), len(key))
    if whole_axes < 0:
        raise IndexError(f"too many indices for a tensor of {len(shape)} axes")
    ranges, afterwards = [], list[Any]()
    for size, each in zip(shape, (*key[:at], *[slice(None)] * whole_axes, *key[at + 1 :]), strict=False):
        if isinstance(each, slice):
            chosen = range(size)[each]
            ranges.append(chosen if chosen.step > 0 else chosen[::-1])
            afterwards.append(slice(None, None, 1 if chosen.step > 0 else -1))
        elif isinstance(each, int | np.integer) and not isinstance(each, bool):
            if not -size <= each < size:
                raise IndexError(f"index {each} is out of bounds for an axis of size {size}")
            ranges.append(range(size)[int(each) :][:1])
            afterwards.append(0)
        else:
            raise TypeError(
                "only integers, slices and one ... are valid here. Read the tensor with numpy(), and index that"
            )
    return ranges, tuple(afterwards)

"""--dtype: which tensors a cast changes."""

import json
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from streamconv.core.dtypes import F32, DType
from streamconv.core.names import fold
from streamconv.errors import SourceError
from streamconv.model import catalogue
from streamconv.model.kinds import HeldWeights, LibraryFolder, Model
from streamconv.model.libraries import Loader

_DIFFUSERS = Path(__file__).with_name("diffusers_float32.json")  # scripts/diffusers_float32.py writes it
_M = TypeVar("_M", bound=Model)


def cast(model: _M, dtype: DType | None) -> _M:
    """The model with its floating tensors in `dtype`, but for those that its library keeps in float32."""
    if dtype is None:
        return model
    for name, recipe in model.tensors.items():
        if recipe.dtype.bits < 8:
            raise SourceError(model.source.where, f"{name} is quantized to {recipe.dtype.name}", "Leave out --dtype.")
    dtypes = {name: dtype for name, recipe in model.tensors.items() if recipe.dtype.floating}
    notes = list(model.notes)
    if dtype != F32:
        model_class, kept = _kept_in_float32(model, list(dtypes), dtype)
        dtypes |= dict.fromkeys(kept, F32)
        notes += [f"In float32, as {model_class} keeps it: {line}" for line in fold((name, "") for name in kept)]
    tensors = {name: replace(recipe, dtype=dtypes.get(name, recipe.dtype)) for name, recipe in model.tensors.items()}
    if isinstance(model, LibraryFolder):
        return replace(model, tensors=tensors, notes=notes, components=[cast(each, dtype) for each in model.components])
    return replace(model, tensors=tensors, notes=notes)


def _kept_in_float32(model: Model, names: list[str], dtype: DType) -> tuple[str | None, list[str]]:
    """The model's class, and those of the names that its library would load in float32."""
    if isinstance(model, HeldWeights) and model.model_class:
        return model.model_class, catalogue.kept_in_float32(model.model_class, names, dtype, model.document)
    if isinstance(model, LibraryFolder) and model.library.loader is Loader.DIFFUSERS and model.source.configs.json:
        model_class = str(model.source.configs.json.values.get("_class_name"))
        modules = set(json.loads(_DIFFUSERS.read_bytes())["classes"].get(model_class, ()))
        return model_class, [name for name in names if not modules.isdisjoint(name.split("."))]
    return None, []

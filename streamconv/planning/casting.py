"""--dtype: which tensors a cast changes."""

from typing import TypeVar

from msgspec.structs import replace

from streamconv.core.dtypes import F32, DType
from streamconv.core.names import fold
from streamconv.errors import SourceError
from streamconv.model import catalogue
from streamconv.model.kinds import HeldWeights, LibraryFolder, Model

_M = TypeVar("_M", bound=Model)


def cast(model: _M, dtype: DType | None) -> _M:
    """The model with its floating tensors in `dtype`, but for those that transformers keeps in float32."""
    if dtype is None:
        return model
    for name, recipe in model.tensors.items():
        if recipe.dtype.bits < 8:
            raise SourceError(model.source.where, f"{name} is quantized to {recipe.dtype.name}", "Leave out --dtype.")
    dtypes = {name: dtype for name, recipe in model.tensors.items() if recipe.dtype.floating}
    notes = list(model.notes)
    if isinstance(model, HeldWeights) and model.model_class and dtype != F32:
        kept = catalogue.kept_in_float32(model.model_class, dtypes, dtype)
        dtypes |= dict.fromkeys(kept, F32)
        reason = f"In float32, as transformers keeps it for {model.model_class}"
        notes += [f"{reason}: {line}" for line in fold((name, "") for name in kept)]
    tensors = {name: replace(recipe, dtype=dtypes.get(name, recipe.dtype)) for name, recipe in model.tensors.items()}
    if isinstance(model, LibraryFolder):
        return replace(model, tensors=tensors, notes=notes, components=[cast(each, dtype) for each in model.components])
    return replace(model, tensors=tensors, notes=notes)

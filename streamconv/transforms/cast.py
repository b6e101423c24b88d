"""--dtype: which tensors a cast changes."""

import re
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from streamconv.core.dtypes import BF16, F16, F32, DType
from streamconv.core.names import fold
from streamconv.core.notes import Note
from streamconv.core.ops.elementwise import is_shifted
from streamconv.core.tensors import Recipe, main_dtype
from streamconv.errors import ReadOptionError
from streamconv.hf import catalogue
from streamconv.model.libraries import Loader
from streamconv.model.model import Model
from streamconv.transforms.context import TransformContext

_SELECTION_BIAS = re.compile(r"(?:correction|expert|router|routing|selection|balanc(?:e|ing)|score)_bias(?:_E)?$")
_ROUTERS_BIAS = re.compile(r"\.(?:gate|router)\.bias$")


def cast(model: Model, context: TransformContext) -> Model:
    """The model with its floating tensors in --dtype, but for selection biases and what its library keeps in float32.

    A norm that was stored minus one stays in float32 too, since 16 bits would round away much of what it learned.
    """
    dtype = context.options.cast
    assert dtype is not None
    return model.with_each_part(lambda part: cast_to(part, dtype))


def cast_to(model: Model, dtype: DType) -> Model:
    """The same for one part of a model, and a dtype that need not be the option's."""
    for name, recipe in model.tensors.items():
        if recipe.dtype.bits < 8:
            cause = f"{name} is quantized to {recipe.dtype.name}, so --dtype cannot be applied"
            raise ReadOptionError(model.source.where, cause, "Remove --dtype.")
    weights = ((name, each) for name, each in model.tensors.items() if each.dtype.floating and not each.has_fixed_dtype)
    changed = [name for name, recipe in weights if not is_shifted(recipe)]
    tensors, notes = dict(model.tensors), list[Note]()
    for name in changed:
        tensors[name] = _in_dtype(tensors[name], dtype)
    if dtype != F32:
        model_class, kept = _kept_in_float32(model, changed, dtype)
        tensors |= {name: _in_dtype(tensors[name], F32) for name in kept}
        biases = [name for name in changed if name not in kept and _is_a_selection_bias(name, model.tensors)]
        tensors |= {name: model.tensors[name] for name in biases}
        for names, why in (
            (biases, "rounding would change which experts are chosen"),
            (kept, f"{model_class} keeps these in float32"),
        ):
            notes += [
                Note("dtype", f"Not cast to {dtype.name}, because {why}: {line}")
                for line in fold((name, "") for name in names)
            ]
    return replace(model.with_notes(notes), tensors=tensors, dtype=dtype)


def _is_a_selection_bias(name: str, tensors: Mapping[str, Recipe]) -> bool:
    """Whether it is a router's float32 bias on which experts are chosen. Rounding it would change that choice.

    Where it has a linear layer's name, it is known by being stored wider than the router's weight.
    """
    if "bias" not in name or tensors[name].dtype != F32:
        return False
    weight = tensors.get(name.removesuffix("bias") + "weight") if _ROUTERS_BIAS.search(name) else None
    return bool(_SELECTION_BIAS.search(name)) or (weight is not None and weight.dtype != F32)


def _in_dtype(recipe: Recipe, dtype: DType) -> Recipe:
    return recipe if recipe.dtype == dtype else replace(recipe, dtype=dtype)


def notes_on_norms(tensors: Iterable[Recipe]) -> list[Note]:
    """What became of the norms that the source or the target stores minus one."""
    tensors = list(tensors)
    norms, usual = [recipe for recipe in tensors if is_shifted(recipe)], main_dtype(tensors)
    if not norms:
        return []
    note = "Either the source or the output stores each norm weight minus one, so the norms are shifted by one"
    if usual not in (BF16, F16):
        return [Note("dtype", f"{note}.")]
    if norms[0].dtype != F32:
        return [Note("dtype", f"{note} and rounded to {usual.name}. Use --dtype float32 to avoid the rounding.")]
    return [
        Note(
            "dtype",
            f"{note} and written in float32. Load the model in float32 to keep them exact, because {usual.name} would "
            "round them.",
        )
    ]


def _kept_in_float32(model: Model, names: list[str], dtype: DType) -> tuple[str | None, list[str]]:
    """The model's class, and those of the names that its library would load in float32."""
    if model.model_class and not model.is_mapped:
        return model.model_class, model.binding.kept_in_float32(names, dtype)
    if model.loader is Loader.DIFFUSERS and model.source.configs.json:
        model_class = str(model.source.configs.json.values.get("_class_name"))
        modules = set(catalogue.diffusers_float32_modules(model_class))
        return model_class, [name for name in names if not modules.isdisjoint(name.split("."))]
    return None, []

"""Experts that are stored in stacks, taken apart so that each can have its own scales."""

from msgspec.structs import replace

from streamconv.core.reshape import member, rows
from streamconv.core.tensors import Recipe
from streamconv.model.model import Model

# These stack [experts, in, out]. Under compressed-tensors, transformers gives them a linear module for each matrix.
_APART_BY_CHANNEL = ("llama4", "llama4_text")
_PIECES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def with_experts_apart(model: Model, *, has_blocks: bool) -> Model:
    """The model with a matrix for each expert, wherever its class loads them so."""
    if has_blocks or model.model_type not in _APART_BY_CHANNEL:
        return model
    tensors: dict[str, Recipe] = {}
    for name, recipe in model.tensors.items():
        experts, _, leaf = name.rpartition(".")
        if not (experts.endswith(".experts") and leaf in _PIECES and len(recipe.shape) == 3):
            tensors[name] = recipe
            continue
        height = recipe.shape[2] // len(_PIECES[leaf])
        for number in range(recipe.shape[0]):
            matrix = member(recipe, number).transposed()
            for place, piece in enumerate(_PIECES[leaf]):
                tensors[f"{experts}.{number}.{piece}.weight"] = rows(matrix, place * height, (place + 1) * height)
    return replace(model, tensors=tensors)

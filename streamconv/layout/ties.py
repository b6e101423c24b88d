"""A tensor that is stored twice, and written once."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from streamconv.core.config import TIED
from streamconv.core.report import TensorStatus
from streamconv.core.tensors import Check, Recipe

UNTIE = f"If the head was trained or quantized separately from the embedding, add --set {TIED}=false"


class Copy(NamedTuple):
    """A stored tensor that repeats another, with its status and any check that proves it equal."""

    name: str
    status: tuple[TensorStatus, str]
    check: Check | None = None  # where only the values can show that it is one


def tie(copy: Recipe, original: Recipe, advice: str) -> Copy:
    """Return the status of a tensor that should equal `original`, with a check unless the two share their storage."""
    if copy.shape != original.shape:
        return Copy(
            copy.name, (TensorStatus.WRONG_SHAPE, f"has shape {list(copy.shape)}, expected {list(original.shape)}")
        )
    if same_storage(copy, original):
        return Copy(copy.name, (TensorStatus.TIED, original.name))
    check = Check(
        "equal", copy, original, cause=f"differs from {original.name}, although the two are tied", advice=advice
    )
    return Copy(copy.name, (TensorStatus.TIED, original.name), check)


def same_storage(one: Recipe, other: Recipe) -> bool:
    """Return whether two tensors are made of the same stored bytes."""
    return [(part.tensor, part.pair) for part in one.parts] == [(part.tensor, part.pair) for part in other.parts]


def stored_once(
    tensors: dict[str, Recipe], ties: Mapping[str, str], *, compare: bool
) -> tuple[dict[str, Recipe], list[Copy]]:
    """The tensors with each tied one under its original's name, and the copies that went.

    A copy goes if it shares the original's storage, or if we may `compare` the two, which refuses them if they differ.
    """
    if tensors.keys().isdisjoint(ties):
        return tensors, []
    kept, copies = dict(tensors), []
    for name, original in ties.items():
        if name not in kept:
            continue
        if original not in kept:  # safetensors' save_model keeps either one of a tied pair
            kept = {original if own == name else own: recipe for own, recipe in kept.items()}
            kept[original] = replace(kept[original], name=original)
        elif compare or same_storage(kept[name], kept[original]):
            recipe = kept.pop(name)
            copies.append(tie(replace(recipe, name=recipe.parts[0].name), kept[original], UNTIE))
    return kept, copies

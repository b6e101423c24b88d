"""Hugging Face's tensors in, a layout's out: the pairs that read the layout, with their sides swapped."""

import sys
from collections.abc import Collection, Iterator, Mapping
from operator import itemgetter
from typing import NamedTuple

from msgspec.structs import replace

from streamconv.architectures.base import HEAD
from streamconv.core.config import TIED, Config
from streamconv.core.dtypes import F32, DType
from streamconv.core.names import Template, fold
from streamconv.core.ops.elementwise import Triangle, shifted
from streamconv.core.tensors import Check, Computed, Recipe, copy_of, main_dtype
from streamconv.errors import LayoutError
from streamconv.layout.fused import joined, unfused
from streamconv.layout.geometry import geometries
from streamconv.layout.schema import Claims, Layout, Placement, placements
from streamconv.layout.ties import tie


class Arranged(NamedTuple):
    """A model's weights as a layout stores them."""

    tensors: dict[str, Recipe]
    unmapped: list[str]  # the weights that no rule takes
    checks: list[Check]  # that the weights which it stores once are equal


def arrange(tensors: dict[str, Recipe], config: Config, layout: Layout, wanted: Collection[str] = ()) -> Arranged:
    """Return the tensors that Hugging Face saves as the layout stores them.

    Of alternative rules the first is used, unless another's stored name is in `wanted`.
    """
    architecture, tied = layout.architecture, HEAD not in tensors
    tensors = unfused(tensors, config, architecture)
    hub = {HEAD: tensors[architecture.embedding]} | tensors
    weights = architecture.weights_of(config)
    order = {name: n for n, name in enumerate(weights)}
    originals = {name: weight.copy_of for name, weight in weights.items() if weight.copy_of}
    del weights
    counts = architecture.counts_in(config)
    claims, chosen = Claims(hub, counts), []
    by_rule, usual_dtype = geometries(layout, config), main_dtype(tensors.values())
    empty = [rule for rule in layout.rules if rule.pieces and layout.weight(rule.pieces[0]).is_empty(config)]
    for placement in _wanted_first(layout, counts, wanted):
        name, rule = placement.stored, placement.rule
        spared = tied and rule.optional and rule.gives(HEAD) and name not in wanted
        if rule in empty and not layout.is_hf and name not in wanted:
            continue
        if rule.pieces and not spared and claims.take(placement):
            slots = placement.slots(counts)
            recipe = joined(sys.intern(name), by_rule[rule.stored.text], slots, hub)
            if shift := layout.shift(rule):
                recipe = _shifted(recipe, -shift, usual_dtype)
            chosen.append((order[rule.pieces[0].name.format(slots[0])], recipe))
    # Zeros that were never stored are no loss, and nor is a copy, if it is one.
    left = [name for name, recipe in tensors.items() if recipe.parts and not claims.cover(name)]
    unmapped = [name for name in left if name not in originals]
    advice = (
        "The target layout stores a single tensor for both. Remove the multi-token prediction layers with --drop, or "
        "choose another layout with --to."
    )
    copies = [tie(hub[name], hub[originals[name]], advice) for name in left if name in originals]

    arranged = {recipe.name: recipe for _, recipe in sorted(chosen, key=itemgetter(0))}
    for rule in layout.rules:
        if rule.tied_to is None:
            continue
        for placement in placements(rule, counts):
            if original := arranged.get(placement.named(rule.tied_to)):
                arranged[placement.stored] = replace(original, name=placement.stored)
    return Arranged(arranged, unmapped, [copy.check for copy in copies if copy.check])


def _wanted_first(layout: Layout, counts: Mapping[str, int], wanted: Collection[str]) -> Iterator[Placement]:
    if wanted:
        yield from (each for rule in layout.rules for each in placements(rule, counts) if each.stored in wanted)
    yield from (each for rule in layout.rules for each in placements(rule, counts) if each.stored not in wanted)


def _shifted(norm: Recipe, by: int, usual_dtype: DType) -> Recipe:
    """In float32, unless it undoes a shift of a norm that the source has in the dtype of the other weights."""
    parts = tuple(replace(part, tensor=shifted(part.tensor, by)) for part in norm.parts)
    is_a_copy = all(part.tensor.dtype == usual_dtype for part in parts)
    return replace(norm, parts=parts, dtype=usual_dtype if is_a_copy else F32)


def require_all_mapped(where: object, layout: Layout, lost: list[str]) -> None:
    """Raise if the layout has no rule for some weights. `lost` is the list that `arrange` returned."""
    if lost == [HEAD]:
        advice = f"Choose another layout with --to. If the head equals the embedding, add --set {TIED}=true"
        cause = (
            f"the {layout.name} layout cannot store a separate output head, and this model's head is not tied to its "
            "embedding"
        )
        raise LayoutError(where, cause, advice)
    if lost:
        advice = "Choose another layout with --to, or add rules for these tensors to a copy of the layout."
        if layout.architecture.mtp_count:
            advice += " Multi-token prediction layers do not affect the logits, so you can remove those with --drop."
        details = fold((name, "") for name in lost)
        raise LayoutError(where, f"the {layout.name} layout has no rule for these tensors:", advice, details)


def causal_masks(layout: Layout, config: Config, weights: Mapping[str, Recipe]) -> dict[str, Recipe]:
    """Return the causal masks that the layout's code expects among its weights, sized for the model's context."""
    architecture, masks = layout.architecture, {}
    embedding = weights[architecture.embedding]
    length = config[architecture.context_key]
    for stored, mask in layout.masks.items():
        if mask.optional:
            continue
        shape = (1,) * (mask.axes - 2) + (length, length)
        tensor = Computed(shape, Triangle(is_upper=mask.ones == "hidden"), embedding.dtype)
        for indices in Template(stored).each(architecture.counts_in(config)):
            name = Template(stored).format(indices)
            masks[name] = copy_of(name, tensor)
    return masks

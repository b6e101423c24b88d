"""Hugging Face's tensors in, a layout's out: the pairs that read the layout, with their sides swapped."""

import sys
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from math import prod
from operator import itemgetter

from msgspec.structs import replace

from streamconv.architectures.base import HEAD
from streamconv.core.config import TIED, Config
from streamconv.core.dtypes import F32, DType
from streamconv.core.names import Template, fold
from streamconv.core.ops.elementwise import Triangle, shifted
from streamconv.core.tensors import Computed, Part, Recipe, copy_of, main_dtype
from streamconv.core.views import Pair, compose
from streamconv.errors import LayoutError
from streamconv.layout.geometry import Geometry, geometries
from streamconv.layout.schema import Claims, Layout, Placement, placements


def arrange(
    tensors: dict[str, Recipe], config: Config, layout: Layout, wanted: Collection[str] = ()
) -> tuple[dict[str, Recipe], list[str]]:
    """Return a model's weights as the layout stores them, and the names of the weights that no rule takes.

    Of alternative rules the first is used, unless another's stored name is in `wanted`.
    """
    architecture, tied = layout.architecture, HEAD not in tensors
    hub = {HEAD: tensors[architecture.embedding]} | tensors
    order = {name: n for n, name in enumerate(architecture.weights_of(config))}
    counts = architecture.counts_in(config)
    claims, chosen = Claims(hub, counts), []
    by_rule, usual_dtype = geometries(layout, config), main_dtype(tensors.values())
    for placement in _wanted_first(layout, counts, wanted):
        name, rule = placement.stored, placement.rule
        spared = tied and rule.optional and rule.gives(HEAD) and name not in wanted
        if rule.pieces and not spared and claims.take(placement):
            recipe = _recipe(sys.intern(name), by_rule[rule.stored.text], placement.slots(counts), hub)
            recipe = _minus_one(recipe, usual_dtype) if rule.minus_one else recipe
            chosen.append((order[_first_weight(placement)], recipe))
    # Zeros that were never stored are no loss.
    unmapped = [name for name, recipe in tensors.items() if recipe.parts and not claims.cover(name)]

    arranged = {recipe.name: recipe for _, recipe in sorted(chosen, key=itemgetter(0))}
    for rule in layout.rules:
        if rule.tied_to is None:
            continue
        for placement in placements(rule, counts):
            if original := arranged.get(placement.named(rule.tied_to)):
                arranged[placement.stored] = replace(original, name=placement.stored)
    return arranged, unmapped


def _wanted_first(layout: Layout, counts: Mapping[str, int], wanted: Collection[str]) -> Iterator[Placement]:
    if wanted:
        yield from (each for rule in layout.rules for each in placements(rule, counts) if each.stored in wanted)
    yield from (each for rule in layout.rules for each in placements(rule, counts) if each.stored not in wanted)


def _first_weight(placement: Placement) -> str:
    rule = placement.rule
    return rule.pieces[0].name.format({**placement.indices, **dict.fromkeys(rule.stack, 0)})


@lru_cache(1024)  # every layer asks the same
def _through_the_hub(stored: Pair, source: Pair) -> tuple[Pair, ...]:
    return tuple(compose(stored.swapped(), source))


def _recipe(name: str, geometry: Geometry, slots: list[Mapping[str, int]], hub: dict[str, Recipe]) -> Recipe:
    parts, dtypes = [], set()
    for indices in slots:
        for number, (piece, link) in enumerate(geometry.pairs):
            weight, place = hub[piece.name.format(indices)], geometry.place_of(indices, number)
            dtypes.add(weight.dtype)
            for part in weight.parts:
                for pair in _through_the_hub(link, part.pair):
                    placed = Pair(pair.target.inside(place), pair.source) if place else pair
                    parts.append(Part(part.name, part.tensor, placed))
    shape = geometry.padded_shape
    zeros = prod(shape) - sum(part.pair.size for part in parts)
    # Pieces of different types are joined in float32, which holds each of them exactly.
    dtype = dtypes.pop() if len(dtypes) == 1 else F32
    return Recipe(name, dtype=dtype, shape=shape, parts=tuple(parts), zeros=zeros)


def _minus_one(norm: Recipe, usual_dtype: DType) -> Recipe:
    """In float32, unless the source has it minus one too, and already in the dtype of the other weights."""
    parts = tuple(replace(part, tensor=shifted(part.tensor, -1.0)) for part in norm.parts)
    is_a_copy = all(part.tensor.dtype == usual_dtype for part in parts)
    return replace(norm, parts=parts, dtype=usual_dtype if is_a_copy else F32)


def require_all_mapped(where: object, layout: Layout, lost: list[str]) -> None:
    """Raise if the layout has no rule for some weights. `lost` is the list that `arrange` returned."""
    if lost == [HEAD]:
        advice = f"Choose another target. Or, if the two are equal, give --set {TIED}=true"
        cause = f"{layout.name} has no room for a separate head, and this model's is not tied to its embedding"
        raise LayoutError(where, cause, advice)
    if lost:
        advice = "Choose another target, or add rules for them to a copy of the layout."
        details = fold((name, "") for name in lost)
        raise LayoutError(where, f"{layout.name} has no place for these tensors:", advice, details)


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

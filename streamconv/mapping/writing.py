"""Hugging Face's tensors in, a layout's out: the pairs that read the layout, with their sides swapped."""

from collections.abc import Collection
from functools import lru_cache
from math import prod

from msgspec.structs import replace

from streamconv.architectures.tables import HEAD
from streamconv.core.config import TIED, Config
from streamconv.core.dtypes import F32
from streamconv.core.names import fold
from streamconv.core.tensors import Part, Recipe
from streamconv.core.views import Pair, compose
from streamconv.errors import LayoutError
from streamconv.mapping.geometry import Geometry, geometries
from streamconv.mapping.rules import Claims, Layout, Placement, placements


def arrange(
    tensors: dict[str, Recipe], config: Config, layout: Layout, wanted: Collection[str] = ()
) -> tuple[dict[str, Recipe], list[str]]:
    """The layout's tensors, and the weights that it has no place for.

    Of alternatives the first is taken, unless another's name is `wanted`.
    """
    architecture, tied = layout.architecture, HEAD not in tensors
    hub = {HEAD: tensors[architecture.embedding]} | tensors
    order = {name: n for n, name in enumerate(architecture.weights_of(config))}
    counts = architecture.counts_in(config)
    candidates = [placement for rule in layout.rules for placement in placements(rule, counts)]

    claims, chosen = Claims(), []
    for placement in sorted(candidates, key=lambda placement: placement.stored not in wanted):
        first = _first_piece(placement)
        spared = first == HEAD and tied and placement.rule.optional and placement.stored not in wanted
        if first in hub and not spared and claims.take(placement):
            chosen.append(placement)
    # Zeros that were never stored are no loss.
    homeless = [name for name, recipe in tensors.items() if recipe.parts and not claims.cover(name)]

    chosen.sort(key=lambda placement: order[_first_piece(placement)])
    by_rule = geometries(layout, config)
    arranged = {placement.stored: _recipe(placement, by_rule[placement.rule.stored.text], hub) for placement in chosen}
    for placement in candidates:
        if placement.rule.tied_to and (original := arranged.get(placement.named(placement.rule.tied_to))):
            arranged[placement.stored] = replace(original, name=placement.stored)
    return arranged, homeless


def _first_piece(placement: Placement) -> str:
    return placement.named(placement.rule.pieces[0].name) if placement.rule.pieces else ""


@lru_cache(1024)  # every layer asks the same
def _through_the_hub(stored: Pair, source: Pair) -> tuple[Pair, ...]:
    return tuple(compose(stored.swapped(), source))


def _recipe(placement: Placement, geometry: Geometry, hub: dict[str, Recipe]) -> Recipe:
    links = [(hub[placement.named(piece.name)], pair) for piece, pair in geometry.pairs]
    parts = tuple(
        Part(part.name, part.tensor, pair)
        for recipe, link in links
        for part in recipe.parts
        for pair in _through_the_hub(link, part.pair)
    )
    dtypes, shape = {recipe.dtype for recipe, _ in links}, geometry.padded_shape
    zeros = prod(shape) - sum(part.pair.size for part in parts)
    # Pieces of different types are joined in float32, which holds each of them exactly.
    dtype = dtypes.pop() if len(dtypes) == 1 else F32
    return Recipe(placement.stored, dtype=dtype, shape=shape, parts=parts, zeros=zeros)


def require_homes(where: object, layout: Layout, lost: list[str]) -> None:
    if lost == [HEAD]:
        advice = f"Choose another target. Or, if the two are equal, give --set {TIED}=true"
        cause = f"{layout.name} has no room for a separate head, and this model's is not tied to its embedding"
        raise LayoutError(where, cause, advice)
    if lost:
        advice = "Choose another target, or add rules for them to a copy of the layout."
        details = fold((name, "") for name in lost)
        raise LayoutError(where, f"{layout.name} has no place for these tensors:", advice, details)

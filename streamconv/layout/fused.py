"""Between an architecture's unfused weights, which layouts are written in, and the tensors that Hugging Face saves."""

import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import product
from math import prod

from streamconv.architectures.base import Architecture
from streamconv.core.config import Config
from streamconv.core.dtypes import F32
from streamconv.core.names import LAYER, MTP
from streamconv.core.reshape import parts_by_slice
from streamconv.core.tensors import Part, Recipe
from streamconv.core.views import Pair, Shape, compose
from streamconv.layout import registry
from streamconv.layout.geometry import Geometry
from streamconv.layout.schema import placements, saved_rules

Slots = list[Mapping[str, int]]


def saved_names(config: Config, architecture: Architecture) -> Iterable[str]:
    """Return the names of the tensors that Hugging Face saves for this config, the head too, in order of layers."""
    weights = architecture.weights_of(config)
    fusing = {weight: name for name, _, _, held in _used_fusions(weights, config, architecture) for weight in held}
    return dict.fromkeys(fusing.get(name, name) for name in weights) if fusing else weights


def fused(weights: dict[str, Recipe], config: Config, architecture: Architecture) -> dict[str, Recipe]:
    """Return the tensors that Hugging Face saves for these unfused weights, in their order."""
    made: dict[str, Recipe] = {}  # by the name of each weight in it
    for name, geometry, slots, held in _used_fusions(weights, config, architecture):
        made |= dict.fromkeys(held, joined(name, geometry, slots, weights))
    if not made:
        return weights
    return {made[name].name if name in made else name: made.get(name, recipe) for name, recipe in weights.items()}


def unfused(tensors: dict[str, Recipe], config: Config, architecture: Architecture) -> dict[str, Recipe]:
    """Return the unfused weights in the tensors that Hugging Face saves, in their order."""
    split = {
        name: _split(tensors[name], geometry, slots)
        for name, geometry, slots in _fusions(config, architecture)
        if name in tensors
    }
    if not split:
        return tensors
    return {own: weight for name, recipe in tensors.items() for own, weight in split.get(name, {name: recipe}).items()}


def _used_fusions(
    weights: Container[str], config: Config, architecture: Architecture
) -> Iterator[tuple[str, Geometry, Slots, list[str]]]:
    """Those of `_fusions` that a model with these weights has, each with the weights that it holds."""
    taken = set()
    for name, geometry, slots in _fusions(config, architecture):
        held = [piece.name.format(indices) for indices in slots for piece in geometry.rule.pieces]
        if held[0] in weights and held[0] not in taken:
            taken.add(held[0])
            yield name, geometry, slots, held


def _fusions(config: Config, architecture: Architecture) -> Iterator[tuple[str, Geometry, Slots]]:
    """Each name that Hugging Face may save, and that is not a weight's own. Those of multi-token layers come first."""
    if not (architecture.fused or architecture.mtp_prefix):
        return
    layout, counts = registry.hf_layout(architecture), architecture.counts_in(config)
    saved = {rule.stored for rule in saved_rules(architecture)}
    for rule in layout.rules:
        if rule.stored in saved and (rule.pieces[0].fusion or MTP in rule.stored.indices):
            geometry = Geometry(layout, rule, config)
            for placement in placements(rule, counts):
                yield sys.intern(placement.stored), geometry, placement.slots(counts)


def _split(tensor: Recipe, geometry: Geometry, slots: Slots) -> dict[str, Recipe]:
    by_slice = parts_by_slice(tensor, len(geometry.stack))
    weights = {}
    for indices, (number, piece, link) in product(slots, geometry.pairs):
        name, shape = sys.intern(piece.name.format(indices)), geometry.layout.weight(piece).shape(geometry.config)
        place = geometry.place_of(indices, number)
        pairs = (
            (part, _through_the_hub(Pair(link.source.inside(place), link.target), part.pair))
            for part in by_slice[place]
        )
        parts = tuple(Part(part.name, part.tensor, pair) for part, own in pairs for pair in own)
        zeros = prod(shape) - sum(part.pair.size for part in parts)
        weights[name] = Recipe(name, dtype=tensor.dtype, shape=shape, parts=parts, zeros=zeros)
    return weights


@lru_cache(1024)  # every layer asks the same
def _through_the_hub(stored: Pair, source: Pair) -> tuple[Pair, ...]:
    return tuple(compose(stored.swapped(), source))


def _in_a_stack(pair: Pair, place: Shape) -> Pair:
    return Pair(pair.target.inside(place), pair.source) if place else pair


_in_every_layers_stack = lru_cache(2048)(_in_a_stack)  # so that an expert has the same pair in all of them


def joined(name: str, geometry: Geometry, slots: Slots, hub: dict[str, Recipe]) -> Recipe:
    """Return the stored tensor that a rule makes of these layers' or experts' weights."""
    parts, dtypes = list[Part](), set()
    at = _in_a_stack if LAYER in geometry.rule.stack else _in_every_layers_stack
    for indices in slots:
        for number, piece, link in geometry.pairs:
            weight, place = hub[piece.name.format(indices)], geometry.place_of(indices, number)
            dtypes.add(weight.dtype)
            for part in weight.parts:
                parts += (Part(part.name, part.tensor, at(pair, place)) for pair in _through_the_hub(link, part.pair))
    shape = geometry.padded_shape
    zeros = prod(shape) - sum(part.pair.size for part in parts)
    # Pieces of different types are joined in float32, which holds each of them exactly.
    dtype = dtypes.pop() if len(dtypes) == 1 else F32
    return Recipe(name, dtype=dtype, shape=shape, parts=tuple(parts), zeros=zeros)

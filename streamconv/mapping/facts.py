"""What a model's tensors show of its config: sizes, counts, and which weights it has."""

from collections.abc import Mapping
from math import prod
from typing import Any

from streamconv.core.config import Basis, Config, Value
from streamconv.core.names import LAYER
from streamconv.core.notes import Conflict
from streamconv.core.tensors import Tensor, shapes_of
from streamconv.mapping.matching import Match
from streamconv.mapping.measuring import measure
from streamconv.support import limits


def with_facts(
    where: object, found: Match, tensors: Mapping[str, Tensor], config: Config
) -> tuple[Config, dict[str, Conflict]]:
    """The config with the values that the tensors give, and where it had said otherwise."""
    facts: dict[str, Any] = _sizes(found, tensors, config)
    facts |= _counts(where, found, facts, config)
    facts |= _flags(found) | _layer_lists(found, facts[found.layout.architecture.counts[LAYER]])
    news = {key: fact for key, fact in facts.items() if key not in config or config[key] != fact}
    conflicts = {
        key: config.conflict(f"{config.describe(key)}, but the tensors give {fact}", key, kind="tensors")
        for key, fact in news.items()
        if key in config
    }
    shown = {key: fact for key, fact in facts.items() if key in news or config.basis(key) is Basis.ASSUMED}
    values = {key: Value(fact, "the tensors", Basis.DERIVED) for key, fact in shown.items()}
    return config.with_values(values), conflicts


def _sizes(found: Match, tensors: Mapping[str, Tensor], config: Config) -> dict[str, int]:
    layout = found.layout
    # Where a layout pads, only a config knows how many of the rows are real.
    padded = (layout.weight(rule.pieces[0]) for rule in found.used_rules if rule.pad > 1 and len(rule.pieces) == 1)
    known = {key: config[key] for weight in padded if (key := weight.terms[weight.output_axis][1]) in config}
    return measure(layout, found.shapes_by_rule(shapes_of(tensors)), known)


def _counts(where: object, found: Match, sizes: Mapping[str, int], config: Config) -> dict[str, int]:
    """How many layers and experts there are: by a shape, or else by the highest number in a name."""
    counts = {}
    for index, key in found.layout.architecture.counts.items():
        if key in sizes:
            counts[key] = sizes[key]
        elif (highest := found.highest(index)) is not None:
            counts[key] = highest + 1
        else:
            counts[key] = config.get(key) or 1
        limits.enforce(where, "the layer count" if index == LAYER else key, counts[key], limits.LAYERS)
    limits.enforce(where, " times ".join(counts), prod(counts.values()), limits.TENSORS)
    return counts


def _flags(found: Match) -> dict[str, bool]:
    layout = found.layout
    present = {layout.weight(piece).when for rule in found.used_rules for piece in rule.pieces}
    return {weight.when: weight.when in present for weight in layout.architecture.weights.values() if weight.when}


def _layer_lists(found: Match, layer_count: int) -> dict[str, list[int]]:
    """For each key that lists the layers with some weights, those in which they are stored."""
    layout = found.layout
    layers = {weight.only_in: set[int]() for weight in layout.architecture.weights.values() if weight.only_in}
    keys = {rule.stored.text: layout.weight(rule.pieces[0]).only_in for rule in layout.rules if rule.pieces}
    for rule, indices in found.found.values():
        if key := keys.get(rule.stored.text):
            layers[key].update([indices[LAYER]] if LAYER in indices else range(layer_count))
    return {key: sorted(numbers) for key, numbers in layers.items()}

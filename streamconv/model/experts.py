"""Experts that a state dict holds fused, written one by one, since transformers 4 would load random ones."""

from collections.abc import Mapping

from msgspec.structs import replace

from streamconv.core.report import Fate
from streamconv.core.tensors import Recipe
from streamconv.mapping.matching import Match
from streamconv.mapping.reading import Reading


def fused_names(found: Match) -> set[str]:
    """The stored names that are transformers' in memory, and not on disk."""
    in_memory = found.layout.architecture.in_memory
    return {name for name, (rule, _) in found.rules.items() if rule.stored.text in in_memory}


def one_by_one(tensors: Mapping[str, Recipe], found: Match, reading: Reading) -> dict[str, Recipe] | None:
    """The tensors, with the weights that each fused one holds in its place. None unless all of those were read."""
    fused = fused_names(found)
    if reading.report.conflicts or any(reading.report.fates[name][0] is not Fate.MAPPED for name in fused):
        return None
    counts = found.layout.architecture.counts_in(reading.config)
    result = {}
    for name, recipe in tensors.items():
        if name not in fused:
            result[name] = recipe
            continue
        placement = found.found[name]
        for indices in placement.slots(counts):
            for piece in placement.rule.pieces:
                weight = reading.tensors[piece.name.format(indices)]
                result[found.spelled(weight.name)] = replace(weight, name=found.spelled(weight.name))
    return result

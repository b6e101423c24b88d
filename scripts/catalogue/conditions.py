"""Learns on which config keys it depends that a tensor exists, or is tied."""

import re
from collections import defaultdict

from streamconv.hf.catalogue.entries import Condition
from streamconv.hf.catalogue.values import key_in, row_of

from .evidence import BASE, DEFAULT, Evidence

Sighting = tuple[int, int | None, bool]  # an observation, the outermost stack's member, and whether it was so there
_STRIDE = re.compile("layer_(interval|freq)|sparse_step")
_THRESHOLD = re.compile("first_k|dense|start")


def learn_condition(evidence: Evidence, sightings: list[Sighting]) -> Condition | None:
    """None if it was always so."""
    if all(there for *_, there in sightings):
        return None
    sightings = list(dict.fromkeys(sightings))
    operands = _deciding_keys(evidence, sightings)
    doubt = _doubt(evidence, operands, sightings)
    for placing in _placings(evidence, operands) if doubt else ():
        replaced = () if placing.startswith("i>=") else (key_in(placing),)
        tried = (*(operand for operand in operands if operand not in replaced), placing)
        remaining = _doubt(evidence, tried, sightings)
        if remaining < doubt and (placing != "i==0" or (not remaining and _varies_at_full_depth(sightings))):
            operands, doubt = tried, remaining
    if any(operand.startswith("i>=") for operand in operands):  # a shallow model cannot show a stride
        strides = {key for key in evidence.read if _STRIDE.search(key) and type(evidence.values[BASE].get(key)) is int}
        operands += tuple(sorted(strides - set(operands)))
        sightings = [seen for seen in sightings if all(evidence.lookups[seen[0]](key) == 1 for key in strides)]
    table = _table(evidence, operands, sightings)
    rows = {row: outcomes[0] for row, outcomes in sorted(table.items()) if len(set(outcomes)) == 1 and "?" not in row}
    return Condition(operands, rows) if rows else Condition()


def _varies_at_full_depth(sightings: list[Sighting]) -> bool:
    """In a model of two layers, "the first" cannot be told from "all but the last"."""
    return len({there for place, _, there in sightings if place == DEFAULT}) > 1


def _deciding_keys(evidence: Evidence, sightings: list[Sighting]) -> tuple[str, ...]:
    outcomes: dict[int, dict[int | None, set[bool]]] = defaultdict(lambda: defaultdict(set))
    for place, member, there in sightings:
        outcomes[place][member].add(there)
    keys = set()
    for before, after in evidence.steps:
        if before in outcomes and after in outcomes:
            old, new = outcomes[before], outcomes[after]
            if any(old[member] != new[member] for member in old.keys() & new.keys()):
                keys |= set(evidence.observations[after].change)
    return tuple(sorted(keys))


def _placings(evidence: Evidence, keys: tuple[str, ...]) -> list[str]:
    """Operands that may tell one layer from another."""
    placings = []
    for key in keys:
        value = evidence.values[BASE].get(key)
        if isinstance(value, list) and value and all(isinstance(item, str) or item in (0, 1) for item in value):
            placings.append(f"{key}[i]")
        elif isinstance(value, list) and re.search("layer|ind", key):
            placings.append(f"i in {key}")
        elif type(value) is int and _THRESHOLD.search(key):
            placings.append(f"i>={key}")
    return [*placings, "i==0"]


def _table(evidence: Evidence, operands: tuple[str, ...], sightings: list[Sighting]) -> dict[str, list[bool]]:
    table = defaultdict(list)
    for place, member, there in sightings:
        table[row_of(operands, evidence.lookups[place], member)].append(there)
    return table


def _doubt(evidence: Evidence, operands: tuple[str, ...], sightings: list[Sighting]) -> int:
    """How many sightings these operands leave undecided."""
    table = _table(evidence, operands, sightings)
    return sum(len(outcomes) for row, outcomes in table.items() if len(set(outcomes)) > 1 or "?" in row)

"""The tensors that a model has once loading has renamed, stacked, joined and split the stored ones."""

from collections import Counter
from collections.abc import Mapping
from itertools import islice

from msgspec import Struct

from streamconv.core.views import Shape
from streamconv.hf.catalogue.entries import Fusion
from streamconv.hf.catalogue.naming import Landing

_MOST_NAMED = 8


class Loaded(Struct, frozen=True):
    shapes: dict[str, Shape | None]  # by name in memory
    sources: dict[str, list[str]]  # for each of those, the stored tensors that make it
    missing: dict[str, str]
    doubled: dict[str, str]
    wrong_shape: dict[str, str]


def load(landings: Mapping[str, Landing], shapes: Mapping[str, Shape], *, quantized: bool) -> Loaded:
    loaded = Loaded({}, {}, {}, {}, {})
    for name, landing in landings.items():
        for target in landing.targets:
            loaded.sources.setdefault(target, []).append(name)
    for target, names in loaded.sources.items():
        rule = landings[names[0]].rule
        loaded.shapes[target] = None
        rivals = names[1:] if rule is None else [name for name in names if landings[name].rule is not rule]
        if rivals and not quantized:
            loaded.doubled.update(dict.fromkeys(rivals, f"loads into the same tensor as {names[0]}"))
        elif rule is None or rule.fusion is None:
            loaded.shapes[target] = None if quantized else shapes[names[0]]
        elif rule.fusion.plain:
            pieces: list[dict[int, str]] = [{} for _ in rule.loading]
            for name in names:
                if landings[name].rule is rule:
                    pieces[landings[name].source][landings[name].expert] = name
            absent = _absent(target, pieces)
            loaded.missing.update(absent)
            if not absent and not quantized:
                loaded.wrong_shape.update(_odd_ones(pieces, shapes))
                loaded.shapes[target] = _fused_shape(rule.fusion, pieces, shapes)
    return loaded


def _absent(target: str, pieces: list[dict[int, str]]) -> dict[str, str]:
    """What is lacking of a tensor's pieces: a whole kind of them, or some experts'."""
    if not all(pieces):
        beside = next(name for piece in pieces for name in piece.values())
        return {target: f"is made of {len(pieces)} kinds of tensor, and not all are beside {beside}"}
    count = max(max(piece) for piece in pieces) + 1
    absent = {}
    for piece in pieces:
        known, name = next(iter(piece.items()))
        before, _, after = name.rpartition(f".{known}.")
        for number in islice((number for number in range(count) if number not in piece), _MOST_NAMED):
            absent[f"{before}.{number}.{after}"] = ""
    return absent


def _odd_ones(pieces: list[dict[int, str]], shapes: Mapping[str, Shape]) -> dict[str, str]:
    odd = {}
    for piece in pieces:
        usual = Counter(shapes[name] for name in piece.values()).most_common(1)[0][0]
        for name in piece.values():
            if shapes[name] != usual:
                odd[name] = f"is {list(shapes[name])}, but other experts' is {list(usual)}"
    return odd


def _fused_shape(fusion: Fusion, pieces: list[dict[int, str]], shapes: Mapping[str, Shape]) -> Shape:
    parts = [(len(piece), *shapes[piece[0]]) if fusion.stacks else shapes[piece[0]] for piece in pieces]
    axis = fusion.axis
    if axis is None:
        return parts[0]
    for part in parts:
        if len(part) <= axis:
            return part
    length = sum(part[axis] for part in parts) // len(fusion.targets)
    return (*parts[0][:axis], length, *parts[0][axis + 1 :])

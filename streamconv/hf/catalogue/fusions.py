"""The tensors that a model has once loading has renamed, stacked, joined and split the stored ones."""

from collections import Counter
from collections.abc import Mapping
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.tensors import Part, Recipe
from streamconv.core.views import Pair, Shape, View, compose, whole
from streamconv.hf.catalogue.key_mapper import KeyTarget
from streamconv.hf.catalogue.optional_tensors import BUFFER
from streamconv.hf.catalogue.schema import Fusion

_MOST_NAMED = 8


class LoadedShapes(Struct, frozen=True):
    """The tensors that a model holds after loading, and the faults of the stored pieces that make them."""

    shapes: dict[str, Shape | None]  # by name in memory
    sources: dict[str, list[str]]  # for each of those, the stored tensors that make it
    missing: dict[str, str]
    doubled: dict[str, str]
    wrong_shape: dict[str, str]


def loaded_shapes(
    key_targets: Mapping[str, KeyTarget], shapes: Mapping[str, Shape], *, quantized: bool
) -> LoadedShapes:
    """Work out each tensor in memory from the stored tensors that load into it. Quantized ones have no shape."""
    loaded = LoadedShapes({}, {}, {}, {}, {})
    for name, key_target in key_targets.items():
        for target in key_target.targets:
            loaded.sources.setdefault(target, []).append(name)
    for target, names in loaded.sources.items():
        rule = key_targets[names[0]].rule
        loaded.shapes[target] = None
        rivals = names[1:] if rule is None else [name for name in names if key_targets[name].rule is not rule]
        # transformers 4 stored some buffers in each layer, and 5 loads them all into one.
        if rivals and not quantized and not BUFFER.search(target):
            loaded.doubled.update(dict.fromkeys(rivals, f"loads into the same tensor as {names[0]}"))
        elif rule is None or rule.fusion is None:
            loaded.shapes[target] = None if quantized else shapes[names[0]]
        elif rule.fusion.plain:
            pieces: list[dict[int, str]] = [{} for _ in rule.loading]
            for name in names:
                if key_targets[name].rule is rule:
                    pieces[key_targets[name].source][key_targets[name].expert] = name
            absent = _absent(target, pieces)
            loaded.missing.update(absent)
            if not absent and not quantized:
                loaded.wrong_shape.update(_odd_ones(pieces, shapes))
                loaded.shapes[target] = _fused_shape(rule.fusion, pieces, shapes)
    return loaded


def _absent(target: str, pieces: list[dict[int, str]]) -> dict[str, str]:
    """What is lacking of a tensor's pieces: a whole kind of them, or some experts'."""
    if not all(pieces):
        present = next(name for piece in pieces for name in piece.values())
        return {
            target: f"is fused from {len(pieces)} kinds of tensor, and {present} is here but another kind is missing"
        }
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
                odd[name] = f"is {list(shapes[name])}, but is {list(usual)} in the other experts"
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


def even_share(recipe: Recipe, axis: int, number: int, count: int) -> Recipe:
    """One of `count` shares along an axis, which between them hold all of it."""
    start, stop = (recipe.shape[axis] * n // count for n in (number, number + 1))
    view = whole(recipe.shape).slice(axis, start, stop)
    share = Pair(whole(view.shape), view)
    parts = (replace(part, pair=pair) for part in recipe.parts for pair in compose(share, part.pair))
    return replace(recipe, shape=view.shape, parts=tuple(parts))


def fused_parts(fusion: Fusion, pieces: list[tuple[KeyTarget, Recipe]]) -> tuple[Part, ...] | None:
    """Each kind of piece is stacked by expert, and the kinds are joined along an axis. None if they do not fit so."""
    shapes = {key_target.source: (1,) * fusion.stacks + recipe.shape for key_target, recipe in pieces}
    places = {(key_target.source, key_target.expert) for key_target, _ in pieces}
    axis = fusion.axis or 0
    across = {(*shape[:axis], *shape[axis + 1 :]) for shape in shapes.values()}
    if len(places) < len(pieces) or len(across) > 1 or not all(0 <= axis < len(shape) for shape in shapes.values()):
        return None
    if fusion.axis is None and len(shapes) > 1:
        return None
    parts = []
    for key_target, recipe in pieces:
        offset = sum(shape[axis] for source, shape in shapes.items() if source < key_target.source)
        for part in recipe.parts:
            view = part.pair.target.inside((key_target.expert,)) if fusion.stacks else part.pair.target
            start = (*view.start[:axis], view.start[axis] + offset, *view.start[axis + 1 :])
            parts.append(replace(part, pair=Pair(View(start, view.axes), part.pair.source)))
    return tuple(parts)

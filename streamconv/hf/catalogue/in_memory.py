"""Stored tensors as transformers holds them once it has loaded them: renamed, stacked by expert, joined or split."""

from collections.abc import Collection, Mapping
from typing import Any

from msgspec.structs import replace

from streamconv.core.dtypes import F32
from streamconv.core.tensors import Part, Recipe
from streamconv.core.views import Pair, View, compose, whole
from streamconv.hf.catalogue.entries import Fusion
from streamconv.hf.catalogue.fusing import load
from streamconv.hf.catalogue.judge import assemble, fit
from streamconv.hf.catalogue.naming import Landing, Naming


def as_loaded(config: Mapping[str, Any], tensors: Mapping[str, Recipe], held: Collection[str]) -> dict[str, Recipe]:
    """The tensors as the config's class loads them into a module that has the names `held`.

    Buffers that the class computes are left out, and a tensor with no place in the module keeps its stored name.
    """
    found = fit(config, {name: recipe.shape for name, recipe in tensors.items()}, library=False, quantized=False)
    if found is None:
        return dict(tensors)
    weights = {name: recipe for name, recipe in tensors.items() if name in held or name not in found.dropped}
    in_memory = as_in_memory(found.model_class, config, weights)
    names = _held_as(found.model_class, config, in_memory, held)
    landed = {names[name]: each for name, each in in_memory.items() if name in names}
    used = {source for _, sources in landed.values() for source in sources}
    rest = {name: recipe for name, recipe in weights.items() if name not in used}
    if not rest.keys().isdisjoint(landed):  # two stored tensors would claim one place
        return weights
    return rest | {name: replace(recipe, name=name) for name, (recipe, _) in landed.items()}


def _held_as(
    model_class: str, config: Mapping[str, Any], names: Collection[str], held: Collection[str]
) -> dict[str, str]:
    """The module's own name for each of these in memory. Under transformers 4 some have a third spelling."""
    own = {name: name for name in held if name in names}
    model = assemble(model_class, config)
    assert model is not None
    naming = Naming(model, held)
    for name in held:
        landing = None if name in own else naming.land(name)
        if landing and landing.rule is None:
            own.setdefault(landing.targets[0], name)
    return own


def as_in_memory(
    model_class: str, config: Mapping[str, Any], tensors: Mapping[str, Recipe]
) -> dict[str, tuple[Recipe, list[str]]]:
    """By name in memory: its recipe, and the stored tensors that make it. What loading computes otherwise is absent."""
    model = assemble(model_class, config)
    if model is None:
        return {}
    naming = Naming(model, tensors)
    landings = {name: landing for name in tensors if (landing := naming.land(name))}
    loaded = load(landings, {name: recipe.shape for name, recipe in tensors.items()}, quantized=False)
    found = {}
    for target, sources in loaded.sources.items():
        shape, rule = loaded.shapes[target], landings[sources[0]].rule
        if shape is None or any(name in loaded.wrong_shape for name in sources):
            continue
        if rule is None or rule.fusion is None:
            found[target] = tensors[sources[0]], sources
            continue
        if len(targets := landings[sources[0]].targets) > 1:
            if len(sources) == 1 and not rule.fusion.stacks and 0 <= (axis := rule.fusion.axis or 0) < len(shape):
                found[target] = _share(tensors[sources[0]], axis, targets.index(target), len(targets)), sources
            continue
        pieces = [(landings[name], tensors[name]) for name in sources]
        dtypes = {recipe.dtype for _, recipe in pieces}
        parts = _fused_parts(rule.fusion, pieces)
        if parts is not None and (len(dtypes) == 1 or all(each.floating and each.bits <= 32 for each in dtypes)):
            found[target] = Recipe(target, dtypes.pop() if len(dtypes) == 1 else F32, shape, parts), sources
    # A tensor that is split counts only with all its shares, or some of it would go uncompared.
    return {name: entry for name, entry in found.items() if found.keys() >= set(landings[entry[1][0]].targets)}


def _share(recipe: Recipe, axis: int, number: int, count: int) -> Recipe:
    """One of `count` shares along an axis, which between them hold all of it."""
    start, stop = (recipe.shape[axis] * n // count for n in (number, number + 1))
    view = whole(recipe.shape).slice(axis, start, stop)
    share = Pair(whole(view.shape), view)
    parts = (replace(part, pair=pair) for part in recipe.parts for pair in compose(share, part.pair))
    return replace(recipe, shape=view.shape, parts=tuple(parts))


def _fused_parts(fusion: Fusion, pieces: list[tuple[Landing, Recipe]]) -> tuple[Part, ...] | None:
    """Each kind of piece is stacked by expert, and the kinds are joined along an axis. None if they do not fit so."""
    shapes = {landing.source: (1,) * fusion.stacks + recipe.shape for landing, recipe in pieces}
    places = {(landing.source, landing.expert) for landing, _ in pieces}
    axis = fusion.axis or 0
    across = {(*shape[:axis], *shape[axis + 1 :]) for shape in shapes.values()}
    if len(places) < len(pieces) or len(across) > 1 or not all(0 <= axis < len(shape) for shape in shapes.values()):
        return None
    if fusion.axis is None and len(shapes) > 1:
        return None
    parts = []
    for landing, recipe in pieces:
        offset = sum(shape[axis] for source, shape in shapes.items() if source < landing.source)
        for part in recipe.parts:
            view = part.pair.target.inside((landing.expert,)) if fusion.stacks else part.pair.target
            start = (*view.start[:axis], view.start[axis] + offset, *view.start[axis + 1 :])
            parts.append(replace(part, pair=Pair(View(start, view.axes), part.pair.source)))
    return tuple(parts)

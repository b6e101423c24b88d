"""The tensors that `save_pretrained` writes for those in memory: it splits the experts, and undoes any other fusion."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import prod
from typing import Any, NamedTuple

from streamconv.core import reshape
from streamconv.core.dtypes import F32
from streamconv.core.tensors import Part, Recipe, Stored, copy_of
from streamconv.core.views import Shape, whole
from streamconv.hf.catalogue.class_specs import ClassSpec
from streamconv.hf.catalogue.key_mapper import EACH, KeyMapper
from streamconv.hf.catalogue.reader import config_defaults, type_of_class
from streamconv.hf.catalogue.schema import Fusion, SavingStep

_MOST_MEMBERS = 1 << 14  # of a stack. A damaged file may claim any number


class _Fused(NamedTuple):
    """The tensors in memory that one fusion makes, and the stored ones that it makes them from."""

    given: tuple[str, ...]
    stored: tuple[str, ...]  # a name for each kind of piece, with `EACH` for a member's number
    fusion: Fusion


class Saving:
    """How to write tensors that are as a class holds them in memory. Make one with `plan_saving`.

    Layers are alike, so a fusion is undone once for each set of shapes, on stand-ins that are named by their place.
    """

    def __init__(self, spec: ClassSpec, shapes: Mapping[str, Shape]) -> None:
        self._spec = spec
        self._shapes = shapes
        self._undone: dict[tuple[Fusion, tuple[Shape, ...]], list[Recipe] | None] = {}
        self.names: dict[str, str] = {}  # of the tensors that are only renamed
        self.groups: dict[str, _Fused] = {}  # by the first tensor of each
        self.is_needed = False  # loading would rearrange some tensors if they kept their names in memory

    @property
    def has_experts(self) -> bool:
        """Whether it splits a stack of experts into one tensor for each."""
        return any(step.op == "unstack" for group in self.groups.values() for step in group.fusion.saving or ())

    @property
    def piece_count(self) -> int:
        """How many tensors it makes in place of the fused ones."""
        return sum(len(self.pieces(group) or ()) for group in self.groups.values())

    def pieces(self, group: _Fused) -> list[Recipe] | None:
        """The group's stored tensors, kind by kind, made of stand-ins. None if its shapes do not allow them."""
        key = group.fusion, tuple(self._shapes[name] for name in group.given)
        if key not in self._undone:
            self._undone[key] = _undone(*key, self._value)
        return self._undone[key]

    def _value(self, key: str) -> Any:
        """A class whose config has no such nested one reads the key from its own."""
        table, _, last = key.rpartition(".")
        is_nested = table in config_defaults(type_of_class(self._spec.name) or "").values
        return self._spec.value(key if is_nested else last)

    def written(self, tensors: Mapping[str, Recipe]) -> dict[str, Recipe]:
        """The tensors as they are stored, given plain copies of those in memory. Any others stay as they are."""
        fused = {name for group in self.groups.values() for name in group.given}
        written: dict[str, Recipe] = {}
        for name, recipe in tensors.items():
            if name in self.groups:
                written |= self._written(self.groups[name], tensors)
            elif name not in fused:
                new = self.names.get(name, name)
                written[new] = Recipe(new, recipe.dtype, recipe.shape, recipe.parts)
        return written

    def ties(self, ties: Mapping[str, str]) -> dict[str, str]:
        """The same ties under stored names. One whose original is rearranged is left to the config."""
        names = self.names
        return {names.get(copy, copy): names[original] for copy, original in ties.items() if original in names}

    def _written(self, group: _Fused, tensors: Mapping[str, Recipe]) -> dict[str, Recipe]:
        pieces, kinds = self.pieces(group) or [], len(group.stored)
        sources = {str(place): tensors[name].parts[0] for place, name in enumerate(group.given)}
        dtypes = {tensors[name].dtype for name in group.given}
        dtype, count = dtypes.pop() if len(dtypes) == 1 else F32, len(pieces) // kinds
        written = {}
        for number in range(count):  # expert by expert, which is the order in the source
            for kind, spelling in enumerate(group.stored):
                name, piece = spelling.replace(EACH, str(number)), pieces[kind * count + number]
                parts = (Part(sources[each.name].name, sources[each.name].tensor, each.pair) for each in piece.parts)
                written[name] = Recipe(name, dtype, piece.shape, tuple(parts))
        return written


def plan_saving(
    spec: ClassSpec, mapper: KeyMapper, targets: Mapping[str, str], shapes: Mapping[str, Shape]
) -> Saving | None:
    """How to save the tensors that have these names in memory. None if one needs more than a rearrangement."""
    saving = Saving(spec, shapes)
    members: dict[tuple[str, ...], tuple[Fusion, dict[int, str]]] = {}
    for name, target in targets.items():
        if found := mapper.saved_pieces(target):
            fusion, place, stored = found
            members.setdefault(stored, (fusion, {}))[1][place] = name
        else:
            saving.names[name] = mapper.saved(target) or target
    for stored, (fusion, given) in members.items():
        group = _Fused(tuple(given[place] for place in sorted(given)), stored, fusion)
        if len(given) != len(fusion.targets) or saving.pieces(group) is None:
            return None
        saving.groups[group.given[0]] = group
    return saving


def _undone(fusion: Fusion, shapes: tuple[Shape, ...], value: Callable[[str], Any]) -> list[Recipe] | None:
    # Loading would cut unequal tensors elsewhere than they were joined.
    if fusion.saving is None or (fusion.plain and len(set(shapes)) > 1) or not all(map(prod, shapes)):
        return None
    tensors = [copy_of(str(place), Stored(F32, shape, ())) for place, shape in enumerate(shapes)]
    for step in fusion.saving:
        count = value(step.key) if step.key else step.count
        if type(count) is not int or count < 1 or not _fits(step, count, [tensor.shape for tensor in tensors]):
            return None
        tensors = _after(step, count, tensors)
    return tensors


def _fits(step: SavingStep, count: int, shapes: list[Shape]) -> bool:
    axis = step.axis
    if any(len(shape) <= max(axis, step.other_axis) for shape in shapes):
        return False
    length = shapes[0][axis]
    if step.op == "join":
        return len({(*shape[:axis], *shape[axis + 1 :]) for shape in shapes}) == 1
    if step.op == "split":
        return count <= _MOST_MEMBERS and -(-length // count) * (count - 1) < length
    if step.op == "unstack":
        return length <= _MOST_MEMBERS
    return step.op != "interleave" or length % (2 * count) == 0


def _after(step: SavingStep, count: int, tensors: list[Recipe]) -> list[Recipe]:
    axis = step.axis
    if step.op == "join":
        return [reshape.joined(tensors, axis)]
    if step.op == "unstack":
        return [reshape.member(stack, number) for stack in tensors for number in range(stack.shape[0])]
    if step.op == "transpose":
        return [reshape.with_axes_swapped(tensor, axis, step.other_axis) for tensor in tensors]
    if step.op == "interleave":
        return [
            tensor if place in step.skips else reshape.interleaved(tensor, axis, count)
            for place, tensor in enumerate(tensors)
        ]
    (tensor,) = tensors
    length = tensor.shape[axis]
    size = -(-length // count)  # as torch.chunk rounds
    views = (whole(tensor.shape).slice(axis, start, min(start + size, length)) for start in range(0, length, size))
    return [reshape.viewed(tensor, view) for view in views]

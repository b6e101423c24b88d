"""How a model's stored tensors load into its transformers class: their names in memory, fusions, ties and dtypes."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from msgspec.structs import replace

from streamconv.core.dtypes import BF16, F16, F32, DType
from streamconv.core.tensors import Recipe
from streamconv.core.views import Shape
from streamconv.hf.catalogue.class_fit import fit
from streamconv.hf.catalogue.class_specs import class_spec, named_class, to_originals
from streamconv.hf.catalogue.fusions import LoadedShapes, even_share, fused_parts, loaded_shapes
from streamconv.hf.catalogue.key_mapper import KeyMapper, KeyTarget
from streamconv.hf.catalogue.optional_tensors import OptionalTensors
from streamconv.hf.catalogue.reader import type_of_class
from streamconv.hf.catalogue.tree_check import TreeCheck
from streamconv.hf.quirks import Quirk, quirks_of

_KEY_OR_VALUE = re.compile(r"(?P<body>.*)layers\.(?P<layer>[0-9]{1,9})\.self_attn\.[kv]_(proj|norm)\.\w+")
_BASE_PREFIX = re.compile(r"^(model|transformer)\.")


class RowRange(NamedTuple):
    """Rows of a tensor in memory, or of one of its experts, that a stored tensor holds from its row `at` on."""

    stored: str
    start: int
    stop: int
    at: int = 0
    expert: int | None = None


class Slot(NamedTuple):
    """A tensor in memory, and where it is stored."""

    shape: Shape
    stored: str | None  # the stored tensor that it is; None if loading joins or splits it
    shares: tuple[RowRange, ...] = ()  # in that case; and none if loading does more to it


def bind(model_class: str | None, config: Mapping[str, Any], shapes: Mapping[str, Shape]) -> Binding:
    """Bind tensors to this class; or else to the one that the config names, or that they fit best."""
    model_class = model_class or named_class(config)
    if model_class is None and config and "auto_map" not in config:
        best = fit(config, shapes, library=True, quantized=False)
        model_class = best.model_class if best else None
    return Binding(model_class, config, shapes)


class Binding:
    """The link from stored tensors to a class's own. Its tables are built when they are first needed.

    Where the catalogue lacks the class, names in memory are taken to be the stored ones, and no tie is known.
    """

    def __init__(self, model_class: str | None, config: Mapping[str, Any], shapes: Mapping[str, Shape]) -> None:
        self.model_class = model_class
        self._shapes = shapes
        self._spec = class_spec(model_class, config) if model_class else None
        self._mapper = self._asked = KeyMapper(self._spec, shapes) if self._spec else None

    def for_keys(self, keys: Collection[str]) -> Binding:
        """The same binding, ready for `name_of` to be given these keys, which another program has spelled."""
        binding = copy.copy(self)
        binding._asked = KeyMapper(self._spec, keys) if self._spec else None
        return binding

    @cached_property
    def _targets(self) -> dict[str, KeyTarget]:
        if self._mapper is None:
            return {stored: KeyTarget((stored,)) for stored in self._shapes}
        return {stored: target for stored in self._shapes if (target := self._mapper.map_key(stored))}

    @cached_property
    def _loaded(self) -> LoadedShapes:
        return loaded_shapes(self._targets, self._shapes, quantized=False)

    @cached_property
    def _pieces(self) -> dict[tuple[object, ...], str]:
        return {_piece(target): stored for stored, target in self._targets.items() if target.rule}

    @cached_property
    def _optional(self) -> OptionalTensors | None:
        return OptionalTensors(self._spec, self._mapper, ()) if self._spec and self._mapper else None

    @property
    def knows_class(self) -> bool:
        return self._spec is not None

    @property
    def names(self) -> Collection[str]:
        """The names in memory of all that is stored."""
        return self._loaded.sources.keys()

    @property
    def strays(self) -> list[str]:
        """The stored tensors for which the class has no place."""
        return [stored for stored in self._shapes if stored not in self._targets]

    @property
    def buffers(self) -> list[str]:
        """The stored tensors that the class computes for itself, such as `position_ids` or a sinusoidal table."""
        if (optional := self._optional) is None:
            return []
        shapes = self._shapes.items()
        return [name for name, shape in shapes if optional.is_computed(name, shape) or optional.is_computed_table(name)]

    @property
    def ignored(self) -> list[str]:
        """The stored tensors that the class has no place for under this config, or loads and never runs."""
        if self._spec is None or (optional := self._optional) is None:
            return []
        unplaced = TreeCheck(self._spec, self._loaded.shapes).unexpected
        return [
            name
            for name in self._shapes
            if (target := self._targets.get(name)) is None
            or target.targets[0] in unplaced
            or optional.is_unused(name)
            or self.is_borrowed(target.targets[0])
        ]

    @property
    def lacking_prefix(self) -> str:
        """The base model's prefix, if the class has it before names that are stored without it."""
        if self._spec is None or self._spec.entry.base_prefix not in self._spec.entry.tree.children:
            return ""
        is_bare = bool(self._targets) and all(target.shifted for target in self._targets.values())
        return f"{self._spec.entry.base_prefix}." if is_bare else ""

    def value(self, key: str) -> Any:
        """What transformers takes for a dotted key of the config, which may be a default. None for an unknown class."""
        return self._spec.value(key) if self._spec else None

    def name_of(self, key: str) -> str | None:
        """The name in memory of a tensor as any version of transformers calls it. None if the class has no such.

        transformers 4 holds apart some tensors that 5 joins. Such a one goes by its stored name.
        """
        if self._asked is None:
            spellings = (key, _BASE_PREFIX.sub("", key), f"model.{key}", f"transformer.{key}")
            return next((name for name in spellings if name in self._shapes), None)
        if direct := self._asked.unrenamed(key):
            return direct.targets[0]
        target = self._targets.get(key) or self._asked.map_key(key)
        if target is None:
            return None
        return self._pieces.get(_piece(target)) if target.rule else target.targets[0]

    def lacks_base_prefix(self, key: str) -> bool:
        """Whether it is a name of the model inside this class, without the head."""
        target = self._asked.map_key(key) if self._asked else None
        return bool(target and target.shifted and len(target.targets[0]) > len(key))

    def stored_name(self, name: str) -> str | None:
        """The name under which to store a tensor in memory. None if saving does more than rename it."""
        return self._mapper.saved(name) if self._mapper else name

    def slot(self, name: str) -> Slot | None:
        """Where a tensor in memory is stored, or None if it is not."""
        sources = self._loaded.sources.get(name)
        if sources is None:
            is_piece = name in self._targets and self._targets[name].rule is not None
            return Slot(self._shapes[name], name) if is_piece else None
        first, shape = self._targets[sources[0]], self._loaded.shapes[name]
        fusion = first.rule.fusion if first.rule else None
        if fusion is None:
            return Slot(self._shapes[sources[0]], sources[0])
        if not shape or fusion.axis not in ((None, 1) if fusion.stacks else (0,)):
            return Slot(self._shapes[sources[0]], None)
        if len(first.targets) > 1:
            share = RowRange(sources[0], 0, shape[0], at=shape[0] * first.targets.index(name))
            return Slot(shape, None, (share,) if len(sources) == 1 else ())
        shares, lengths = [], dict[int, int]()
        for stored in sorted(sources, key=lambda stored: self._targets[stored].source):
            expert = self._targets[stored].expert
            start = lengths.get(expert, 0)
            stop = lengths[expert] = start + self._shapes[stored][0]
            shares.append(RowRange(stored, start, stop, expert=expert if fusion.stacks else None))
        return Slot(shape, None, tuple(shares))

    @property
    def ties(self) -> dict[str, str]:
        """Each tensor in memory that is tied to another, and that other. One that may be and is not stored, is."""
        ties = self._spec.ties if self._spec else []
        return to_originals({copy: original for copy, original, holds in ties if holds or copy not in self.names})

    @property
    def stored_ties(self) -> dict[str, str]:
        """The ties of which both tensors are stored, under their stored names."""
        sources = self._loaded.sources
        pairs = ((sources.get(copy, ()), sources.get(original, ())) for copy, original in self.ties.items())
        return {copies[0]: originals[0] for copies, originals in pairs if len(copies) == len(originals) == 1}

    def ties_under(self, config: Mapping[str, Any]) -> dict[str, str]:
        """The ties that the class might have under another config."""
        spec = class_spec(self._spec.name, config) if self._spec else None
        ties = spec.ties if spec else []
        return to_originals({copy: original for copy, original, holds in ties if holds is not False})

    def is_draft_layer(self, name: str) -> bool:
        """Whether it is in a layer for multi-token prediction, which is stored but never loaded."""
        return bool(self._optional and self._optional.is_draft_layer(name))

    def may_be_transposed(self, name: str) -> bool:
        """Whether it is a stack of experts that loading transposes if its shape is not the class's, as Qwen3-VL's."""
        slot = self.slot(name)
        is_rearranged = slot is not None and not slot.stored and not slot.shares
        return is_rearranged and len(self._shapes.get(name, ())) == 3

    def is_borrowed(self, name: str) -> bool:
        """Whether it makes the keys or values of a layer that takes an earlier layer's instead, as in Gemma 4.

        Published folders store such tensors, and only some releases of transformers build modules for them.
        """
        found = _KEY_OR_VALUE.fullmatch(name)
        if found is None or self._spec is None or f"{found['body']}embed_tokens.weight" not in self.names:
            return False
        if Quirk.SHARES_KEYS_AND_VALUES not in quirks_of(type_of_class(self._spec.name)):
            return False
        for path in ("text_config.", ""):
            layers, shared = (self.value(path + key) for key in ("num_hidden_layers", "num_kv_shared_layers"))
            if isinstance(layers, int) and isinstance(shared, int):
                return layers - shared <= int(found["layer"]) < layers
        return False

    def kept_in_float32(self, names: Iterable[str], dtype: DType) -> list[str]:
        """Those of these stored tensors that transformers keeps in float32 when it loads the class in `dtype`."""
        entries = [part.entry for _, part in self._spec.parts()] if self._spec and dtype in (F16, BF16) else []
        patterns = [pattern for entry in entries for pattern in entry.float32_always]
        if dtype == F16:
            patterns += [pattern for entry in entries for pattern in entry.float32_for_float16]
        if not patterns or self._mapper is None:
            return []
        kept = re.compile("|".join(patterns))
        targets = ((name, self._mapper.map_key(name)) for name in names)
        return [name for name, target in targets if kept.search(target.targets[0] if target else name)]

    def in_memory(self, tensors: Mapping[str, Recipe]) -> dict[str, tuple[Recipe, list[str]]]:
        """For each name in memory, its recipe and the stored tensors that make it, given the stored ones' recipes.

        A tensor is absent if loading does more than rename, stack, join or split it.
        """
        found = {}
        for name, sources in self._loaded.sources.items() if self._spec else ():
            if recipe := self._loaded_recipe(name, sources, tensors):
                found[name] = recipe, sources
        # A tensor that is split counts only with all its shares, or some of it would be lost.
        return {name: each for name, each in found.items() if found.keys() >= set(self._targets[each[1][0]].targets)}

    def _loaded_recipe(self, name: str, sources: list[str], tensors: Mapping[str, Recipe]) -> Recipe | None:
        shape, first = self._loaded.shapes[name], self._targets[sources[0]]
        fusion = first.rule.fusion if first.rule else None
        if shape is None or any(stored in self._loaded.wrong_shape for stored in sources):
            return None
        if fusion is None:
            return tensors[sources[0]]
        if len(first.targets) > 1:
            if len(sources) > 1 or fusion.stacks or not 0 <= (axis := fusion.axis or 0) < len(shape):
                return None
            return even_share(tensors[sources[0]], axis, first.targets.index(name), len(first.targets))
        dtypes = {tensors[stored].dtype for stored in sources}
        parts = fused_parts(fusion, [(self._targets[stored], tensors[stored]) for stored in sources])
        if parts is None or (len(dtypes) > 1 and not all(each.floating and each.bits <= 32 for each in dtypes)):
            return None
        return Recipe(name, dtypes.pop() if len(dtypes) == 1 else F32, shape, parts)

    def into_module(self, tensors: Mapping[str, Recipe], module_names: Collection[str]) -> dict[str, Recipe]:
        """The stored tensors as the class loads them into a module that has these names.

        Buffers that the class computes are left out, as are layers for multi-token prediction. Any other tensor with
        no place in the module keeps its stored name.
        """
        spared = {*self.buffers, *filter(self.is_draft_layer, tensors)}
        weights = {name: recipe for name, recipe in tensors.items() if name in module_names or name not in spared}
        in_memory = self.in_memory(tensors)
        own_names = {name: name for name in module_names if name in in_memory}
        mapper = KeyMapper(self._spec, module_names) if self._spec else None
        for name in module_names:  # under transformers 4, some have a third spelling
            target = mapper.map_key(name) if mapper and name not in own_names else None
            if target and target.rule is None:
                own_names.setdefault(target.targets[0], name)
        placed = {own_names[name]: each for name, each in in_memory.items() if name in own_names}
        used = {stored for _, sources in placed.values() for stored in sources}
        rest = {name: recipe for name, recipe in weights.items() if name not in used}
        if not rest.keys().isdisjoint(placed):  # two stored tensors would claim one place
            return weights
        return rest | {name: replace(recipe, name=name) for name, (recipe, _) in placed.items()}


def _piece(target: KeyTarget) -> tuple[object, ...]:
    return target.targets, target.source, target.expert

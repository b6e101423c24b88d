"""Check tensors, under their names in memory, against a class's tree of modules."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from msgspec import Struct

from streamconv.core.notes import Conflict
from streamconv.core.views import Shape
from streamconv.hf.catalogue.class_specs import ClassSpec, child_key
from streamconv.hf.catalogue.formulas import UNKNOWN, decide, key_in
from streamconv.hf.catalogue.reader import type_of_class
from streamconv.hf.catalogue.schema import MEMBER, Formula, ModuleNode
from streamconv.hf.quirks import Quirk, quirks_of

Branch = list[str]  # the whole names of the tensors in a module
_MOST_ABSENT_MEMBERS = 8  # named for each stack, since a config may claim any number
_LONGEST_VALUE = 60
_MOST_ITEMS = 6


class Finding(Struct, frozen=True):
    """A disagreement with some keys of the config. It stands only if one of the tensors that show it is not excused."""

    keys: list[str]
    witnesses: list[str]
    conflict: Conflict | None = None  # where the tensors' own remarks do not say all of it


class _Position(Struct, frozen=True):
    model: ClassSpec
    path: str  # with its final dot
    start: int  # where the names of `model` begin in `path`
    member: int | None = None  # the number of the outermost stack's member

    def down(self, step: str, number: int | None = None) -> _Position:
        return _Position(self.model, f"{self.path}{step}.", self.start, number if self.member is None else self.member)


class TreeCheck:
    """Finds the missing, unexpected and misshapen tensors. The class must have each name; a None shape is unchecked."""

    def __init__(self, model: ClassSpec, shapes: Mapping[str, Shape | None]) -> None:
        self.missing: dict[str, str] = {}
        self.unexpected: dict[str, str] = {}
        self.wrong_shape: dict[str, str] = {}
        self.findings: list[Finding] = []
        self.unchecked: list[str] = []
        self._shapes = shapes
        self._open: dict[tuple[int, int], list[tuple[_Position, str, ModuleNode, bool]]] = {}
        self._sizes: dict[tuple[int, int | None], int | None] = {}
        self._module(model.entry.tree, list(shapes), _Position(model, "", 0))
        self._require_uniform()

    def _visit(self, node: ModuleNode, found: Branch | str | None, place: _Position) -> None:
        """Compare what was found at a place, which is None if something should be there and nothing is."""
        name = place.path[:-1]
        module = name[place.start :]
        if module in place.model.inner:
            self._submodel(place.model.inner[module], found, place)
        elif node.children:
            before = len(self.missing)
            self._module(node, found if isinstance(found, list) else [], place)
            if found is None and len(self.missing) == before:
                self.missing[f"{place.path}*"] = ""
        elif found is None:
            self.missing[name] = ""
        elif isinstance(found, str):
            self._tensor(node, name, place)

    def _submodel(self, inner: ClassSpec | None, found: Branch | str | None, place: _Position) -> None:
        if inner is not None:
            branch = found if isinstance(found, list) else []
            self._module(inner.entry.tree, branch, _Position(inner, place.path, len(place.path)))
        elif found is None:
            self.missing[f"{place.path}*"] = ""
        else:
            self.unchecked.append(place.path[:-1])

    def _module(self, node: ModuleNode, names: Branch, place: _Position) -> None:
        branch = _by_next_step(names, depth=place.path.count("."))
        stacks: dict[str, dict[int, Branch | str]] = {}
        for step, found in branch.items():
            key, number = child_key(node, step) or (step, None)
            if number is not None:
                stacks.setdefault(key, {})[number] = found
        bundles = {child.bundle for key, child in node.children.items() if key in branch or key in stacks} - {0}
        for key, child in node.children.items():
            there = key in branch or key in stacks
            wanted = decide(child.present, place.model.value, place.member)
            if wanted is None and child.uniform:
                self._open.setdefault((id(place.model), id(child)), []).append((place, key, child, there))
            if there and wanted is False:
                self._refuse(child, key, stacks.get(key) or branch[key], place)
            elif not there and not wanted and (wanted is False or child.bundle not in bundles):
                continue
            elif key.endswith(MEMBER):
                self._stack(child, key[:-1], stacks.get(key, {}), place)
            else:
                self._visit(child, branch.get(key), place.down(key))

    def _refuse(self, node: ModuleNode, key: str, found: Any, place: _Position) -> None:
        assert node.present is not None
        keys = [key_in(operand) for operand in node.present.operands if operand != "i==0"]
        where = _settings(place.model, keys)
        self.findings.append(Finding(keys, list(_names(found))))
        remark = f"{place.model.name} has no such tensor" + (f" when {where}" if where else "")
        self.unexpected |= dict.fromkeys(_names(found), remark)

    def _stack(self, node: ModuleNode, stem: str, members: dict[int, Branch | str], place: _Position) -> None:
        stated = place.model.size(node.count, place.member)
        if node.count is None and not node.gaps:
            stated = _plain_layer_count(place)
        count = max(members, default=0) + 1 if stated is None else stated
        faults_before = len(self.missing)
        if not node.gaps:
            absent = (number for number in range(count) if number not in members)
            for number in islice(absent, _MOST_ABSENT_MEMBERS):
                self._visit(node, None, place.down(f"{stem}{number}", number))
        elif not members:
            self.missing[f"{place.path}{stem}*"] = ""
        witnesses = list(islice(reversed(self.missing), len(self.missing) - faults_before))
        for number, found in members.items():
            if number < count:
                self._visit(node, found, place.down(f"{stem}{number}", number))
            else:
                beyond = list(_names(found))
                self.unexpected |= dict.fromkeys(beyond, f"the config has only {count} of these")
                witnesses += beyond
        if witnesses and stated is not None and node.count and node.count.operands:
            where = _reading(place.model, node.count)
            text = f"{where} implies {stated} of {place.path}{stem}N, but the checkpoint has {len(members)}"
            self.findings.append(Finding(_keys(node.count), witnesses, Conflict("tensors", text)))

    def _tensor(self, node: ModuleNode, name: str, place: _Position) -> None:
        shape = self._shapes[name]
        if shape is None or node.shape is None:
            return
        if len(shape) != len(node.shape):
            if not (set(shape) <= {1} and len(node.shape) <= 1 and len(shape) <= 1):  # loading forgives [] for [1]
                self.wrong_shape[name] = f"is {list(shape)}, but should have {len(node.shape)} dimensions"
            return
        for axis, formula in enumerate(node.shape):
            expected = self._axis(formula, place)
            if formula is None or expected is None or expected == shape[axis]:
                continue
            where = _reading(place.model, formula)
            self.wrong_shape[name] = (
                f"is {list(shape)}, but dimension {axis} should be {expected} for {where or place.model.name}"
            )
            conflict = Conflict("config", f"{where}, but {name} has {shape[axis]} tokens")
            self.findings.append(Finding(_keys(formula), [name], conflict if _is_vocabulary(formula) else None))
            return

    def _axis(self, formula: Formula | None, place: _Position) -> int | None:
        if formula is None or not (place.model.has_usual_types or _is_vocabulary(formula)):
            return None
        key = id(formula), place.member
        if key not in self._sizes:
            self._sizes[key] = place.model.size(formula, place.member)
        return self._sizes[key]

    def _require_uniform(self) -> None:
        """Where the config leaves a tensor open, the layers must still agree with each other."""
        for sightings in list(self._open.values()):
            if any(there for *_, there in sightings):
                for place, key, node, there in list(sightings):
                    if not there and not key.endswith(MEMBER):
                        self._visit(node, None, place.down(key))


def _plain_layer_count(place: _Position) -> int | None:
    """The config's count, for a model's main stack whose formula could not be learned, as GPT-Neo's could not."""
    module = place.path[place.start :].removeprefix(f"{place.model.entry.base_prefix}.")
    counts = (place.model.value(key) for key in ("num_hidden_layers", "num_layers"))
    if module not in ("layers.", "h.") or Quirk.REPEATS_LAYERS in quirks_of(type_of_class(place.model.name)):
        return None
    return next((count for count in counts if type(count) is int), None)


def _by_next_step(names: Branch, depth: int) -> dict[str, Branch | str]:
    """What a module holds: the names in each of its modules, and each of its own tensors' names.

    A module is split only when it is reached, since a whole tree would outweigh the names several times.
    """
    modules: dict[str, Branch] = {}
    tensors: dict[str, str] = {}
    for name in names:
        steps = name.split(".", depth + 1)
        if len(steps) > depth + 1:
            modules.setdefault(steps[depth], []).append(name)
        else:
            tensors[steps[depth]] = name
    return {**tensors, **modules}


def _names(found: Any) -> Iterator[str]:
    """Those of a tensor, a module or a stack of either."""
    if isinstance(found, dict):
        for member in found.values():
            yield from _names(member)
    elif isinstance(found, list):
        yield from found
    else:
        yield found


def _is_vocabulary(formula: Formula) -> bool:
    return len(formula.operands) == 1 and formula.operands[0].endswith("vocab_size")


def _keys(formula: Formula) -> list[str]:
    return [key_in(operand) for operand in formula.operands]


def _reading(model: ClassSpec, formula: Formula) -> str:
    return _settings(model, _keys(formula))


def _settings(model: ClassSpec, keys: list[str]) -> str:
    """Some keys with their values: `hidden_size = 48, head_dim = 8`."""
    known = [key for key in dict.fromkeys(keys) if model.value(key) is not UNKNOWN]
    return ", ".join(f"{model.key}{key} = {_shown(model.value(key))}" for key in known)


def _shown(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{...}"
    if isinstance(value, list | tuple):
        items = ", ".join("[...]" if isinstance(item, list | tuple) else _shown(item) for item in value[:_MOST_ITEMS])
        return f"[{items}, ...]" if len(value) > _MOST_ITEMS else f"[{items}]"
    if isinstance(value, int) and value.bit_length() > _LONGEST_VALUE:
        return "a huge number"
    text = json.dumps(value, default=str)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."

"""Learns a class's tree of modules from the names that it had under each config."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from msgspec.structs import replace

from streamconv.hf.catalogue.entries import MEMBER, Formula, Node, Term

from .conditions import Sighting, learn_condition
from .evidence import BASE, Evidence
from .formulas import Sample, learn_formula

_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]*)")
_LONGEST_SEQUENCE = 12


class _Instance(NamedTuple):
    """One module or tensor in one observation."""

    place: int
    member: int | None
    content: Any  # a dict of children, a shape, or None for a submodel


class TreeLearner:
    """`guard` may add to a formula's guards."""

    def __init__(self, evidence: Evidence, submodels: Collection[str], guard: Callable[[Formula], Formula]) -> None:
        self._evidence = evidence
        self._submodels = submodels
        self._guard = guard
        self._switched = {
            place
            for place, seen in enumerate(evidence.observations)
            if any(
                isinstance(value, bool) and value != evidence.values[BASE].get(key)
                for key, value in seen.settings.items()
            )
        }
        self._formulas: dict[tuple[Sample, ...], Formula | None] = {}
        self._conditions: dict[tuple[Sighting, ...], Any] = {}

    def learn(self) -> Node:
        observations = self._evidence.observations
        return self._node(
            [_Instance(place, None, self._nested(seen.shapes)) for place, seen in enumerate(observations)]
        )

    def _nested(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
        root: dict[str, Any] = {}
        for name, shape in shapes.items():
            submodel = next((submodel for submodel in self._submodels if name.startswith(f"{submodel}.")), None)
            *path, last = (submodel or name).split(".")
            branch = root
            for step in path:
                branch = branch.setdefault(step, {})
            branch[last] = None if submodel else shape
        return root

    def _node(self, instances: list[_Instance]) -> Node:
        modules = [instance for instance in instances if isinstance(instance.content, dict)]
        if not modules:
            return Node(shape=self._shape(instances))
        stems = self._stems(modules)
        held: dict[str, list[list[tuple[int | None, Any]]]] = defaultdict(lambda: [[] for _ in modules])
        for position, module in enumerate(modules):
            for step, content in module.content.items():
                numbered = _NUMBERED.fullmatch(step)
                if numbered and numbered[1] in stems:
                    held[numbered[1] + MEMBER][position].append((int(numbered[2]), content))
                else:
                    held[step][position].append((None, content))
        children = {key: self._child(key, modules, contents) for key, contents in held.items()}
        together = defaultdict(list)
        for key, contents in held.items():
            if children[key].present is not None:
                together[tuple(map(bool, contents))].append(key)
        for bundle, keys in enumerate((keys for keys in together.values() if len(keys) > 1), 1):
            children |= {key: replace(children[key], bundle=bundle) for key in keys}
        return Node(children=children)

    def _child(self, key: str, parents: list[_Instance], contents: list[list[tuple[int | None, Any]]]) -> Node:
        pairs = list(zip(parents, contents, strict=True))
        node = self._node(
            [
                _Instance(parent.place, number if parent.member is None else parent.member, content)
                for parent, found in pairs
                for number, content in found
            ]
        )
        sightings = tuple(dict.fromkeys((parent.place, parent.member, bool(found)) for parent, found in pairs))
        if sightings not in self._conditions:
            self._conditions[sightings] = learn_condition(self._evidence, list(sightings))
        node = replace(node, present=self._conditions[sightings])
        if node.present is not None and any(parent.member for parent in parents):
            outcomes = {(place, there) for place, _, there in sightings}
            node = replace(node, uniform=len(outcomes) == len({place for place, _ in outcomes}))
        if not key.endswith(MEMBER):
            return node
        if any(found and max(number for number, _ in found) >= len(found) for found in contents):
            return replace(node, gaps=True)
        counts = [(parent.place, parent.member, len(found)) for parent, found in pairs if found]
        return replace(node, count=self._unvaried_count(counts) or self._formula(counts))

    def _unvaried_count(self, counts: list[Sample]) -> Formula | None:
        """A count of layers that cannot change alone, as GPT-Neo's cannot, is still known by its name and value."""
        lengths = {length for *_, length in counts}
        keys = [
            key for key, value in self._evidence.unvaried.items() if key.endswith("layers") and [value] == [*lengths]
        ]
        return Formula((Term(1, 1, (keys[0],), ()),)) if len(keys) == 1 and min(lengths) > 4 else None

    def _stems(self, modules: list[_Instance]) -> set[str]:
        """What comes before the number in the names of a stack's members: nothing, or such as `expert_`."""
        numbers: dict[str, set[frozenset[int]]] = defaultdict(set)
        for steps in {tuple(module.content) for module in modules}:
            here = defaultdict(set)
            for numbered in filter(None, map(_NUMBERED.fullmatch, steps)):
                here[numbered[1]].add(int(numbered[2]))
            for stem, found in here.items():
                numbers[stem].add(frozenset(found))
        stems = {stem for stem, sets in numbers.items() if len(sets) > 2}
        if "" in numbers and not self._is_sequence(modules, numbers[""]):
            stems.add("")
        return stems

    def _is_sequence(self, modules: list[_Instance], sets: set[frozenset[int]]) -> bool:
        """Whether numbers name the fixed steps of a module, as in `mlp.0` and `mlp.2`, and count nothing."""
        unswitched = [module for module in modules if module.place not in self._switched]
        usual = {frozenset(step for step in module.content if step.isdigit()) for module in unswitched} - {frozenset()}
        if len(usual) > 1 or (len(sets) > 1 and not usual):
            return False
        numbers = frozenset().union(*sets)
        near = range(len(numbers) - 1, len(numbers) + 2)
        if len(numbers) > _LONGEST_SEQUENCE or any(value in near for value in self._unvaried_lengths()):
            return False
        members = [content for step, content in modules[0].content.items() if step.isdigit()]
        kinds = {tuple(member) if isinstance(member, dict) else None for member in members}
        return len(kinds) > 1 or max(numbers) >= len(numbers)

    def _unvaried_lengths(self) -> list[float]:
        return [len(value) if isinstance(value, list) else value for value in self._evidence.unvaried.values()]

    def _shape(self, tensors: list[_Instance]) -> tuple[Formula | None, ...] | None:
        if any(tensor.content is None for tensor in tensors) or len({len(tensor.content) for tensor in tensors}) > 1:
            return None
        return tuple(
            self._formula([(tensor.place, tensor.member, tensor.content[axis]) for tensor in tensors])
            for axis in range(len(tensors[0].content))
        )

    def _formula(self, samples: list[Sample]) -> Formula | None:
        by_place = {(place, size) for place, _, size in samples}
        if len(by_place) == len({place for place, _ in by_place}):
            samples = [(place, None, size) for place, _, size in samples]
        distinct = tuple(dict.fromkeys(samples))
        if distinct not in self._formulas:
            formula = learn_formula(self._evidence, distinct)
            self._formulas[distinct] = formula and self._guard(formula)
        return self._formulas[distinct]

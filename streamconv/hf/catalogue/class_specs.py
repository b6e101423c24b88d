"""A transformers class under one config: its modules, submodels and ties, and the values of its config's keys."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from streamconv.architectures.base import HEAD
from streamconv.core.config import TIED
from streamconv.hf.catalogue.formulas import UNKNOWN, compute, decide, value_of
from streamconv.hf.catalogue.reader import config_defaults, entry_of, index, type_of_class
from streamconv.hf.catalogue.schema import MEMBER, ClassEntry, Formula, ModuleNode, RenameRule, Submodel

_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]{0,8})")
_BY_LAYER = ("per_layer_config", "pruned_heads")
_OF_NO_SIZE = re.compile(r"rotary|rope|dtype|_(pattern|interval|freq|every_n_layers)$")  # among the old keys
_DEEPEST = 4  # submodels within submodels


def child_key(node: ModuleNode, step: str) -> tuple[str, int | None] | None:
    """The child of a node that one part of a name means, and its number if that child is a stack."""
    if step in node.children and not step.endswith(MEMBER):
        return step, None
    numbered = _NUMBERED.fullmatch(step)
    if numbered and numbered[1] + MEMBER in node.children:
        return numbered[1] + MEMBER, int(numbered[2])
    return None


class ClassSpec:
    """A catalogue entry together with a config, which between them say what tensors a model has.

    `config` is None where a nested config is absent: the outer class then chooses values that we do not know.
    """

    def __init__(self, name: str, entry: ClassEntry, config: Mapping[str, Any] | None, key: str = "") -> None:
        self.name = name
        self.entry = entry
        self.config = config
        self.key = key  # what comes before its config keys, for messages
        self._values: dict[str, Any] = {}

    @cached_property
    def inner(self) -> dict[str, ClassSpec | None]:
        """Each submodel, by module. None where the catalogue cannot tell, as for timm's models."""
        return {module: self._fill(submodel) for module, submodel in self.entry.submodels.items()}

    def _fill(self, submodel: Submodel) -> ClassSpec | None:
        config = self._table(submodel.key)
        if self.key.count(".") > _DEEPEST or (config is None and submodel.role == "backbone"):
            return None
        model_type = (config or {}).get("model_type", submodel.usual_type)
        name = index().roles.get(submodel.role, {}).get(model_type) if isinstance(model_type, str) else None
        entry = entry_of(name) if name else None
        if name is None or entry is None:
            return None
        return ClassSpec(name, entry, config, f"{self.key}{submodel.key}.")

    def parts(self, path: str = "") -> Iterator[tuple[str, ClassSpec]]:
        """This model and all inside it, each with what comes before its names."""
        yield path, self
        for module, inner in self.inner.items():
            if inner is not None:
                yield from inner.parts(f"{path}{module}.")

    @cached_property
    def rules(self) -> list[RenameRule]:
        rules = list(self.entry.rules)
        for module, inner in self.inner.items():
            outer = self.entry.submodels[module].scopes
            for rule in inner.rules if inner else ():
                rules.append(replace(rule, scopes=tuple(start + rest for start in outer for rest in rule.scopes)))
        return rules

    @cached_property
    def ties(self) -> list[tuple[str, str, bool | None]]:
        """Each tensor that the class may tie, its original, and whether this config ties it. None if that is open."""
        ties = []
        for path, part in self.parts():
            for tie in part.entry.ties:
                holds = decide(tie.holds, part.value)
                switches = [key for key in tie.holds.operands if key.endswith(TIED)] if tie.holds else []
                if tie.copy == HEAD and tie.holds is None and part.value(TIED) is False:
                    holds = False  # version 4 obeys the key even where 5 overrules it, as for T5
                elif holds is None and switches and all(part.value(key) is False for key in switches):
                    holds = False  # though the catalogue has not seen that combination of values
                ties.append((path + tie.copy, path + tie.original, holds))
        return ties

    def has_tensor(self, name: str) -> bool:
        """Whether the class has a tensor of this name in memory, under some config."""
        for module, inner in self.inner.items():
            if name.startswith(f"{module}."):
                return inner is None or inner.has_tensor(name[len(module) + 1 :])
        node = self._node(name)
        return node is not None and not node.children and name not in self.inner

    def has_module(self, name: str) -> bool:
        """Whether the class has a module of this name, under some config."""
        for module, inner in self.inner.items():
            if name.startswith(f"{module}."):
                return inner is None or inner.has_module(name[len(module) + 1 :])
        node = self._node(name)
        return node is not None and (bool(node.children) or name in self.inner)

    def _node(self, name: str) -> ModuleNode | None:
        node = self.entry.tree
        for step in name.split("."):
            found = child_key(node, step)
            if found is None:
                return None
            node = node.children[found[0]]
        return node

    def size(self, formula: Formula | None, member: int | None) -> int | None:
        if formula is None or self._has_a_stale_constant(formula):
            return None
        return compute(formula, self.value, member)

    def _has_a_stale_constant(self, formula: Formula) -> bool:
        """Whether a number in the formula may stand for one of the unvaried keys that this config changes."""
        if not formula.operands:
            return bool(self._varied)
        sizes = [value for value in self._varied if isinstance(value, int) and value > 1]
        return any(term.factor % size == 0 for term in formula.terms for size in sizes)

    @cached_property
    def _varied(self) -> list[Any]:
        """The catalogue's values of those unvaried keys for which this config has another."""
        return [value for key, value in self.entry.unvaried.items() if value_of(key, self.value, None) != value]

    @cached_property
    def has_usual_types(self) -> bool:
        """Whether no key holds a list where the catalogue saw only a number, or the reverse, or sizes by layer."""
        tables = [self.config or {}, self._table("text_config") or {}]
        if any(table.get(key) for table in tables for key in _BY_LAYER):
            return False
        for key, default in self.entry.defaults.items():
            types = {type(default), type(self.value(key))}
            if list in types and int in types:
                return False
        return True

    def value(self, key: str) -> Any:
        """The value that transformers would take for a key, or UNKNOWN."""
        if key not in self._values:
            self._values[key] = UNKNOWN  # ends a circle of keys that follow each other
            self._values[key] = self._find(key)
        return self._values[key]

    def _find(self, key: str) -> Any:
        for module, submodel in self.entry.submodels.items():
            if key.startswith(f"{submodel.key}."):
                inner = self.inner[module]
                return inner.value(key[len(submodel.key) + 1 :]) if inner else UNKNOWN
        path, _, last = key.rpartition(".")
        table = self._table(path)
        if table is None:
            return UNKNOWN
        spellings = [name.rpartition(".")[2] for name in self.entry.aliases.get(key, ())]
        given = [table[name] for name in (last, *spellings) if name in table]
        if last == "num_labels" and isinstance(table.get("id2label"), Mapping):
            given.append(len(table["id2label"]))
        if given:
            return given[0] if all(value == given[0] for value in given) else UNKNOWN
        default = self.entry.defaults.get(key, UNKNOWN)
        if self._old_keys and (type(default) is not int or not all(map(_OF_NO_SIZE.search, self._old_keys))):
            return UNKNOWN
        if key in self.entry.follows:
            return self.value(self.entry.follows[key])
        if key == TIED and default is UNKNOWN:  # a body's entry lacks it, and the model around it may ask
            return config_defaults(type_of_class(self.name) or "").values.get(TIED, UNKNOWN)
        return default

    @cached_property
    def _old_keys(self) -> list[str]:
        """The keys of earlier releases that the config has, from which transformers works out others."""
        places = {key: key.rpartition(".") for key in self.entry.old_keys}
        return [key for key, (path, _, last) in places.items() if (self._table(path) or {}).get(last) is not None]

    def _table(self, path: str) -> Mapping[str, Any] | None:
        """The nested config at a dotted path."""
        table = self.config
        for step in path.split(".") if path else ():
            found = table.get(step) if table is not None else None
            if found is None and path in self.entry.hoisted:
                return {key: value for key, value in (self.config or {}).items() if key != "model_type"}
            table = found if isinstance(found, Mapping) else None
        return table


def class_spec(model_class: str, config: Mapping[str, Any] | None) -> ClassSpec | None:
    """The class under this config, or None if the catalogue lacks the class."""
    entry = entry_of(model_class)
    if entry is None:
        return None
    own_type = type_of_class(model_class)
    if config is not None and config.get("model_type") != own_type:
        for key, nested in config.items():  # one tower of a larger model takes its part of that model's config
            if isinstance(nested, Mapping) and nested.get("model_type") == own_type:
                return ClassSpec(model_class, entry, nested, f"{key}.")
    return ClassSpec(model_class, entry, config)


def named_class(config: Mapping[str, Any]) -> str | None:
    """The class that a config names first under `architectures`."""
    names = config.get("architectures")
    first = names[0] if isinstance(names, list | tuple) and names else names
    return first if isinstance(first, str) and first else None


def to_originals(ties: Mapping[str, str]) -> dict[str, str]:
    """The same ties, with each chain of them followed to its end."""
    roots = dict(ties)
    for copy in roots:
        for _ in ties:
            roots[copy] = ties.get(roots[copy], roots[copy])
    return roots

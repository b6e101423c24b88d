"""Turns names on disk into names in memory as transformers does when it loads, and back."""

import re
from collections.abc import Collection

from msgspec import Struct

from streamconv.hf.catalogue.assembly import Assembly
from streamconv.hf.catalogue.entries import Replacement, Rule
from streamconv.hf.catalogue.reader import index

_EXPERT = re.compile(r"(?<=experts\.)(0|[1-9][0-9]{0,8})(?=\.)")
_NUMBER = re.compile(r"(?<=[._])[0-9]{1,9}(?=\.)")
_LONGEST_NAME = 400  # some patterns take quadratic time


class Landing(Struct, frozen=True, gc=False):
    """Where a stored tensor goes in the model."""

    targets: tuple[str, ...]
    rule: Rule | None = None  # the fusion that it passes through
    source: int = 0  # which of that rule's patterns it matched
    expert: int = 0
    shifted: bool = False  # the base model's prefix was added or removed


class _Applied(Struct, frozen=True):
    name: str
    source: int
    matched: str


class Naming:
    """The rules of one model, for one set of stored names."""

    def __init__(self, model: Assembly, names: Collection[str]) -> None:
        self._model = model
        self._all = [*model.rules, *index().old_names]
        rules = [rule for rule in self._all if not rule.guarded or _is_woken(rule, names)]
        self._renamings = [rule for rule in rules if rule.fusion is None]
        self._fusions = [rule for rule in rules if rule.fusion is not None]
        self._renamed: dict[str, str] = {}
        self._first_experts: dict[str, Landing | None] = {}

    def land(self, name: str) -> Landing | None:
        """None if the class has no place for it. Experts are most of a large model's names, so one stands for all."""
        expert = _EXPERT.search(name)
        if expert is None or not self._fusions:
            return self._land(name)
        first = f"{name[: expert.start()]}0{name[expert.end() :]}"
        if first not in self._first_experts:
            self._first_experts[first] = self._land(first)
        landing = self._first_experts[first]
        if landing is None:
            return None
        if landing.rule and landing.rule.fusion and landing.rule.fusion.stacks:
            return Landing(landing.targets, landing.rule, landing.source, int(expert[0]), landing.shifted)
        return self._land(name)

    def _land(self, name: str) -> Landing | None:
        if len(name) > _LONGEST_NAME:
            return None
        renamed = self.renamed(name)
        for rule in self._fusions:
            applied = _apply(rule.loading, rule.scopes, renamed)
            if applied:
                return self._fused(rule, applied) or self.unrenamed(name)
        return self.unrenamed(renamed) or self.unrenamed(name)

    def _fused(self, rule: Rule, applied: _Applied) -> Landing | None:
        assert rule.fusion is not None
        placed = self.unrenamed(applied.name)
        if placed is None:
            return None
        first, *others = rule.fusion.targets
        targets = (placed.targets[0], *(placed.targets[0].replace(first, other) for other in others))
        numbers = _NUMBER.findall(applied.matched) if rule.fusion.stacks else []
        return Landing(targets, rule, applied.source, int(numbers[-1]) if numbers else 0, placed.shifted)

    def unrenamed(self, name: str) -> Landing | None:
        """Where a name in memory goes. A base model's names fit a model with a head, and the reverse."""
        if self._model.has_tensor(name):
            return Landing((name,))
        shifted = self.shifted(name)
        return Landing((shifted,), shifted=True) if self._model.has_tensor(shifted) else None

    def shifted(self, name: str) -> str:
        base = self._model.entry.base_prefix
        return f"{base}.{name}" if base in self._model.entry.tree.children else name.removeprefix(f"{base}.")

    def renamed(self, name: str) -> str:
        if len(name) > _LONGEST_NAME:
            return name
        if name not in self._renamed:
            renamed = name
            for rule in self._renamings:
                applied = _apply(rule.loading, rule.scopes, renamed)
                if applied:
                    renamed = applied.name
            self._renamed[name] = renamed
        return self._renamed[name]

    def saved(self, name: str) -> str | None:
        """The name on disk of a tensor in memory. None if saving does more than rename it."""
        if any(_apply(rule.saving, rule.scopes, name) for rule in self._fusions):
            return None
        for rule in reversed(self._all):
            applied = _apply(rule.saving, rule.scopes, name) if rule.fusion is None else None
            if applied:
                name = applied.name
        return name


def _is_woken(rule: Rule, names: Collection[str]) -> bool:
    return any(re.search(rule.loading[0].pattern, name[:_LONGEST_NAME]) for name in names)


def _apply(replacements: tuple[Replacement, ...], scopes: tuple[str, ...], name: str) -> _Applied | None:
    if not replacements or not name.startswith(scopes):
        return None
    scope = next(scope for scope in scopes if name.startswith(scope))
    rest = name[len(scope) :]
    best = None
    for source, replacement in enumerate(replacements):
        found = re.search(replacement.pattern, rest)
        if found and (best is None or (found.start(), -found.end()) < (best[1].start(), -best[1].end())):
            best = source, found
    if best is None:
        return None
    source, found = best
    text = replacements[source].text
    for number, group in enumerate(found.groups(""), 1):
        text = text.replace(f"\\{number}", group)
    return _Applied(scope + rest.replace(found[0], text, 1), source, found[0])

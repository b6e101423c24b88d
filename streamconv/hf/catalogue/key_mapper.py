"""Turns names on disk into names in memory as transformers does when it loads, and back."""

import re
from collections.abc import Collection

from msgspec import Struct

from streamconv.hf.catalogue.class_specs import ClassSpec
from streamconv.hf.catalogue.reader import index
from streamconv.hf.catalogue.schema import Fusion, RenameRule, Replacement

_EXPERT = re.compile(r"(?<=experts\.)(0|[1-9][0-9]{0,8})(?=\.)")
_NUMBER = re.compile(r"(?<=[._])[0-9]{1,9}(?=\.)")
EACH = "987654321"  # stands for any member's number, in a name that rules may yet rename
_LONGEST_NAME = 400  # some patterns take quadratic time


class KeyTarget(Struct, frozen=True, gc=False):
    """Where a stored tensor goes in the model."""

    targets: tuple[str, ...]
    rule: RenameRule | None = None  # the fusion that it passes through
    source: int = 0  # which of that rule's patterns it matched
    expert: int = 0
    shifted: bool = False  # the base model's prefix was added or removed


class _Applied(Struct, frozen=True):
    name: str
    source: int
    matched: str


class KeyMapper:
    """Maps stored names to a class's names in memory. Some of its rules act only if one of `names` matches them."""

    def __init__(self, spec: ClassSpec, names: Collection[str]) -> None:
        self._spec = spec
        self._all = [*spec.rules, *index().old_names]
        rules = [rule for rule in self._all if not rule.guarded or _is_woken(rule, names)]
        self._renamings = [rule for rule in rules if rule.fusion is None]
        self._fusions = [rule for rule in rules if rule.fusion is not None]
        self._renamed: dict[str, str] = {}
        self._first_experts: dict[str, KeyTarget | None] = {}

    def map_key(self, name: str) -> KeyTarget | None:
        """None if the class has no place for it. Experts are most of a large model's names, so one stands for all."""
        expert = _EXPERT.search(name)
        if expert is None or not self._fusions:
            return self._map(name)
        first = f"{name[: expert.start()]}0{name[expert.end() :]}"
        if first not in self._first_experts:
            self._first_experts[first] = self._map(first)
        key_target = self._first_experts[first]
        if key_target is None:
            return None
        if key_target.rule and key_target.rule.fusion and key_target.rule.fusion.stacks:
            return KeyTarget(key_target.targets, key_target.rule, key_target.source, int(expert[0]), key_target.shifted)
        return self._map(name)

    def _map(self, name: str) -> KeyTarget | None:
        if len(name) > _LONGEST_NAME:
            return None
        renamed = self.renamed(name)
        for rule in self._fusions:
            applied = _apply(rule.loading, rule.scopes, renamed)
            if applied:
                return self._fused(rule, applied) or self.unrenamed(name)
        return self.unrenamed(renamed) or self.unrenamed(name)

    def _fused(self, rule: RenameRule, applied: _Applied) -> KeyTarget | None:
        assert rule.fusion is not None
        placed = self.unrenamed(applied.name)
        if placed is None:
            return None
        first, *others = rule.fusion.targets
        targets = (placed.targets[0], *(placed.targets[0].replace(first, other) for other in others))
        numbers = _NUMBER.findall(applied.matched) if rule.fusion.stacks else []
        return KeyTarget(targets, rule, applied.source, int(numbers[-1]) if numbers else 0, placed.shifted)

    def unrenamed(self, name: str) -> KeyTarget | None:
        """Where a name in memory goes. A base model's names fit a model with a head, and the reverse."""
        if self._spec.has_tensor(name):
            return KeyTarget((name,))
        shifted = self.shifted(name)
        return KeyTarget((shifted,), shifted=True) if self._spec.has_tensor(shifted) else None

    def shifted(self, name: str) -> str:
        base = self._spec.entry.base_prefix
        return f"{base}.{name}" if base in self._spec.entry.tree.children else name.removeprefix(f"{base}.")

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
        return None if self.saved_pieces(name) else self._as_saved(name)

    def saved_pieces(self, name: str) -> tuple[Fusion, int, tuple[str, ...]] | None:
        """The fusion that makes a tensor in memory, its place among the targets, and the names of the stored pieces."""
        for rule in reversed(self._fusions):
            if rule.fusion and (applied := _apply(rule.saving, rule.scopes, name)):
                before, _, after = applied.name.rpartition(rule.fusion.pieces[0])
                pieces = (before + piece.replace("*", EACH) + after for piece in rule.fusion.pieces)
                return rule.fusion, applied.source, tuple(map(self._as_saved, pieces))
        return None

    def _as_saved(self, name: str) -> str:
        for rule in reversed(self._all):
            applied = _apply(rule.saving, rule.scopes, name) if rule.fusion is None else None
            if applied:
                name = applied.name
        return name


def _is_woken(rule: RenameRule, names: Collection[str]) -> bool:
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


_SUFFIX = re.compile(r"_(blocks|scales?|scale_inv|packed|zero_point|shape|g_idx)$")


class QuantizedKeyMapper:
    """Allows for what quantizers do to names: a weight gets scales or another name, and experts get other modules."""

    def __init__(self, spec: ClassSpec, mapper: KeyMapper) -> None:
        self._spec = spec
        self._mapper = mapper

    def map_key(self, name: str) -> KeyTarget | None:
        """Where the weight goes that this tensor is, or is part of."""
        spellings = [name, _SUFFIX.sub("", name)]
        if ".weight." in name:  # as in `weight.quant_state.bitsandbytes__nf4`
            spellings.append(f"{name.partition('.weight.')[0]}.weight")
        elif not name.endswith(".bias"):
            spellings.append(f"{name.rpartition('.')[0]}.weight")
        return next(filter(None, map(self._mapper.map_key, spellings)), None)

    def may_add(self, name: str) -> bool:
        """Whether a quantizer may have added it to one of the class's modules: a cache's scale, a bias of zeros."""
        if self._experts_of(name):
            return True
        if name.endswith(".weight"):
            return False
        module = self._mapper.renamed(name).rpartition(".")[0]
        return self._spec.has_module(module) or self._spec.has_module(module.rpartition(".")[0])

    def rebuilt_modules(self, added: list[str]) -> tuple[str, ...]:
        """The modules of experts whose tensors a quantizer has replaced with its own, each with a final dot."""
        return tuple({f"{module}." for module in map(self._experts_of, added) if module})

    def _experts_of(self, name: str) -> str | None:
        before, found, _ = self._mapper.renamed(name).partition(".experts.")
        return f"{before}.experts" if found and self._spec.has_module(f"{before}.experts") else None

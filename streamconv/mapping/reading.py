"""Stored tensors in, Hugging Face's out: apply a layout's rules and account for every tensor."""

from collections.abc import Sequence
from math import prod
from typing import Any

from msgspec.structs import replace

from streamconv.architectures.base import HEAD, TIED, Config
from streamconv.core.checkpoint import ConfigSource
from streamconv.core.dtypes import F32
from streamconv.core.report import Report
from streamconv.core.tensors import Check, Part, Recipe, Tensor, copy_of, main_dtype
from streamconv.mapping.geometry import geometries
from streamconv.mapping.matching import Match, measure
from streamconv.mapping.model import Model
from streamconv.mapping.rules import Claims, Placement, matching, placements
from streamconv.mapping.settings import OVERRIDE, read_settings, stated_flag
from streamconv.support import limits
from streamconv.support.text import nearest

UNTIE = f"If the head was trained separately, give --set {TIED}=false"


class Reading:
    """One application of a layout to a table of tensors. It notes problems in the report and raises none of them."""

    def __init__(self, found: Match, tensors: dict[str, Tensor], report: Report, where: object) -> None:
        self.found, self.tensors, self.report, self.where = found, tensors, report, where
        self.layout, self.architecture = found.layout, found.layout.model
        self.checks: list[Check] = []
        self.config, self.layers = Config(where), found.layers

    def run(self, sources: Sequence[ConfigSource], overrides: dict[str, Any]) -> Model:
        self.config = read_settings(self.where, self.layout, sources, overrides)
        self._sort_out_strays()
        recipes = self._gather(sources) if self._measure() else {}
        self._suggest_names()
        return Model(self.layout.name, self.architecture, recipes, self.config, self.report, self.checks)

    def _sort_out_strays(self) -> None:
        for name, tensor in self.tensors.items():
            bare = name.removeprefix(self.found.prefix)
            if name in self.found.found:
                if not tensor.dtype.floating:
                    self.report.unreadable[name] = f"is {tensor.dtype.name}, so probably quantized"
            elif matching(bare, self.layout.zeros):
                self.report.dropped[name] = "a placeholder, checked to be zero while converting"
                cause = f"is not zero, but {self.architecture.model_class} has no place for it"
                advice = f"The model was trained with it. To discard it anyway, give --drop '{name}'"
                self.checks.append(Check("zero", copy_of(name, tensor), None, cause, advice))
            elif pattern := matching(bare, self.layout.drop):
                self.report.dropped[name] = f"not a weight ({self.layout.name} drops {pattern})"
            else:
                self.report.unexpected[name] = ""

    def _measure(self) -> bool:
        """Let the tensors give the dimensions and flags, and note where a config says otherwise."""
        config, slots = self.config, self.architecture.slots
        rules = {placement.rule.stored: placement.rule for placement in self.found.found.values()}.values()
        limits.enforce(self.where, "the layer count", self.layers, limits.LAYERS)
        # Where a layout pads, only a config knows how many of the rows are real.
        padded = (slots[rule.pieces[0].name] for rule in rules if rule.pad > 1 and len(rule.pieces) == 1)
        known = {key: config[key] for slot in padded if (key := slot.terms[slot.output_axis][1]) in config}
        facts: dict[str, Any] = measure(self.found, {name: t.shape for name, t in self.tensors.items()}, known)
        facts[self.architecture.layer_count] = self.layers
        present = {slots[piece.name].when for rule in rules for piece in rule.pieces}
        facts |= {slot.when: slot.when in present for slot in slots.values() if slot.when}
        for key, fact in facts.items():
            if key in config and config[key] != fact:
                self.report.conflicts.append(f"{config.describe(key)}, but the tensors give {fact}")
            agreed = key in config and config[key] == fact
            config.put(key, fact, config.origins[key] if agreed else "the tensors")
        dimensions = {dimension for slot in slots.values() for _, dimension in slot.terms}
        if dimensions <= config.values.keys():
            self.report.conflicts += self.architecture.complete(config)
            return True
        self._choose([])
        unknown = ", ".join(sorted(dimensions - config.values.keys()))
        self.report.conflicts.append(f"no tensor has a shape that gives {unknown}")
        return False

    def _choose(self, sources: Sequence[ConfigSource]) -> list[Placement]:
        """Among alternatives, those that are stored; then note what no stored tensor supplies."""
        slots, claims, chosen = self.architecture.slots, Claims(), []
        used = {placement.rule.stored for placement in self.found.found.values()}
        rules = [rule for rule in self.layout.rules if rule.pieces and self._exists(slots[rule.pieces[0].name].when)]
        candidates = [
            (self.found.spelled(placement.stored), placement)
            for rule in sorted(rules, key=lambda rule: rule.stored not in used)
            for placement in placements(rule, self.layers)
        ]
        for name, placement in candidates:
            if name in self.tensors and claims.take(placement):
                chosen.append(placement)
            elif name in self.tensors:
                self.report.unexpected[name] = "another tensor holds the same weights; a copy needs `tied_to`"
        absent = self._absent_groups(sources, used)
        for name, placement in candidates:
            if name not in self.tensors and claims.take(placement):
                rule = placement.rule
                optional = rule.optional in absent if isinstance(rule.optional, str) else rule.optional
                if not (optional and rule.stored not in used) and name not in self.report.unreadable:
                    self.report.missing[name] = ""
        for name in self.architecture.slots_of(self.config):
            if not claims.cover(name) and name != HEAD:
                self.report.missing[name] = f"{self.layout.name} has no rule for all of it"
        return chosen

    def _exists(self, flag: str | None) -> bool:
        return flag is None or bool(self.config[flag])

    def _absent_groups(self, sources: Sequence[ConfigSource], used: set[str]) -> set[str]:
        """Optional tensors that share a config key are all there or all absent, as that key says."""
        groups = {rule.optional for rule in self.layout.rules if isinstance(rule.optional, str)}
        absent = groups - {rule.optional for rule in self.layout.rules if rule.stored in used}
        for key in sorted(groups):
            stated = stated_flag(sources, key)
            if stated and stated[0] == (key in absent):
                self.report.conflicts.append(f"{key} = {stated[0]} ({stated[1]}), but the tensors say otherwise")
        return absent

    def _gather(self, sources: Sequence[ConfigSource]) -> dict[str, Recipe]:
        parts: dict[str, list[Part]] = {}
        by_rule = geometries(self.layout, self.config)
        for placement in self._choose(sources):
            name = self.found.spelled(placement.stored)
            tensor, geometry = self.tensors[name], by_rule[placement.rule.stored]
            padding = geometry.padding(tensor.shape)
            if padding is None:
                self.report.wrong_shape[name] = f"is {list(tensor.shape)}, and should be {list(geometry.shape)}"
                continue
            self.report.mapped.append(name)
            if padding:
                self.report.dropped[f"the end of {name}"] = f"padding, {padding:,} elements"
            # With a contradiction in the config the pairs would be meaningless, and the run stops anyway.
            for piece, pair in geometry.pairs if not self.report.conflicts else ():
                parts.setdefault(placement.named(piece.name), []).append(Part(name, tensor, pair))

        recipes, usual_dtype = {}, main_dtype(self.tensors.values())
        shapes = {slot: slot.shape(self.config) for slot in self.architecture.slots.values()}
        for name, slot in self.architecture.slots_of(self.config).items():
            shape, own = shapes[slot], tuple(parts.get(name, ()))
            dtypes = {part.tensor.dtype for part in own} or {usual_dtype}
            zeros = prod(shape) - sum(part.pair.size for part in own)
            recipes[name] = Recipe(name, dtypes.pop() if len(dtypes) == 1 else F32, shape, own, zeros)
        self._check_copies()
        self._settle_tie(recipes)
        self.report.zeroed |= {name: "optional, and absent" for name, recipe in recipes.items() if recipe.zeros}
        return recipes

    def _check_copies(self) -> None:
        for name, placement in self.found.found.items():
            original = self.found.spelled(placement.named(placement.rule.tied_to or ""))
            if placement.rule.tied_to and original in self.tensors:
                copy, first = self.tensors[name], self.tensors[original]
                self._tie(copy_of(name, copy), copy_of(original, first), "Give it a rule of its own.")

    def _settle_tie(self, recipes: dict[str, Recipe]) -> None:
        config, report = self.config, self.report
        head, embedding = recipes[HEAD], recipes[self.architecture.embedding]
        head_rules = [rule for rule in self.layout.rules if rule.gives(HEAD)]
        if head.parts and _same_storage(head, embedding) and config.origins.get(TIED) != OVERRIDE:
            config.put(TIED, True, "the head shares the embedding's storage")
        if not head.parts and all(rule.optional for rule in head_rules):
            config.default(TIED, True, "no head is stored")
        config.default(TIED, False, "a head of its own")
        head_names = [self.found.spelled(rule.stored) for rule in head_rules] or [HEAD]
        if not config[TIED]:
            if not head.parts and not {*head_names} & {*report.wrong_shape, *report.mapped, *report.unreadable}:
                report.missing[head_names[0]] = f"if it is the embedding, give --set {TIED}=true"
            return
        del recipes[HEAD]
        for name in head_names:
            report.missing.pop(name, None)
        if head.parts and embedding.parts:
            report.mapped.remove(head.parts[0].name)
            self._tie(replace(head, name=head.parts[0].name), replace(embedding, name=embedding.parts[0].name), UNTIE)
        elif head.parts:  # safetensors' save_model keeps either one of a tied pair
            recipes[embedding.name] = replace(head, name=embedding.name)
            for rule in self.layout.rules:
                if rule.gives(embedding.name):
                    report.missing.pop(self.found.spelled(rule.stored), None)

    def _tie(self, copy: Recipe, original: Recipe, advice: str) -> None:
        self.report.tied[copy.name] = original.name
        if copy.shape != original.shape:
            self.report.wrong_shape[copy.name] = f"is {list(copy.shape)}, and should be {list(original.shape)}"
        elif not _same_storage(copy, original):
            self.checks.append(Check("equal", copy, original, f"is tied to {original.name}, but they differ", advice))

    def _suggest_names(self) -> None:
        strays = [name for name, remark in self.report.unexpected.items() if not remark]
        used = {placement.rule.stored for placement in self.found.found.values()}
        for rule in (rule for rule in self.layout.rules if rule.stored not in used and strays):
            names = [self.found.spelled(placement.stored) for placement in placements(rule, self.layers)]
            if names[0] in self.report.missing and (near := nearest(names[0], strays)):
                remark = f'the rule for "{rule.stored}" matches nothing; the nearest name is {near}'
                self.report.missing |= {name: remark for name in names if name in self.report.missing}


def _same_storage(one: Recipe, other: Recipe) -> bool:
    return [(part.tensor, part.pair) for part in one.parts] == [(part.tensor, part.pair) for part in other.parts]

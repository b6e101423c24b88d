"""Which rule of a layout each stored name belongs to, and which layout a set of names is in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from streamconv.architectures.base import UNIT
from streamconv.core.compact import Derived
from streamconv.core.config import Config, Value
from streamconv.core.names import Template, skeleton
from streamconv.core.prefixes import find_prefix
from streamconv.core.views import Shape
from streamconv.layout.geometry import Geometry, measure, stored_terms
from streamconv.layout.schema import Layout, Placement, TensorRule

_RESEMBLANCE = 0.5  # a source resembles a layout when it has more than this share of its kinds of weight


class _SpelledRule(NamedTuple):
    rule: TensorRule
    template: Template  # its stored name as the source spells it, without the prefix


class Match(NamedTuple):
    """The result of matching stored tensor names against one layout: the rule for each name, and their prefix."""

    layout: Layout
    prefix: str  # what the stored names have in front of the layout's, such as Lightning's `model.`
    bare: bool  # whether they lack the layout's optional prefix
    rules: dict[str, _SpelledRule]  # of each stored name that has one

    @property
    def found(self) -> Mapping[str, Placement]:
        return Derived(self.rules, self.placement)

    def placement(self, name: str) -> Placement:
        rule, template = self.rules[name]
        return Placement(rule, template.numbers_in(name[len(self.prefix) :]) or {})

    def spelled(self, name: str) -> str:
        """Return one of the layout's names as the source spells it."""
        return self.prefix + (name.removeprefix(self.layout.optional_prefix) if self.bare else name)

    @property
    def used_rules(self) -> list[TensorRule]:
        return list({rule.stored.text: rule for rule, _ in self.rules.values()}.values())

    @property
    def resemblance(self) -> float:
        architecture = self.layout.architecture
        weights = {
            name
            for name, weight in architecture.weights.items()
            if not (name.endswith("bias") or architecture.is_of_mtp(weight))
        }
        given = {piece.name.text for rule in self.used_rules for piece in rule.pieces}
        return len(weights & given) / len(weights)

    @property
    def lacking(self) -> int:
        """How many kinds of weight the architecture needs that are not stored."""
        layout, used = self.layout, self.used_rules
        flags = {None, *(layout.weight(piece).when for rule in used for piece in rule.pieces)}
        supplied = [*used, *(rule for rule in layout.rules if rule.optional)]
        given = {piece.name.text for rule in supplied for piece in rule.pieces}
        weights = layout.architecture.weights
        needed = (name for name, each in weights.items() if each.when in flags and not (each.only_in or each.unless))
        return sum(name not in given for name in needed)

    def highest(self, index: str) -> int | None:
        """The highest value that this index has in a stored name."""
        names = (name for name, (_, template) in self.rules.items() if index in template.indices)
        return max((self.placement(name).indices[index] for name in names), default=None)

    def shapes_by_rule(self, shapes: Mapping[str, Shape]) -> Counter[tuple[TensorRule, Shape]]:
        return Counter((rule, shapes[name]) for name, (rule, _) in self.rules.items() if rule.pieces)


def match(layout: Layout, names: Iterable[str]) -> Match:
    """Match names against a layout, with the prefix (or none) under which the most names have a rule."""
    groups = _by_skeleton(tuple(names))
    spellings = [Match(layout, prefix="", bare=False, rules={})]
    if layout.optional_prefix:
        spellings.append(Match(layout, prefix="", bare=True, rules={}))
    options = []
    for spelling in spellings:
        options.append(_filled(spelling, groups))
        if prefix := _commonest_prefix(spelling, groups):
            options.append(_filled(spelling._replace(prefix=prefix), groups))
    return max(options, key=lambda option: len(option.rules))


@lru_cache(1)  # detection asks once for each layout
def _by_skeleton(names: tuple[str, ...]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(skeleton(name), []).append(name)
    return groups


def _commonest_prefix(spelling: Match, groups: dict[str, list[str]]) -> str:
    """The prefix behind which the most kinds of a layer's tensors have a rule."""
    rules = (rule for rule in spelling.layout.rules if rule.is_repeated)
    kinds = {Template(spelling.spelled(rule.stored.text)).skeleton for rule in rules}
    tails = tuple(f".{kind}" for kind in kinds)
    prefixed = (names[0] for kind, names in groups.items() if kind.endswith(tails))
    return find_prefix(prefixed, lambda name: skeleton(name) in kinds)[0]


def _filled(spelling: Match, groups: dict[str, list[str]]) -> Match:
    rules, prefix = {}, spelling.prefix
    for rule in spelling.layout.rules:
        template = Template(spelling.spelled(rule.stored.text).removeprefix(prefix))
        spelled = _SpelledRule(rule, template)
        for name in groups.get(skeleton(prefix) + template.skeleton, ()):
            if name.startswith(prefix) and template.numbers_in(name[len(prefix) :]) is not None:
                rules[name] = spelled
    return spelling._replace(rules=rules)


def resembling(layouts: Iterable[Layout], shapes: Mapping[str, Shape]) -> list[Match]:
    """Return the best matches among the layouts of which these tensors have over half of the kinds of weight."""
    matches = (match(layout, shapes) for layout in layouts)
    return best((found for found in matches if found.resemblance > _RESEMBLANCE), shapes)


def best(matches: Iterable[Match], shapes: Mapping[str, Shape]) -> list[Match]:
    """Return the matches that tie for the best fit of shapes and names, Hugging Face's first."""
    top: list[Match] = []
    highest = None
    for found in matches:
        score = (fitting(found, shapes), len(found.rules), -found.lacking)
        if highest is None or score > highest:
            top, highest = [], score
        if score == highest:
            top.append(found)
    return sorted(top, key=lambda found: not found.layout.is_hf)


def fitting(found: Match, shapes: Mapping[str, Shape]) -> int:
    """How many tensors have the shape that their rule gives."""
    by_rule = found.shapes_by_rule(shapes)
    sizes = measure(found.layout, by_rule, known={})
    config = Config("", {dimension: Value(size, "") for dimension, size in sizes.items()})
    total = 0
    for (rule, shape), count in by_rule.items():
        measured = all(
            dimension in (*sizes, UNIT) for terms in stored_terms(found.layout, rule) for _, dimension in terms
        )
        if measured and Geometry(found.layout, rule, config).padding(shape) is not None:
            total += count
    return total

"""Which rule of a layout each stored name belongs to, and which layout a set of names is in."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from streamconv.architectures.base import Config
from streamconv.layouts.rules import LAYER, Layout, Placement, Rule
from streamconv.views import Shape

Terms = tuple[tuple[float, str], ...]  # a sum of multiples of dimensions
_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")
_RESEMBLANCE = 0.5  # a source resembles a layout when it has more than this share of its kinds of weight


class Match(NamedTuple):
    layout: Layout
    prefix: str  # what the stored names have in front of the layout's, such as Lightning's `model.`
    bare: bool  # whether they lack the layout's optional prefix
    found: dict[str, Placement]

    def spelled(self, name: str) -> str:
        return self.prefix + (name.removeprefix(self.layout.optional_prefix) if self.bare else name)

    @property
    def resemblance(self) -> float:
        weights = {name for name in self.layout.model.slots if not name.endswith(".bias")}
        rules = {placement.rule.stored: placement.rule for placement in self.found.values()}
        return len(weights & {piece.name for rule in rules.values() for piece in rule.pieces}) / len(weights)

    @property
    def layers(self) -> int:
        return 1 + max((placement.layer or 0 for placement in self.found.values()), default=0)


def match(layout: Layout, names: Iterable[str]) -> Match:
    """The spelling, with or without prefixes, under which the most names have a rule."""
    spellings = {name: _patterns(name) for name in names}
    options = []
    for bare in [False, True] if layout.optional_prefix else [False]:
        tails = tuple(
            "." + Match(layout, "", bare, {}).spelled(rule.stored) for rule in layout.rules if LAYER in rule.stored
        )
        prefixes = Counter(
            pattern.removesuffix(tail) + "."
            for patterns in spellings.values()
            for pattern, _ in patterns
            if pattern.endswith(tails)
            for tail in tails
            if pattern.endswith(tail)
        )
        for prefix in ["", *(prefix for prefix, _ in prefixes.most_common(1))]:
            option = Match(layout, prefix, bare, {})
            rules = {option.spelled(rule.stored): rule for rule in layout.rules}
            for name, patterns in spellings.items():
                for pattern, layer in patterns:
                    if pattern in rules and (layer is not None) == (LAYER in pattern):
                        option.found[name] = Placement(layout, rules[pattern], layer)
            options.append(option)
    return max(options, key=lambda option: len(option.found))


def _patterns(name: str) -> list[tuple[str, int | None]]:
    numbers = _NUMBER.finditer(name)
    layered = [
        (name[: n.start()] + LAYER + name[n.end() :], int(n[0])) for _, n in zip(range(6), numbers, strict=False)
    ]
    return [*layered, (name, None)]


def detect(layouts: Iterable[Layout], shapes: Mapping[str, Shape]) -> Match | None:
    """The layout that these tensors resemble most. Where names cannot tell two apart, orientation does."""
    matches = [found for layout in layouts if (found := match(layout, shapes)).resemblance > _RESEMBLANCE]
    return max(matches, key=lambda found: (_fitting(found, shapes), found.layout.is_hf), default=None)


def _fitting(found: Match, shapes: Mapping[str, Shape]) -> int:
    config, sizes = Config(""), measure(found, shapes)
    config.values.update(sizes)
    return sum(
        placement.padding(config, shapes[name]) is not None
        for name, placement in found.found.items()
        if placement.rule.pieces and all(term in sizes for terms in _terms(placement.rule, found) for _, term in terms)
    )


def measure(found: Match, shapes: Mapping[str, Shape], known: Mapping[str, int] | None = None) -> dict[str, int]:
    """The model's dimensions by a vote of its tensors, so that one of the wrong shape is the one to be blamed."""
    equations: Counter[tuple[Terms, int]] = Counter()
    for name, placement in found.found.items():
        if placement.rule.pieces:
            axes = _terms(placement.rule, found)
            if len(axes) == len(shapes[name]):
                equations.update(zip(axes, shapes[name], strict=True))
    return _solve(equations, dict(known or {}))


def _solve(equations: Counter[tuple[Terms, int]], sizes: dict[str, int]) -> dict[str, int]:
    """Fix the dimension with the most votes, and go on. Of its two likeliest sizes, keep the better fit."""
    votes: Counter[tuple[str, int]] = Counter()
    for (terms, total), count in equations.items():
        unknown = {dimension for _, dimension in terms if dimension not in sizes}
        if len(unknown) == 1:
            rest = total - _sum(terms, sizes)
            size = round(rest / sum(times for times, dimension in terms if dimension in unknown))
            if size > 0:
                votes[unknown.pop(), size] += count
    if not votes:
        return sizes
    ranked = [vote for vote, _ in votes.most_common()]
    candidates = [(dimension, size) for dimension, size in ranked if dimension == ranked[0][0]][:2]
    return max(
        (_solve(equations, sizes | {dimension: size}) for dimension, size in candidates),
        key=lambda found: sum(n for (terms, total), n in equations.items() if abs(_sum(terms, found) - total) < 0.01),
    )


def _sum(terms: Terms, sizes: Mapping[str, int]) -> float:
    return sum(times * sizes.get(dimension, 0) for times, dimension in terms)


def _terms(rule: Rule, found: Match) -> list[Terms]:
    """The length of each stored axis."""
    slots = [found.layout.model.slots[piece.name] for piece in rule.pieces]
    axes: list[Terms] = [(term,) for term in slots[0].terms]
    joined = [slot.terms[slot.output_axis] for slot in slots]
    axes[slots[0].output_axis] = tuple(
        (times / piece.parts, dimension) for (times, dimension), piece in zip(joined, rule.pieces, strict=True)
    )
    return axes[::-1] if rule.transpose else axes

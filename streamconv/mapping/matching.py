"""Which rule of a layout each stored name belongs to, and which layout a set of names is in."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from streamconv.architectures.base import Config
from streamconv.core.views import Shape
from streamconv.mapping.geometry import Geometry
from streamconv.mapping.rules import LAYER, Layout, Placement, Rule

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
    patterns = _patterns(tuple(names))
    options = []
    for bare in [False, True] if layout.optional_prefix else [False]:
        spelled = Match(layout, "", bare, {}).spelled
        tails = ["." + spelled(rule.stored) for rule in layout.rules if LAYER in rule.stored]
        layered = (pattern for pattern in patterns if pattern.endswith(tuple(tails)))
        prefixes = Counter(name.removesuffix(tail) + "." for name in layered for tail in tails if name.endswith(tail))
        for prefix in ["", *(prefix for prefix, _ in prefixes.most_common(1))]:
            found = {
                name: Placement(rule, layer, rule.stored.replace(LAYER, str(layer)))
                for rule in layout.rules
                for name, layer in patterns.get(prefix + spelled(rule.stored), ())
            }
            options.append(Match(layout, prefix, bare, found))
    return max(options, key=lambda option: len(option.found))


@lru_cache(1)  # detection asks once for each layout
def _patterns(names: tuple[str, ...]) -> dict[str, list[tuple[str, int | None]]]:
    """Each way to read one number in a name as its layer, with the names and layers that it stands for."""
    patterns: dict[str, list[tuple[str, int | None]]] = {name: [(name, None)] for name in names if LAYER not in name}
    for name in list(patterns):
        for number in islice(_NUMBER.finditer(name), 6):
            patterns.setdefault(name[: number.start()] + LAYER + name[number.end() :], []).append(
                (name, int(number[0]))
            )
    return patterns


def detect(layouts: Iterable[Layout], shapes: Mapping[str, Shape]) -> Match | None:
    """The layout that these tensors resemble most. Where names cannot tell two apart, orientation does."""
    matches = [found for layout in layouts if (found := match(layout, shapes)).resemblance > _RESEMBLANCE]
    return max(matches, key=lambda found: (_fitting(found, shapes), found.layout.is_hf), default=None)


def _fitting(found: Match, shapes: Mapping[str, Shape]) -> int:
    config, sizes = Config(""), measure(found, shapes)
    config.values.update(sizes)
    return sum(
        count
        for (rule, shape), count in _shapes_by_rule(found, shapes).items()
        if all(dimension in sizes for terms in _terms(rule, found) for _, dimension in terms)
        and Geometry(found.layout, rule, config).padding(shape) is not None
    )


def _shapes_by_rule(found: Match, shapes: Mapping[str, Shape]) -> Counter[tuple[Rule, Shape]]:
    return Counter((placement.rule, shapes[name]) for name, placement in found.found.items() if placement.rule.pieces)


def measure(found: Match, shapes: Mapping[str, Shape], known: Mapping[str, int] | None = None) -> dict[str, int]:
    """The model's dimensions by a vote of its tensors, so that one of the wrong shape is the one to be blamed."""
    equations: Counter[tuple[Terms, int]] = Counter()
    for (rule, shape), count in _shapes_by_rule(found, shapes).items():
        axes = _terms(rule, found)
        for equation in zip(axes, shape, strict=True) if len(axes) == len(shape) else ():
            equations[equation] += count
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

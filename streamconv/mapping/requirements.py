"""A layout's [requires]: the values that its own keys must have for its code to compute the architecture."""

from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from msgspec import UNSET

from streamconv.architectures.key_words import as_number
from streamconv.core.config import Config
from streamconv.errors import LayoutError
from streamconv.mapping.rules import Layout, Requirement
from streamconv.mapping.values import Statements, is_from_transformers, sections_of


class Unmet(NamedTuple):
    key: str
    value: Any
    origin: str | None  # None if no config gives the key, so that the value is its default
    needed: Any  # UNSET where all but a few values would do


def unmet_requirements(layout: Layout, weights: Collection[str], statements: Statements) -> Iterator[Unmet]:
    """Those that a source with these kinds of weight fails, by a value that is stated or by its code's default."""
    sections = list(sections_of(statements.with_set))
    for key, requirement in layout.requires.items():
        needed = requirement.then if _present(layout, requirement, weights) else requirement.value
        stating = next((section for section in sections if section.values.get(key) is not None), None)
        origin: str | None
        if stating:
            value, origin = stating.values[key], stating.origin
        elif requirement.default is UNSET or is_from_transformers(layout, sections):
            continue
        else:
            value, origin = requirement.default, None
        entries = value if isinstance(value, list) else [value]
        if not all(_is_accepted(requirement, needed, entry) for entry in entries):
            yield Unmet(key, value, origin, needed)


def required_values(layout: Layout, config: Config) -> dict[str, Any]:
    """What the layout's config must say of this model, because its code would assume otherwise."""
    weights = [name for name, weight in layout.architecture.weights.items() if not weight.when or config[weight.when]]
    values = {}
    for key, requirement in layout.requires.items():
        present = _present(layout, requirement, weights)
        if present and len(present) < len(requirement.if_has):
            cause = f"has one key, {key}, for {' and '.join(requirement.if_has)}, and this model has only {present[0]}"
            raise LayoutError(layout.name, cause, "Choose another target.")
        if present:
            values[key] = requirement.then
        elif requirement.default is not UNSET:
            values[key] = requirement.value
    return values


def _present(layout: Layout, requirement: Requirement, weights: Collection[str]) -> list[str]:
    return [name for name in requirement.if_has if layout.architecture.own_name(name) in weights]


def _is_accepted(requirement: Requirement, needed: Any, value: Any) -> bool:
    if any(fnmatchcase(str(value), pattern) for pattern in requirement.never):
        return False
    return needed is UNSET or as_number(value) in (needed, *requirement.also)

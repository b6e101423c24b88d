"""A fix for a mistake that passes every check of names and shapes: a change to a layout or to a config."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct

from streamconv.layout.schema import TensorRule

Edit = Callable[[TensorRule], TensorRule]


class CandidateFix(Struct, frozen=True, eq=False):
    """One change to try: an edit of the layout's rules, or values for --set. Fixes of one topic exclude each other."""

    topic: str
    description: str
    settings: dict[str, Any] = {}  # for --set
    edit: Edit | None = None  # which every rule goes through
    is_grave: bool = True  # the mistake can leave a model no better than an untrained one
    covers: frozenset[str] = frozenset()  # other topics, whose changes it includes

    def excludes(self, other: "CandidateFix") -> bool:
        return self.topic == other.topic or other.topic in self.covers or self.topic in other.covers


def edited(rule: TensorRule, changes: Iterable[CandidateFix]) -> TensorRule:
    """Return a rule after these fixes' edits."""
    for change in changes:
        if change.edit:
            rule = change.edit(rule)
    return rule


def settings_of(changes: Iterable[CandidateFix]) -> dict[str, Any]:
    """Return the values for --set that these fixes need."""
    return {key: value for change in changes for key, value in change.settings.items()}

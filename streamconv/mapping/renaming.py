"""Layouts that name no architecture: they rename, transpose and drop, and leave other tensors as they are."""

import re
from typing import Any, TypeVar

from streamconv.core.ops import transposed
from streamconv.core.report import Report
from streamconv.core.tensors import Recipe, Tensor
from streamconv.errors import LayoutError
from streamconv.mapping.parsing import PLACEHOLDER
from streamconv.mapping.rules import Layout, Rule, matching
from streamconv.support.text import suggestion

_T = TypeVar("_T", Tensor, Recipe)


class Renaming:
    """From the layout's names, left of each rule, when reading; to them when writing. The first rule to match wins."""

    def __init__(self, layout: Layout, *, reading: bool) -> None:
        self.layout = layout
        self.sides = {rule: (rule.stored, rule.pieces[0].name)[:: 1 if reading else -1] for rule in layout.rules}
        self.patterns = {rule: _pattern(old) for rule, (old, _) in self.sides.items()}

    def find(self, name: str) -> tuple[Rule | None, str]:
        """The rule for a name, and its new name."""
        for rule, pattern in self.patterns.items():
            if found := pattern.fullmatch(name):
                return rule, _fill(self.sides[rule][1], found)
        return None, name

    def apply(self, tensors: dict[str, _T], report: Report) -> dict[str, _T]:
        layout, used = self.layout, set()
        renamed: dict[str, _T] = {}
        for name, tensor in tensors.items():
            if pattern := matching(name, layout.drop):
                report.dropped[name] = f"{layout.name} drops {pattern}"
                continue
            rule, new_name = self.find(name)
            used.add(rule)
            if rule and rule.transpose and (len(tensor.shape) != 2 or tensor.dtype.bits < 8):
                raise layout.error(rule, f"cannot transpose {name}, which is {tensor.dtype.name} {list(tensor.shape)}")
            if new_name in renamed:
                raise LayoutError(
                    layout.name, f"gives {name} and another tensor one name, {new_name}", "Mend the rules."
                )
            renamed[new_name] = _transposed(tensor) if rule and rule.transpose else tensor
        for rule, (old, _) in self.sides.items():
            if rule not in used and not rule.optional:
                advice = suggestion(old, tensors) + "Mend the rule, or mark it `optional = true`."
                raise layout.error(rule, "matches no tensor", advice)
        return renamed


def _transposed(tensor: Any) -> Any:
    return tensor.transposed() if isinstance(tensor, Recipe) else transposed(tensor)


def require_reversible(layout: Layout, names: list[str]) -> None:
    """Each name that is written must be read back by the rule that wrote it."""
    writing, reading = Renaming(layout, reading=False), Renaming(layout, reading=True)
    for name in names:
        rule, stored = writing.find(name)
        if (back := reading.find(stored)) != (rule, name) and not matching(name, layout.drop):
            cause = f"would write {name} as {stored}, and read that back as {back[1]} by another rule"
            raise LayoutError(layout.name, cause, "Make the rules' names more specific.")


def _pattern(template: str) -> re.Pattern[str]:
    """{i}, {j} and {k} stand for numbers, and any other placeholder for any text."""
    pieces = PLACEHOLDER.split(template)
    for n, piece in enumerate(pieces):
        pieces[n] = f"(?P<_{piece}>{'[0-9]+' if piece in ('i', 'j', 'k') else '.+?'})" if n % 2 else re.escape(piece)
    return re.compile("".join(pieces))


def _fill(template: str, found: re.Match[str]) -> str:
    return PLACEHOLDER.sub(lambda placeholder: found[f"_{placeholder[1]}"], template)

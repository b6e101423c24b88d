"""Layouts that name no architecture: they rename, transpose and drop, and leave other tensors as they are."""

import re

from msgspec.structs import replace

from streamconv.errors import LayoutError
from streamconv.layouts.parsing import PLACEHOLDER
from streamconv.layouts.rules import Layout, Rule, matching
from streamconv.report import Report
from streamconv.tensors import Recipe
from streamconv.text import suggestion
from streamconv.views import Pair, View


def rename(layout: Layout, tensors: dict[str, Recipe], report: Report, *, reading: bool) -> dict[str, Recipe]:
    """From the layout's names, left of each rule, when reading; to them when writing. The first rule to match wins."""
    sides = {rule: (rule.stored, rule.pieces[0].name)[:: 1 if reading else -1] for rule in layout.rules}
    patterns = {rule: _pattern(old) for rule, (old, _) in sides.items()}
    renamed: dict[str, Recipe] = {}
    used: set[Rule] = set()
    for name, recipe in tensors.items():
        if pattern := matching(name, layout.drop):
            report.dropped[name] = f"{layout.name} drops {pattern}"
            continue
        for rule, regex in patterns.items():
            if found := regex.fullmatch(name):
                used.add(rule)
                recipe = replace(
                    _transposed(layout, rule, recipe) if rule.transpose else recipe, name=_fill(sides[rule][1], found)
                )
                break
        if renamed.setdefault(recipe.name, recipe) is not recipe:
            raise LayoutError(
                layout.name, f"gives {name} and another tensor one name, {recipe.name}", "Mend the rules."
            )
    for rule, (old, _) in sides.items():
        if rule not in used and not rule.optional:
            advice = suggestion(old, tensors) + "Mend the rule, or mark it `optional = true`."
            raise layout.error(rule, "matches no tensor", advice)
    return renamed


def _pattern(template: str) -> re.Pattern[str]:
    """{i}, {j} and {k} stand for numbers, and any other placeholder for any text."""
    pieces = PLACEHOLDER.split(template)
    for n, piece in enumerate(pieces):
        pieces[n] = f"(?P<_{piece}>{'[0-9]+' if piece in ('i', 'j', 'k') else '.+?'})" if n % 2 else re.escape(piece)
    return re.compile("".join(pieces))


def _fill(template: str, found: re.Match[str]) -> str:
    return PLACEHOLDER.sub(lambda placeholder: found[f"_{placeholder[1]}"], template)


def _transposed(layout: Layout, rule: Rule, recipe: Recipe) -> Recipe:
    if len(recipe.shape) != 2 or recipe.dtype.bits < 8:
        raise layout.error(rule, f"cannot transpose {recipe.name}, which is {recipe.dtype.name} {list(recipe.shape)}")

    def flipped(view: View) -> View:
        return View(view.start[::-1], tuple(axis._replace(base=1 - axis.base) for axis in view.axes))

    parts = tuple(replace(part, pair=Pair(flipped(part.pair.target), part.pair.source)) for part in recipe.parts)
    return replace(recipe, shape=recipe.shape[::-1], parts=parts)

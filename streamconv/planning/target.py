"""A source's tensors in a target layout's terms, for files and for live modules alike."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from streamconv.architectures.base import HEAD
from streamconv.core.tensors import Recipe
from streamconv.errors import LayoutError
from streamconv.mapping import parsing
from streamconv.mapping.matching import Match, match
from streamconv.mapping.model import Model
from streamconv.mapping.renaming import Renaming
from streamconv.mapping.rules import Layout
from streamconv.mapping.writing import arrange
from streamconv.model.choice import passes_through
from streamconv.model.resolve import through_layout, under_own_names
from streamconv.model.source import Source


class Target(NamedTuple):
    model: Model
    layout: Layout | None  # None where the tensors keep the source's names
    renaming: Layout | None  # applied last
    tensors: dict[str, Recipe]
    homeless: list[str]  # weights that the layout has no place for


def make_target(source: Source, found: Match | None, layouts: list[Layout], wanted: Collection[str] = ()) -> Target:
    """No layouts means Hugging Face's, unless the source can pass through.

    The names in `wanted` choose among a layout's alternatives and spellings, and ask for a tied head.
    """
    renaming = next((layout for layout in layouts if layout.architecture is None), None)
    layouts = [] if renaming else layouts
    if renaming:
        source.refuse_if_quantized()
        to_stored = Renaming(renaming, reading=False)
        has_head = any(rule.gives(HEAD) for rule in renaming.rules) or to_stored.find(HEAD)[1] in wanted
        wanted = [HEAD] if has_head else []

    layout, homeless = None, list[str]()
    if not layouts and passes_through(source, found):
        model = under_own_names(source, found)
        tensors = dict(model.tensors)
        if found and model.tied and HEAD in wanted:
            tensors[HEAD] = tensors[found.spelled(found.layout.model.embedding)]
    else:
        model = through_layout(source, found)
        spelling = match(_for_architecture(layouts or parsing.load("hf"), model), wanted)
        layout = spelling.layout
        tensors, homeless = arrange(model, layout, {placement.stored for placement in spelling.found.values()})
        tensors = {spelling.spelled(name): recipe for name, recipe in tensors.items()}
    if renaming:
        tensors = to_stored.apply(tensors, model.report)
    named = {name: recipe if recipe.name == name else replace(recipe, name=name) for name, recipe in tensors.items()}
    return Target(model, layout, renaming, named, homeless)


def _for_architecture(layouts: list[Layout], model: Model) -> Layout:
    assert model.architecture is not None
    for layout in layouts:
        if layout.architecture is model.architecture:
            return layout
    fitting = [layout.name for layout in parsing.builtins() if layout.architecture is model.architecture]
    cause = f"is a layout of {layouts[0].model.name}, and the source is a {model.architecture.name} model"
    raise LayoutError(layouts[0].name, cause, f"Choose from {', '.join(fitting)}.")

"""A model's tensors in a target's terms, for files and for live modules alike."""

from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from streamconv.architectures.base import HEAD, Architecture
from streamconv.core.report import Report
from streamconv.core.tensors import Check, Recipe
from streamconv.errors import LayoutError
from streamconv.layout import registry
from streamconv.layout.matcher import match
from streamconv.layout.rename import write_renamed, written_name
from streamconv.layout.schema import Layout, Renaming
from streamconv.layout.write import arrange, causal_masks
from streamconv.model.model import Model


class Target(Struct, frozen=True, kw_only=True):
    """A model's tensors under the names and in the arrangement in which they are written."""

    tensors: dict[str, Recipe]
    layout: Layout | None = None  # that of a known model; any other keeps its arrangement
    renaming: Renaming | None = None  # applied last
    unmapped: list[str] = []  # weights that the layout has no place for
    checks: list[Check] = []  # on values, in addition to the model's own
    report: Report = Report()  # of what the renaming drops


def make_target(model: Model, to: list[Layout] | Renaming, wanted: Collection[str] = ()) -> Target:
    """The model's tensors under the names of `to`. No layouts means Hugging Face's.

    The names in `wanted` choose among a layout's alternatives and spellings, and ask for a tied head.
    """
    if not isinstance(to, Renaming):
        return _arranged(model, to, wanted)
    model.source.refuse_if_quantized()
    has_head = any(rule.gives(HEAD) for rule in to.all_rules) or written_name(to, HEAD) in wanted
    target = _arranged(model, [], [HEAD] if has_head else [])
    tensors, report = write_renamed(to, target.tensors)
    return replace(target, tensors=_named(tensors), renaming=to, report=report)


def state_dict_of(model: Model, target: Target) -> dict[str, Recipe]:
    """The target's tensors, with the tied names that a module has and a Hugging Face folder spares."""
    tensors, ties = target.tensors, {}
    if target.renaming is None and target.layout and target.layout.is_hf:
        ties = model.ties
    elif target.renaming is None and model.keeps_its_files and not model.unchecked:
        ties = model.binding.ties
    copies = {name: tensors[first] for name, first in ties.items() if name not in tensors and first in tensors}
    return tensors | _named(copies)


def _arranged(model: Model, layouts: list[Layout], wanted: Collection[str]) -> Target:
    if not (model.is_mapped and model.architecture):
        ties = model.ties
        copies = {
            name: model.tensors[first] for name, first in ties.items() if name in wanted and first in model.tensors
        }
        return Target(tensors=_named(model.tensors | copies if copies else model.tensors))
    if not layouts and not wanted:  # a known model's tensors are already Hugging Face's
        return Target(tensors=_named(model.tensors), layout=_layout_for(model.architecture, layouts))
    spelling = match(_layout_for(model.architecture, layouts), wanted)
    stored = {placement.stored for placement in spelling.found.values()}
    tensors, unmapped, checks = arrange(model.tensors, model.config, spelling.layout, stored)
    if not wanted:  # a live module has made its own
        tensors |= causal_masks(spelling.layout, model.config, model.tensors)
    spelled = {spelling.spelled(name): recipe for name, recipe in tensors.items()}
    return Target(tensors=_named(spelled), layout=spelling.layout, unmapped=unmapped, checks=checks)


def _named(tensors: dict[str, Recipe]) -> dict[str, Recipe]:
    if all(recipe.name == name for name, recipe in tensors.items()):
        return tensors
    return {name: recipe if recipe.name == name else replace(recipe, name=name) for name, recipe in tensors.items()}


def _layout_for(architecture: Architecture, layouts: list[Layout]) -> Layout:
    if not layouts:
        return registry.hf_layout(architecture)
    if fitting := registry.serving(layouts, architecture):
        return fitting[0]
    names = sorted(layout.name for layout in registry.serving(registry.builtins(), architecture))
    asked, what = layouts[0].name, f"this layout is for {layouts[0].architecture.name} models"
    if len(layouts) > 1:
        asked, what = asked.partition("-")[0], "these layouts are for other architectures"
    advice = f"Use one of these with --to: {', '.join(names)}."
    raise LayoutError(asked, f"{what}, but the source is a {architecture.name} model", advice)

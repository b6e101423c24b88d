"""`load_into`: stream a source into a live torch module, a tile at a time."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from streamconv.architectures.base import HEAD
from streamconv.dtypes import CAST_TARGETS, F32
from streamconv.engine.casts import can_overflow
from streamconv.engine.checks import run_checks
from streamconv.engine.pool import Engine
from streamconv.engine.tiles import Patch, Tile, slices, tiles
from streamconv.engine.worker import Worker
from streamconv.errors import MismatchError, UsageError
from streamconv.formats.state_dicts import unwrapped
from streamconv.layouts import parsing
from streamconv.layouts.matching import detect, match
from streamconv.layouts.model import Model
from streamconv.layouts.renaming import rename
from streamconv.layouts.rules import matching
from streamconv.layouts.settings import inexpressible
from streamconv.layouts.writing import arrange
from streamconv.options import Options
from streamconv.planning.budget import make_budget
from streamconv.planning.planner import for_architecture
from streamconv.planning.quantization import is_packed
from streamconv.planning.source import NO_LAYOUT, Source
from streamconv.tensors import Check, Checkpoint, Recipe
from streamconv.text import fold
from streamconv.views import Shape

if TYPE_CHECKING:
    import torch


class LoadReport(Struct):
    loaded: list[str] = []
    missing: list[str] = []  # the module has them, and the source does not
    unexpected: list[str] = []  # the source has them, and the module does not
    mismatched: dict[str, tuple[Shape, Shape]] = {}  # the source's shape, then the module's
    notes: list[str] = []


def load(
    module: torch.nn.Module, checkpoint: Checkpoint, layout: str | None, options: Options, *, strict: bool
) -> LoadReport:
    slots = _slots(module)
    source = Source(checkpoint, options, casting=not _keeps_packed_weights(slots, checkpoint))
    report = LoadReport()
    model, recipes, buffers = _in_the_modules_terms(source, slots, layout, report)
    # Zeros that stand for a bias the source never had are no loss to a module without that bias.
    report.unexpected += [name for name, recipe in recipes.items() if name not in slots and recipe.parts]
    recipes = {name: _typed(recipe, slots[name]) for name, recipe in recipes.items() if name in slots}
    report.mismatched = {n: (r.shape, tuple(slots[n].shape)) for n, r in recipes.items() if r.shape != slots[n].shape}

    checks = source.checks + model.checks
    owners: dict[object, Recipe] = {}
    for name, recipe in recipes.items():
        owner = owners.setdefault(_storage(slots[name]), recipe)
        if owner.parts != recipe.parts and not report.mismatched:
            cause = f"differs from {owner.name}, but the module ties the two"
            checks.append(Check("equal", recipe, owner, cause, "Untie them in the module."))
    report.loaded = [name for name, slot in slots.items() if _storage(slot) in owners and name not in report.mismatched]
    report.missing = [name for name, slot in slots.items() if _storage(slot) not in owners and name not in buffers]
    _require_fit(report, checkpoint, strict=strict)

    budget = make_budget(checkpoint, owners.values(), options)
    with tempfile.TemporaryDirectory() as scratch, Engine(budget, Path(scratch, "spool")) as engine:
        run_checks(engine, checks)
        # An overflow must not leave the module half loaded, so the casts that can overflow get a dry run.
        risky = [
            r for r in owners.values() if any(can_overflow(p.tensor.dtype, r.dtype) or p.tensor.scales for p in r.parts)
        ]
        _stream(engine, risky, {})
        _stream(engine, owners.values(), slots)
    for file in checkpoint.files:
        file.check_unchanged()
    return report


def _slots(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    import torch

    saved = {unwrapped(name): value for name, value in module.state_dict(keep_vars=True).items()}
    slots = {
        name: value
        for name, value in saved.items()
        if isinstance(value, torch.Tensor) and not name.endswith("_extra_state")
    }
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    for name, slot in slots.items():
        if slot.is_meta or torch.nn.parameter.is_lazy(slot):
            raise UsageError(
                name, "has no memory to load into", "Call module.to_empty(device=...) first, and tie its weights again."
            )
        if id(slot) not in own:
            raise UsageError(name, "is a copy that a state_dict hook made", "Load into the module before wrapping it.")
    return slots


def _keeps_packed_weights(slots: dict[str, torch.Tensor], checkpoint: Checkpoint) -> bool:
    """Whether a quantized source would go in as it is, rather than as plain floats."""
    packed = {name: tensor for name, tensor in checkpoint.tensors.items() if is_packed(tensor)}
    return all(name in slots and _dtype_name(slots[name]) == tensor.dtype.name for name, tensor in packed.items())


def _dtype_name(slot: torch.Tensor) -> str:
    return str(slot.dtype).removeprefix("torch.")


def _in_the_modules_terms(
    source: Source, slots: dict[str, torch.Tensor], spec: str | None, report: LoadReport
) -> tuple[Model, dict[str, Recipe], set[str]]:
    """The source's model, its tensors under the module's names, and the module's tensors that are no weights."""
    layouts = parsing.load(spec) if spec and spec != NO_LAYOUT else []
    if layouts and layouts[0].architecture is None:
        model = source.as_stored() if source.passes_through else source.through_layout()
        return model, rename(layouts[0], model.tensors, model.report, reading=False), set()
    if spec is None and source.found and not source.quantized:
        shapes = {name: tuple(slot.shape) for name, slot in slots.items()}
        found = detect((source.found.layout, *map(parsing.builtin, parsing.builtin_names())), shapes)
        same_names = found and found.layout is source.found.layout and slots.keys() >= source.tensors.keys()
        layouts = [found.layout] if found and not same_names else []
    if not layouts or (spec == "hf" and source.found is None):
        model = source.as_stored()
        copies = {name: model.tensors[first] for name, first in model.report.tied.items() if name in slots}
        return model, model.tensors | {name: replace(recipe, name=name) for name, recipe in copies.items()}, set()

    model = source.through_layout()
    found = match(for_architecture(layouts, model), slots)
    wanted = {placement.stored for placement in found.found.values()}
    tensors, homeless = arrange(model, found.layout, wanted)
    report.unexpected += homeless
    for key, value in inexpressible(found.layout, model.config).items():
        report.notes.append(f"The source has {key} = {model.config[key]}, and {found.layout.name} usually has {value}.")
    for rule in found.layout.rules:  # a module may use its embedding as its head, and have no name for that
        if model.tied and rule.stored not in wanted and [piece.name for piece in rule.pieces] == [HEAD]:
            tensors.pop(rule.stored, None)
    recipes = {found.spelled(name): replace(recipe, name=found.spelled(name)) for name, recipe in tensors.items()}
    return model, recipes, {name for name in slots if matching(name.removeprefix(found.prefix), found.layout.drop)}


def _typed(recipe: Recipe, slot: torch.Tensor) -> Recipe:
    """In the slot's own type where we can cast to it; otherwise in one from which torch loses nothing."""
    wanted = CAST_TARGETS.get(_dtype_name(slot))
    if not recipe.dtype.floating:
        return recipe
    if wanted:
        return replace(recipe, dtype=wanted)
    return replace(recipe, dtype=F32) if any(part.tensor.scales for part in recipe.parts) else recipe


def _storage(slot: torch.Tensor) -> object:
    return (slot.device, slot.data_ptr(), slot.shape, slot.stride()) if slot.numel() else id(slot)


def _require_fit(report: LoadReport, checkpoint: Checkpoint, *, strict: bool) -> None:
    shapes = (
        (name, f"is {list(a)} in the source and {list(b)} in the module") for name, (a, b) in report.mismatched.items()
    )
    problems = [f"wrong shape: {line}" for line in fold(shapes)]
    if problems or (strict and (report.missing or report.unexpected)):
        problems += [f"missing from the source: {line}" for line in fold((name, "") for name in report.missing)]
        problems += [
            f"unexpected, not in the module: {line}" for line in fold((name, "") for name in report.unexpected)
        ]
        advice = "Check the module's sizes and `layout`. strict=False allows missing and unexpected names."
        error = MismatchError(checkpoint.place, "does not fit the module, which is untouched:", advice, problems)
        error.report = replace(report, loaded=[])
        raise error


def _stream(engine: Engine, recipes: Iterable[Recipe], slots: dict[str, torch.Tensor]) -> None:
    import torch

    def copy(worker: Worker, patch: Patch) -> None:
        elements = worker.fill(patch)
        if (slot := slots.get(patch.recipe.name)) is not None:
            values = torch.from_numpy(elements.view("u1")).view(getattr(torch, patch.recipe.dtype.name))
            with torch.inference_mode(slot.is_inference()):
                slot.detach()[slices(patch.box)].copy_(values.view(patch.shape))

    def copy_tile(worker: Worker, tile: Tile) -> None:
        for patch in tile.patches:
            copy(worker, patch)

    for run, _ in engine.runs(recipes, 0):
        engine.run(copy_tile, tiles(run, 0, engine.budget.tile))

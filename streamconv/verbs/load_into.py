"""`load_into`: stream a source into a live torch module, a tile at a time."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from streamconv.architectures.base import HEAD
from streamconv.core.checkpoint import Checkpoint
from streamconv.core.dtypes import BY_NAME, CAST_TARGETS
from streamconv.core.names import fold
from streamconv.core.tensors import Check, Recipe
from streamconv.core.views import Shape
from streamconv.engine.casts import can_overflow
from streamconv.engine.checks import run_checks
from streamconv.engine.pool import Engine
from streamconv.engine.tiles import Patch, Tile, slices, tiles
from streamconv.engine.worker import Worker
from streamconv.errors import MismatchError, UsageError
from streamconv.formats.torch.state_dicts import is_extra_state, unwrapped
from streamconv.mapping import parsing
from streamconv.mapping.expressing import inexpressible
from streamconv.mapping.matching import Match, detect, match
from streamconv.mapping.rules import Layout, matching
from streamconv.model.choice import choose_layout
from streamconv.model.quantization import is_packed
from streamconv.model.source import Source
from streamconv.options import Options
from streamconv.planning.budget import make_budget
from streamconv.planning.target import make_target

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
    layouts = parsing.load(layout) if layout and layout != "hf" else []
    slots = _slots(module, [*checkpoint.tensors], [rule.stored for each in layouts for rule in each.rules])
    source = Source(checkpoint, options, casting=not _keeps_packed_weights(slots, checkpoint))
    found = choose_layout(source)
    target = make_target(source, found, layouts or _detected(source, found, slots, layout), slots)
    model, recipes, report = target.model, target.tensors, LoadReport(unexpected=list(target.homeless))
    buffers = set[str]()
    if target.layout:
        spelling = match(target.layout, slots)
        buffers = {name for name in slots if matching(name.removeprefix(spelling.prefix), target.layout.drop)}
        # A module may use its embedding as its head, and have no name for that.
        heads = (spelling.spelled(rule.stored) for rule in target.layout.rules if rule.gives(HEAD) and model.tied)
        for name in set(heads) - slots.keys():
            recipes.pop(name, None)
        for key, value in inexpressible(target.layout, model.config).items():
            report.notes.append(f"The source has {key} = {model.config[key]}, and {target.layout.name} has {value}.")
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
        risky = [r for r in owners.values() if any(can_overflow(p.tensor.dtype, r.dtype) for p in r.parts)]
        _stream(engine, risky, {})
        _stream(engine, owners.values(), slots)
    for file in checkpoint.files:
        file.check_unchanged()
    return report


def _slots(module: torch.nn.Module, *known: list[str]) -> dict[str, torch.Tensor]:
    """Under names without wrappers, unless the `known` names have them too."""
    import torch

    saved = module.state_dict(keep_vars=True)
    slots = {name: t for name, t in saved.items() if isinstance(t, torch.Tensor) and not is_extra_state(name)}
    plain = unwrapped(slots)
    if len(set(plain.values())) == len(plain) and all(
        [*unwrapped(names).values()] == [*dict.fromkeys(names)] for names in known
    ):
        slots = {plain[name]: slot for name, slot in slots.items()}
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


def _detected(source: Source, found: Match | None, slots: dict[str, torch.Tensor], stated: str | None) -> list[Layout]:
    """The module's layout; none if the source's own names will do."""
    if found is None or source.quantized:
        return []
    layouts = parsing.load(stated) if stated else [found.layout, *parsing.builtins()]
    own = detect(layouts, {name: tuple(slot.shape) for name, slot in slots.items()})
    return [own.layout] if own and not (own.layout.is_hf and slots.keys() >= source.tensors.keys()) else []


def _typed(recipe: Recipe, slot: torch.Tensor) -> Recipe:
    """In the slot's own type where we can cast to it; otherwise in one from which torch loses nothing."""
    ours, theirs = recipe.dtype, BY_NAME.get(_dtype_name(slot))
    if ours.floating and theirs in CAST_TARGETS.values():
        return replace(recipe, dtype=CAST_TARGETS[_dtype_name(slot)])
    wider = theirs and theirs.bits > ours.bits and theirs.floating >= ours.floating and slot.dtype.is_signed
    if theirs != recipe.dtype and not wider and ours.name != "bool":
        cause = f"is {ours.name} in the source and {_dtype_name(slot)} in the module, which would lose values"
        raise MismatchError(recipe.name, cause, "Give the module's tensor a wider dtype.")
    return recipe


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

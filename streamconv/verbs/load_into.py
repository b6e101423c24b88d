"""`load_into`: stream a source into a live torch module, a tile at a time."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from streamconv.architectures import ARCHITECTURES, relatives_fields
from streamconv.architectures.base import HEAD
from streamconv.core.casts import can_overflow
from streamconv.core.checkpoint import Checkpoint
from streamconv.core.compact import is_identity
from streamconv.core.config import TIED
from streamconv.core.dtypes import BY_NAME, CAST_TARGETS
from streamconv.core.names import covering, fold
from streamconv.core.notes import Note
from streamconv.core.prefixes import plain_names, strip_wrappers
from streamconv.core.result import Result
from streamconv.core.tensors import Check, Recipe, shapes_of
from streamconv.core.views import Shape
from streamconv.engine.pool import Engine
from streamconv.engine.session import reading
from streamconv.engine.tiles import Patch, Tile, slices, tiles
from streamconv.engine.worker import Worker
from streamconv.errors import MismatchError, UsageError
from streamconv.formats.torch.state_dicts import is_extra_state
from streamconv.hf import catalogue
from streamconv.hf.quirks import SCALES_DECODER
from streamconv.layout import registry
from streamconv.layout.config.write import inexpressible
from streamconv.layout.matcher import match, resembling
from streamconv.layout.schema import Layout, Renaming
from streamconv.memory import guard
from streamconv.model.detect_layout import Detected
from streamconv.model.model import Model
from streamconv.model.open_source import OpenedSource
from streamconv.model.quantization import packed_names
from streamconv.model.resolve import Purpose
from streamconv.options import Options
from streamconv.outputs.target import Target, make_target
from streamconv.planning.budget import make_budget
from streamconv.transforms.context import Dequantizing, TransformContext
from streamconv.transforms.pipeline import Pipeline

if TYPE_CHECKING:
    import torch

    State = dict[str, torch.Tensor]  # the module's parameters and buffers, by name


class LoadReport(Result, Struct, frozen=True, kw_only=True):
    """What `load_into` loaded, and what did not fit."""

    loaded: list[str]
    missing: list[str]  # the module has them, and the source does not
    unexpected: list[str]  # the source has them, and the module does not
    mismatched: dict[str, tuple[Shape, Shape]]  # the source's shape, then the module's
    notes: list[Note]


def load_into(
    module: torch.nn.Module, opened: OpenedSource, spec: str | None, options: Options, *, strict: bool
) -> LoadReport:
    """Load a source into a module whose names follow the layout `spec`, or else the one that is detected."""
    checkpoint = opened.main
    to: list[Layout] | Renaming = [] if spec in (None, registry.HF) else registry.load(str(spec))
    rule_files = to if isinstance(to, list) else [to]
    state = _state(module, [*checkpoint.tensors], [rule.stored.text for each in rule_files for rule in each.all_rules])
    dequantize: Dequantizing = "no" if _keeps_packed_weights(state, checkpoint) else "yes"
    pipeline = Pipeline(TransformContext(options=options, opened=opened, dequantize=dequantize))
    with guard.limit_to(options.max_memory):
        if to == []:
            to = _layouts_of(state, pipeline.detected, spec)
        model = pipeline.model(Purpose.REARRANGE if isinstance(to, list) and to else Purpose.LOAD)
    if model.is_mapped and model.layout and any(each.all_rules == model.layout.all_rules for each in rule_files):
        to = [model.layout]  # with the flags that the source's config has raised
    _require_unscaled(module, model)
    target = make_target(model, to, state)
    model, target = _without_unwanted_mtp(model, target, to, state)
    if target.layout is None and target.renaming is None:
        target = replace(target, tensors=_as_transformers_loads(module, _unwrapped_for(state, target.tensors), state))

    recipes = {name: _typed(recipe, state[name]) for name, recipe in target.tensors.items() if name in state}
    owners: dict[object, Recipe] = {}
    checks = [
        check for check in model.checks + target.checks if not check.rope
    ]  # the module computes with its own RoPE
    for name, recipe in recipes.items():
        owner = owners.setdefault(_storage(state[name]), recipe)
        if owner.parts != recipe.parts:
            cause = f"differs from {owner.name} in the source, but the module ties these two weights"
            checks.append(Check("equal", recipe, owner, cause=cause, advice="Untie them in the module."))
    report = _report(model, target, state, owners)
    report = replace(report, notes=report.notes + _lost_on(module, model))
    _require_fit(report, checkpoint, strict=strict)

    budget = make_budget(opened.sources, owners.values(), options)
    if not options.ignore_checksums:
        # In a pass of their own, so that a damaged source does not leave the module half loaded.
        with reading(opened.sources, budget, [], crcs="as read") as engine:
            engine.check_members(engine.ledger.local(engine.ledger.behind(owners.values())))
    with (
        tempfile.TemporaryDirectory() as scratch,
        reading(opened.sources, budget, checks, scratch=Path(scratch)) as engine,
    ):
        # An overflow must not leave the module half loaded, so the casts that can overflow get a dry run.
        risky = [r for r in owners.values() if any(can_overflow(part.tensor.dtype, r.dtype) for part in r.parts)]
        _stream(engine, risky, {})
        _stream(engine, owners.values(), state)
    return report


def _state(module: torch.nn.Module, *known: list[str]) -> State:
    """The module's tensors, under names without wrappers, unless the `known` names have them too."""
    import torch

    if not isinstance(module, torch.nn.Module):
        raise UsageError(
            "module",
            f"expected a torch.nn.Module, but got this {type(module).__name__}",
            "Pass the module as the first argument.",
        )
    saved = module.state_dict(keep_vars=True)
    state = {name: t for name, t in saved.items() if isinstance(t, torch.Tensor) and not is_extra_state(name)}
    if all(is_identity(strip_wrappers(names)) for names in known):
        plain = plain_names(state, inner=all(is_identity(strip_wrappers(names, inner=True)) for names in known))
        state = {plain[name]: tensor for name, tensor in state.items()}
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    for name, tensor in state.items():
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            advice = "Call module.to_empty(device=...) first, and tie its weights again."
            raise UsageError(name, "is on the meta device or uninitialized, so it has no memory to load into", advice)
        if id(tensor) not in own:
            raise UsageError(
                name,
                "is not the module's parameter, but a copy made by a state_dict hook",
                "Load into the module before wrapping it.",
            )
    return state


def _keeps_packed_weights(state: State, checkpoint: Checkpoint) -> bool:
    """Whether a quantized source would go in as it is, rather than as plain floats."""
    tensors = checkpoint.tensors
    packed = [*packed_names(tensors), *(name for name, tensor in tensors.items() if tensor.dtype.block > 1)]

    def fits(name: str) -> bool:
        """bitsandbytes' codes may be labelled with a plain weight's dtype, and then only their shape differs."""
        stored, own = tensors[name], state[name]
        return _dtype_name(own) == stored.dtype.name and tuple(own.shape) == stored.shape

    return all(name in state and fits(name) for name in packed)


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _layouts_of(state: State, detected: Detected, spec: str | None) -> list[Layout]:
    """The module's layout; none if the source's own names will do."""
    source, found = detected
    if found is None or source.quantized:
        return []
    architecture = found.layout.architecture
    candidates = (
        [registry.hf_layout(architecture)]
        if spec
        else [found.layout, *registry.serving(registry.builtins(), architecture)]
    )
    own = next(iter(resembling(candidates, {name: tuple(tensor.shape) for name, tensor in state.items()})), None)
    is_for_the_catalogue = found.layout.is_hf and architecture.has_irregular_releases and source.hf_config is not None
    if own is None or (own.layout.is_hf and (is_for_the_catalogue or state.keys() >= source.tensors.keys())):
        return []
    return [own.layout]


def _without_unwanted_mtp(
    model: Model, target: Target, to: list[Layout] | Renaming, state: State
) -> tuple[Model, Target]:
    """Leave out the multi-token prediction layers if the module has no tensor of theirs, as transformers' have none."""
    plain = model.without_mtp()
    if plain is model or target.tensors.keys() <= state.keys():
        return model, target
    smaller = make_target(plain, to, state)
    has_none = state.keys().isdisjoint(target.tensors.keys() - smaller.tensors.keys())
    return (plain, smaller) if has_none else (model, target)


def _unwrapped_for(state: State, tensors: dict[str, Recipe]) -> dict[str, Recipe]:
    """The tensors without a `module` inside their names, if the module shows that it was a wrapper."""
    bare = {new: replace(tensors[old], name=new) for old, new in plain_names(tensors, inner=True).items()}
    fits_better = len(bare.keys() & state.keys()) > len(tensors.keys() & state.keys())
    return bare if fits_better else tensors


def _as_transformers_loads(module: torch.nn.Module, tensors: dict[str, Recipe], state: State) -> dict[str, Recipe]:
    """The tensors under a transformers module's names, where its class renames, fuses or ignores stored ones."""
    model: Any = next((each for each in module.modules() if hasattr(each, "base_model_prefix")), None)
    if model is None or tensors.keys() <= state.keys():
        return tensors
    classes = (each.__name__ for each in type(model).__mro__ if each.__module__.startswith("transformers.models."))
    config = model.config.to_dict() | {"architectures": None}
    loaded = catalogue.bind(next(classes, None), config, shapes_of(tensors)).into_module(tensors, state)
    return loaded if len(loaded.keys() - state.keys()) < len(tensors.keys() - state.keys()) else tensors


def _report(model: Model, target: Target, state: State, owners: dict[object, Recipe]) -> LoadReport:
    buffers, heads, notes = set[str](), set[str](), list[Note]()
    if layout := target.layout:
        spelling = match(layout, state)
        buffers = {name for name in state if covering(layout.drop, name.removeprefix(spelling.prefix))}
        if HEAD in model.ties:  # a module may use its embedding as its head, and have no name for that
            heads = {spelling.spelled(rule.stored.text) for rule in layout.rules if rule.gives(HEAD)}
        for key, value in inexpressible(layout, model.config).items():
            notes.append(
                Note(
                    "config",
                    f"The source has {key} = {model.config[key]}, but the {layout.name} layout assumes {value}.",
                )
            )
        notes += [
            Note("config", f"The source's config has {key}. Check that the module implements it.")
            for key in model.unread
        ]
    shapes = {name: (r.shape, tuple(state[name].shape)) for name, r in target.tensors.items() if name in state}
    mismatched = {name: (ours, theirs) for name, (ours, theirs) in shapes.items() if ours != theirs}
    # Zeros that stand for a bias the source never had are no loss to a module without that bias.
    extras = [name for name, r in target.tensors.items() if name not in state and name not in heads and r.parts]
    return LoadReport(
        loaded=[name for name, tensor in state.items() if _storage(tensor) in owners and name not in mismatched],
        missing=[name for name, tensor in state.items() if _storage(tensor) not in owners and name not in buffers],
        unexpected=target.unmapped + extras,
        mismatched=mismatched,
        notes=notes,
    )


def _lost_on(module: torch.nn.Module, model: Model) -> list[Note]:
    """What a transformers module of a related class would compute without, though every tensor fits it."""
    own = ARCHITECTURES.get(str(getattr(getattr(module, "config", None), "model_type", None)))
    if own is None or model.source.configs.model_type not in (None, *ARCHITECTURES):
        return []
    lost = (key for key in relatives_fields(own) if key not in own.implied and model.config.get(key))
    return [
        Note("config", f"The source has {key} = {model.config[key]}, which {own.model_class} does not support.")
        for key in lost
    ]


def _require_unscaled(module: torch.nn.Module, model: Model) -> None:
    """An adapter that unties T5's head puts the decoder's scale into it, which the module must then not apply."""
    config = getattr(module, "config", None)
    if (
        model.merge
        and model.config.get(SCALES_DECODER) is False
        and getattr(config, SCALES_DECODER, getattr(config, TIED, False))
    ):
        cause = (
            "the module scales its decoder's output, but the merged model has an untied LM head and must not be scaled"
        )
        raise UsageError("module", cause, f"Build the module from a config with {TIED}=False, and a separate LM head.")


def _typed(recipe: Recipe, tensor: torch.Tensor) -> Recipe:
    """In the tensor's own type where we can cast to it; otherwise in one from which torch loses nothing."""
    ours, theirs = recipe.dtype, BY_NAME.get(_dtype_name(tensor))
    if ours.floating and theirs in CAST_TARGETS.values():
        return replace(recipe, dtype=CAST_TARGETS[_dtype_name(tensor)])
    wider = theirs and theirs.bits > ours.bits and (theirs.floating or not ours.floating) and tensor.dtype.is_signed
    if theirs != ours and not wider and ours.name != "bool":
        cause = f"is {ours.name} in the source and {_dtype_name(tensor)} in the module, which cannot store it"
        raise MismatchError(recipe.name, cause, "Give the module's tensor a wider dtype.")
    return recipe


def _storage(tensor: torch.Tensor) -> object:
    return (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.numel() else id(tensor)


def _require_fit(report: LoadReport, checkpoint: Checkpoint, *, strict: bool) -> None:
    if not report.mismatched and not (strict and (report.missing or report.unexpected)):
        return
    shapes = {
        name: f"is {list(a)} in the source and {list(b)} in the module" for name, (a, b) in report.mismatched.items()
    }
    problems = [f"wrong shape: {line}" for line in fold(shapes.items())]
    problems += [f"missing from the source: {line}" for line in fold((name, "") for name in report.missing)]
    problems += [f"unexpected, not in the module: {line}" for line in fold((name, "") for name in report.unexpected)]
    advice = "Check the module's sizes and `layout`. strict=False allows missing and unexpected names."
    error = MismatchError(
        checkpoint.place, "the tensors do not match the module, so nothing was loaded:", advice, problems
    )
    error.report = replace(report, loaded=[])
    raise error


def _stream(engine: Engine, recipes: Iterable[Recipe], state: State) -> None:
    import torch

    def copy(worker: Worker, patch: Patch) -> None:
        elements = worker.fill(patch)
        if (tensor := state.get(patch.recipe.name)) is not None:
            values = torch.from_numpy(elements.view("u1")).view(getattr(torch, patch.recipe.dtype.name))
            with torch.inference_mode(tensor.is_inference()):
                tensor.detach()[slices(patch.box)].copy_(values.view(patch.shape))

    def copy_tile(worker: Worker, tile: Tile) -> None:
        for patch in tile.patches:
            copy(worker, patch)

    for run, _ in engine.runs(recipes, 0):
        list(engine.map_tiles(copy_tile, tiles(run, 0, engine.budget.tile)))

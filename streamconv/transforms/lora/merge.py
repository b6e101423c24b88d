"""A model with an adapter merged into it. Only recipes change, so it goes to any target as its base would."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from streamconv.core.config import TIED, Basis, Value, as_set
from streamconv.core.dtypes import F32
from streamconv.core.names import is_matched
from streamconv.core.notes import Note
from streamconv.core.report import Report
from streamconv.core.tensors import Check, Recipe, Stored, main_dtype
from streamconv.errors import ConfigError, MismatchError, ReadOptionError, SourceError
from streamconv.model.adapter.open_adapter import Adapter
from streamconv.model.libraries import Loader
from streamconv.model.model import AdapterMerge, Model
from streamconv.model.quant_configs import BITSANDBYTES, name_of
from streamconv.model.quantization import KEY
from streamconv.model.source import Source
from streamconv.support.text import counted
from streamconv.transforms.cast import cast_to
from streamconv.transforms.context import TransformContext
from streamconv.transforms.lora import heads, resize, tied_weights
from streamconv.transforms.lora.base import VOCABULARY, LoraBase, is_in_a_layer
from streamconv.transforms.lora.coverage import require_coverage
from streamconv.transforms.lora.edits import TensorEdit, edited, edited_shares
from streamconv.transforms.lora.heads import Advice
from streamconv.transforms.lora.match import best_match
from streamconv.transforms.lora.trained_config import require_same_config

_BITSANDBYTES_REPO = re.compile(r"(?<![a-z0-9])(bnb|nf4)(?![a-z])", re.IGNORECASE)  # as in `Qwen3-8B-bnb-4bit`
# Early releases of PEFT list the base's BitsAndBytesConfig in the adapter's README.md.
_BITSANDBYTES_CARD = re.compile(rb"`bitsandbytes` quantization config was used.*?\n- load_in_[48]bit: True", re.DOTALL)
_CARD_BYTES = 1 << 16
_SAVE_THE_BASE = "load the base with the same BitsAndBytesConfig, save it with save_pretrained(), and use that as SRC."


def resolve_base(source: Source, given: Mapping[str, Any], resolve: Callable[[Source], Model]) -> Model:
    """Resolve the source, leaving for `merge_adapter` those `given` values of --set that describe the merged model.

    A head's keys are never the base's, if it can do without them. A tie or a vocabulary size may fix the base's config
    or describe the result, and only a base that does not fit with them shows that they are the result's.
    """
    of_the_head = given.keys() & set(heads.HEAD_KEYS)
    of_the_result = of_the_head | given.keys() & {TIED, VOCABULARY}

    def without(keys: set[str]) -> Model:
        overrides = {key: value for key, value in source.overrides.items() if key not in keys}
        return resolve(replace(source, overrides=overrides) if keys else source)

    try:
        return without(of_the_head)
    except MismatchError:
        if of_the_result != of_the_head:
            with suppress(MismatchError):
                return without(of_the_result)
        if of_the_head:
            return resolve(source)
        raise


def merge_adapter(model: Model, context: TransformContext) -> Model:
    """The model with the adapter of --lora merged into it."""
    adapter = context.opened.adapter
    assert adapter is not None
    settings = {key: value for key, value in context.options.set.items() if key not in model.source.overrides}
    _require_mergeable(model)
    require_same_config(model, adapter)
    head_settings = {key: value for key, value in settings.items() if key in heads.HEAD_KEYS}
    if head_settings and model.keeps_its_files:
        model = heads.under_its_head(model, adapter, head_settings)
    found = best_match(model, adapter, converts_any_dtype=context.dequantize != "no")
    base, report = found.base, found.report
    if report.problems():
        advice = _advice(base, adapter, report)
        report.require_clean(
            adapter.checkpoint.place, f"the adapter does not match the base model {model.source.where}:", *advice
        )
    tied_weights.require_ties_known(base, found.edits, adapter)
    require_coverage(base, adapter, found.edits)
    _require_its_quantized_base(model, adapter)

    trained_untied = settings.get(TIED) is False
    edits, checks, diverged = tied_weights.share_between_ties(
        base, found.edits, adapter.settings, trained_untied=trained_untied
    )
    changes: dict[str, Any] = {}
    apart: list[str] = []
    notes = _notes(base, adapter, found.edits)
    if diverged and (model.source.overrides | settings).get(TIED):
        checks += [_still_equal(base, name, edits, adapter) for name in diverged]
        edits |= {name: edits[base.ties[name]] for name in diverged}
    elif diverged or trained_untied:
        edits, changes, apart, on_untying = tied_weights.untied(base, edits, adapter)
        notes += on_untying
    tensors, sizes = resize.resized(base, _applied(base, edits, apart), base.config | changes, adapter)

    model = replace(
        model,
        tensors=_with_whole_names(base, tensors),
        report=model.report.then(report),
        checks=[*model.checks, *_all_finite(model, adapter), *checks],
        notes=[*model.notes, *notes],
        changes=[*model.changes, f"with {adapter.checkpoint.place} merged into {counted(len(found.edits), 'tensor')}"],
        merge=AdapterMerge(adapter=adapter, new_rows=_new_rows(base, tensors) if sizes else 0),
    )
    if model.keeps_its_files:
        changes |= heads.trained_settings(model, adapter, settings)
    return _in_its_own_dtype(_with_config(model, changes | sizes, settings), context)


def _in_its_own_dtype(model: Model, context: TransformContext) -> Model:
    """Without --dtype, a QLoRA's merge is written in the dtype of the weights that were not quantized."""
    options, source = context.options, model.source
    if (
        source.dequantized_from != BITSANDBYTES
        or not context.writes
        or options.cast
        or "quantize" in options.for_transforms
    ):
        return model
    dtype = main_dtype(tensor for tensor in source.tensors.values() if isinstance(tensor, Stored))
    note = Note(
        "dtype", f"The output is {dtype.name}, like the base model's unquantized weights. Use --dtype to change that."
    )
    return cast_to(model, dtype).with_notes([note])


def _new_rows(base: LoraBase, tensors: dict[str, Recipe]) -> int:
    before = base.model.tensors
    return next(
        (tensors[name].shape[0] - old.shape[0] for name, old in before.items() if tensors[name].shape != old.shape), 0
    )


def _require_mergeable(model: Model) -> None:
    where = model.source.where
    if model.loader is Loader.PEFT:
        advice = "Set SRC to the base model, and pass the adapter as --lora."
        raise ReadOptionError(where, "SRC is an adapter, not a base model", advice)
    if scheme := model.source.quantized:
        cause = "the base model is quantized, and an adapter can be merged only into dequantized weights"
        if scheme.obstacle:
            advice = (
                f"{scheme.obstacle} Dequantize the model with the tool that quantized it, and use the result as SRC."
            )
            raise SourceError(where, cause, advice)
        advice = "Add --dtype, such as --dtype bf16, to dequantize and merge in the same command."
        raise SourceError(where, cause, advice, arguments=["--dtype", "bf16"])


def _advice(base: LoraBase, adapter: Adapter, report: Report) -> Advice:
    if report.unreadable:
        return Advice("Load the adapter on top of its base model, with the version of PEFT that trained it.")
    unplaced = [*report.unexpected, *report.wrong_shape]
    if unplaced and (advice := heads.advice_on_head(base, adapter, unplaced)):
        return advice
    modules = [key for key in unplaced if not is_in_a_layer(key)]
    if modules == unplaced and (advice := heads.advice_on_headless(base, adapter)):
        return advice
    if modules == unplaced and report.unexpected and not base.binding.knows_class:
        return Advice(
            "If this is an output head that the base model ties to its embedding, streamconv cannot untie it, because "
            "it does not know the model's class. Merge the adapter with PEFT instead."
        )
    text = "Set SRC to the base model that the adapter was trained on."
    if named := adapter.settings.base_model_name_or_path:
        text += f" The adapter's config names {named}."
    if report.wrong_shape and base.model.config.basis(VOCABULARY) is Basis.DERIVED:
        text += f" If the base model's vocabulary is padded, set its true size with --set {VOCABULARY}=N"
    return Advice(text)


def _after(base: LoraBase, name: str, edits: dict[str, TensorEdit], tensors: dict[str, Recipe]) -> Recipe:
    """The values of a tensor that is stored whole, under its own name or under one that it is tied to."""
    slot = base.slot(name)
    assert slot is not None
    assert slot.stored is not None
    return edited(tensors[slot.stored], edits.get(name, TensorEdit()))


def _applied(base: LoraBase, edits: dict[str, TensorEdit], apart: list[str]) -> dict[str, Recipe]:
    """The stored tensors after the edits, with those `apart` that were only ties."""
    before = base.model.tensors
    tensors = dict(before)
    for name, edit in edits.items():
        slot = base.own_slot(name)
        if slot and slot.stored:
            tensors[slot.stored] = edited(tensors[slot.stored], edit)
        elif slot:
            tensors |= edited_shares(tensors, slot, edit)
    # A tied pair may be stored under the copy's name alone.
    for name in dict.fromkeys(each for copy in apart for each in (base.ties[copy], copy)):
        if base.binding.slot(name) is None:
            stored = base.binding.stored_name(name) or name
            tensors[stored] = replace(_after(base, name, edits, before), name=stored)
    return tensors


def _still_equal(base: LoraBase, name: str, edits: dict[str, TensorEdit], adapter: Adapter) -> Check:
    copy, original = (
        replace(_after(base, each, edits, base.model.tensors), name=each) for each in (name, base.ties[name])
    )
    cause = f"differs from {original.name} after the merge, so the two cannot stay tied"
    advice = f"Remove --set {TIED}=true, and use an output layout that supports a separate head."
    if copy.shape != original.shape:
        raise ConfigError(adapter.checkpoint.place, f"{name} {cause}", advice)
    return Check("equal", copy, original, cause=cause, advice=advice)


def _all_finite(model: Model, adapter: Adapter) -> list[Check]:
    """For every tensor that it adds or replaces. One NaN would spread over the model's whole output."""
    cause, advice = "is NaN or infinite", "The adapter's training probably diverged. Set --lora to an earlier step."
    factors, saved, tokens, _ = adapter.contents
    tensors = [tensor for each in factors for tensor in each.tensors]
    tensors += [*(each.values for each in saved), *(each.values for each in tokens)]
    if adapter.sentence_folder:
        tensors += [tensor for module in model.components.values() for tensor in module.tensors.values()]
    return [Check("finite", replace(each, dtype=F32), None, cause, advice) for each in tensors if each.dtype.floating]


def _with_whole_names(base: LoraBase, tensors: dict[str, Recipe]) -> dict[str, Recipe]:
    """A head that is added needs the base model's prefix on the other names, or transformers 4 ignores it."""
    prefix, before = base.binding.lacking_prefix, base.model.tensors
    if not prefix or tensors.keys() == before.keys():
        return tensors
    names = {name: prefix + name if name in before else name for name in tensors}
    return {names[name]: replace(recipe, name=names[name]) for name, recipe in tensors.items()}


def _with_config(model: Model, changes: dict[str, Any], settings: dict[str, Any]) -> Model:
    """The model with what the adapter `changes` in its config. The `settings` of --set must agree with the result."""
    if model.keeps_its_files and model.hf_config is not None:
        of_the_head = {key: model.hf_config.get(key) for key in heads.HEAD_KEYS}
        entries = {key: Value(new, "the adapter") for key, new in of_the_head.items() if new != model.config.get(key)}
        model = replace(model, config=model.config.with_values(entries))
    model = model.with_config({key: Value(value, "the adapter") for key, value in changes.items()})
    for key, value in settings.items():
        if model.config.get(key) != value and not (key == TIED and key not in model.config):
            cause = f"{key} was set to {value}, but the merged model has {model.config.get(key)}"
            raise ConfigError("--set", cause, "Remove this --set, or correct its value.")
    ties = {copy: original for copy, original in model.ties.items() if copy not in model.tensors}
    return replace(model.with_config({key: as_set(value) for key, value in settings.items()}), ties=ties)


def _was_trained_on_bitsandbytes(adapter: Adapter) -> bool:
    settings = adapter.settings
    if settings.unsloth_load_in_4bit or _BITSANDBYTES_REPO.search(settings.base_model_name_or_path or ""):
        return True
    card = adapter.checkpoint.folder.find("README.md")
    if card and _BITSANDBYTES_CARD.search(card.read(0, _CARD_BYTES)):
        return True
    return adapter.trained_config is not None and name_of(adapter.trained_config.get(KEY)) == BITSANDBYTES


def _require_its_quantized_base(model: Model, adapter: Adapter) -> None:
    """A QLoRA adapter has learned to work with the rounded weights, so any other base gives another model."""
    is_accepted = model.source.dequantized_from == BITSANDBYTES or is_matched(KEY, model.source.ignored_keys)
    if not is_accepted and _was_trained_on_bitsandbytes(adapter):
        named = adapter.settings.base_model_name_or_path
        cause = (
            f"the adapter was trained on a bitsandbytes model{f' ({named})' if named else ''}, but "
            f"{model.source.where} is not one, so the merged model would give different outputs than in training"
        )
        advice = (
            f"Use the quantized base model as SRC. If you have no copy of it, {_SAVE_THE_BASE} If SRC was dequantized "
            f"from that model, or to accept different outputs, add --ignore-key {KEY}"
        )
        raise ConfigError(adapter.checkpoint.place, cause, advice, arguments=["--ignore-key", KEY])


def _notes(base: LoraBase, adapter: Adapter, edits: dict[str, TensorEdit]) -> list[Note]:
    notes = list(adapter.checkpoint.notes)
    if not base.model.source.dequantized_from:
        text = f"If you trained in 4 or 8 bits (QLoRA), this merge is not the model that you trained: {_SAVE_THE_BASE}"
        notes.append(Note("adapter", text))
    if named := adapter.settings.base_model_name_or_path:
        notes.append(Note("adapter", f"The adapter was trained on {named}; only shapes were checked against SRC."))
    if base.submodel:
        module = base.submodel.removesuffix(".")
        notes.append(
            Note("adapter", f"The adapter was trained on a submodule of the base model, and is merged into {module}.")
        )
    has_biases = any(each.name.endswith("bias") for each in adapter.contents.saved)
    biases = (name.removesuffix("weight") + "bias" for name, edit in edits.items() if edit.product)
    if adapter.settings.bias == "lora_only" and not has_biases and any(map(base.binding.slot, biases)):
        notes.append(
            Note(
                "adapter",
                "The adapter's config says that biases were trained, but PEFT did not save them. The base model's "
                "biases are kept.",
            )
        )
    return notes

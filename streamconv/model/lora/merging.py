"""A model with an adapter merged into it. Only recipes change, so it goes to any target as its base would."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from streamconv.core.config import TIED, Basis, Value, as_set
from streamconv.core.dtypes import F32
from streamconv.core.notes import Note
from streamconv.core.report import Report
from streamconv.core.tensors import Check, Recipe
from streamconv.errors import ConfigError, MismatchError, ReadOptionError, SourceError
from streamconv.model.kinds import HeldWeights, KnownModel, LibraryFolder, Merge, Model, with_components
from streamconv.model.libraries import Loader
from streamconv.model.lora import heads, tying, vocabulary
from streamconv.model.lora.adapter import Adapter
from streamconv.model.lora.base import VOCABULARY, Base, is_in_a_layer
from streamconv.model.lora.coverage import require_coverage
from streamconv.model.lora.edits import Edit, edited, edited_shares
from streamconv.model.lora.fitting import Fitting
from streamconv.model.lora.trained_config import require_same_config
from streamconv.options import Options


def with_adapter(
    base_with: Callable[[Options], Model], options: Options, adapter: Adapter, *, converts_any_dtype: bool
) -> Model:
    """The merged model. `base_with` resolves the base under given options.

    --set may mend the base's config, or describe what the adapter makes of it. So the base is tried without the keys
    of a head, then without its tie and vocabulary too, and last with them all.
    """
    of_the_head = {key: value for key, value in options.set.items() if key in heads.HEAD_KEYS}
    of_the_result = of_the_head | {key: value for key, value in options.set.items() if key in (TIED, VOCABULARY)}
    for later in (of_the_head, of_the_result) if of_the_result else ():
        try:
            base = base_with(replace(options, set={key: v for key, v in options.set.items() if key not in later}))
        except MismatchError:
            continue
        return _merged(base, adapter, later, converts_any_dtype=converts_any_dtype)
    return _merged(base_with(options), adapter, {}, converts_any_dtype=converts_any_dtype)


def _merged(model: Model, adapter: Adapter, settings: dict[str, Any], *, converts_any_dtype: bool) -> Model:
    """`settings` are those of --set that were kept from the base."""
    _require_mergeable(model)
    require_same_config(model, adapter)
    head_settings = {key: value for key, value in settings.items() if key in heads.HEAD_KEYS}
    if head_settings and isinstance(model, HeldWeights):
        model = heads.under_its_head(model, adapter, head_settings)
    base = Base(model, adapter)
    fitting = Fitting(base, adapter, converts_any_dtype=converts_any_dtype)
    report = Report(fitting.fates)
    if report.problems():
        advice = _advice(base, adapter, report)
        report.require_clean(adapter.checkpoint.place, f"does not fit {model.source.where}:", advice)
    tying.require_ties_known(base, fitting.edits, adapter)
    require_coverage(base, adapter, fitting.edits)

    trained_untied = settings.get(TIED) is False
    edits, checks, parted = tying.settle(base, fitting.edits, adapter.settings, trained_untied=trained_untied)
    changes: dict[str, Any] = {}
    apart: list[str] = []
    notes = _notes(base, adapter, fitting.edits)
    if parted and (model.source.options.set | settings).get(TIED):
        checks += [_still_equal(base, name, edits, adapter) for name in parted]
        edits |= {name: edits[base.ties[name]] for name in parted}
    elif parted or trained_untied:
        edits, changes, apart, on_untying = tying.untied(base, edits, adapter)
        notes += on_untying
    tensors, sizes = vocabulary.resized(base, _applied(base, edits, apart), base.config | changes, adapter)

    model = replace(
        model,
        tensors=_with_whole_names(base, tensors),
        report=model.report.then(report),
        checks=[*model.checks, *_all_finite(model, adapter), *checks],
        notes=[*model.notes, *notes],
        merge=Merge(adapter=adapter, changed=len(fitting.edits), new_rows=_new_rows(base, tensors) if sizes else 0),
    )
    if isinstance(model, HeldWeights):
        changes |= heads.trained_settings(model, adapter, settings)
    return _with_config(model, changes | sizes, settings)


def _new_rows(base: Base, tensors: dict[str, Recipe]) -> int:
    before = base.model.tensors
    return next(
        (tensors[name].shape[0] - old.shape[0] for name, old in before.items() if tensors[name].shape != old.shape), 0
    )


def _require_mergeable(model: Model) -> None:
    where = model.source.where
    if isinstance(model, LibraryFolder) and model.library.loader is Loader.PEFT:
        raise ReadOptionError(where, "is itself an adapter", "Name its base as the source, and the adapter as --lora.")
    if scheme := model.source.quantized:
        advice = "Name its unquantized original as the source."
        if not scheme.obstacle:
            advice += " Or give --dtype to dequantize it in the same pass."
        raise SourceError(where, "is quantized, and an adapter can be added only to plain values", advice)


def _advice(base: Base, adapter: Adapter, report: Report) -> str:
    if report.unreadable:
        return "Load the adapter on its base with the PEFT that trained it."
    unplaced = [*report.unexpected, *report.wrong_shape]
    if unplaced and (advice := heads.advice_on_head(base, adapter, unplaced)):
        return advice
    modules = [key for key in unplaced if not is_in_a_layer(key)]
    if modules == unplaced and (advice := heads.advice_on_headless(base, adapter)):
        return advice
    if modules == unplaced and report.unexpected and not base.placing.knows_class:
        return "If that is a head which the base has only as a tie: it cannot be untied in a class that is unknown."
    advice = "Name the model that it was trained on as the source."
    if named := adapter.settings.base_model_name_or_path:
        advice += f" Its config calls that {named}."
    if report.wrong_shape and base.model.config.basis(VOCABULARY) is Basis.DERIVED:
        advice += f" If the source's vocabulary is padded, give its true size as --set {VOCABULARY}=N"
    return advice


def _after(base: Base, name: str, edits: dict[str, Edit], tensors: dict[str, Recipe]) -> Recipe:
    """The values of a tensor that is stored whole, under its own name or under one that it is tied to."""
    slot = base.slot(name)
    assert slot is not None
    assert slot.stored is not None
    return edited(tensors[slot.stored], edits.get(name, Edit()))


def _applied(base: Base, edits: dict[str, Edit], apart: list[str]) -> dict[str, Recipe]:
    """The stored tensors after the edits, with those `apart` that were only ties."""
    before = base.model.tensors
    tensors = dict(before)
    for name, edit in edits.items():
        slot = base.placing.slot(name)
        if slot and slot.stored:
            tensors[slot.stored] = edited(tensors[slot.stored], edit)
        elif slot:
            tensors |= edited_shares(tensors, slot, edit)
    # A tied pair may be stored under the copy's name alone.
    for name in dict.fromkeys(each for copy in apart for each in (base.ties[copy], copy)):
        if base.placing.slot(name) is None:
            stored = base.placing.stored_name(name) or name
            tensors[stored] = replace(_after(base, name, edits, before), name=stored)
    return tensors


def _still_equal(base: Base, name: str, edits: dict[str, Edit], adapter: Adapter) -> Check:
    copy, original = (
        replace(_after(base, each, edits, base.model.tensors), name=each) for each in (name, base.ties[name])
    )
    cause = f"differs from {original.name} once the adapter is merged, so the two cannot stay tied"
    advice = f"Leave out --set {TIED}=true, and choose a target that has room for a head of its own."
    if copy.shape != original.shape:
        raise ConfigError(adapter.checkpoint.place, f"{name} {cause}", advice)
    return Check("equal", copy, original, cause=cause, advice=advice)


def _all_finite(model: Model, adapter: Adapter) -> list[Check]:
    """For every tensor that it adds or replaces. One NaN would spread over the model's whole output."""
    cause, advice = "is NaN or infinite", "Its training diverged. Give --lora an earlier step."
    factors, saved, tokens, _ = adapter.contents
    tensors = [tensor for each in factors for tensor in each.tensors]
    tensors += [*(each.values for each in saved), *(each.values for each in tokens)]
    if adapter.sentence_folder:
        tensors += [tensor for module in with_components(model)[1:] for tensor in module.tensors.values()]
    return [Check("finite", replace(each, dtype=F32), None, cause, advice) for each in tensors if each.dtype.floating]


def _with_whole_names(base: Base, tensors: dict[str, Recipe]) -> dict[str, Recipe]:
    """A head that is added needs the base model's prefix on the other names, or transformers 4 passes over it."""
    prefix, before = base.placing.lacking_prefix, base.model.tensors
    if not prefix or tensors.keys() == before.keys():
        return tensors
    names = {name: prefix + name if name in before else name for name in tensors}
    return {names[name]: replace(recipe, name=names[name]) for name, recipe in tensors.items()}


def _with_config(model: Model, changes: dict[str, Any], settings: dict[str, Any]) -> Model:
    """The model, with these keys changed wherever it keeps its config."""
    entries = {key: Value(value, "the adapter") for key, value in changes.items()}
    if isinstance(model, HeldWeights) and model.document is not None:
        of_the_head = (key for key in heads.HEAD_KEYS if model.document.get(key) != model.config.get(key))
        entries |= {key: Value(model.document.get(key), "the adapter") for key in of_the_head}
    config = model.config.with_values(entries)
    for key, value in settings.items():
        if config.get(key) != value and not (key == TIED and key not in config):
            cause = f"{key} = {value}, but the base and the adapter give {config.get(key)}"
            raise ConfigError("--set", cause, "Leave it out, or mend the value.")
    model = replace(model, config=config.with_values({key: as_set(value) for key, value in settings.items()}))
    if isinstance(model, HeldWeights):
        ties = {copy: original for copy, original in model.ties.items() if copy not in model.tensors}
        return replace(model, document=model.document and model.document | changes | settings, ties=ties)
    if isinstance(model, KnownModel):
        return replace(model, document=model.document and model.document | changes)
    return model


def _notes(base: Base, adapter: Adapter, edits: dict[str, Edit]) -> list[Note]:
    notes = list(adapter.checkpoint.notes)
    if named := adapter.settings.base_model_name_or_path:
        notes.append(
            Note("adapter", f"The adapter names its base {named}. Only shapes show that the source is that model.")
        )
    has_biases = any(each.name.endswith("bias") for each in adapter.contents.saved)
    biases = (name.removesuffix("weight") + "bias" for name, edit in edits.items() if edit.product)
    if adapter.settings.bias == "lora_only" and not has_biases and any(map(base.placing.slot, biases)):
        notes.append(
            Note(
                "adapter",
                "The adapter trained biases, but holds none: its PEFT lost them on saving. The base's are kept.",
            )
        )
    return notes

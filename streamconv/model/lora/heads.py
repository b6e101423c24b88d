"""An adapter that was trained under another head than its base has, as a classifier's on a language model is."""

from typing import Any

from msgspec.structs import replace

from streamconv.core.report import Fate, Report, fated
from streamconv.core.tensors import Recipe, main_dtype
from streamconv.model import catalogue
from streamconv.model.catalogue.placing import Placing
from streamconv.model.catalogue.reader import index
from streamconv.model.kinds import HeldWeights
from streamconv.model.lora.adapter import Adapter
from streamconv.model.lora.base import Base, is_in_a_layer

HEAD_KEYS = ("architectures", "id2label", "label2id", "num_labels", "problem_type")
_CLASS_ENDINGS = {
    "SEQ_CLS": ("ForSequenceClassification",),
    "TOKEN_CLS": ("ForTokenClassification",),
    "QUESTION_ANS": ("ForQuestionAnswering",),
}
_ANY_CLASSIFIER = ("ForSequenceClassification", "ForImageClassification", "ForAudioClassification")


def advice_on_head(base: Base, adapter: Adapter, unplaced: list[str]) -> str | None:
    """How to merge it, if all that has no place is a head that it saved."""
    saved = {each.values.name: each.name for each in adapter.contents.saved if not is_in_a_layer(each.name)}
    if not all(key in saved for key in unplaced):
        return None
    names = [saved[key] for key in unplaced]
    endings = _CLASS_ENDINGS.get(adapter.settings.task_type, _ANY_CLASSIFIER)
    family = index().classes.get(str(base.config.get("model_type")), []) if isinstance(base.model, HeldWeights) else []
    for model_class in family:
        if model_class.endswith(endings) and all(map(Placing(model_class, base.config, {}, names).name_of, names)):
            flag = f"--set 'architectures=[\"{model_class}\"]'"
            return f"It brings a head of its own. If it was trained as that class, give {flag}"
    if any(map(base.placing.name_of, names)):
        return None
    flags = " ".join(dict.fromkeys(f"--drop '{name.rpartition('.')[0] or name}*'" for name in names))
    return f"If the source is its base, and you want the model without that part, give {flags}"


def under_its_head(model: HeldWeights, adapter: Adapter, settings: dict[str, Any]) -> HeldWeights:
    """The base as the class that `settings` name: without its own head, and with what the adapter brings."""
    document = (model.document or {}) | settings
    match document.get("architectures"):
        case [str(model_class)]:
            model = replace(model, document=document, model_class=model_class, layout=None, ties={})
    base = Base(model, adapter)
    placing, dtype = base.placing, main_dtype(model.tensors.values())
    strays = [name for name in placing.strays if not is_in_a_layer(name)]
    tensors = {placing.lacking_prefix + name: each for name, each in model.tensors.items() if name not in strays}
    brought: dict[str, Recipe] = {}
    for saved in adapter.contents.saved:
        name = placing.name_of(saved.name)
        slot = base.slot(name) if name else None
        if name is None or is_in_a_layer(name) or (slot and slot.shape[:1] == (base.vocabulary_size,)):
            continue
        stored = placing.lacking_prefix + slot.stored if slot and slot.stored else placing.stored_name(name)
        if stored and (slot is None or slot.shape != saved.values.shape):
            brought[stored] = replace(saved.values, dtype=dtype if saved.values.dtype.floating else saved.values.dtype)
    tensors = {name: replace(recipe, name=name) for name, recipe in (tensors | brought).items()}

    shapes = {name: recipe.shape for name, recipe in tensors.items()}
    # Nothing but a head's own shape records how many labels it has.
    counts = [] if {"id2label", "num_labels"} & settings.keys() else [each.shape[0] for each in brought.values()]
    candidates = [document, *(_with_labels(document, count) for count in sorted(set(counts)))]
    reports = [_faults(candidate, shapes) for candidate in candidates]
    best = min(range(len(reports)), key=lambda n: len(reports[n].problems()))
    cause = f"and its base do not make a {model.model_class}:"
    advice = "What neither holds began at random in training, and is lost unless it is in modules_to_save."
    reports[best].require_clean(adapter.checkpoint.place, cause, advice)
    dropped = {model.tensors[name].parts[0].name: f"{model.model_class} has no place for it" for name in strays}
    report = model.report.then(Report(fated(Fate.DROPPED, dropped)))
    return replace(model, tensors=tensors, document=candidates[best], report=report)


def _with_labels(document: dict[str, Any], count: int) -> dict[str, Any]:
    labels = [f"LABEL_{number}" for number in range(count)]
    kept = {key: value for key, value in document.items() if key != "num_labels"}
    kept["id2label"] = {str(number): label for number, label in enumerate(labels)}
    kept["label2id"] = {label: number for number, label in enumerate(labels)}
    return kept


def _faults(document: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> Report:
    fit = catalogue.fit(document, shapes, library=False, quantized=False)
    if fit is None:
        return Report(conflicts=[f"the catalogue of transformers {catalogue.version()} lacks that class"])
    fates = fated(Fate.MISSING, fit.missing) | fated(Fate.UNEXPECTED, fit.unexpected)
    return Report(fates | fated(Fate.WRONG_SHAPE, fit.wrong_shape), fit.conflicts)

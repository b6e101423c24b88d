"""An adapter that was trained under another head than its base has, as a classifier's on a language model is."""

import re
from typing import Any

from msgspec.structs import replace

from streamconv.core.notes import Conflict, without_kind
from streamconv.core.report import Fate, Report, fated
from streamconv.core.tensors import Recipe, main_dtype
from streamconv.errors import ConfigError
from streamconv.hf import catalogue
from streamconv.hf.catalogue.placing import Placing
from streamconv.hf.catalogue.reader import index
from streamconv.model.kinds import HeldWeights
from streamconv.model.lora.adapter import Adapter
from streamconv.model.lora.base import Base, is_in_a_layer
from streamconv.storage.documents import read_document

HEAD_KEYS = ("architectures", "id2label", "label2id", "num_labels", "problem_type")
_CLASS_ENDINGS = {
    "SEQ_CLS": ("ForSequenceClassification",),
    "TOKEN_CLS": ("ForTokenClassification",),
    "QUESTION_ANS": ("ForQuestionAnswering",),
}
_ANY_CLASSIFIER = ("ForSequenceClassification", "ForImageClassification", "ForAudioClassification")
_HAS_LABELS = re.compile("Classification|QuestionAnswering")
_MOST_LABELS = 1 << 20
_TWO_LABELS = ("LABEL_0", "LABEL_1")  # which transformers does not save


def advice_on_headless(base: Base, adapter: Adapter) -> str | None:
    """How to merge it into the model without a head, if its names show that it was trained on that."""
    names = [f"{each.module}.weight" for each in adapter.contents.factors]
    if not isinstance(base.model, HeldWeights) or not any(map(base.placing.lacks_base_prefix, names)):
        return None
    family = index().classes.get(str(base.config.get("model_type")), [])
    for model_class in sorted(family, key=len):
        if model_class.endswith("Model") and all(map(Placing(model_class, base.config, {}, names).name_of, names)):
            return f"It was trained without the source's head. For that model, give {_flag(model_class)}"
    return None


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
            return f"It brings a head of its own. If it was trained as that class, give {_flag(model_class)}"
    if any(map(base.placing.name_of, names)):
        return None
    flags = " ".join(dict.fromkeys(f"--drop '{name.rpartition('.')[0] or name}*'" for name in names))
    return f"If the source is its base, and you want the model without that part, give {flags}"


def _flag(model_class: str) -> str:
    return f"--set 'architectures=[\"{model_class}\"]'"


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

    document = _with_labels(document, settings, list(brought.values()), adapter)
    cause = f"and its base do not make a {model.model_class}:"
    advice = "What neither holds began at random in training, and is lost unless it is in modules_to_save."
    faults = _faults(document, {name: recipe.shape for name, recipe in tensors.items()})
    faults.require_clean(adapter.checkpoint.place, cause, advice)
    dropped = {model.tensors[name].parts[0].name: f"{model.model_class} has no place for it" for name in strays}
    report = model.report.then(Report(fated(Fate.DROPPED, dropped)))
    notes = without_kind(model.notes, "class")
    return replace(model, tensors=tensors, document=document, report=report, notes=notes)


def _with_labels(
    document: dict[str, Any], settings: dict[str, Any], head: list[Recipe], adapter: Adapter
) -> dict[str, Any]:
    """The config with the head's number of labels, which only its last layer's shape records."""
    names, count = document.get("id2label"), settings.get("num_labels")
    if "id2label" in settings and isinstance(names, dict):
        count = len(names)
    matrices = [recipe.shape for recipe in head if len(recipe.shape) == 2]
    counts = {rows for rows, columns in matrices if rows != columns} or {rows for rows, _ in matrices}
    if counts and _HAS_LABELS.search(str(document.get("architectures"))):
        if count is None and len(counts) == 1:
            count = min(counts)
        if not isinstance(count, int) or count not in counts:
            cause = f"has a head of {' or '.join(map(str, sorted(counts)))} outputs"
            raise ConfigError(
                adapter.checkpoint.place, cause, "Give that many labels, as --set num_labels=N or id2label."
            )
    if not isinstance(count, int) or not 0 < count <= _MOST_LABELS:
        return document
    if not isinstance(names, dict) or len(names) != count:
        names = {str(number): f"LABEL_{number}" for number in range(count)}
    numbers = {str(name): int(number) for number, name in names.items() if number.isdecimal()}
    kept = {key: value for key, value in document.items() if key != "num_labels"}
    return kept | {"id2label": names, "label2id": numbers} | settings


def _faults(document: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> Report:
    fit = catalogue.fit(document, shapes, library=False, quantized=False)
    if fit is None:
        return Report(
            conflicts=[Conflict("config", f"the catalogue of transformers {catalogue.version()} lacks that class")]
        )
    fates = fated(Fate.MISSING, fit.missing) | fated(Fate.UNEXPECTED, fit.unexpected)
    return Report(fates | fated(Fate.WRONG_SHAPE, fit.wrong_shape), fit.conflicts)


def trained_settings(model: HeldWeights, adapter: Adapter, settings: dict[str, Any]) -> dict[str, Any]:
    """A classifier's labels, and the padding token by which it finds a text's end, from the adapter's config.json."""
    if adapter.trained_config is None or model.document is None or not _HAS_LABELS.search(model.model_class or ""):
        return {}
    trained, given = read_document(adapter.trained_config), model.source.options.set | settings
    keys = ["pad_token_id"]
    labels = trained.get("id2label")
    has_as_many = isinstance(labels, dict) and len(labels) == len(model.document.get("id2label") or _TWO_LABELS)
    if has_as_many and "id2label" not in given:
        keys += ["id2label", "label2id", "problem_type"]
    return {key: trained[key] for key in keys if trained.get(key) is not None and key not in given}

"""An adapter that was trained under another head than its base has, as a classifier's on a language model is."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from streamconv.core.notes import Conflict, without_kind
from streamconv.core.report import Report, TensorStatus, marked
from streamconv.core.tensors import Recipe, main_dtype
from streamconv.errors import ConfigError
from streamconv.hf import catalogue
from streamconv.hf.catalogue import Binding
from streamconv.hf.config import HfConfig
from streamconv.model.adapter.open_adapter import Adapter
from streamconv.model.model import Model
from streamconv.support.text import drop_flags, set_arguments, set_flags
from streamconv.transforms.lora.base import LoraBase, is_in_a_layer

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


class Advice(NamedTuple):
    """The way out of an error, with the arguments to add to the command if those are it."""

    text: str
    arguments: Sequence[str] = ()


def advice_on_headless(base: LoraBase, adapter: Adapter) -> Advice | None:
    """How to merge it into the model without a head, if its names show that it was trained on that."""
    names = [f"{each.module}.weight" for each in adapter.contents.factors]
    if not base.model.keeps_its_files or not any(map(base.binding.lacks_base_prefix, names)):
        return None
    family = catalogue.index().classes.get(base.config.model_type or "", [])
    for model_class in sorted(family, key=len):
        if model_class.endswith("Model") and _has_all(model_class, base.config, names):
            return _as_class("The adapter was trained on the model without its head. To write that model", model_class)
    return None


def advice_on_head(base: LoraBase, adapter: Adapter, unplaced: list[str]) -> Advice | None:
    """How to merge it, if all that has no place is a head that it saved."""
    saved = {each.values.name: each.name for each in adapter.contents.saved if not is_in_a_layer(each.name)}
    if not all(key in saved for key in unplaced):
        return None
    names = [saved[key] for key in unplaced]
    endings = _CLASS_ENDINGS.get(adapter.settings.task_type, _ANY_CLASSIFIER)
    family = catalogue.index().classes.get(base.config.model_type or "", []) if base.model.keeps_its_files else []
    for model_class in family:
        if model_class.endswith(endings) and _has_all(model_class, base.config, names):
            return _as_class(f"The adapter includes a different head. If it was trained as {model_class}", model_class)
    if any(map(base.name_of, names)):
        return None
    flags = drop_flags(f"{name.rpartition('.')[0] or name}*" for name in names)
    return Advice(f"If SRC is the right base model, and you want the result without the adapter's head, add {flags}")


def _has_all(model_class: str, config: HfConfig, names: list[str]) -> bool:
    return all(map(Binding(model_class, config, {}).for_keys(names).name_of, names))


def _as_class(reason: str, model_class: str) -> Advice:
    values = {"architectures": [model_class]}
    return Advice(f"{reason}, add {set_flags(values)}", set_arguments(values))


def under_its_head(model: Model, adapter: Adapter, settings: dict[str, Any]) -> Model:
    """The base as the class that `settings` name: without its own head, and with what the adapter brings."""
    config = (model.hf_config or HfConfig()) | settings
    if config.get("architectures") == [config.model_class]:
        model = replace(model, hf_config=config, model_class=config.model_class, layout=None, ties={})
    base = LoraBase(model, adapter)
    binding, dtype = base.binding, main_dtype(model.tensors.values())
    strays = [name for name in binding.strays if not is_in_a_layer(name)]
    tensors = {binding.lacking_prefix + name: each for name, each in model.tensors.items() if name not in strays}
    brought: dict[str, Recipe] = {}
    for saved in adapter.contents.saved:
        name = binding.name_of(saved.name)
        slot = base.slot(name) if name else None
        if name is None or is_in_a_layer(name) or (slot and slot.shape[:1] == (base.vocabulary_size,)):
            continue
        stored = binding.lacking_prefix + slot.stored if slot and slot.stored else binding.stored_name(name)
        if stored and (slot is None or slot.shape != saved.values.shape):
            brought[stored] = replace(saved.values, dtype=dtype if saved.values.dtype.floating else saved.values.dtype)
    tensors = {name: replace(recipe, name=name) for name, recipe in (tensors | brought).items()}

    config = _with_labels(config, settings, list(brought.values()), adapter)
    cause = f"the adapter and its base model together do not make a complete {model.model_class}:"
    advice = (
        "Weights that are in neither were initialized randomly for training. PEFT saves them only if they are in "
        "modules_to_save."
    )
    faults = _faults(config, {name: recipe.shape for name, recipe in tensors.items()})
    faults.require_clean(adapter.checkpoint.place, cause, advice)
    dropped = {model.tensors[name].parts[0].name: f"{model.model_class} does not use it" for name in strays}
    report = model.report.then(Report(marked(TensorStatus.DROPPED, dropped)))
    notes = without_kind(model.notes, "class")
    return replace(model, tensors=tensors, hf_config=config, report=report, notes=notes)


def _with_labels(config: HfConfig, settings: dict[str, Any], head: list[Recipe], adapter: Adapter) -> HfConfig:
    """The config with the head's number of labels, which only its last layer's shape records."""
    names, count = config.get("id2label"), settings.get("num_labels")
    if "id2label" in settings and isinstance(names, dict):
        count = len(names)
    matrices = [recipe.shape for recipe in head if len(recipe.shape) == 2]
    counts = {rows for rows, columns in matrices if rows != columns} or {rows for rows, _ in matrices}
    if counts and _HAS_LABELS.search(config.model_class or ""):
        if count is None and len(counts) == 1:
            count = min(counts)
        if not isinstance(count, int) or count not in counts:
            cause = (
                f"the adapter's head has {' or '.join(map(str, sorted(counts)))} outputs, and the number of labels "
                "must match"
            )
            advice = "Set the number of labels with --set num_labels=N, or their names with --set id2label=JSON."
            raise ConfigError(adapter.checkpoint.place, cause, advice)
    if not isinstance(count, int) or not 0 < count <= _MOST_LABELS:
        return config
    if not isinstance(names, dict) or len(names) != count:
        names = {str(number): f"LABEL_{number}" for number in range(count)}
    numbers = {str(name): int(number) for number, name in names.items() if number.isdecimal()}
    return config.without("num_labels") | {"id2label": names, "label2id": numbers} | settings


def _faults(config: HfConfig, shapes: dict[str, tuple[int, ...]]) -> Report:
    fit = catalogue.fit(config, shapes, library=False, quantized=False)
    lacking = Conflict("config", f"that class is not in transformers {catalogue.version()}")
    return fit.faults if fit else Report(conflicts=[lacking])


def trained_settings(model: Model, adapter: Adapter, settings: dict[str, Any]) -> dict[str, Any]:
    """A classifier's labels, and the padding token by which it finds a text's end, from the adapter's config.json."""
    if adapter.trained_config is None or model.hf_config is None or not _HAS_LABELS.search(model.model_class or ""):
        return {}
    trained, given = adapter.trained_config, model.source.overrides | settings
    keys = ["pad_token_id"]
    labels = trained.get("id2label")
    has_as_many = isinstance(labels, dict) and len(labels) == len(model.hf_config.get("id2label") or _TWO_LABELS)
    if has_as_many and "id2label" not in given:
        keys += ["id2label", "label2id", "problem_type"]
    return {key: trained[key] for key in keys if trained.get(key) is not None and key not in given}

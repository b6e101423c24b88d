"""What models must share to be averaged: their config, their vocabulary, and their tensors' names and shapes."""

import json

from msgspec import UNSET

from streamconv.compare.configs import compare_configs, is_ignored
from streamconv.compare.sides import Side
from streamconv.compare.vocabularies import vocabulary_difference, vocabulary_files
from streamconv.core.report import Report, TensorStatus, marked
from streamconv.core.tensors import Recipe
from streamconv.errors import ConfigError
from streamconv.hf.config import HfConfig
from streamconv.model.model import Model
from streamconv.model.open_source import OpenedSource
from streamconv.options import Options
from streamconv.support.privacy import shown_value

_TOKENIZER = "tokenizer"  # as a value of --ignore-key
_LABELS = "id2label"
ONE_MODEL = "Only checkpoints of the same model can be averaged."


def require_one_model(model: Model, others: list[Model], opened: OpenedSource, options: Options) -> None:
    """Refuse the `others`, which are those of `opened.averaged`, unless they would compute as the model does."""
    for each in (model, *others):
        for part in each.parts.values():
            if part.source.quantized:
                raise part.source.quantized.refusal(part.source.where, "averaging")
    for other, source in zip(others, opened.averaged, strict=True):
        _require_same_config(_side("A", model, opened, options), _side("B", other, source, source.options))
    if _TOKENIZER not in options.ignore_key:
        _require_one_vocabulary(model, others)


def _side(label: str, model: Model, opened: OpenedSource, options: Options | None) -> Side:
    assert options is not None
    return Side(label=label, options=options, sources=opened.sources, model=model, faults=[])


def _require_same_config(first: Side, other: Side) -> None:
    where, details = first.model.source.where, []
    if other.model.parts.keys() != first.model.parts.keys():
        advice = "Average one component at a time, by passing its subfolders."
        raise ConfigError(other.model.source.where, f"this pipeline has different components from {where}", advice)
    for key, each in compare_configs(first, other, untied=set()).items():
        if each.matters:
            ours, theirs = ("absent" if v is UNSET else json.dumps(shown_value(key, v)) for v in (each.a, each.b))
            details.append(f"{key} is {theirs} here, but {ours} in the first model")
    labels = [_labels(side.model) for side in (first, other)]
    if all(labels) and labels[0] != labels[1] and not is_ignored(_LABELS, first, other):
        details.append(f"{_LABELS} assigns different labels to the head's outputs")
    if details:
        cause = f"this model cannot be averaged with {where}, because their configs differ:"
        advice = (
            f"{ONE_MODEL} If a config is wrong, --set KEY=VALUE overrides the key in every model. If a key does not "
            "affect the outputs, add --ignore-key KEY."
        )
        raise ConfigError(other.model.source.where, cause, advice, details)


def _labels(model: Model) -> dict[str, object]:
    """Those of a classifier, but not the numbered ones that transformers gives to any model."""
    labels = (model.hf_config or HfConfig()).get(_LABELS)
    named = labels.items() if isinstance(labels, dict) else ()
    return {number: label for number, label in named if label != f"LABEL_{number}"}


def _require_one_vocabulary(model: Model, others: list[Model]) -> None:
    """Each is compared with the first that has a tokenizer."""
    rows, known = model.config.get("vocab_size"), vocabulary_files(model)
    for files in map(vocabulary_files, others):
        if found := vocabulary_difference(known, files, rows if isinstance(rows, int) else 0):
            how = "" if found.token_id is None else f", starting at token id {found.token_id:,}"
            cause = (
                f"the vocabulary differs from that of {found.ours}{how}, so the embedding rows would belong to "
                "different tokens"
            )
            advice = (
                "Average only models that share a tokenizer. If the tokens that differ are unused, add --ignore-key "
                f"{_TOKENIZER}"
            )
            raise ConfigError(found.theirs, cause, advice)
        known = known or files


def counterparts(model: Model, other: Model) -> dict[str, Recipe]:
    """The other's tensors under the model's names. Only a buffer, or what the class ignores, may lack one."""
    found, extras = other.tensors, []
    if model.tensors.keys() != other.tensors.keys():
        binding = model.binding.for_keys(other.tensors)
        ours = {model.binding.name_of(name) or name: name for name in model.tensors}
        theirs = {binding.name_of(name) or name: name for name in other.tensors}
        found = {ours[key]: other.tensors[name] for key, name in theirs.items() if key in ours}
        found |= {
            copy: found[first]
            for copy, first in model.binding.stored_ties.items()
            if copy not in found and first in found and first in other.binding.ties.values()
        }
        spare = _spare(other) | other.binding.stored_ties.keys()
        extras = [name for key, name in theirs.items() if key not in ours and name not in spare]
    faults = marked(TensorStatus.UNEXPECTED, extras)
    if absent := model.tensors.keys() - found.keys():
        remarks = {
            name: "it is tied in this model, but not in the first" if name in other.binding.ties else ""
            for name in sorted(absent - _spare(model))
        }
        faults |= marked(TensorStatus.MISSING, remarks)
    for name, recipe in found.items():
        own = model.tensors[name]
        if recipe.shape != own.shape:
            faults[name] = (
                TensorStatus.WRONG_SHAPE,
                f"has shape {list(recipe.shape)} here, but {list(own.shape)} in the first model",
            )
        elif recipe.dtype != own.dtype and not (recipe.dtype.floating and own.dtype.floating):
            faults[name] = (
                TensorStatus.WRONG_SHAPE,
                f"has dtype {recipe.dtype.name} here, but {own.dtype.name} in the first model",
            )
    cause = f"this model cannot be averaged with {model.source.where}, because their tensors differ:"
    Report(faults).require_clean(other.source.where, cause, ONE_MODEL)
    return found


def _spare(model: Model) -> set[str]:
    """Its stored tensors that are no weights of its class."""
    return {*model.binding.buffers, *model.binding.ignored}

"""--average and --average-last: the mean of models that differ only in their weights' values."""

import json
from math import prod

from msgspec import UNSET
from msgspec.structs import replace

from streamconv.compare.configs import compare_configs, is_ignored
from streamconv.compare.sides import Side
from streamconv.compare.vocabularies import vocabulary_difference, vocabulary_files
from streamconv.core.notes import Note, without_kind
from streamconv.core.ops.mean import Mean
from streamconv.core.report import Report, TensorStatus, marked
from streamconv.core.tensors import Check, Computed, Recipe, copy_of
from streamconv.errors import ConfigError, UsageError
from streamconv.hf.config import HfConfig
from streamconv.layout.config.questions import require_answered
from streamconv.model.libraries import Loader
from streamconv.model.model import Model
from streamconv.model.open_source import OpenedSource
from streamconv.model.resolve import Purpose
from streamconv.model.source import asked_to_drop
from streamconv.options import Options
from streamconv.support.privacy import shown_value
from streamconv.transforms.context import TransformContext
from streamconv.transforms.pipeline import Pipeline
from streamconv.transforms.trim_vocabulary import trim_vocabulary

_TOKENIZER = "tokenizer"  # as a value of --ignore-key
_LABELS = "id2label"
_ONE_MODEL = "Average checkpoints of one model."
_OF_ADAPTERS = Note("adapter", "Each of LoRA's factors is averaged, and their product is not the mean of the products.")


def average(model: Model, context: TransformContext) -> Model:
    """The model with each floating tensor replaced by its weighted mean over all the sources."""
    opened, given = context.opened, context.options.for_transforms
    older = given.get("average_last", 1) - 1  # how many steps come before the model's own
    sources = [*opened.averaged[:older], opened, *opened.averaged[older:]]
    weights = _weights(given.get("weights"), len(sources))
    if not opened.averaged:
        return model
    model = trim_vocabulary(model, context)
    models = [model if each is opened else _read(each, model, context) for each in sources]
    others = [each for each in models if each is not model]
    for each in models:
        for part in each.parts.values():
            if part.source.quantized:
                raise part.source.quantized.refusal(part.source.where, "averaging")
    for other, source in zip(others, opened.averaged, strict=True):
        _require_same_config(_side("A", model, opened, context.options), _side("B", other, source, source.options))
    if _TOKENIZER not in context.options.ignore_key:
        _require_one_vocabulary(model, others)

    parts = {at: _mean(part, [each.parts[at] for each in models], weights) for at, part in model.parts.items()}
    mean = parts.pop("")
    notes = [note for other in others for note in without_kind(other.source.checkpoint.notes, "step")]
    return replace(
        mean.with_notes([*notes, *([_OF_ADAPTERS] if model.loader is Loader.PEFT else [])]),
        components=parts,
        changes=[*model.changes, _described(sources, weights)],
    )


def _weights(given: tuple[float, ...] | None, count: int) -> tuple[float, ...]:
    if given is not None and count == 1:
        raise UsageError("--weights", "there is only one model to weight", "Add --average SRC or --average-last N.")
    if given is not None and len(given) != count:
        advice = "Give one for SRC, or for each of its steps from the oldest, and then one for each --average."
        raise UsageError("--weights", f"gives {len(given)} weights for {count} models", advice)
    return given or (1,) * count


def _read(opened: OpenedSource, first: Model, context: TransformContext) -> Model:
    """Another source's model. If it has no config of its own, it takes that of the `first`."""
    assert opened.options is not None
    names = [*opened.whole.tensors, *opened.whole.unreadable]
    drop = tuple(pattern for pattern in opened.options.drop if asked_to_drop(names, [pattern], ""))
    context = replace(context, opened=opened, options=replace(opened.options, drop=drop))
    opened.require_no_unmerged_adapter(context.options)
    model = Pipeline(context).model(Purpose.WRITE)
    if model.is_plain and (config := first.class_config):
        model = Pipeline(replace(context, options=replace(context.options, config_values=config))).model(Purpose.WRITE)
        advice = f"It has no config, and so has taken that of {first.source.where}. {_ONE_MODEL}"
        model = replace(model, checks=[replace(check, advice=advice) for check in model.checks])
    if model.is_mapped and model.layout:
        require_answered(model.layout, model.config, model.unread)
    return model


def _side(label: str, model: Model, opened: OpenedSource, options: Options | None) -> Side:
    assert options is not None
    return Side(label=label, options=options, sources=opened.sources, model=model, faults=[])


def _require_same_config(first: Side, other: Side) -> None:
    where, details = first.model.source.where, []
    if other.model.parts.keys() != first.model.parts.keys():
        raise ConfigError(other.model.source.where, f"has other parts than {where}", "Average one part's folders.")
    for key, each in compare_configs(first, other, untied=set()).items():
        if each.matters:
            ours, theirs = ("absent" if v is UNSET else json.dumps(shown_value(key, v)) for v in (each.a, each.b))
            details.append(f"{key} is {theirs} here, and {ours} there")
    labels = [_labels(side.model) for side in (first, other)]
    if all(labels) and labels[0] != labels[1] and not is_ignored(_LABELS, first, other):
        details.append(f"{_LABELS} gives the head's rows to other labels")
    if details:
        cause = f"cannot be averaged with {where}, since their configs would give different outputs:"
        advice = (
            f"{_ONE_MODEL} If a config is wrong, --set KEY=VALUE corrects all of them. "
            "For a key that changes nothing, give --ignore-key KEY."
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
            how = "" if found.token_id is None else f", from id {found.token_id:,} on"
            cause = f"has another vocabulary than {found.ours}{how}, so the embeddings' rows are not the same tokens"
            advice = f"Average models that share a tokenizer. If those rows are unused, give --ignore-key {_TOKENIZER}"
            raise ConfigError(found.theirs, cause, advice)
        known = known or files


def _mean(model: Model, models: list[Model], weights: tuple[float, ...]) -> Model:
    """The mean of the `models`, under the names and in the dtypes of the one that is `model`."""
    others = [each for each in models if each is not model]
    tables = [model.tensors if each is model else _counterparts(model, each) for each in models]
    tensors, checks = dict(model.tensors), [check for each in (model, *others) for check in each.checks]
    for name, recipe in model.tensors.items():
        if any(name not in table for table in tables):  # a buffer that only some store
            continue
        if recipe.dtype.floating:
            terms = [(table[name], weight) for table, weight in zip(tables, weights, strict=True) if weight]
            op = Mean(*map(tuple, zip(*terms, strict=True)))
            mean = copy_of(recipe.parts[0].name if recipe.parts else name, Computed(recipe.shape, op, recipe.dtype))
            tensors[name] = replace(mean, name=name)
        elif not _is_a_counter(recipe):
            cause = f"differs from that of {model.source.where}, and tensors of {recipe.dtype.name} have no mean"
            advice = f"{_ONE_MODEL} If the model does not need this tensor, --drop it."
            checks += [
                Check("equal", table[name], recipe, cause, advice) for table in tables if table is not model.tensors
            ]
    return replace(
        model, tensors=tensors, checks=checks, files=[file for each in (model, *others) for file in each.files]
    )


def _is_a_counter(recipe: Recipe) -> bool:
    return recipe.dtype.is_integer and prod(recipe.shape) == 1


def _counterparts(model: Model, other: Model) -> dict[str, Recipe]:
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
            name: "it is tied here" if name in other.binding.ties else "" for name in sorted(absent - _spare(model))
        }
        faults |= marked(TensorStatus.MISSING, remarks)
    for name, recipe in found.items():
        own = model.tensors[name]
        if recipe.shape != own.shape:
            faults[name] = TensorStatus.WRONG_SHAPE, f"is {list(recipe.shape)} here, and {list(own.shape)} there"
        elif recipe.dtype != own.dtype and not (recipe.dtype.floating and own.dtype.floating):
            faults[name] = TensorStatus.WRONG_SHAPE, f"is {recipe.dtype.name} here, and {own.dtype.name} there"
    cause = f"cannot be averaged with {model.source.where}, since their tensors differ:"
    Report(faults).require_clean(other.source.where, cause, _ONE_MODEL)
    return found


def _spare(model: Model) -> set[str]:
    """Its stored tensors that are no weights of its class."""
    return {*model.binding.buffers, *model.binding.ignored}


def _described(sources: list[OpenedSource], weights: tuple[float, ...]) -> str:
    names = [str(each.named) if each.step is None else f"step {each.step}" for each in sources]
    if len(set(weights)) > 1:
        names = [f"{name} ({weight / sum(weights):.3g})" for name, weight in zip(names, weights, strict=True)]
    return f"the mean of {', '.join(names[:-1])} and {names[-1]}"

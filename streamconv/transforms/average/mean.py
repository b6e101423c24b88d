"""The mean of models that differ only in their weights' values."""

from math import prod

from msgspec.structs import replace

from streamconv.core.notes import Note, without_kind
from streamconv.core.ops.mean import Mean
from streamconv.core.tensors import Check, Computed, Recipe, copy_of
from streamconv.errors import UsageError
from streamconv.layout.config.questions import require_answered
from streamconv.layout.ties import tie
from streamconv.model.libraries import Loader
from streamconv.model.model import Model
from streamconv.model.open_source import OpenedSource
from streamconv.model.resolve import Purpose
from streamconv.model.source import asked_to_drop
from streamconv.transforms.average.agreement import ONE_MODEL, counterparts, require_one_model
from streamconv.transforms.context import TransformContext
from streamconv.transforms.pipeline import Pipeline
from streamconv.transforms.trim_vocabulary import trim_vocabulary

_OF_ADAPTERS = Note(
    "adapter", "lora_A and lora_B are averaged separately, which is not the same as averaging the merged models."
)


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
    require_one_model(model, others, opened, context.options)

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
        advice = "Add --average SRC or --average-last N."
        raise UsageError("--weights", "there is only one model, so there is nothing to average", advice)
    if given is not None and len(given) != count:
        advice = "List the weights in this order: SRC (or its steps, oldest first), and then each --average."
        raise UsageError("--weights", f"{len(given)} weights were given for {count} models", advice)
    return given or (1,) * count


def _read(opened: OpenedSource, first: Model, context: TransformContext) -> Model:
    """Another source's model. If it has no config of its own, it takes that of the `first`."""
    assert opened.options is not None
    names = [*opened.whole.tensors, *opened.whole.unreadable]
    drop = tuple(pattern for pattern in opened.options.drop if asked_to_drop(names, [pattern], ""))
    transforms = {"text_only": True} if first.source.towers else {}  # the first has lost them already
    context = replace(context, opened=opened, options=replace(opened.options, drop=drop, for_transforms=transforms))
    opened.require_no_unmerged_adapter(context.options)
    model = Pipeline(context).model(Purpose.WRITE)
    if model.is_plain and (config := first.class_config):
        model = Pipeline(replace(context, options=replace(context.options, config_values=config))).model(Purpose.WRITE)
        advice = f"This checkpoint has no config, so it was read with the config of {first.source.where}. {ONE_MODEL}"
        model = replace(model, checks=[replace(check, advice=advice) for check in model.checks])
    if model.is_mapped and model.layout:
        require_answered(model.layout, model.config, model.unread)
    return model


def _mean(model: Model, models: list[Model], weights: tuple[float, ...]) -> Model:
    """The mean of the `models`, under the names and in the dtypes of the one that is `model`."""
    others = [each for each in models if each is not model]
    tables = [model.tensors if each is model else counterparts(model, each) for each in models]
    tensors, checks = dict(model.tensors), [check for each in (model, *others) for check in each.checks]
    for other in (each for each in others if each.tensors.keys() != model.tensors.keys()):
        # A tied tensor that only the other stores is left out, so it must equal its original.
        copies = ((copy, first) for copy, first in other.binding.stored_ties.items() if copy not in model.tensors)
        checks += filter(
            None, (tie(other.tensors[copy], other.tensors[first], ONE_MODEL).check for copy, first in copies)
        )
    for name, recipe in model.tensors.items():
        if any(name not in table for table in tables):  # a buffer that only some store
            continue
        if recipe.dtype.floating:
            terms = [(table[name], weight) for table, weight in zip(tables, weights, strict=True) if weight]
            op = Mean(*map(tuple, zip(*terms, strict=True)))
            mean = copy_of(recipe.parts[0].name if recipe.parts else name, Computed(recipe.shape, op, recipe.dtype))
            tensors[name] = replace(mean, name=name)
        elif not _is_a_counter(recipe):
            cause = (
                f"differs from the same tensor in {model.source.where}, and {recipe.dtype.name} tensors cannot be "
                "averaged"
            )
            advice = f"{ONE_MODEL} If the model does not need this tensor, remove it with --drop."
            checks += [
                Check("equal", table[name], recipe, cause, advice) for table in tables if table is not model.tensors
            ]
    return replace(
        model, tensors=tensors, checks=checks, files=[file for each in (model, *others) for file in each.files]
    )


def _is_a_counter(recipe: Recipe) -> bool:
    return recipe.dtype.is_integer and prod(recipe.shape) == 1


def _described(sources: list[OpenedSource], weights: tuple[float, ...]) -> str:
    names = [str(each.named) if each.step is None else f"step {each.step}" for each in sources]
    if len(set(weights)) > 1:
        names = [f"{name} ({weight / sum(weights):.3g})" for name, weight in zip(names, weights, strict=True)]
    return f"the mean of {', '.join(names[:-1])} and {names[-1]}"

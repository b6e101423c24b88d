"""Resolve the tensors and the config that a transform has made, so that they are validated as a source's would be."""

from collections.abc import Mapping

from msgspec.structs import replace

from streamconv.core.checkpoint import ConfigSource
from streamconv.core.notes import without_kind
from streamconv.core.report import Report, TensorStatus, marked
from streamconv.core.reshape import as_tensor, inlined
from streamconv.core.tensors import Recipe
from streamconv.errors import MismatchError, ReadOptionError
from streamconv.hf.config import HfConfig
from streamconv.memory import costs, guard
from streamconv.model.detect_layout import detect_layout
from streamconv.model.model import Model
from streamconv.model.resolve import Purpose, resolve


def resolve_again(
    model: Model, tensors: Mapping[str, Recipe], config: HfConfig, purpose: Purpose, to: str, option: str
) -> Model:
    """The model of the tensors and the config that an `option` has made, with all that is known of its source."""
    old = model.source
    guard.require_for_document(old.where, costs.RESOLVING_A_TENSOR * 2 * len(tensors))  # both models' tables are held
    stated = ConfigSource(old.class_origin, config)
    configs = replace(
        old.configs, json=stated, class_config=stated, model_type=config.model_type, given=None, saved=[], manifest=None
    )
    source = replace(
        old,
        checkpoint=replace(old.checkpoint, checks=[]),
        configs=configs,
        hf_config=config,
        overrides={},
        tensors={name: as_tensor(recipe) for name, recipe in tensors.items()},
        report=Report(),
    )
    try:
        new = resolve(source, purpose, detect_layout, to)
    except MismatchError as error:
        cause = (
            f"with {option}, the tensors would not match the {config.model_class or 'model'} that transformers builds:"
        )
        raise ReadOptionError(old.where, cause, f"Change or remove {option}.", error.details) from None
    origins = {
        key: each for key, each in model.config.entries.items() if key in new.config and new.config[key] == each.value
    }
    return replace(
        new,
        source=replace(new.source, checkpoint=old.checkpoint, configs=replace(configs, given=old.configs.given)),
        tensors={name: inlined(recipe, tensors) for name, recipe in new.tensors.items()},
        config=new.config.with_values(origins),
        library=new.library and model.library,
        components=model.components,
        files=model.files,
        report=model.report,
        checks=model.checks + new.checks,
        notes=list(dict.fromkeys(without_kind(model.notes, "class", "output") + new.notes)),
        changes=model.changes,
        merge=model.merge,
        dtype=model.dtype,
    )


def without_tensors(model: Model, kept: Mapping[str, Recipe], why: str) -> Model:
    """The model with a report that calls dropped each source tensor that no `kept` one is made of."""
    used = {part.name for recipe in kept.values() for part in recipe.parts}
    gone = {part.name: why for recipe in model.tensors.values() for part in recipe.parts if part.name not in used}
    checks = [check for check in model.checks if check.tensor.name not in gone]
    return replace(model, report=model.report.then(Report(marked(TensorStatus.DROPPED, gone))), checks=checks)

"""The model that a source holds: read through its layout, or under its tensors' own names."""

from streamconv.architectures import ARCHITECTURES
from streamconv.architectures.base import Config
from streamconv.core.tensors import copy_of
from streamconv.errors import LayoutError, SourceError
from streamconv.mapping.matching import Match
from streamconv.mapping.model import Model
from streamconv.mapping.reading import Reading
from streamconv.mapping.rules import matching
from streamconv.model.source import NO_LAYOUT, Source

_MEND = "Give --drop PATTERN for extras, --config or --set for values, or --from none to keep the tensors' own names."


def through_layout(source: Source, found: Match | None) -> Model:
    source.refuse_if_quantized()
    if found is None:
        _require_readable(source)
        model_type = source.configs.model_type
        if model_type and model_type not in ARCHITECTURES:
            cause = f"is a {model_type} model, and layouts describe only {' and '.join(ARCHITECTURES)}"
            raise LayoutError(
                source.where, cause, "If it computes exactly as one of those, name its layout with --from."
            )
        advice = "Give --from a layout that names an architecture; docs/layouts.md shows how to write one."
        raise LayoutError(source.where, "its tensors' names fit no layout of GPT-2 or Llama", advice)
    model = _read(source, found)
    model.report.require_clean(source.where, f"does not fit the {model.layout} layout:", _MEND)
    return model


def under_own_names(source: Source, found: Match | None) -> Model:
    """A complete GPT-2 or Llama is checked too, and its tied head stored once."""
    _require_readable(source)
    report = source.report
    model = Model(NO_LAYOUT, None, {}, Config(source.where), report)
    gone = set[str]()
    if found and _claims_to_be_complete(source, found):
        model = _read(source, found)
        report.unexpected.clear()
        report.require_clean(source.where, f"is not the {found.layout.model.name} that its config describes:", _MEND)
        for name in source.tensors if source.is_safetensors else ():
            report.dropped.pop(name, None)  # resharding keeps even the masks
        gone = report.tied.keys() | report.dropped.keys()
    model.tensors = {name: copy_of(name, tensor) for name, tensor in source.tensors.items() if name not in gone}
    report.mapped = list(model.tensors)
    if not model.tensors:
        raise SourceError(source.where, "holds no tensors to write", "Name the weights' file, or drop less.")
    return model


def _claims_to_be_complete(source: Source, found: Match) -> bool:
    architecture, config = found.layout.model, source.hf_config or {}
    return (
        found.layout.is_hf
        and not source.quantized
        and not found.prefix
        and config.get("model_type") == architecture.name
        and config.get("architectures", [architecture.model_class]) == [architecture.model_class]
        and architecture.layer_count in config
    )


def _read(source: Source, found: Match) -> Model:
    layout, report = found.layout, source.report
    for name in list(report.unreadable):
        if matching(name.removeprefix(found.prefix), layout.drop):
            report.dropped[name] = report.unreadable.pop(name)
    # A config that is carried over may have keys, and so overrides, beyond the architecture's.
    others = (source.hf_config or {}).keys() - layout.model.fields if layout.is_hf else set()
    overrides = {key: value for key, value in source.options.set.items() if key.partition(".")[0] not in others}
    return Reading(found, source.tensors, report, source.where).run(source.configs.for_layout(layout), overrides)


def _require_readable(source: Source) -> None:
    advice = "Save them as plain tensors, or discard them with --drop PATTERN."
    source.report.require_clean(source.where, "has tensors that cannot be read rightly:", advice)

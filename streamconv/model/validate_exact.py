"""Validate Hugging Face's weights against an architecture's own table, which knows every name and shape."""

from msgspec.structs import replace

from streamconv.architectures.base import HEAD, Architecture, Count
from streamconv.core.checkpoint import ConfigSource
from streamconv.core.compact import Derived, without
from streamconv.core.config import TIED, Basis, Config
from streamconv.core.report import TensorStatus, marked
from streamconv.hf.config import HfConfig
from streamconv.layout import registry
from streamconv.layout.config.read import ConfigInputs
from streamconv.layout.matcher import Match, match
from streamconv.layout.read import Reading, read
from streamconv.model.model import Model


def validate_exact(
    model: Model, architecture: Architecture, found: Match | None, *, keep_buffers: bool, is_written: bool
) -> Model:
    """The model checked exactly, if it is the very class that the table describes.

    `found` is a match of the same names that has been made already. A model that is not written is returned as it
    was if the table finds fault with it.
    """
    own, source, config = model.tensors, model.source, model.hf_config or HfConfig()
    tensors = Derived(own, lambda name: own[name].parts[0].tensor)
    layout = registry.hf_layout(architecture)
    if found is None or found.layout is not layout or not found.rules.keys() <= own.keys():
        found = match(layout, tensors)
    if model.model_class not in (None, architecture.model_class) or not found.found or found.prefix:
        return model
    overrides = {key: config[key] for key in source.overrides if key in architecture.fields}
    statements = ConfigInputs([ConfigSource(source.class_origin, config)], [], overrides)
    reading = read(source.where, found, tensors, {}, statements, only_to_check=True)
    exact = _checked(model, found, reading, keep_buffers=keep_buffers)
    return exact if is_written or not exact.report.problems() else model


def _checked(model: Model, found: Match, reading: Reading, *, keep_buffers: bool) -> Model:
    """Every name and shape, against the config. What the catalogue allows in addition to the model stays."""
    architecture, hf_config = found.layout.architecture, model.hf_config or HfConfig()
    report, stored = reading.report, Derived(model.tensors, lambda name: model.tensors[name].parts[0].name)
    buffers = {} if keep_buffers else report.dropped
    statuses = marked(TensorStatus.DROPPED, buffers) | marked(TensorStatus.MISSING, report.missing)
    statuses |= marked(TensorStatus.WRONG_SHAPE, report.wrong_shape) | marked(
        TensorStatus.UNREADABLE, report.unreadable
    )
    statuses |= marked(
        TensorStatus.UNEXPECTED, {name: why for name, why in report.unexpected.items() if name in found.found}
    )
    by_stored_name = marked(TensorStatus.DROPPED, model.report.dropped) | marked(TensorStatus.MAPPED, stored.values())
    if report.conflicts and not report.missing:  # the table goes by the tensors' count of layers, and loading does not
        by_stored_name |= marked(TensorStatus.MISSING, model.report.missing)
    by_stored_name |= {stored.get(name, name): status for name, status in statuses.items()}
    # Loaders reject "48" and 48.0 where they expect 48. MLX takes an absent tie for true, and transformers for false.
    config = reading.config
    loose = (key for key in architecture.fields if isinstance(hf_config.get(key), str | float) and key in config)
    retyped = {key: config[key] for key in loose if not isinstance(config[key], str)}
    sizes = _unlike_their_defaults(hf_config, architecture, config)
    return replace(
        model,
        tensors=without(model.tensors, buffers),
        hf_config=hf_config.with_plain_numbers() | retyped | sizes | {TIED: config.get(TIED)},
        config=config.with_defaults(model.config.entries),
        report=replace(report, statuses=by_stored_name),
        ties={HEAD: found.spelled(architecture.embedding)} if config.get(TIED) else {},
        model_class=architecture.model_class,
        unchecked=None,
        layout=found.layout,
    )


def _unlike_their_defaults(hf_config: HfConfig, architecture: Architecture, config: Config) -> dict[str, int]:
    """The sizes that the config omits and the tensors show, where transformers would take others."""
    stated = architecture.with_own_keys(hf_config)
    sizes = [key for key, field in architecture.fields.items() if field.type is Count and stated.get(key) is None]
    shown = {key: config[key] for key in sizes if config.basis(key) is Basis.DERIVED}
    # These follow from the model's width, unless it has another.
    width = config.get(architecture.weights[architecture.embedding].terms[1][1]) or 0
    usual = {"n_inner": 4 * width, "head_dim": width // (config.get(architecture.head_count) or 1)}
    return {key: size for key, size in shown.items() if size != (hf_config.default(key) or usual.get(key))}

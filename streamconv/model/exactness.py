"""Hold weights against an architecture's own table, which knows every name and shape."""

from typing import Any

from msgspec.structs import replace

from streamconv.architectures.tables import HEAD, Architecture, Count
from streamconv.core.checkpoint import ConfigSource
from streamconv.core.compact import Derived, without
from streamconv.core.config import TIED, Basis, Config
from streamconv.core.names import LAYER
from streamconv.core.notes import Note, without_kind
from streamconv.core.report import Fate, fated
from streamconv.hf import catalogue
from streamconv.mapping import finding
from streamconv.mapping.matching import Match, match
from streamconv.mapping.reading import Reading, read
from streamconv.mapping.values import Statements
from streamconv.model.experts import fused_names, one_by_one
from streamconv.model.held import Holding
from streamconv.model.libraries import Library
from streamconv.model.mending import with_plain_numbers
from streamconv.model.source import Source

_UNFUSED = "Its fused experts are written one by one, as both transformers 4 and 5 read them."


def is_plainly_of(architecture: Architecture, held: Holding, source: Source) -> bool:
    """Whether the architecture's table can speak of these weights, whatever their head."""
    document = held.document or {}
    return (
        "auto_map" not in document
        and architecture.counts[LAYER] in document
        and not source.quantized
        and not held.report.unexpected
        and not held.advice
    )


def by_its_table(
    source: Source, held: Holding, architecture: Architecture, library: Library | None, *, by_catalogue: bool
) -> Holding:
    """Checked exactly, if it is the very class that the table describes; and with its experts one by one."""
    own = held.tensors
    tensors = Derived(own, lambda name: own[name].parts[0].tensor)
    layout = finding.hf_layout(architecture)
    found = match(layout, tensors)
    is_whole = held.model_class in (None, architecture.model_class) and bool(found.found) and not found.prefix
    if architecture.in_memory and not found.found:  # a base model's names lack the prefix
        found = match(replace(layout, optional_prefix="model."), tensors)
    unfuses = by_catalogue and not source.keeps_names and bool(fused_names(found))
    if not is_whole and not unfuses:
        return held
    document = held.document or {}
    overrides = {key: document[key] for key in source.options.set if key in architecture.fields}
    statements = Statements([ConfigSource(source.class_origin, document)], [], overrides)
    reading = read(source.where, found, tensors, {}, statements, only_to_check=not unfuses)
    if is_whole:
        exact = _exactly(held, found, reading, keep_buffers=library is not None and not library.pickled)
        if by_catalogue or not exact.report.problems():
            held = exact
    if unfuses and (apart := one_by_one(held.tensors, found, reading)):
        notes = without_kind(held.notes, "fused")
        held = replace(held, tensors=apart, notes=[*notes, Note("names", _UNFUSED)])
    return held


def _exactly(held: Holding, found: Match, reading: Reading, *, keep_buffers: bool) -> Holding:
    """Every name and shape, against the config. What the catalogue lets through beside the model stays."""
    layout, architecture, document = found.layout, found.layout.architecture, held.document or {}
    report, stored = reading.report, Derived(held.tensors, lambda name: held.tensors[name].parts[0].name)
    buffers = {} if keep_buffers else report.dropped
    fates = fated(Fate.DROPPED, buffers) | fated(Fate.MISSING, report.missing)
    fates |= fated(Fate.WRONG_SHAPE, report.wrong_shape) | fated(Fate.UNREADABLE, report.unreadable)
    fates |= fated(Fate.UNEXPECTED, {name: why for name, why in report.unexpected.items() if name in found.found})
    by_stored_name = fated(Fate.DROPPED, held.report.dropped) | fated(Fate.MAPPED, stored.values())
    by_stored_name |= {stored.get(name, name): fate for name, fate in fates.items()}
    # Loaders reject "48" and 48.0 where they expect 48. MLX takes an absent tie for true, and transformers for false.
    config, fields = reading.config, architecture.fields
    loose = (key for key in fields if isinstance(document.get(key), str | float) and key in config)
    retyped = {key: config[key] for key in loose if not isinstance(config[key], str)}
    return replace(
        held,
        tensors=without(held.tensors, buffers),
        document=with_plain_numbers(document)
        | retyped
        | _unlike_their_defaults(document, architecture, config)
        | {TIED: config.get(TIED)},
        config=config.with_defaults(held.config.entries),
        report=replace(report, fates=by_stored_name),
        ties={HEAD: found.spelled(architecture.embedding)} if config.get(TIED) else {},
        model_class=architecture.model_class,
        unchecked=None,
        layout=layout,
    )


def _unlike_their_defaults(document: dict[str, Any], architecture: Architecture, config: Config) -> dict[str, int]:
    """The sizes that the config omits and the tensors show, where transformers would take others."""
    stated = architecture.with_own_keys(document)
    sizes = [key for key, field in architecture.fields.items() if field.type is Count and stated.get(key) is None]
    shown = {key: config[key] for key in sizes if config.basis(key) is Basis.DERIVED}
    # These follow from the model's width, unless it has another.
    width = config.get(architecture.weights[architecture.embedding].terms[1][1]) or 0
    usual = {"n_inner": 4 * width, "head_dim": width // (config.get(architecture.head_count) or 1)}
    return {key: size for key, size in shown.items() if size != (catalogue.default_of(document, key) or usual.get(key))}

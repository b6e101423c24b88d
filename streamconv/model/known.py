"""Read a source through its layout."""

from collections.abc import Collection
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from streamconv.architectures import ARCHITECTURES
from streamconv.architectures.rope import nested_configs, portable_rope, with_rope_settings
from streamconv.architectures.tables import Architecture
from streamconv.core.config import TIED, TOKEN_IDS, Basis, Config
from streamconv.core.file_names import WEIGHTS_KEY
from streamconv.core.files import File
from streamconv.core.names import LAYER
from streamconv.core.notes import Note
from streamconv.errors import ConfigError
from streamconv.hf import catalogue
from streamconv.mapping import finding
from streamconv.mapping.matching import Match
from streamconv.mapping.overrides import overridden
from streamconv.mapping.own_keys import with_hf_keys
from streamconv.mapping.reading import read
from streamconv.mapping.rules import Layout
from streamconv.mapping.unread import known_to_compute, require_all_read, ruling_out, unread_keys
from streamconv.mapping.values import Statements, has_trainers_config, keys_in, read_config
from streamconv.model.advice import for_mismatch
from streamconv.model.config_checks import layer_list_conflicts
from streamconv.model.kinds import KnownModel
from streamconv.model.source import Source

_IN_ANY_CONFIG = (TIED, *TOKEN_IDS, "architectures")  # --set may add these


def known_model(source: Source, found: Match) -> KnownModel:
    source.refuse_if_quantized()
    layout = found.layout
    statements, document, files = _statements(source, layout)
    ignored = source.options.ignore_key
    weights = {piece.name.text for rule in found.used_rules for piece in rule.pieces}
    unmet = ruling_out(layout, weights, statements, ignored)
    reading = read(source.where, found, source.tensors, source.unreadable, statements)
    report = source.report.then(reading.report)
    if report.problems():  # a setting that rules the class out explains them best
        set_anyway = unread_keys(source.where, layout, reading.config, statements, ignored) if layout.requires else []
        unsupported = [key for key in set_anyway if key.path in layout.unsupported]
        require_all_read(source.where, layout, unmet + unsupported + known_to_compute(statements.sources, ignored))
    advice = for_mismatch(report, layout.architecture.model_class, source.checkpoint)
    report.require_clean(source.where, f"does not fit the {layout.name} layout:", advice)
    _require_lists_fit(source, document or {}, layout.architecture, reading.config)
    notes = _doubts(source, layout) + _turned_off(reading.config, statements)
    for flag in _unstated(layout, statements):
        notes.append(
            Note("config", f"No config gives {flag}, so it is taken as false. If it was on, --set {flag}=true")
        )
    return KnownModel(
        source=source,
        tensors=reading.tensors,
        config=replace(reading.config, hints=reading.config.hints | _asked_flags(source, layout, statements)),
        report=report,
        checks=source.checks(report) + reading.checks,
        notes=notes,
        layout=layout,
        document=document,
        unread=unmet + unread_keys(source.where, layout, reading.config, statements, ignored),
        config_files=files,
    )


def _require_lists_fit(source: Source, document: dict[str, Any], architecture: Architecture, config: Config) -> None:
    """For the keys of its Hugging Face config that the architecture lacks, and that are written as they are."""
    count = architecture.counts[LAYER]
    others = {key: value for key, value in document.items() if key not in architecture.fields}
    for conflict in layer_list_conflicts(others | {count: config[count]}, source.document or {}, is_checked=True):
        raise ConfigError(source.class_origin, conflict.text, conflict.advice)


def _doubts(source: Source, layout: Layout) -> list[Note]:
    if not layout.is_hf or source.stated or source.configs.model_type:
        return []
    model_class = layout.architecture.model_class
    return [
        Note(
            "config",
            f"Assumed to be a {model_class}, by its names. No config says so, and other classes may share them.",
        )
    ]


def _turned_off(config: Config, statements: Statements) -> list[Note]:
    """What the layout would have asked for and a config has left off, as a base model's may have."""
    if any(source.binding for source in statements.sources):
        return []
    off = (key for key in config.hints if config.basis(key) in (Basis.READ, Basis.ASSUMED) and config[key] is None)
    return [Note("config", f"Check that {key} should be null: {config.hints[key]}.") for key in off]


def _unstated(layout: Layout, statements: Statements) -> list[str]:
    """The layout's flags that count as false because nothing gives them."""
    return sorted(layout.flags - {*keys_in(statements.sources), *statements.overrides})


def _asked_flags(source: Source, layout: Layout, statements: Statements) -> dict[str, str]:
    """The flags that decide interleaving, unless the trainer's own config, or one of ours, means false by silence."""
    if source.configs.manifest or has_trainers_config(layout, statements.sources):
        return {}
    deciding = {piece.interleave for rule in layout.all_rules for piece in rule.pieces}
    hint = "true if RoPE rotated adjacent pairs of features, and false if it rotated a head's two halves, as most do"
    return {flag: hint for flag in _unstated(layout, statements) if flag in deciding}


def states_head_count(source: Source, layout: Layout) -> bool:
    statements, _, _ = _statements(source, layout)
    return layout.architecture.head_count in read_config(source.where, layout, statements)


def with_overrides(
    document: dict[str, Any], overrides: dict[str, Any], architecture: Architecture | None
) -> dict[str, Any]:
    """A Hugging Face config after --set, for the files that we write, with RoPE as transformers 4 and 5 read alike."""
    document = portable_rope({key: value for key, value in document.items() if key != WEIGHTS_KEY})
    document = _with_omitted(document, overrides)
    known = [*document, *_IN_ANY_CONFIG]
    if "rope_theta" in document or "rope_parameters" in document:
        known += ["rope_scaling", "rope_theta"]
    if architecture is None:
        return with_rope_settings(document | overridden(document, overrides, known), overrides)
    overrides = {architecture.own_name(path): value for path, value in overrides.items()}
    changed = document | overridden(document, overrides, [*known, *architecture.fields])
    return with_rope_settings(architecture.after_set(architecture.with_own_keys(changed), overrides), overrides)


def _with_omitted(document: dict[str, Any], paths: Collection[str]) -> dict[str, Any]:
    """The config, with the default of each key that it omits and one of these paths names, so that --set finds it."""
    if not paths:
        return document
    defaults = {key: value for key, value in catalogue.omitted(document).items() if key in paths}
    for key, nested in nested_configs(document).items():
        inner = [path.removeprefix(f"{key}.") for path in paths if path.startswith(f"{key}.")]
        defaults[key] = _with_omitted(nested, inner)
    return document | defaults


def _lost_defaults(document: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    """What a relative's config.json means by its silence, and this architecture lacks: Mistral's window, for one."""
    named = ARCHITECTURES.get(str(document.get("model_type")), architecture)
    lost = {key: field for key, field in named.fields.items() if field.computes and key not in architecture.fields}
    return {key: field.transformers for key, field in lost.items() if field.transformers is not UNSET}


def _overrides(source: Source, layout: Layout) -> dict[str, Any]:
    """--set under Hugging Face's keys. It may have the source layout's own, or else the target's."""
    overrides = with_hf_keys(layout, source.options.set)
    targets = finding.load(source.options.to) if overrides and source.options.to != finding.HF else []
    if isinstance(targets, list) and (serving := finding.serving(targets, layout.architecture)):
        return with_hf_keys(serving[0], overrides, taken=layout.switches)
    return overrides


def _statements(source: Source, layout: Layout) -> tuple[Statements, dict[str, Any] | None, list[File]]:
    """What is said of its config; its Hugging Face config, if it has one; and the files that were read."""
    sources, files = source.configs.for_layout(layout)
    overrides, document, original = _overrides(source, layout), source.document, source.configs.class_config
    if document is not None and original is not None:
        # That config may have keys, and so overrides, beyond the architecture's.
        own = {*layout.architecture.fields, *layout.switches}
        others = {path: value for path, value in overrides.items() if path.partition(".")[0] not in own}
        overrides = {path: value for path, value in overrides.items() if path not in others}
        document = with_overrides(document, others, layout.architecture)
        if any(each is original for each in sources):
            values = _lost_defaults(document, layout.architecture) | document
            sources = [replace(each, values=values) if each is original else each for each in sources]
        elif document.get("model_type") == layout.architecture.name:
            # The layout's own config came first, and may not record a window or the context's length.
            sources = [*sources, replace(original, values=document)]
    return Statements(sources, source.configs.saved, overrides), document, files

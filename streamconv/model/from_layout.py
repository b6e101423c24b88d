"""Read a source through its layout."""

from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from streamconv.architectures import ARCHITECTURES
from streamconv.architectures.base import HEAD, Architecture
from streamconv.architectures.windows import LayerTypes
from streamconv.core.config import PLACEHOLDER, TIED, Basis, Config, MissingValuesError
from streamconv.core.files import File
from streamconv.core.layer_types import FULL, SLIDING, TYPES
from streamconv.core.names import LAYER
from streamconv.core.notes import Note
from streamconv.core.rope_spec import ROPE_TYPES
from streamconv.errors import ConfigError
from streamconv.hf.config import HfConfig
from streamconv.hf.config_checks import layer_list_conflicts
from streamconv.layout import registry
from streamconv.layout.config.overrides import with_hf_keys
from streamconv.layout.config.questions import require_all_read, require_answered
from streamconv.layout.config.read import (
    ConfigInputs,
    has_trainers_config,
    is_from_transformers,
    keys_in,
    read_config,
    sections_of,
)
from streamconv.layout.config.unread_keys import UnreadKey, known_to_compute, ruling_out, unread_keys
from streamconv.layout.matcher import Match
from streamconv.layout.read import read
from streamconv.layout.schema import GUESS, Layout
from streamconv.model.hints import for_mismatch
from streamconv.model.language_model import require_text_only
from streamconv.model.model import Model
from streamconv.model.source import Source
from streamconv.model.trainers import asked_of_trainer, check_trainers_code
from streamconv.support.text import counted, set_arguments

_SCALING = "rope_scaling"
_LOADABLE_ROPE_TYPES = (*ROPE_TYPES, "proportional")


def read_through_layout(source: Source, found: Match, to: str) -> Model:
    """The model under Hugging Face's names, or a refusal. --set may use the keys of the layout `to`."""
    source.refuse_if_quantized()
    require_text_only(source)
    layout = found.layout
    statements, hf_config, files = _statements(source, layout, to)
    weights = {piece.name.text for rule in found.used_rules for piece in rule.pieces}
    unmet = ruling_out(layout, weights, statements)
    hints = _asked_flags(source, layout, statements) | _asked_tie(found) | asked_of_trainer(layout, statements)
    windows = _asked_windows(layout, statements)
    is_given = bool(source.configs.given or source.configs.folder)

    def asking(config: Config) -> tuple[Config, list[UnreadKey]]:
        unread = unread_keys(source.where, layout, config, statements)
        if windows and config.basis(TYPES) in (None, Basis.ASSUMED):
            config = replace(config.without(TYPES), hints=config.hints | windows)
        return replace(config, hints=config.hints | hints, is_given=is_given), unmet + unread

    try:
        reading = read(source.where, found, source.tensors, source.unreadable, statements)
    except MissingValuesError as error:  # the tensors cannot be cut without it, so ask now, and for everything
        require_answered(layout, *asking(error.config))
        raise
    report = source.report.then(reading.report)
    config, unread = asking(reading.config)
    if problems := report.problems():  # a setting that rules the class out explains them best
        unsupported = [key for key in unread if layout.requires and key.path in layout.unsupported]
        marked = known_to_compute(statements)
        require_all_read(layout, config, unmet + unsupported + marked)
        lacks_only_its_head = len(problems) == 1 and TIED in hints and config.basis(TIED) is Basis.DERIVED
        if lacks_only_its_head and (unread or config.missing()):
            require_answered(layout, config.without(TIED), unread)
    advice = for_mismatch(report, layout.architecture.model_class, source.checkpoint)
    if source.stated and layout.name not in registry.builtin_names() and report.unexpected and not report.missing:
        unused = "Only if the model's outputs do not depend on them, list them under its `drop` instead."
        advice = f"Give these tensors rules in {layout.name}. {unused}"
    report.require_clean(source.where, f"the checkpoint does not match the {layout.name} layout:", advice)
    _require_lists_fit(source, hf_config or HfConfig(), layout.architecture, reading.config)
    _require_known_rope_type(layout, config)
    notes = (
        check_trainers_code(source, found, config, statements)
        + _doubts(source, layout)
        + ([] if source.configs.recorded else _turned_off(layout, reading.config, statements))
        + [note for each in statements.sources for note in each.notes]
    )
    for flag in _unstated(layout, statements):
        usual, other = ("true", "false") if layout.is_usually_on(flag) else ("false", "true")
        notes.append(
            Note(
                "config",
                f"No config sets {flag}, so it is assumed to be {usual}. If that is wrong, add --set {flag}={other}",
            )
        )
    architecture = layout.architecture
    return Model(
        source=source,
        tensors=reading.tensors,
        ties={} if HEAD in reading.tensors else {HEAD: architecture.embedding},
        config=config,
        report=report,
        checks=source.checks(report) + reading.checks,
        notes=notes,
        layout=layout,
        is_mapped=True,
        hf_config=hf_config,
        model_class=architecture.model_class,
        unread=unread,
        files=[*source.configs.files, *files],
    )


def _require_lists_fit(source: Source, hf_config: HfConfig, architecture: Architecture, config: Config) -> None:
    """For the keys of its Hugging Face config that the architecture lacks, and that are written as they are."""
    count = architecture.counts[LAYER]
    others = hf_config.without(*architecture.fields)
    for conflict in layer_list_conflicts(
        others | {count: config[count]}, source.hf_config or HfConfig(), is_checked=True
    ):
        raise ConfigError(source.class_origin, conflict.text, conflict.advice)


def _doubts(source: Source, layout: Layout) -> list[Note]:
    if count := layout.text.count(f"# {GUESS}"):
        comments = counted(count, "GUESS comment")
        return [
            Note("config", f"{layout.name} still has {comments}. A wrong guess gives a model that loads and is wrong.")
        ]
    if not layout.is_hf or source.stated or source.configs.model_type:
        return []
    model_class = layout.architecture.model_class
    return [
        Note(
            "config",
            f"No config names the model's class, so {model_class} is assumed from the tensor names. Other classes may "
            "use the same names.",
        )
    ]


def _turned_off(layout: Layout, config: Config, statements: ConfigInputs) -> list[Note]:
    """A note on each setting that the layout asks for and the config leaves null. It may be a base model's config."""
    if any(source.binding for source in statements.sources):
        return []
    off = (key for key in config.hints if config.basis(key) in (Basis.READ, Basis.ASSUMED) and config[key] is None)
    check = "Check what the training run used"
    return [Note("config", f"The config leaves {key} null. {check}: {config.hints[key]}.") for key in off]


def _unstated(layout: Layout, statements: ConfigInputs) -> list[str]:
    """The layout's flags that have their usual value because nothing gives them."""
    return sorted(layout.flags - {*keys_in(statements.sources), *statements.overrides})


def _asked_flags(source: Source, layout: Layout, statements: ConfigInputs) -> dict[str, str]:
    """The flags that nothing gives, unless the trainer's own config, or one of ours, implies their usual values."""
    if source.configs.manifest or has_trainers_config(layout, statements.sources):
        return {}
    interleaving = {piece.interleave for rule in layout.all_rules for piece in rule.pieces}
    on_rope = (
        "true if RoPE rotates adjacent pairs of features, or false if it rotates the two halves of each head (the "
        "usual way)"
    )
    on_norms = (
        "true if the norms multiply by 1 + weight, as in Gemma and Qwen3-Next, and false if by weight, as in Llama"
    )
    return {flag: on_rope if flag in interleaving else on_norms for flag in _unstated(layout, statements)}


def _asked_windows(layout: Layout, statements: ConfigInputs) -> dict[str, str]:
    """Which layers have a sliding window, if the class has a pattern that the layout's code need not share."""
    field = layout.architecture.fields.get(TYPES)
    if layout.is_hf or TYPES in layout.keys or field is None or field.type is not LayerTypes:
        return {}
    if is_from_transformers(layout, list(sections_of(statements.sources))):
        return {}
    return {TYPES: f'a list with "{SLIDING}" or "{FULL}" for each layer'}


def _require_known_rope_type(layout: Layout, config: Config) -> None:
    """transformers cannot load any other type. A Hugging Face folder may have one for its own code, and keeps it."""
    kind = (config.get(_SCALING) or {}).get("rope_type", "default")
    if kind not in _LOADABLE_ROPE_TYPES and (not layout.is_hf or config.basis(_SCALING) is Basis.SET):
        cause = f"{config.describe(_SCALING)} has a rope_type that transformers does not know"
        advice = f"Give one of {', '.join(_LOADABLE_ROPE_TYPES)} as --set {_SCALING}.rope_type=VALUE"
        raise ConfigError(config.where, cause, advice, arguments=set_arguments({f"{_SCALING}.rope_type": PLACEHOLDER}))


def _asked_tie(found: Match) -> dict[str, str]:
    """The tie, if the layout always stores a head and this checkpoint has none."""
    heads = [rule for rule in found.layout.rules if rule.gives(HEAD)]
    if all(rule.optional for rule in heads) or any(rule in found.used_rules for rule in heads):
        return {}
    name = found.spelled(heads[0].stored.text)
    return {
        TIED: (
            f"true if the output head is tied to the embedding. Otherwise the checkpoint is incomplete: {name} is "
            "missing"
        )
    }


def states_head_count(source: Source, layout: Layout, to: str) -> bool:
    """Whether any config gives the number of heads, without which no config can be built."""
    statements, _, _ = _statements(source, layout, to)
    return layout.architecture.head_count in read_config(source.where, layout, statements)


def _lost_defaults(hf_config: HfConfig, architecture: Architecture) -> dict[str, Any]:
    """What a relative's config.json means by its silence, and this architecture lacks: Mistral's window, for one."""
    named = ARCHITECTURES.get(hf_config.model_type or "", architecture)
    lost = {key: field for key, field in named.fields.items() if field.computes and key not in architecture.fields}
    return {key: field.transformers for key, field in lost.items() if field.transformers is not UNSET}


def _overrides(source: Source, layout: Layout, to: str) -> dict[str, Any]:
    """--set under Hugging Face's keys. It may have the source layout's own, or else the target's."""
    overrides = with_hf_keys(layout, source.overrides)
    targets = registry.load(to) if overrides and to != registry.HF else []
    if isinstance(targets, list) and (serving := registry.serving(targets, layout.architecture)):
        return with_hf_keys(serving[0], overrides, taken=layout.switches)
    return overrides


def _statements(source: Source, layout: Layout, to: str) -> tuple[ConfigInputs, HfConfig | None, list[File]]:
    """What is said of its config; its Hugging Face config, if it has one; and the files that were read."""
    sources, files = source.configs.for_layout(layout)
    overrides, hf_config, original = _overrides(source, layout, to), source.hf_config, source.configs.class_config
    if hf_config is not None and original is not None:
        # That config may have keys, and so overrides, beyond the architecture's.
        own = {*layout.architecture.fields, *layout.switches}
        others = {path: value for path, value in overrides.items() if path.partition(".")[0] not in own}
        overrides = {path: value for path, value in overrides.items() if path not in others}
        hf_config = hf_config.with_overrides(others, layout.architecture)
        if any(each is original for each in sources):
            values = _lost_defaults(hf_config, layout.architecture) | hf_config
            sources = [replace(each, values=values) if each is original else each for each in sources]
        elif hf_config.model_type == layout.architecture.name:
            # The layout's own config came first, and may not record a window or the context's length.
            sources = [*sources, replace(original, values=hf_config)]
    return ConfigInputs(sources, source.configs.saved, overrides, source.ignored_keys), hf_config, files

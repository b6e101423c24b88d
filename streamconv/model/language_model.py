"""The language model of a trainer's checkpoint: its tensors without any towers, and its part of a release's config.

A release's config may describe more than a layout does. It may nest the language model's beside a vision tower's, name
code of its own, or have a model type of its own.
"""

import re

from msgspec import UNSET
from msgspec.structs import replace

from streamconv.architectures import ARCHITECTURES
from streamconv.architectures.base import Architecture
from streamconv.core.checkpoint import ConfigSource
from streamconv.core.config import TIED, TOKEN_IDS, as_ids
from streamconv.core.notes import Note
from streamconv.core.report import Report, TensorStatus, marked
from streamconv.errors import LayoutError
from streamconv.hf import catalogue
from streamconv.hf.config import DTYPE_KEYS, TEXT_CONFIG, HfConfig
from streamconv.hf.custom_code import named_model_classes
from streamconv.hf.derived_keys import as_loaded, given_to_text
from streamconv.model.libraries import library_of
from streamconv.model.source import Source
from streamconv.model.trainers import is_megatrons, is_torchtitans

TEXT_ONLY = "--text-only"
# The modules that turn images or sound into the language model's inputs, as trainers and releases name them.
_TOWER = re.compile(
    r"(?:^|\.)(visual|(?:vision|audio|sound)_(?:model|tower|encoder|projection|language_adapter)|embed_(?:vision|audio)"
    r"|(?:multi_modal|mm|pre_mm)_projector(?:_norm)?|patch_merger)\."
)
_KEYS_OF_TOWERS = ("*vision*", "*visual*", "*audio*", "*projector*")
_BY_TYPE = {name: each for each in ARCHITECTURES.values() for name in (each.name, *each.other_types)}


def architecture_of(config: HfConfig | None) -> Architecture | None:
    """The architecture that a config names by its model type, if it is a known one."""
    return _BY_TYPE.get(config.model_type or "") if config else None


def with_known_class(source: Source) -> Source:
    """The source with a config that names transformers' class, where its release's names the same one otherwise.

    Kimi K2 has a model type of its own. It and DeepSeek-V3 came with their class's code, before transformers had it.
    """
    config = source.hf_config or HfConfig()
    architecture = architecture_of(config)
    if architecture is None:
        return source
    known = config | {"model_type": architecture.name}
    if architecture.has_irregular_releases and architecture.model_class in named_model_classes(config.get("auto_map")):
        note = Note("class", f"The code that its config names is taken to be transformers' {architecture.model_class}.")
        return _with_config(source, known.without("auto_map"), note)
    return source if known == config else _with_config(source, known)


def language_model_of(source: Source) -> Source:
    """The source as a trainer's layout would read it. It is the very same if there is nothing to take away."""
    return _with_text_config(_without_towers(source))


def is_named_by_its_code(source: Source) -> bool:
    """Whether the code that its config names is what named its tensors. A trainer's checkpoint has the trainer's."""
    config, checkpoint = source.hf_config, source.checkpoint
    if not (config and config.has_custom_code):
        return False
    if library_of(source) or not catalogue.has_model_type(config.model_type or ""):
        return True
    return not (is_megatrons(checkpoint) or is_torchtitans(checkpoint))


def require_text_only(source: Source) -> None:
    """Refuse to leave out a source's towers, unless that was asked for."""
    if source.towers and not source.text_only:
        cause = f"has a vision or audio tower ({', '.join(source.towers)}), and layouts describe only language models"
        advice = f"Give {TEXT_ONLY} for the language model alone. --from none writes everything as plain tensors."
        raise LayoutError(source.where, cause, advice, arguments=[TEXT_ONLY])


def _without_towers(source: Source) -> Source:
    """A tower that the user's own layout drops is left to that layout."""
    dropping = [pattern for layout in source.stated for pattern in layout.drop]
    names = (*source.tensors, *source.unreadable)
    found = {name: tower[1] for name in names if (tower := _TOWER.search(name))}
    found = {name: module for name, module in found.items() if not any(each.covers(name) for each in dropping)}
    if not found:
        return source
    return replace(
        source,
        tensors={name: tensor for name, tensor in source.tensors.items() if name not in found},
        unreadable={name: why for name, why in source.unreadable.items() if name not in found},
        report=source.report.then(Report(marked(TensorStatus.DROPPED, dict.fromkeys(found, TEXT_ONLY)))),
        ignored_keys=(*source.ignored_keys, *_KEYS_OF_TOWERS),
        towers=tuple(dict.fromkeys(found.values())),
    )


def _with_text_config(source: Source) -> Source:
    config = source.hf_config or HfConfig()
    text = nested_text_config(config)
    architecture = architecture_of(text)
    if text is None or architecture is None:
        return source
    tie = {TIED: config[TIED]} if TIED in config else {}
    own = _left_out(text, architecture) | flat_text_config(config, text, architecture.model_class) | tie
    overrides = {path.removeprefix(f"{TEXT_CONFIG}."): value for path, value in source.overrides.items()}
    note = Note("config", f"Of {source.class_origin}, only the language model's part is used.")
    return replace(_with_config(source, own, note), overrides=overrides)


def _left_out(text: HfConfig, architecture: Architecture) -> HfConfig:
    """transformers saves a nested config without the values that are its class's defaults."""
    stated, omitted = architecture.normalised(text), text.omitted
    defaults = {key: omitted.get(key, field.transformers) for key, field in architecture.fields.items()}
    return HfConfig({key: value for key, value in defaults.items() if key not in stated and value not in (UNSET, None)})


def _with_config(source: Source, config: HfConfig, *notes: Note) -> Source:
    configs, old = source.configs, source.configs.class_config
    assert old is not None
    new = replace(old, values=config)

    def swapped(each: ConfigSource | None) -> ConfigSource | None:
        return new if each is old else each

    configs = replace(
        configs,
        given=swapped(configs.given),
        json=swapped(configs.json),
        saved=[new if each is old else each for each in configs.saved],
        class_config=new,
        model_type=config.model_type,
        notes=[*configs.notes, *notes],
    )
    return replace(source, configs=configs, hf_config=config)


def nested_text_config(config: HfConfig) -> HfConfig | None:
    """The config of a multimodal model's language model as transformers loads it, and so with its model type."""
    text = as_loaded(config.without("auto_map")).text
    architecture = architecture_of(text)
    return text | {"model_type": architecture.name} if text and architecture else text


def flat_text_config(config: HfConfig, text: HfConfig, text_class: str) -> HfConfig:
    """That config for its class alone, with what only the config around it states."""
    own = (config.text or HfConfig()).without("auto_map", "_name_or_path", *DTYPE_KEYS)
    rows = text.get("vocab_size") or text.default("vocab_size")  # a multimodal class's default id may lie beyond them
    ids = {key: config[key] for key in TOKEN_IDS if _are_tokens(config.get(key), rows)}
    shared = {key: config[key] for key in (*DTYPE_KEYS, "transformers_version") if key in config}
    identity = HfConfig(architectures=[text_class], model_type=text.model_type)
    return identity | own | identity | given_to_text(config) | ids | shared


def _are_tokens(ids: object, rows: object) -> bool:
    return ids is not None and isinstance(rows, int) and all(number in range(rows) for number in as_ids(ids))

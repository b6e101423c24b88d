"""The language model of a trainer's checkpoint: its tensors without any towers, and its part of a release's config.

A release's config may describe more than a layout does. It may nest the language model's beside a vision tower's, name
code of its own, or have a model type of its own.
"""

import re

from msgspec.structs import replace

from streamconv.architectures import ARCHITECTURES
from streamconv.core.checkpoint import ConfigSource
from streamconv.core.config import TIED, TOKEN_IDS, as_ids
from streamconv.core.report import Report, TensorStatus, marked
from streamconv.errors import LayoutError
from streamconv.hf import catalogue
from streamconv.hf.config import DTYPE_KEYS, TEXT_CONFIG, HfConfig
from streamconv.hf.derived_keys import as_loaded, given_to_text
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


def with_known_type(source: Source) -> Source:
    """The source with its architecture's model type, if its config has another that means the same, as Kimi K2's."""
    config = source.hf_config or HfConfig()
    architecture = _BY_TYPE.get(config.model_type or "")
    if architecture is None or architecture.name == config.model_type:
        return source
    return _with_config(source, config | {"model_type": architecture.name})


def language_model_of(source: Source) -> Source:
    """The source as a trainer's layout would read it. It is the very same if there is nothing to take away."""
    return _without_own_code(with_known_type(_with_text_config(_without_towers(source))))


def require_text_only(source: Source) -> None:
    """Refuse to leave out a source's towers, unless that was asked for."""
    if source.towers and not source.text_only:
        cause = f"has a tower for images or sound ({', '.join(source.towers)}), and only a language model can be mapped"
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
    config = source.hf_config
    text = nested_text_config(config) if config else None
    architecture = _BY_TYPE.get(text.model_type or "") if text else None
    if config is None or text is None or architecture is None:
        return source
    # transformers saves a nested config without the values that are its class's defaults.
    omitted = {key: value for key, value in text.omitted.items() if key in architecture.fields and value is not None}
    tie = {TIED: config[TIED]} if TIED in config else {}
    own = HfConfig(omitted) | flat_text_config(config, text, architecture.model_class) | tie
    overrides = {path.removeprefix(f"{TEXT_CONFIG}."): value for path, value in source.overrides.items()}
    return replace(_with_config(source, own), overrides=overrides)


def _without_own_code(source: Source) -> Source:
    """Megatron and torchtitan compute with their own code, so a known class's `auto_map` is only its release's."""
    config, checkpoint = source.hf_config, source.checkpoint
    if not (config and config.has_custom_code and catalogue.has_model_type(config.model_type or "")):
        return source
    is_a_trainers = is_megatrons(checkpoint) or is_torchtitans(checkpoint)
    return _with_config(source, config.without("auto_map")) if is_a_trainers else source


def _with_config(source: Source, config: HfConfig) -> Source:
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
    )
    return replace(source, configs=configs, hf_config=config)


def nested_text_config(config: HfConfig) -> HfConfig | None:
    """The config of a multimodal model's language model as transformers loads it, and so with its model type."""
    return as_loaded(config.without("auto_map")).text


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

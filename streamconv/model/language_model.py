"""The language model of a trainer's checkpoint: its tensors without any towers, and its part of a release's config.

A release's config may describe more than a layout does. It may nest the language model's beside a vision tower's, name
code of its own, or have a model type of its own.
"""

import re

from msgspec.structs import replace

from streamconv.core.checkpoint import ConfigSource
from streamconv.core.config import TIED
from streamconv.core.notes import Note
from streamconv.core.report import Report, TensorStatus, marked
from streamconv.errors import LayoutError
from streamconv.hf import catalogue
from streamconv.hf.config import TEXT_CONFIG, HfConfig
from streamconv.model.libraries import library_of
from streamconv.model.source import Source
from streamconv.model.torchtitan import is_torchtitans
from streamconv.model.trainers import is_megatrons

TEXT_ONLY = "--text-only"
# The modules that turn images or sound into the language model's inputs, as trainers and releases name them.
_TOWER = re.compile(
    r"(?:^|\.)(visual|(?:vision|audio|sound)_(?:model|tower|encoder|projection|language_adapter)|embed_(?:vision|audio)"
    r"|(?:multi_modal|mm|pre_mm)_projector(?:_norm)?|patch_merger)\."
)
_KEYS_OF_TOWERS = ("*vision*", "*visual*", "*audio*", "*projector*")


def with_known_class(source: Source) -> Source:
    """The source with a config that names transformers' class, where its release's names the same one otherwise."""
    config = source.hf_config or HfConfig()
    known = config.as_known_class()
    if config.architecture and config.has_custom_code and not known.has_custom_code:
        text = (
            "The config names custom code, which is assumed to be equivalent to transformers' "
            f"{config.architecture.model_class}."
        )
        return _with_config(source, known, Note("class", text))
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
        cause = (
            f"the model has a vision or audio tower ({', '.join(source.towers)}), and layouts support only language "
            "models"
        )
        advice = (
            f"Add {TEXT_ONLY} to convert only the language model, or --from none to write all tensors under their "
            "current names."
        )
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


def text_config_of(config: HfConfig | None) -> HfConfig | None:
    """A multimodal config's language model as a config of its own, if it is of a known architecture."""
    if config is None or config.text is None:
        return None
    from streamconv.hf.text_config import flat_text_config, left_out, nested_text_config

    text = nested_text_config(config)
    if text is None or text.architecture is None:
        return None
    tie = {TIED: config[TIED]} if TIED in config else {}
    return left_out(text, text.architecture) | flat_text_config(config, text, text.architecture.model_class) | tie


def _with_text_config(source: Source) -> Source:
    own = text_config_of(source.hf_config)
    if own is None:
        return source
    overrides = {path.removeprefix(f"{TEXT_CONFIG}."): value for path, value in source.overrides.items()}
    note = Note("config", f"Only the language model's part of {source.class_origin} is used.")
    return replace(_with_config(source, own, note), overrides=overrides)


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

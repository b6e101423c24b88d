"""The configs that go with a checkpoint, and which of them names the class.

They are given by --config, pickled in the checkpoint, or in a folder: its own, and then the one that --config names.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from msgspec import UNSET, Struct
from msgspec.structs import replace

from streamconv.architectures.key_words import may_compute
from streamconv.core.checkpoint import PICKLED_CLASS, Checkpoint, ConfigSource
from streamconv.core.config import PLACEHOLDER
from streamconv.core.file_names import ADAPTER, CONFIG, MANIFEST, RELEASE, Role, library_weights, names_of
from streamconv.core.files import File, Place
from streamconv.core.notes import Note
from streamconv.errors import ConfigError
from streamconv.hf import catalogue
from streamconv.hf.config import HfConfig
from streamconv.hf.config_diff import differing, with_one_rope
from streamconv.layout import registry
from streamconv.layout.matcher import resembling
from streamconv.layout.schema import Layout
from streamconv.model.manifest import Manifest, parse_manifest
from streamconv.model.meta_releases import with_release_values
from streamconv.model.quantization import packed_names, without_quantization
from streamconv.options import Options
from streamconv.storage.documents import read_document
from streamconv.storage.locations import config_place
from streamconv.support.text import listed, set_arguments

_DEEPEST = 4
_BASE_KEY = re.compile(r"(^|_)model(_(name|id|path|name_or_path))?$")
_HUB_ID = re.compile(r"[\w.-]+/([a-z]+[0-9]?)([.-][\w.-]*)?")


def with_model_types(sources: Sequence[ConfigSource]) -> list[ConfigSource]:
    """Each source with a `model_type` for every pickled class, and after it the transformers configs nested in it."""
    found = []
    for source in sources:
        source = replace(source, values=_as_saved(source.values))
        found += [source, *_nested(source, _DEEPEST)]
    return found


def is_transformers_config(values: dict[str, Any]) -> bool:
    """A trainer's own arguments may have a `model_type` too, but they are no config.json."""
    return isinstance(values.get("model_type"), str) and not values.keys().isdisjoint(
        ("architectures", "transformers_version")
    )


def own_class(values: dict[str, Any]) -> str | None:
    """What to call a saved config whose class is not one of transformers', or is lost. None for any other."""
    if PICKLED_CLASS in values:
        return str(values[PICKLED_CLASS])
    # `vars(config)` has these, but no model_type, which is the class's.
    is_bare_state = "model_type" not in values and {"_name_or_path", "id2label"} <= values.keys()
    return "class-less transformers" if is_bare_state else None


def base_model_type(sources: Sequence[ConfigSource]) -> str | None:
    """The model type that a trainer's settings name by a hub id, as in `model_name: google/gemma-2b`."""
    for source in sources:
        for key, value in source.values.items():
            found = _HUB_ID.fullmatch(value.lower()) if isinstance(value, str) and _BASE_KEY.search(key) else None
            if found and catalogue.has_model_type(found[1]):
                return found[1]
    return None


def _as_saved(values: dict[str, Any]) -> dict[str, Any]:
    values = {key: _as_saved(value) if isinstance(value, dict) else value for key, value in values.items()}
    dotted = values.get(PICKLED_CLASS)
    if not isinstance(dotted, str) or not dotted.startswith("transformers."):
        return values
    model_type = catalogue.model_type_of(dotted.rpartition(".")[2])
    if model_type is None:
        return values
    # The rest, such as `_attn_implementation_internal`, is the state of a process and not of the model.
    public = {key: value for key, value in values.items() if not key.startswith("_")}
    return {"architectures": None} | public | {"model_type": model_type}


def _nested(source: ConfigSource, depth: int) -> Iterator[ConfigSource]:
    if not depth or is_transformers_config(source.values) or own_class(source.values):
        return
    for key, value in source.values.items():
        if isinstance(value, dict):
            inner = ConfigSource(f"{source.origin}, under {key}", value)
            if is_transformers_config(value) or own_class(value):
                yield inner
            yield from _nested(inner, depth - 1)


_TRAINERS_FILES = names_of(Role.TRAINERS_CONFIG)


class ConfigFiles(Struct, frozen=True, kw_only=True):
    """Every config that speaks of one checkpoint: given by the user, saved in it, or in its folder."""

    checkpoint: Checkpoint
    given: ConfigSource | None  # --config, if it is a file
    saved: list[ConfigSource]  # in the checkpoint
    json: ConfigSource | None  # config.json in its folder or in `folder`, unless a given file replaces that
    folder: Place | None  # which has the files that the source lacks: that of --config, or of a given config.json
    folders_config: HfConfig | None  # the config.json in it, if --config names the folder and so its tokenizer too
    manifest: Manifest | None
    recorded: ConfigSource | None  # the values in that, or else in the one in the folder of --config
    class_config: ConfigSource | None  # the one that names a Hugging Face class, and so can be a config.json
    model_type: str | None  # by any config, since names alone cannot tell Llama from the models that share them
    files: list[File]  # that were read
    notes: list[Note]

    def for_layout(self, layout: Layout) -> tuple[list[ConfigSource], list[File]]:
        """The sources of its values, in order of precedence, and any further file that was read for them."""
        recorded = [self.recorded] if self.recorded else []
        if self.given:
            return [with_release_values(self.given), *self.saved, *(replace(s, beside=False) for s in recorded)], []
        for name in dict.fromkeys((layout.config_file, CONFIG, *_TRAINERS_FILES)):
            if name == CONFIG and self.json:
                return [*self.saved, self.json, *recorded], []
            if name != CONFIG and (file := self.find(name)):
                if name == layout.config_file and not self.manifest:
                    recorded = [_without_own_keys(each, layout) for each in recorded]
                return [*self.saved, with_release_values(_read(file)), *recorded], [file]
        return [*self.saved, *recorded], []

    def find(self, name: str) -> File | None:
        """This file in the checkpoint's folder, or else in the folder of --config."""
        return beside(self.checkpoint, name) or (self.folder.find(name) if self.folder else None)


def _without_own_keys(recorded: ConfigSource, layout: Layout) -> ConfigSource:
    """A trainer reads only its own config, so a key that was deleted from that file was off during the run."""
    return replace(recorded, values=recorded.values | {key: None for key, rule in layout.keys.items() if rule.key})


def beside(checkpoint: Checkpoint, *names: str) -> File | None:
    """The first of these config files in the checkpoint's folder. None for llm.c, whose header is its config.

    A file that encloses its configs has only those, since any others in its folder may be another model's.
    """
    if checkpoint.enclosed:
        return next((checkpoint.enclosed[name] for name in names if name in checkpoint.enclosed), None)
    return None if checkpoint.layout else checkpoint.folder_with(*names).find(*names)


def read_config_files(checkpoint: Checkpoint, options: Options) -> ConfigFiles:
    """Read the configs of a checkpoint, and choose the one that names its class."""
    place = None if options.config is None else config_place(options.config)
    folder = _models_folder(place) if place and place.is_folder() else None
    given, beside_it, manifest, files = None, None, None, list[File]()
    if place and not folder:
        files.append(place.open())
        given = replace(_given_for(checkpoint, _read(files[-1])), beside=False)
    elif options.config_values is not None:
        given = _given_for(checkpoint, ConfigSource("the given config", options.config_values))
    elif (file := beside(checkpoint, CONFIG)) and not _has_anothers_json(checkpoint, options):
        files.append(file)
        beside_it = _read(file)
    if file := _manifest_file(checkpoint):
        files.append(file)
        manifest = parse_manifest(_read(file))
        if not given and isinstance(manifest.layout, Layout):
            require_unchanged_copy(checkpoint, manifest.layout)
    recorded = manifest.config if manifest else None
    if folder and not manifest and (file := folder.find(MANIFEST)):  # we wrote the folder that a run started from
        files.append(file)
        recorded = parse_manifest(_read(file)).config

    saved, offered = with_model_types(checkpoint.configs), None
    own = _transformers_configs(saved)
    if folder and (file := _json_of(folder)):
        files.append(file)
        offered = replace(_given_for(checkpoint, _read(file)), is_a_bases=True)
        if not (len(own) == 1 or (beside_it and _names_a_class(beside_it.values))):
            beside_it = offered
    is_json = not (given and place) or place.name.lower().endswith(".json")  # YAML is never carried over
    written = next((each for each in (given, beside_it) if each and is_json and _names_a_class(each.values)), None)
    class_config, notes = _class_config(checkpoint, written, own, options)
    if class_config is not written and written is beside_it:
        beside_it = None
    if offered and class_config and class_config is not offered:
        notes += _in_place_of(checkpoint, offered, class_config)
    others = [given or beside_it or _trainers_file(checkpoint), None if manifest else recorded, *saved]
    is_a_models_json = place and given and class_config is given and place.name == CONFIG
    return ConfigFiles(
        checkpoint=checkpoint,
        given=given,
        saved=saved,
        json=beside_it,
        folder=place.parent if place and is_a_models_json else folder,
        folders_config=HfConfig(offered.values if offered else {}) if folder else None,
        manifest=manifest,
        recorded=recorded,
        class_config=class_config,
        model_type=_model_type([class_config, *(s for s in saved if own_class(s.values)), *others, recorded]),
        files=files,
        notes=notes,
    )


def _models_folder(named: Place) -> Place:
    """A folder that we wrote for Megatron has its model in a subfolder, even after a run has added its steps."""
    return named / RELEASE if not named.has(CONFIG) and named.has(f"{RELEASE}/{MANIFEST}") else named


def _json_of(folder: Place) -> File | None:
    """The config.json of the folder that --config names. Only one that has a trainer's config may lack it."""
    file = folder.find(CONFIG)
    if not (file or any(map(folder.has, {*_TRAINERS_FILES, *(each.config_file for each in registry.builtins())}))):
        advice = "Set --config to a model's folder or to a config file. To supply only a tokenizer, use --tokenizer."
        raise ConfigError(folder, f"this folder has no {CONFIG}", advice)
    return file


def _given_for(checkpoint: Checkpoint, source: ConfigSource) -> ConfigSource:
    """A config that was not saved with these weights. It may be that of a quantized base, though they are not."""
    if any(packed_names(checkpoint.tensors)):
        return source
    return replace(source, values=without_quantization(source.values))


def _has_anothers_json(checkpoint: Checkpoint, options: Options) -> bool:
    """Whether its folder's config.json is another model's: an adapter's base's, or one that its trainer copies in."""
    if weights := library_weights(checkpoint.place.name):
        return weights.stem == ADAPTER
    named = [] if options.from_ in (None, registry.NO_LAYOUT) else registry.load(str(options.from_))
    layouts = named if isinstance(named, list) and named else registry.builtins()
    copying = [layout for layout in layouts if layout.ignores_config_json and beside(checkpoint, layout.config_file)]
    return bool(copying and resembling(copying, {name: tensor.shape for name, tensor in checkpoint.tensors.items()}))


def _manifest_file(checkpoint: Checkpoint) -> File | None:
    if checkpoint.enclosed:
        return checkpoint.enclosed.get(MANIFEST)
    is_a_folders = (library_weights(checkpoint.place.name) or checkpoint.place.is_folder()) and not checkpoint.layout
    return checkpoint.folder.find(MANIFEST) if is_a_folders else None


def _read(file: File) -> ConfigSource:
    return ConfigSource(str(file), read_document(file), beside=True)


def _trainers_file(checkpoint: Checkpoint) -> ConfigSource | None:
    """A config that no layout may need, so a fault in it counts only once one does."""
    with suppress(ConfigError):
        file = beside(checkpoint, *_TRAINERS_FILES)
        return _read(file) if file else None
    return None


def _names_a_class(values: dict[str, Any]) -> bool:
    config = HfConfig(values)
    return config.model_type is not None or config.model_class is not None


def _model_type(sources: list[ConfigSource | None]) -> str | None:
    for source in filter(None, sources):
        found = own_class(source.values) or source.values.get("model_type") or HfConfig(source.values).type_of_its_class
        if isinstance(found, str):
            return found
    return None


def _transformers_configs(saved: list[ConfigSource]) -> list[ConfigSource]:
    """The different configs of transformers' classes among those that were saved with the weights."""
    own: list[ConfigSource] = []
    for source in saved:
        is_new = not any(source.values == other.values for other in own)
        if is_new and is_transformers_config(source.values) and not own_class(source.values):
            own.append(source)
    return own


def _class_config(
    checkpoint: Checkpoint, written: ConfigSource | None, own: list[ConfigSource], options: Options
) -> tuple[ConfigSource | None, list[Note]]:
    """Of the file that names a class and the configs that were saved with the weights, the one to go by."""
    if not own:
        return written, []
    if written is None:
        if len(own) > 1:
            details = [f"{source.origin}: {source.values['model_type']}" for source in own]
            advice = "Set --config to the folder or the config.json of the model that these weights belong to."
            cause = "the checkpoint contains the configs of several models:"
            raise ConfigError(checkpoint.place, cause, advice, details)
        return own[0], []

    first, stated = own[0], written.values.get("model_type")
    if stated is None or any(stated in HfConfig(source.values).model_types for source in own):
        if written.beside and len(own) == 1 and stated == first.values["model_type"]:
            _require_agreement(checkpoint, written, first, options)
        return written, []
    disagreement = (
        f"{written.origin} describes a {stated} model, but {first.origin} describes a {first.values['model_type']} "
        "model"
    )
    if written.beside and len(own) == 1:
        return first, [Note("config", f"{disagreement}. The config inside the checkpoint is used.")]
    if "model_type" in options.ignore_key:
        return written, []
    advice = (
        "Remove --config. Only if the config inside the checkpoint does not describe these weights, add --ignore-key "
        "model_type"
    )
    raise ConfigError(checkpoint.place, f"two configs disagree: {disagreement}", advice)


def _in_place_of(checkpoint: Checkpoint, offered: ConfigSource, own: ConfigSource) -> list[Note]:
    """A note, if the source's own config may give other outputs than that of --config's folder, which is not used.

    A folder of another model type is refused, unless one model is a part of the other.
    """
    ours, theirs = HfConfig(own.values), HfConfig(offered.values)
    to_take_it = f"To replace it, use --config {offered.origin}"
    if ours.model_type and theirs.model_type and ours.model_types.isdisjoint(theirs.model_types):
        cause = (
            f"{offered.origin} describes a {theirs.model_type} model, but {own.origin} describes a {ours.model_type} "
            "model"
        )
        advice = (
            "To supply only a tokenizer, use --tokenizer. A --config folder does not override the source's config. "
            f"{to_take_it}"
        )
        raise ConfigError(checkpoint.place, f"two configs disagree: {cause}", advice)

    def matters(key: str, *values: Any) -> bool:
        return UNSET not in values and _must_agree(key.rpartition(".")[2])

    found = differing(with_one_rope(ours), with_one_rope(theirs), matters)
    keys = [key for key, difference in found.items() if difference.matters]
    return (
        [
            Note(
                "config",
                f"The source's config is used, although it differs from the --config folder's in {listed(keys)}. "
                f"{to_take_it}",
            )
        ]
        if keys
        else []
    )


def _must_agree(key: str) -> bool:
    return may_compute(key) or "head" in key


def _require_agreement(checkpoint: Checkpoint, file: ConfigSource, saved: ConfigSource, options: Options) -> None:
    for key in sorted(file.values.keys() & saved.values.keys() - options.set.keys()):
        ours, theirs = file.values[key], saved.values[key]
        if ours != theirs and None not in (ours, theirs) and _must_agree(key):
            cause = f"two configs disagree: {key} = {theirs} ({saved.origin}), but {ours} ({file.origin})"
            advice = f"Choose a value with --set {key}=VALUE, or a file with --config."
            raise ConfigError(checkpoint.place, cause, advice, arguments=set_arguments({key: PLACEHOLDER}))


def in_its_folder(checkpoint: Checkpoint) -> Checkpoint:
    """A file with transformers' name belongs to its folder's config.json, and its own config only has to agree."""
    own = checkpoint.enclosed.get(CONFIG)
    if own is None or MANIFEST in checkpoint.enclosed:
        return checkpoint
    if not (library_weights(checkpoint.place.name) and checkpoint.folder.has(CONFIG)):
        return checkpoint
    return replace(checkpoint, enclosed={}, configs=[*checkpoint.configs, ConfigSource(str(own), read_document(own))])


def require_unchanged_copy(checkpoint: Checkpoint, layout: Layout) -> None:
    """Refuse a config that we wrote in the file's folder, if it has since been edited or replaced."""
    own = checkpoint.enclosed.get(layout.config_file)
    copy = checkpoint.folder.find(layout.config_file) if own and layout.saved.beside else None
    if own is None or copy is None:
        return
    ours, theirs = read_document(own), read_document(copy)
    changed = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    if changed:
        details = [f"{key} is now {theirs.get(key)}, but was {ours.get(key)}" for key in changed]
        advice = (
            f"If this config is the right one, add --config {copy}. To use the config inside the checkpoint, move "
            "this file to another folder."
        )
        raise ConfigError(copy, f"this config has changed since {checkpoint.place.name} was written:", advice, details)

"""Where two sides' configs differ, and which of those differences change what is computed.

For a known architecture its table says which do. For any other config every key does, but for known bookkeeping.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from streamconv.architectures.base import Architecture, Count, Index
from streamconv.architectures.key_words import classify_key, may_compute
from streamconv.compare.sides import Side, fits_its_class, stated_config
from streamconv.core.checkpoint import ConfigSource
from streamconv.core.config import TIED, TOKEN_IDS
from streamconv.core.file_names import ADAPTER_CONFIG, CONFIG, MODULES, PIPELINE, Role, names_of
from streamconv.core.files import File
from streamconv.core.names import is_matched
from streamconv.core.pipeline_index import listed_folders
from streamconv.core.rope_spec import UNSCALED
from streamconv.errors import ConfigError
from streamconv.hf.config import HfConfig
from streamconv.hf.config_diff import (
    WHOLE_FILE,
    ConfigDifference,
    Differences,
    are_equal,
    differing,
    flattened,
    in_one_spelling,
    reads_the_context,
)
from streamconv.hf.derived_keys import as_loaded, deciding_key, is_unread, value_of
from streamconv.hf.quirks import Quirk
from streamconv.layout.config.overrides import overridden
from streamconv.layout.config.read import ConfigInputs
from streamconv.layout.config.unread_keys import unread_keys
from streamconv.model.model import Model
from streamconv.model.unread_weights import has_an_unmerged_adapter
from streamconv.storage.documents import read_document
from streamconv.support import limits
from streamconv.support.text import MiB

# What a pipeline's or a sentence-transformers model's parts compute with, apart from their weights.
_IN_A_PART = (*names_of(Role.CONFIG), "sentence_bert_config.json")
# Sizes that the tensors show. Where a config leaves one to its class, their shapes decide.
_WIDTH_OR_DEPTH = re.compile(
    r"(hidden|intermediate|output|embedding|vocab)_size$|(?<!head)_dim$|_rank$|^(d_head|mamba_d_head)$"
    r"|^num_(\w+_)?layers$|^num_(key_value_heads|labels|channels_out)$"
)


def _library_documents(side: Side) -> dict[str, dict[str, Any]]:
    """Its other configs, by file: a pipeline's index and scheduler, an adapter's config, a model's own code."""
    model, options, documents = side.model, side.options, {}
    folder = side.model.source.checkpoint.folder
    if model.library:
        parts = ["", *(f"{path}/" for path in listed_folders(folder))]
        names = [model.library.config_file, PIPELINE, MODULES, *(at + name for at in parts for name in _IN_A_PART)]
        if _has_an_adapter_in_its_folder(side):
            names.append(ADAPTER_CONFIG)
        of_a_class = {at + CONFIG for at, part in model.parts.items() if stated_config(part)}
        if model.library.config_file != CONFIG and not stated_config(model):
            of_a_class.add(CONFIG)  # in an adapter's folder, that is its base's
        for name in dict.fromkeys(names):
            if name not in of_a_class and (file := folder.find(name)):
                documents[name] = _modules(file) if name == MODULES else read_document(file)
    elif stated_config(model) is None and (options.has_config or options.set):
        cause = (
            "config options cannot be applied, because the tensor names match no layout and no config names a "
            "transformers class"
        )
        raise ConfigError(model.source.where, cause, f"Remove {side.flag('config')} and {side.flag('set')}.")

    assignments = {name: values for name, values in options.set_in_files.items() if name in documents}
    for name in options.set_in_files.keys() - assignments.keys():
        if not any(name == at + CONFIG and part.source.hf_config for at, part in model.parts.items()):
            advice = "Remove this option, or correct the file name."
            raise ConfigError(side.flag("set"), f"{name} is not one of the configs that are compared", advice)
    if model.library and stated_config(model) is None and options.set:
        assignments[model.library.config_file] = options.set | assignments.get(model.library.config_file, {})
    for name, values in assignments.items():
        documents[name] |= overridden(documents[name], values, documents[name], name)
    return documents | {name: {"sha256": _digest(file)} for name, file in _compared_whole(side).items()}


def _has_an_adapter_in_its_folder(side: Side) -> bool:
    """Whether an adapter is in its base's folder, unmerged. transformers then loads both."""
    model = side.model
    is_loaded = model.library is not None and model.hf_config is not None
    return is_loaded and not model.merge and has_an_unmerged_adapter(model.source.checkpoint, side.options)


def _compared_whole(side: Side) -> dict[str, File]:
    """The files that take part in what it computes, and that are neither configs nor its own weights."""
    names, folder = [], side.model.source.checkpoint.folder
    supplied: dict[str, File] = {}
    if (stated_config(side.model) or HfConfig()).has_custom_code:
        names += [name for name in folder.names() if name.endswith(".py")]
        if base := side.model.source.configs.folder:
            supplied = {name: (base / name).open() for name in base.names() if name.endswith(".py")}
    if _has_an_adapter_in_its_folder(side):
        names += [name for name in names_of(Role.ADAPTER) if name != ADAPTER_CONFIG and folder.has(name)]
    return supplied | {name: (folder / name).open() for name in names}


def _modules(file: File) -> dict[str, Any]:
    """The class of each module, in order. `listed_folders` has already refused a damaged file."""
    modules = json.loads(file.read_all(limits.CONFIG_BYTES))
    return {"modules": [str(each.get("type")).rpartition(".")[2] for each in modules]}


def _digest(file: File) -> str:
    digest = hashlib.sha256()
    for offset in range(0, file.size, MiB):
        digest.update(file.read(offset, MiB))
    return digest.hexdigest()[:32]


def _trainers_settings(model: Model) -> dict[str, Any]:
    """What was saved with tensors that no config describes, or is in their folder."""
    configs, values = model.source.configs, dict[str, Any]()
    for source in filter(None, [configs.json, *reversed(configs.saved)]):
        values |= source.values
    return values


def lacking_a_config(a: Side, b: Side) -> Side | None:
    """The side that is only tensors, if the other is more."""
    bare = [side for side in (a, b) if not _is_described(side.model)]
    return bare[0] if len(bare) == 1 else None


def with_modules_alone(a: Side, b: Side) -> Side | None:
    """The side that has sentence-transformers' modules around its class, if the other is just such a class."""
    wrapped = [side for side in (a, b) if side.model.library and side.model.source.checkpoint.folder.has(MODULES)]
    return wrapped[0] if len(wrapped) == 1 and stated_config(a.model) and stated_config(b.model) else None


def _is_described(model: Model) -> bool:
    return stated_config(model) is not None or model.loader is not None


def compare_configs(a: Side, b: Side, untied: set[str]) -> Differences:
    """The differences, by key, or by FILE:KEY outside config.json. In `untied` folders the tensors decide the tie."""
    files = _library_documents(a), _library_documents(b)
    if lacking_a_config(a, b):
        return {}
    if not _is_described(a.model):
        found = _of_trainers(files[0].get(CONFIG, {}), files[1].get(CONFIG, {}), a.model, b.model)
    else:
        found = dict(_of_classes(a, b, untied))
        wrapped = with_modules_alone(a, b)
        modules = (MODULES, *_IN_A_PART) if wrapped else ()
        for name in files[0] | files[1]:
            of_a_file = _of_files(name, files[0].get(name), files[1].get(name))
            lacking = [side.model.layout for side, own in zip((a, b), files, strict=True) if name not in own]
            has_no_place = name.endswith(".py") and any(layout and not layout.is_hf for layout in lacking)
            if has_no_place or name.rpartition("/")[2] in modules:
                of_a_file = {key: replace(each, matters=False) for key, each in of_a_file.items()}
            found |= _in_file(name, of_a_file)
    return {key: replace(each, matters=False) if is_ignored(key, a, b) else each for key, each in found.items()}


def is_ignored(key: str, a: Side, b: Side) -> bool:
    """Whether either side's --ignore-key names the key, a part of it, or its file."""
    path, patterns = key.rpartition(":")[2], [*a.options.ignore_key, *b.options.ignore_key]
    spellings = (key, key.partition(":")[0], path, *path.split("."))
    return any(is_matched(spelling, patterns) for spelling in spellings)


def _in_file(name: str, found: Differences) -> Differences:
    return found if name == CONFIG else {f"{name}:{key}": each for key, each in found.items()}


def _of_classes(a: Side, b: Side, untied: set[str]) -> Iterator[tuple[str, ConfigDifference]]:
    for folder in a.model.parts | b.model.parts:
        ours, theirs = a.model.parts.get(folder), b.model.parts.get(folder)
        documents = ours and stated_config(ours), theirs and stated_config(theirs)
        found: Differences = {}
        if ours and theirs and ours.architecture and theirs.architecture:
            found = _of_architectures(ours, theirs)
        elif documents[0] and documents[1]:
            classes = {part.model_class if part and fits_its_class(part) else None for part in (ours, theirs)}
            # A folder that unties a head which it lacks fits only a class without a head, and its tie then counts.
            fit_one_class = None not in classes and len(classes) == 1
            shows_ties = fit_one_class or folder in untied
            found = _of_transformers(documents[0], documents[1], shows_ties=shows_ties, checked=None not in classes)
            if "architectures" in found and fit_one_class:  # one names a head that it lacks
                found["architectures"] = replace(found["architectures"], matters=False)
        elif documents[0] or documents[1]:
            types = [document.get("model_type") if document else UNSET for document in documents]
            found = {"model_type": ConfigDifference(types[0], types[1])}
        yield from _in_file(folder + CONFIG, found).items()


def _of_architectures(a: Model, b: Model) -> Differences:
    assert a.layout is not None and b.layout is not None
    one, other = a.layout.architecture, b.layout.architecture
    names = {"model_type": ConfigDifference(one.name, other.name, matters=one.family != other.family)}
    if one.family != other.family:
        return names
    fields = one.fields | other.fields
    if one is other:
        names, values = {}, [a.architecture_values, b.architecture_values]
    else:
        # Each computes with the family's usual value for a key that it lacks, such as a Llama's window.
        usual = {key: field.usual for key, field in fields.items() if field.computes and not callable(field.usual)}
        values = []
        for model, own in ((a, one), (b, other)):
            lacked = {key: value for key, value in (usual | own.implied).items() if key not in own.fields}
            values.append(lacked | {key: model.config[key] for key in own.fields if key in model.config})
    scalings = [each.get("rope_scaling") or {} for each in values]
    flags = {weight.when for each in (one, other) for weight in each.weights.values()}
    length_counts = any(map(reads_the_context, scalings))

    def matters(key: str, *_: Any) -> bool:
        if key == one.context_key and not one.has_learned_positions:
            return length_counts
        if key == "intermediate_size" and values[0].get("mlp_only_layers") == []:  # every layer has experts
            return False
        field = fields[top := key.partition(".")[0]]
        if all(top in each for each in values) and field.comparable(values[0][top]) == field.comparable(values[1][top]):
            return False  # one only spells out its defaults
        is_left_to_the_tensors = key == TIED or key in flags
        return not (is_left_to_the_tensors or key in TOKEN_IDS or field.training_only)

    found = names | differing(values[0], values[1], matters)
    return found | differing(_unread(a), _unread(b), lambda *_: True)


def _unread(model: Model) -> dict[str, Any]:
    """Its keys that the architecture lacks, and that may change what it computes."""
    if model.is_mapped:
        return {key.path: key.value for key in model.unread}
    assert model.layout is not None
    statements = ConfigInputs([ConfigSource(model.source.class_origin, model.hf_config or {})], [], {})
    return {key.path: key.value for key in unread_keys(model.source.where, model.layout, model.config, statements)}


def _of_transformers(a: HfConfig, b: HfConfig, *, shows_ties: bool, checked: bool) -> Differences:
    """If they are `checked`, each side's tensors fit its config. With `shows_ties`, the tensors decide the tie."""
    architecture = a.architecture if checked and a.architecture is b.architecture else None
    if architecture:
        a, b = (_respelled(architecture, each) for each in (a, b))
    documents, model_class = (as_loaded(a), as_loaded(b)), a.model_class or ""
    is_a_language_model = model_class.endswith(("ForCausalLM", "LMHeadModel"))

    def held(key: str) -> list[Any]:
        return [in_one_spelling(key, value_of(document, key)) for document in documents]

    def matters(key: str, ours: Any, theirs: Any) -> bool:
        if key == "pretraining_tp" and a.get("slow_but_exact"):  # BLOOM then leaves out biases
            return True
        if classify_key(key, ours, theirs) == "bookkeeping" or (key == "architectures" and not (ours and theirs)):
            return False
        if key in ("out_features", "out_indices") and "stage_names" in a | b and "Backbone" not in model_class:
            return False
        is_unused_id = key in ("bos_token_id", "eos_token_id") or (key in TOKEN_IDS and architecture)
        if is_unused_id and is_a_language_model:  # others may pool at such a token
            return False
        last = key.rpartition(".")[2]
        if last == TIED and shows_ties and Quirk.SCALES_TIED_HEAD not in a.quirks:
            return False
        if all(is_unread(document, key) for document in documents):
            return False
        if architecture and _is_settled_by(architecture, key, ours, theirs):
            return False
        ours, theirs = held(deciding_key(documents[0], key))
        if checked and _WIDTH_OR_DEPTH.search(last) and any(value in (UNSET, None, "auto") for value in (ours, theirs)):
            return may_compute(last)
        return not are_equal(ours, theirs) and not _is_merely_unsaid(key, ours, theirs)

    found = differing(*documents, matters)
    for key, each in found.items():
        if each.is_doubtful:  # a null default may stand for a value that the class fills in
            default = held(key)[each.b is UNSET]
            found[key] = each if default is None else replace(each, default=default)
    return found


def _respelled(architecture: Architecture, config: HfConfig) -> HfConfig:
    """The config as the architecture reads it: of transformers' class, and without RoPE's settings that do nothing."""
    config = config.as_known_class()
    rope = {key: value for key, value in architecture.normalised(config).items() if "rope" in key or "rotary" in key}
    if not rope.keys() <= {*architecture.fields, *config}:  # the architecture cannot express them
        return config
    if "rope_scaling" in rope:
        rope["rope_scaling"] = rope["rope_scaling"] or UNSCALED
    return config.without("rope_parameters") | rope


def _is_settled_by(architecture: Architecture, key: str, *values: Any) -> bool:
    """Whether the key is a size that the tensors decide, or changes nothing in the architecture."""
    if field := architecture.fields.get(key):
        return field.type in (Count, Index) and not field.computes and key != architecture.context_key
    traits, stated = architecture.traits, (value for value in values if value is not UNSET)
    is_a_releases_extra = architecture.has_irregular_releases and UNSET in values and "." not in key
    is_judged = traits.agreeing(key) or (is_a_releases_extra and not any(isinstance(each, dict) for each in values))
    return bool(is_judged) and not any(traits.contradicted_by(key, value) for value in stated)


def _is_merely_unsaid(key: str, ours: Any, theirs: Any) -> bool:
    """Whether one omits what the other leaves empty. Null may turn off a default, such as a window or a cap."""
    return all(value in (UNSET, None, {}, []) for value in (ours, theirs)) and not may_compute(key.rpartition(".")[2])


def _of_files(name: str, a: dict[str, Any] | None, b: dict[str, Any] | None) -> Differences:
    if a is None or b is None:
        return {WHOLE_FILE: ConfigDifference(a="present") if b is None else ConfigDifference(b="present")}

    def matters(key: str, ours: Any, theirs: Any) -> bool:
        if name == ADAPTER_CONFIG:
            if isinstance(ours, list) and isinstance(theirs, list) and key.endswith(("modules", "modules_to_save")):
                return sorted(map(str, ours)) != sorted(map(str, theirs))  # PEFT saves sets, in any order
            if not ours and not theirs and UNSET in (ours, theirs):  # each of its later options is off by default
                return False
        return classify_key(key, ours, theirs) != "bookkeeping" and not _is_merely_unsaid(key, ours, theirs)

    return differing(a, b, matters)


def _of_trainers(a: dict[str, Any], b: dict[str, Any], ours: Model, theirs: Model) -> Differences:
    """Plain tensors need no config, so only the keys that both have are compared."""
    tables = dict(flattened(_trainers_settings(ours) | a)), dict(flattened(_trainers_settings(theirs) | b))
    common = [{key: table[key] for key in tables[0] if key in tables[1]} for table in tables]

    def matters(key: str, *values: Any) -> bool:
        return classify_key(key, *values) not in ("bookkeeping", "training")

    return differing(common[0], common[1], matters)

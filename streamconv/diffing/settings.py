"""What a side's configs say: the files that its library reads, with --set applied, as flat tables of values."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from streamconv.architectures.rope import effective_rope, with_usual_rope_keys
from streamconv.core.file_names import ADAPTER, ADAPTER_CONFIG, CONFIG, MODULES, PIPELINE
from streamconv.core.files import File
from streamconv.diffing.sides import Side
from streamconv.errors import ConfigError
from streamconv.mapping.overrides import overridden
from streamconv.model.kinds import HeldWeights, KnownModel, LibraryFolder, Model
from streamconv.model.known import with_overrides
from streamconv.model.opening import listed_folders
from streamconv.storage.documents import read_document
from streamconv.support import limits
from streamconv.support.text import MiB

# What a pipeline's or a sentence-transformers model's parts compute with, beside their weights.
_IN_A_PART = (CONFIG, "scheduler_config.json", "sentence_bert_config.json", "router_config.json")
_ROPE_TABLE = "rope_parameters"


def class_document(model: Model) -> dict[str, Any] | None:
    """The transformers config that names its class, after --set."""
    if isinstance(model, KnownModel):
        architecture = model.layout.architecture
        identity = {"architectures": [architecture.model_class], "model_type": architecture.name}
        return (model.document or {}) | identity | architecture_values(model)
    if isinstance(model, HeldWeights):
        return model.document
    document = model.source.document  # of tensors that do not fit it
    return document and with_overrides(document, model.source.options.set, None)


def architecture_values(model: KnownModel | HeldWeights) -> dict[str, Any]:
    """The values of a known architecture's keys, each in one spelling. A key that nothing gives is absent."""
    assert model.layout is not None
    architecture, config = model.layout.architecture, model.config
    spelled = architecture.spell({key: config.get(key) for key in architecture.fields})
    return {key: spelled[key] for key in architecture.fields if key in config}


def library_documents(side: Side) -> dict[str, dict[str, Any]]:
    """Its other configs, by file: a pipeline's index and scheduler, an adapter's config, a model's own code."""
    model, options, documents = side.model, side.model.source.options, {}
    folder = side.checkpoint.folder
    if isinstance(model, LibraryFolder):
        parts = ["", *(f"{path}/" for path in listed_folders(folder))]
        names = [model.library.config_file, PIPELINE, MODULES, *(at + name for at in parts for name in _IN_A_PART)]
        if _has_an_adapter_beside(model):
            names.append(ADAPTER_CONFIG)
        of_a_class = {at + CONFIG for at, part in side.parts.items() if class_document(part)}
        if model.library.config_file != CONFIG and not class_document(model):
            of_a_class.add(CONFIG)  # beside an adapter, that is its base's
        for name in dict.fromkeys(names):
            if name not in of_a_class and (file := folder.find(name)):
                documents[name] = _modules(file) if name == MODULES else read_document(file)
    elif class_document(model) is None and (options.has_config or options.set):
        cause = "fits no layout, and no class that a config names, so a config and its values have nothing to describe"
        raise ConfigError(model.source.where, cause, f"Leave out {side.flag('config')} and {side.flag('set')}.")

    assignments = {name: values for name, values in options.set_in_files.items() if name in documents}
    for name in options.set_in_files.keys() - assignments.keys():
        if not any(name == at + CONFIG and part.source.document for at, part in side.parts.items()):
            raise ConfigError(side.flag("set"), f"{name} is not among the configs that are compared", "Leave it out.")
    if isinstance(model, LibraryFolder) and model.document is None and options.set:
        assignments[model.library.config_file] = options.set | assignments.get(model.library.config_file, {})
    for name, values in assignments.items():
        documents[name] |= overridden(documents[name], values, documents[name])
    return documents | {name: {"sha256": _digest((folder / name).open())} for name in _compared_whole(side)}


def _has_an_adapter_beside(model: Model) -> bool:
    """Whether an adapter lies in its base's folder, unmerged. transformers then loads both."""
    if not isinstance(model, LibraryFolder) or model.document is None or model.source.options.lora:
        return False
    return model.source.checkpoint.folder.has(ADAPTER_CONFIG)


def _compared_whole(side: Side) -> list[str]:
    """The files that take part in what it computes, and that are neither configs nor its own weights."""
    names, folder = [], side.checkpoint.folder
    if "auto_map" in (class_document(side.model) or {}):
        names += [name for name in folder.names() if name.endswith(".py")]
    if _has_an_adapter_beside(side.model):
        names += [name for name in (f"{ADAPTER}.safetensors", f"{ADAPTER}.bin") if folder.has(name)]
    return names


def _modules(file: File) -> dict[str, Any]:
    """The class of each module, in order. `listed_folders` has already refused a damaged file."""
    modules = json.loads(file.read_all(limits.CONFIG_BYTES))
    return {"modules": [str(each.get("type")).rpartition(".")[2] for each in modules]}


def _digest(file: File) -> str:
    digest = hashlib.sha256()
    for offset in range(0, file.size, MiB):
        digest.update(file.read(offset, MiB))
    return digest.hexdigest()[:32]


def trainers_settings(model: Model) -> dict[str, Any]:
    """What was saved with tensors that no config describes, or lies beside them."""
    configs, values = model.source.configs, dict[str, Any]()
    for source in filter(None, [configs.json, *reversed(configs.saved)]):
        values |= source.values
    return values


def with_one_rope(document: Mapping[str, Any]) -> dict[str, Any]:
    """The config, and those nested in it, with RoPE's settings in one spelling."""
    nested = {key: with_one_rope(value) for key, value in document.items() if _is_a_config(key, value)}
    document = with_usual_rope_keys({**document, **nested})
    tables = document.get(_ROPE_TABLE)
    is_by_type_of_layer = isinstance(tables, dict) and any(isinstance(table, dict) for table in tables.values())
    return document if is_by_type_of_layer else effective_rope(document)


def _is_a_config(key: object, value: Any) -> bool:
    return isinstance(value, dict) and ("model_type" in value or str(key).endswith("_config"))


def flattened(table: Mapping[Any, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    """Every value by its dotted key. Labels' names stay in their tables."""
    for key, value in table.items():
        if isinstance(value, dict) and value and key not in ("id2label", "label2id"):
            yield from flattened(value, f"{path}{key}.")
        else:
            yield f"{path}{key}", value

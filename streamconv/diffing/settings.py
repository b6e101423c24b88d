"""What a side's configs say: the files that its library reads, with --set applied, as flat tables of values."""

import hashlib
import json
from typing import Any

from streamconv.core.file_names import ADAPTER_CONFIG, CONFIG, MODULES, PIPELINE
from streamconv.core.file_roles import Role, names_of
from streamconv.core.files import File
from streamconv.diffing.sides import Side
from streamconv.errors import ConfigError
from streamconv.mapping.overrides import overridden
from streamconv.model.config_differences import class_document
from streamconv.model.kinds import LibraryFolder, Model
from streamconv.model.opening import listed_folders
from streamconv.model.unread_weights import has_an_unmerged_adapter
from streamconv.storage.documents import read_document
from streamconv.support import limits
from streamconv.support.text import MiB

# What a pipeline's or a sentence-transformers model's parts compute with, beside their weights.
_IN_A_PART = (*names_of(Role.CONFIG), "sentence_bert_config.json")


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
    is_loaded = isinstance(model, LibraryFolder) and model.document is not None
    return is_loaded and not model.merge and has_an_unmerged_adapter(model.source.checkpoint, model.source.options)


def _compared_whole(side: Side) -> list[str]:
    """The files that take part in what it computes, and that are neither configs nor its own weights."""
    names, folder = [], side.checkpoint.folder
    if "auto_map" in (class_document(side.model) or {}):
        names += [name for name in folder.names() if name.endswith(".py")]
    if _has_an_adapter_beside(side.model):
        names += [name for name in names_of(Role.ADAPTER) if name != ADAPTER_CONFIG and folder.has(name)]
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

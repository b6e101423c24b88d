"""The files that loaders look for in a model's folder, found by name where the folder is not copied whole."""

from collections.abc import Iterable, Mapping
from typing import Any

from streamconv.core.file_names import CONFIG
from streamconv.core.file_roles import OF_A_TOKENIZER, Role, names_of, role_of
from streamconv.core.files import File, Place
from streamconv.model.kinds import HeldWeights, Model
from streamconv.model.opening import listed_folders
from streamconv.model.own_code import code_files
from streamconv.storage.documents import read_document
from streamconv.storage.local import LocalPlace
from streamconv.tokenizers import finding

SETTINGS = names_of(Role.PROCESSOR, Role.QUANTIZER)
_OF_A_LIBRARY = names_of(Role.CONFIG, Role.GENERATION, Role.PIPELINE, Role.SENTENCE, Role.ADAPTER, Role.PAPERS)
_OF_A_PART = names_of(Role.CONFIG, Role.PROCESSOR, *OF_A_TOKENIZER)


def of_a_model(folder: Place, document: dict[str, Any]) -> dict[str, File]:
    """Processor and quantizer settings, and the modules that an `auto_map` names, with those they import."""
    settings = present(folder, SETTINGS)
    return settings | _own_code(folder, document, settings | present(folder, [finding.SETTINGS]))


def of_a_library(folder: Place, document: dict[str, Any]) -> dict[str, File]:
    """Those of a model, the licence and the card, and what a library keeps in the subfolders that it lists."""
    return of_a_model(folder, document) | present(folder, _OF_A_LIBRARY) | of_its_parts(folder)


def of_its_parts(folder: Place) -> dict[str, File]:
    return present(folder, (f"{path}/{name}" for path in listed_folders(folder) for name in _OF_A_PART))


def configs_folder(model: Model) -> Place | None:
    """The folder of --config, if that is a Hugging Face model's config.json."""
    configs, path = model.source.configs, model.source.options.config
    names_the_class = path is not None and configs.class_config is not None and configs.class_config is configs.given
    return LocalPlace(str(path)).parent if names_the_class and LocalPlace(str(path)).name == CONFIG else None


def of_the_given_config(model: Model, own: Mapping[str, File]) -> dict[str, File]:
    """What the folder of --config adds to the source's `own` files: its processor's configs, and its code."""
    folder = configs_folder(model)
    if folder is None or not isinstance(model, HeldWeights):
        return {}
    has_a_processor = any(role_of(name) is Role.PROCESSOR and "/" not in name for name in own)
    settings = {} if has_a_processor else present(folder, names_of(Role.PROCESSOR))
    files = settings | _own_code(folder, model.document or {}, settings)
    return {name: file for name, file in files.items() if name not in own}


def present(folder: Place, names: Iterable[str]) -> dict[str, File]:
    return {name: (folder / name).open() for name in names if folder.has(name)}


def _own_code(folder: Place, document: dict[str, Any], settings: Mapping[str, File]) -> dict[str, File]:
    maps = [document.get("auto_map"), *(read_document(file).get("auto_map") for file in settings.values())]
    return {name: file for name, file in code_files(maps, folder).items() if file}

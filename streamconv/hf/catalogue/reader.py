"""Reads the catalogue's data file, which `python -m scripts.catalogue build` writes.

The file is a zip archive of JSON members: an index, diffusers' lists, and volumes. A look-up unpacks only one volume.
"""

from bisect import bisect_right
from functools import cache
from pathlib import Path

import msgspec

from streamconv.hf.catalogue.schema import CatalogueIndex, CatalogueVolume, ClassEntry, ConfigDefaults, with_declared

DATA = Path(__file__).with_name("catalogue.zip")
INDEX = "index.json"
DIFFUSERS = "diffusers.json"
VOLUME = "{:02}.json"


def _member(name: str) -> bytes:
    from zipfile import ZipFile

    with ZipFile(DATA) as archive:
        return archive.read(name)


@cache
def index() -> CatalogueIndex:
    """Return the data file's index, which is read once."""
    return msgspec.json.decode(_member(INDEX), type=CatalogueIndex)


@cache
def _volume(number: int) -> CatalogueVolume:
    return msgspec.json.decode(_member(VOLUME.format(number)), type=CatalogueVolume)


def _volume_of(model_type: str) -> CatalogueVolume:
    return _volume(max(bisect_right(index().volumes, model_type) - 1, 0))


@cache
def _types_by_class() -> dict[str, str]:
    families = index().classes.items()
    return {name: model_type for model_type, names in families if model_type not in index().synonyms for name in names}


def version() -> str:
    """Return the version of transformers that the catalogue describes."""
    return index().versions["transformers"]


def model_type_of(config_class: str) -> str | None:
    """Return the model type of a config class, such as `llama` for `LlamaConfig`, or None if it is unknown."""
    return index().model_types.get(config_class)


def has_model_type(model_type: str) -> bool:
    """Return whether the catalogue has any model class for this model type."""
    return model_type in index().classes


def type_of_class(model_class: str) -> str | None:
    """Return the model type of a model class, or None if the catalogue lacks the class."""
    return _types_by_class().get(model_class)


def leads_to(model_type: str, model_class: str) -> bool:
    """Return whether the class belongs to this model type, or is the one that an Auto class picks for it."""
    return type_of_class(model_class) == model_type or any(
        classes.get(model_type) == model_class for classes in index().roles.values()
    )


def entry_of(model_class: str) -> ClassEntry | None:
    """Return a model class's entry, or None if the catalogue lacks the class."""
    model_type = type_of_class(model_class)
    if model_type is None:
        return None
    stored = msgspec.json.decode(_volume_of(model_type).classes[model_class], type=ClassEntry)
    return with_declared(stored, config_defaults(model_type))


@cache
def config_defaults(model_type: str) -> ConfigDefaults:
    """Return the keys and defaults of a model type's config class. They are empty for an unknown type."""
    stored = _volume_of(model_type).configs.get(model_type)
    return ConfigDefaults() if stored is None else msgspec.json.decode(stored, type=ConfigDefaults)


def diffusers_float32_modules(model_class: str) -> list[str]:
    """Return the modules that a class of diffusers keeps in float32. Each is one whole part of a dotted name."""
    return msgspec.json.decode(_member(DIFFUSERS), type=dict[str, list[str]]).get(model_class, [])

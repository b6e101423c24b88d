"""Reads the data file: a zip archive of an index and of volumes, so that one look-up unpacks little."""

from functools import cache
from pathlib import Path

import msgspec

from streamconv.hf.catalogue.schema import CatalogueIndex, ClassEntry

DATA = Path(__file__).with_name("catalogue.zip")
INDEX = "index.json"


def _member(name: str) -> bytes:
    from zipfile import ZipFile

    with ZipFile(DATA) as archive:
        return archive.read(name)


@cache
def index() -> CatalogueIndex:
    """Return the data file's index, which is read once."""
    return msgspec.json.decode(_member(INDEX), type=CatalogueIndex)


@cache
def _volume(name: str) -> dict[str, msgspec.Raw]:
    return msgspec.json.decode(_member(name), type=dict[str, msgspec.Raw])


@cache
def _types_by_class() -> dict[str, str]:
    return {name: model_type for model_type in index().volumes for name in index().classes[model_type]}


def version() -> str:
    """Return the version of transformers that the catalogue describes."""
    return index().version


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
    return msgspec.json.decode(_volume(index().volumes[model_type])[model_class], type=ClassEntry)

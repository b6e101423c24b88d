"""Reads the data file: a zip archive of an index and of volumes, so that one look-up unpacks little."""

from functools import cache
from pathlib import Path

import msgspec

from streamconv.hf.catalogue.entries import Entry, Index

DATA = Path(__file__).with_name("catalogue.zip")
INDEX = "index.json"


def _member(name: str) -> bytes:
    from zipfile import ZipFile

    with ZipFile(DATA) as archive:
        return archive.read(name)


@cache
def index() -> Index:
    return msgspec.json.decode(_member(INDEX), type=Index)


@cache
def _volume(name: str) -> dict[str, msgspec.Raw]:
    return msgspec.json.decode(_member(name), type=dict[str, msgspec.Raw])


@cache
def _types_by_class() -> dict[str, str]:
    return {name: model_type for model_type in index().volumes for name in index().classes[model_type]}


def version() -> str:
    """The version of transformers that the catalogue describes."""
    return index().version


def model_type_of(config_class: str) -> str | None:
    return index().model_types.get(config_class)


def has_model_type(model_type: str) -> bool:
    return model_type in index().classes


def type_of_class(model_class: str) -> str | None:
    return _types_by_class().get(model_class)


def leads_to(model_type: str, model_class: str) -> bool:
    """Whether the class is this model type's own, or one that an Auto class takes for it."""
    return type_of_class(model_class) == model_type or any(
        classes.get(model_type) == model_class for classes in index().roles.values()
    )


def entry_of(model_class: str) -> Entry | None:
    model_type = type_of_class(model_class)
    if model_type is None:
        return None
    return msgspec.json.decode(_volume(index().volumes[model_type])[model_class], type=Entry)

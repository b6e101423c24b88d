"""Loads and saves a whole catalogue. Saving equal catalogues gives equal bytes, with the same zlib."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from streamconv.hf.catalogue.reader import DIFFUSERS, INDEX, VOLUME
from streamconv.hf.catalogue.schema import CatalogueIndex, CatalogueVolume, ClassEntry, ConfigDefaults, with_declared

_VOLUME_BYTES = 200_000  # of JSON. Neighbours in the alphabet are alike, so they compress well together
_UNIX = 3  # ZipInfo would otherwise record the system that wrote the file
# Each item of these tables has a line of its own, so that a change to the data is a change to a few short lines.
_TABLES = {"configs", "classes", "model_types", "children", "values", "defaults"}


class Catalogue(NamedTuple):
    """Everything in a data file."""

    index: CatalogueIndex
    classes: dict[str, ClassEntry]
    configs: dict[str, ConfigDefaults]  # by model type
    diffusers: dict[str, list[str]]  # the modules kept in float32, by class


def load(file: Path | IO[bytes]) -> Catalogue:
    """Read a whole data file."""
    classes, configs = {}, {}
    with zipfile.ZipFile(file) as archive:
        index = msgspec.json.decode(archive.read(INDEX), type=CatalogueIndex)
        diffusers = msgspec.json.decode(archive.read(DIFFUSERS))
        for number in range(len(index.volumes)):
            volume = msgspec.json.decode(archive.read(VOLUME.format(number)), type=CatalogueVolume)
            configs |= {name: msgspec.json.decode(raw, type=ConfigDefaults) for name, raw in volume.configs.items()}
            classes |= {name: msgspec.json.decode(raw, type=ClassEntry) for name, raw in volume.classes.items()}
    for model_type, names in _families(index).items():
        config = configs.get(model_type, ConfigDefaults())
        classes |= {name: with_declared(classes[name], config) for name in names}
    return Catalogue(index, classes, configs, diffusers)


def save(catalogue: Catalogue, path: Path) -> None:
    """Write a data file, replacing any that is there only once the new one is complete."""
    volumes = list(_volumes(catalogue))
    index = replace(catalogue.index, volumes=tuple(first for first, _ in volumes))
    members = {INDEX: _text(index), DIFFUSERS: _text(catalogue.diffusers)}
    members |= {
        VOLUME.format(number): _json(asdict(volume), on_lines=True) for number, (_, volume) in enumerate(volumes)
    }
    partial = path.with_suffix(".partial")
    with zipfile.ZipFile(partial, "w") as archive:
        for name, text in members.items():
            member = zipfile.ZipInfo(name)  # its date is a constant
            member.create_system = _UNIX
            archive.writestr(member, f"{text}\n", zipfile.ZIP_DEFLATED, 9)
    partial.replace(path)


def _families(index: CatalogueIndex) -> dict[str, list[str]]:
    return {model_type: names for model_type, names in index.classes.items() if model_type not in index.synonyms}


def _volumes(catalogue: Catalogue) -> Iterator[tuple[str, CatalogueVolume]]:
    """Yield each volume, after the first model type in it."""
    families = _families(catalogue.index)
    model_types = sorted(families.keys() | catalogue.configs.keys())
    while model_types:
        first, volume = model_types[0], CatalogueVolume({}, {})
        while model_types and sum(map(len, (*volume.configs.values(), *volume.classes.values()))) < _VOLUME_BYTES:
            model_type = model_types.pop(0)
            config = catalogue.configs.get(model_type, ConfigDefaults())
            if model_type in catalogue.configs:
                volume.configs[model_type] = msgspec.Raw(_text(config))
            for name in families.get(model_type, ()):
                volume.classes[name] = msgspec.Raw(_text(_without_declared(catalogue.classes[name], config)))
        yield first, volume


def _without_declared(entry: ClassEntry, config: ConfigDefaults) -> ClassEntry:
    """Return the entry to store, which only names the defaults that its model type's record already has."""
    defaults = dict(sorted(msgspec.json.decode(msgspec.json.encode(entry.defaults)).items()))
    declared = tuple(key for key, value in defaults.items() if key in config.values and config.values[key] == value)
    return replace(entry, defaults={key: defaults[key] for key in defaults if key not in declared}, declared=declared)


def _text(record: Any) -> str:
    """Return a record as JSON, with a line for each of its fields."""
    return _json(msgspec.to_builtins(record), on_lines=True)


def _json(value: Any, *, on_lines: bool) -> str:
    if not isinstance(value, dict):
        return msgspec.json.encode(value).decode()
    start = "\n" if on_lines else ""
    items = []
    for key, item in value.items():
        items.append(f"{start}{json.dumps(key)}:{_json(item, on_lines=key in _TABLES)}")
    return "{" + ",".join(items) + "}"

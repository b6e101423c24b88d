"""Makes a catalogue from the installed libraries: studies and describes each class, then adds the shared tables.

A work folder keeps each class's study and entry, so that an interrupted run resumes.
"""

import functools
import gc
import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec
import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES

from streamconv.hf.catalogue.schema import CatalogueIndex, ClassEntry, ConfigDefaults

from .archive import Catalogue
from .class_entry import describe, roles, rule_of
from .config_keys import declared_defaults
from .meta_device import model_classes, prepare
from .pins import ROOT, CatalogueError, pinned_versions
from .study import Study, inner_study, outer_class, study

_classes = functools.cache(model_classes)


def generate(
    names: list[str], kept: dict[str, ClassEntry], work: Path, transformers_4: Path, processes: int
) -> Catalogue:
    """Return a catalogue of new entries for the named classes, plus the entries in `kept`. No names means all classes.

    A class that cannot be built is left out with a message, unless it was asked for by name.
    """
    diffusers = _diffusers_float32()  # before `prepare` patches torch and transformers
    prepare()
    if unknown := [name for name in names if name not in _classes()]:
        raise CatalogueError(f"transformers has no model class named {', '.join(unknown)}.")
    wanted = names or list(_classes())
    _record_version_4(work, wanted, transformers_4)
    gc.freeze()
    make = functools.partial(_entry, work)
    if processes == 1:
        made = list(map(make, wanted))
    else:
        with multiprocessing.get_context("fork").Pool(processes) as pool:
            made = pool.map(make, wanted, chunksize=1)
    if names and None in made:
        raise CatalogueError("Some of these classes cannot be built. Give each a row in probe_configs.py.")
    entries = kept | {name: entry for name, entry in zip(wanted, made, strict=True) if entry}
    index = _index(entries)
    return Catalogue(index, entries, _config_defaults(index, entries), diffusers)


def read_study(work: Path, name: str) -> Study:
    """Return a class's study from the work folder."""
    return pickle.loads(zlib.decompress((work / "studies" / f"{name}.pickle").read_bytes()))


def read_version_4(work: Path, name: str) -> dict[str, Any]:
    """Return what version_4.py recorded for a class in the work folder."""
    return json.loads((work / "version-4" / f"{name}.json").read_bytes())


def _record_version_4(work: Path, names: list[str], transformers_4: Path) -> None:
    folder = work.resolve() / "version-4"
    if missing := [name for name in names if not (folder / f"{name}.json").exists()]:
        command = [sys.executable, "-m", "scripts.catalogue.version_4", folder, *missing]
        subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(transformers_4.resolve())}, check=True)


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_bytes(content)
    partial.replace(path)


def _study(work: Path, name: str) -> Study:
    path = work / "studies" / f"{name}.pickle"
    if path.exists():
        return read_study(work, name)
    outer = outer_class(name, _classes())
    found = inner_study(_classes()[name], _study(work, outer)) if outer else None
    found = found or study(_classes()[name])
    _write(path, zlib.compress(pickle.dumps(found), 1))
    return found


def _entry(work: Path, name: str) -> ClassEntry | None:
    path = work / "entries" / f"{name}.json"
    if not path.exists():
        try:
            entry = describe(_classes()[name], _study(work, name), read_version_4(work, name))
        except Exception as error:
            print(f"left out {name}: {error!r}"[:200], flush=True)
            return None
        _write(path, msgspec.json.encode(entry))
    return msgspec.json.decode(path.read_bytes(), type=ClassEntry)


def _index(entries: dict[str, ClassEntry]) -> CatalogueIndex:
    families = defaultdict(list)
    for name in sorted(entries):
        families[_classes()[name].config_class.model_type].append(name)
    own_types = {config: getattr(transformers, config).model_type for config in CONFIG_MAPPING_NAMES.values()}
    synonyms = {
        model_type: families[own_types[config]]
        for model_type, config in CONFIG_MAPPING_NAMES.items()
        if model_type not in families and own_types[config] in families
    }
    own_types |= {found.config_class.__name__: found.config_class.model_type for found in _classes().values()}
    return CatalogueIndex(
        versions=pinned_versions(),
        model_types={config: model_type for config, model_type in sorted(own_types.items()) if model_type},
        classes=dict(families) | synonyms,
        synonyms=tuple(synonyms),
        roles=roles(),
        old_names=tuple(rule_of(rule, saves=False) for rule in get_checkpoint_conversion_mapping("legacy")),
    )


def _config_defaults(index: CatalogueIndex, entries: dict[str, ClassEntry]) -> dict[str, ConfigDefaults]:
    """Return each config class's declared defaults. Where a study found the constant behind a None, it is used."""
    configs = {}
    for model_type in sorted(CONFIG_MAPPING.keys()):
        config_class = CONFIG_MAPPING[model_type]
        values = declared_defaults(config_class)
        for name in index.classes.get(model_type, ()):
            if _classes()[name].config_class is config_class:
                found = entries[name].defaults
                values |= {key: found[key] for key in values if values[key] is None and key in found}
        aliases = dict(sorted(config_class.attribute_map.items()))
        configs[model_type] = ConfigDefaults(dict(sorted(values.items())), aliases)
    return configs


def _diffusers_float32() -> dict[str, list[str]]:
    import diffusers

    classes = {name: getattr(diffusers.models, name) for name in sorted(dir(diffusers.models))}
    kept = {name: getattr(found, "_keep_in_fp32_modules", None) for name, found in classes.items()}
    return {name: list(modules) for name, modules in kept.items() if modules}

"""Writes the data file."""

import zipfile
from collections import defaultdict
from pathlib import Path

import msgspec
import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from streamconv.hf.catalogue.reader import INDEX
from streamconv.hf.catalogue.schema import CatalogueIndex

from .class_entry import roles, rule_of

_VOLUME = 400_000  # bytes of JSON. Neighbours in the alphabet are alike, so they pack well together


def pack(classes: dict[str, type], entries: dict[str, bytes], path: Path) -> None:
    """`entries` are in JSON, by class."""
    families = defaultdict(list)
    for name in sorted(entries):
        families[classes[name].config_class.model_type].append(name)
    volumes: list[dict[str, msgspec.Raw]] = [{}]
    places = {}
    for model_type, names in sorted(families.items()):
        if sum(map(len, volumes[-1].values())) > _VOLUME:
            volumes.append({})
        volumes[-1] |= {name: msgspec.Raw(entries[name]) for name in names}
        places[model_type] = f"{len(volumes) - 1}.json"
    model_types = {config: getattr(transformers, config).model_type for config in CONFIG_MAPPING_NAMES.values()}
    model_types |= {found.config_class.__name__: found.config_class.model_type for found in classes.values()}
    index = CatalogueIndex(
        version=transformers.__version__,
        model_types={config: model_type for config, model_type in sorted(model_types.items()) if model_type},
        classes=dict(families) | _other_spellings(families),
        volumes=places,
        roles=roles(),
        old_names=tuple(rule_of(rule, saves=False) for rule in get_checkpoint_conversion_mapping("legacy")),
    )
    members = {INDEX: index} | {f"{number}.json": volume for number, volume in enumerate(volumes)}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():  # ZipInfo's date is fixed, so the same entries give the same bytes
            archive.writestr(zipfile.ZipInfo(name), msgspec.json.encode(content), zipfile.ZIP_DEFLATED, 9)


def _other_spellings(families: dict[str, list[str]]) -> dict[str, list[str]]:
    """Model types that AutoConfig takes for another's config, as it takes `gpt-sw3` for GPT-2's."""
    others = {}
    for model_type, config in CONFIG_MAPPING_NAMES.items():
        own = getattr(transformers, config).model_type
        if model_type not in families and own in families:
            others[model_type] = families[own]
    return others

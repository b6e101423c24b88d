"""The values that transformers uses for keys that a config omits. Its releases differ in which keys they save."""

import json
from functools import cache
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from msgspec import UNSET

from streamconv.hf.catalogue.class_specs import class_spec
from streamconv.hf.catalogue.formulas import UNKNOWN

_DATA = Path(__file__).with_name("config_defaults.zip")  # scripts/config_defaults.py writes it
# Of every config in transformers 4, which wrote them out in nested ones.
_OF_VERSION_4 = {
    **dict.fromkeys(("is_decoder", "add_cross_attention", "tie_encoder_decoder"), False),
    "position_embedding_type": "absolute",
    "rope_scaling": None,
    "temperature": 1.0,
    "tie_word_embeddings": True,
    "top_k": 50,
}


def named_class(document: dict[str, Any]) -> str:
    """Return the first class in a config's `architectures`, or an empty string if it names none."""
    classes = document.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def default_of(document: dict[str, Any], key: str) -> Any:
    """Return the value that transformers uses for a dotted key that the config omits, or UNSET if it is unknown."""
    if "auto_map" in document:  # its class is not transformers'
        return UNSET
    model = class_spec(named_class(document), document)
    if model and (value := model.value(key)) is not UNKNOWN:  # the catalogue also knows sizes that follow others
        return value
    *path, last = key.split(".")
    table = document
    for step in path:
        if not isinstance(table := table.get(step, UNSET), dict):
            return UNSET
    defaults, aliases = _declared(str(table.get("model_type")))
    own = aliases.get(last, last)
    for spelling in (own, *(alias for alias, original in aliases.items() if original == own)):
        if spelling in table:
            return table[spelling]
    return defaults.get(own, _OF_VERSION_4.get(last, UNSET))


def omitted(document: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of the config's class that the config states under none of their names, with their defaults."""
    defaults, aliases = _declared(str(document.get("model_type")))
    stated = {aliases.get(key, key) for key in document}
    return {key: value for key, value in defaults.items() if key not in stated}


@cache
def _declared(model_type: str) -> tuple[dict[str, Any], dict[str, str]]:
    """A config class's defaults, and its other names for keys. The data has a line for each model type."""
    with ZipFile(_DATA) as archive, archive.open("defaults.txt") as lines:
        for line in lines:
            name, _, text = line.decode().partition(" ")
            if name == model_type:
                entry = json.loads(text)
                return entry["defaults"], entry["aliases"]
    return {}, {}

"""The values that transformers uses for keys that a config omits. Its releases differ in which keys they save."""

from typing import Any

from msgspec import UNSET

from streamconv.hf.catalogue.class_specs import class_spec, named_class
from streamconv.hf.catalogue.formulas import UNKNOWN
from streamconv.hf.catalogue.reader import config_defaults

# The defaults of every config in transformers 4, which saved them in nested configs.
_OF_VERSION_4 = {
    **dict.fromkeys(("is_decoder", "add_cross_attention", "tie_encoder_decoder"), False),
    "position_embedding_type": "absolute",
    "rope_scaling": None,
    "temperature": 1.0,
    "tie_word_embeddings": True,
    "top_k": 50,
}


def default_of(document: dict[str, Any], key: str) -> Any:
    """Return the value that transformers uses for a dotted key that the config omits, or UNSET if it is unknown."""
    if "auto_map" in document:  # its class is not transformers'
        return UNSET
    model = class_spec(named_class(document) or "", document)
    if model and (value := model.value(key)) is not UNKNOWN:  # the catalogue also knows sizes that follow others
        return value
    *path, last = key.split(".")
    table = document
    for step in path:
        if not isinstance(table := table.get(step, UNSET), dict):
            return UNSET
    declared = config_defaults(str(table.get("model_type")))
    own = declared.aliases.get(last, last)
    spellings = (own, *(alias for alias, original in declared.aliases.items() if original == own))
    for values in (table, declared.values):  # a class may declare a key under an alias, as Qwen3-MoE does
        for spelling in spellings:
            if spelling in values:
                return values[spelling]
    return _OF_VERSION_4.get(last, UNSET)


def omitted(document: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of the config's class that the config states under none of their names, with their defaults."""
    declared = config_defaults(str(document.get("model_type")))
    stated = {*document, *(declared.aliases.get(key, key) for key in document)}
    return {key: value for key, value in declared.values.items() if key not in stated}

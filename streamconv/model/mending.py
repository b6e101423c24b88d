"""A config that is joined with weights, mended where people's typing or transformers' own records would mislead."""

import re
from typing import Any

from streamconv.architectures.tables import HEAD
from streamconv.core.config import TIED
from streamconv.core.dtypes import CAST_TARGETS
from streamconv.core.tensors import main_dtype
from streamconv.hf import catalogue
from streamconv.mapping.values import as_number
from streamconv.model.saved_configs import type_of_its_class
from streamconv.model.source import Source

_WHOLE = re.compile(r"^(num|n|d)_|_(size|layers?|heads?|dim|embeddings|positions|window|token_id)$")
_REAL = re.compile(r"(^|_)(eps|epsilon|theta|dropout|pdrop|prob|range|factor)$")


def mended(document: dict[str, Any], source: Source) -> dict[str, Any]:
    document = with_model_type(_with_own_class(with_plain_numbers(document)))
    changes: dict[str, Any] = {}
    padding, rows = catalogue.omitted(document).get("pad_token_id"), document.get("vocab_size")
    if isinstance(padding, int) and isinstance(rows, int) and padding >= rows:
        changes["pad_token_id"] = None  # the class could not build its embedding with that default
    if _only_seems_tied(document) and _has_its_own_head(source):
        changes[TIED] = False
    # A config keeps the dtype that it was loaded in, and transformers 5 would round the weights to that.
    stored = main_dtype(source.tensors.values())
    if not source.quantized and stored in CAST_TARGETS.values():
        is_uniform = all(tensor.dtype == stored for tensor in source.tensors.values() if tensor.dtype.floating)
        changes |= _dtype_changes(document, stored.name, nested=is_uniform)
    return document | {key: value for key, value in changes.items() if key not in source.options.set}


def with_model_type(document: dict[str, Any]) -> dict[str, Any]:
    """With its class's, if it has none. Without it no Auto class loads the folder."""
    named = None if "model_type" in document else type_of_its_class(document)
    return document | {"model_type": named} if named and catalogue.has_model_type(named) else document


def _with_own_class(document: dict[str, Any]) -> dict[str, Any]:
    """Without the `FSDP` that fully_shard puts before the name of a model's class."""
    match document.get("architectures"):
        case [str(name)] if name.startswith("FSDP") and catalogue.type_of_class(name.removeprefix("FSDP")):
            return document | {"architectures": [name.removeprefix("FSDP")]}
    return document


def _dtype_changes(document: dict[str, Any], name: str, *, nested: bool) -> dict[str, Any]:
    """Its dtype keys, and those of its `nested` configs, in which transformers 4 loads each part."""
    changes: dict[str, Any] = {key: name for key in ("dtype", "torch_dtype") if document.get(key)}
    for key, inner in document.items():
        if nested and isinstance(inner, dict) and "model_type" in inner:
            changes[key] = inner | _dtype_changes(inner, name, nested=True)
    return changes


def _only_seems_tied(document: dict[str, Any]) -> bool:
    """Whether its tie is a class's habit: transformers 5 calls every T5 tied, and 4 every model with a text part."""
    text = document.get("text_config")
    if isinstance(text, dict) and text.get(TIED) is False:
        return True
    return document.get("scale_decoder_outputs") is False or document.get("model_type") in ("mt5", "umt5")


def _has_its_own_head(source: Source) -> bool:
    tensors = list(source.tensors.values())
    return any(name.endswith(HEAD) and tensors.count(tensor) == 1 for name, tensor in source.tensors.items())


def with_plain_numbers(document: dict[str, Any]) -> dict[str, Any]:
    """With a number wherever a key says that one is meant. transformers rejects "48" and 48.0 where it expects 48."""
    return {key: _plain(key, value) for key, value in document.items()}


def _plain(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return with_plain_numbers(value)
    number = as_number(value)
    if type(number) not in (int, float) or not abs(number) < 1e30:
        return value
    if _WHOLE.search(key) and number == int(number):
        return int(number)
    return float(number) if _REAL.search(key) and isinstance(value, str) else value

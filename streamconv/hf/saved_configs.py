"""The transformers configs in a checkpoint, pickled as objects or saved as dicts, as config.json would hold them."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from streamconv.core.checkpoint import PICKLED_CLASS, ConfigSource
from streamconv.hf import catalogue

_DEEPEST = 4
_BASE_KEY = re.compile(r"(^|_)model(_(name|id|path|name_or_path))?$")
_HUB_ID = re.compile(r"[\w.-]+/([a-z]+[0-9]?)([.-][\w.-]*)?")


def with_model_types(sources: Sequence[ConfigSource]) -> list[ConfigSource]:
    """Each source with a `model_type` for every pickled class, and after it the transformers configs nested in it."""
    found = []
    for source in sources:
        source = replace(source, values=_as_saved(source.values))
        found += [source, *_nested(source, _DEEPEST)]
    return found


def is_transformers_config(values: dict[str, Any]) -> bool:
    """A trainer's own arguments may have a `model_type` too, but they are no config.json."""
    return isinstance(values.get("model_type"), str) and not values.keys().isdisjoint(
        ("architectures", "transformers_version")
    )


def own_class(values: dict[str, Any]) -> str | None:
    """What to call a saved config whose class is not one of transformers', or is lost. None for any other."""
    if PICKLED_CLASS in values:
        return str(values[PICKLED_CLASS])
    # `vars(config)` has these, but no model_type, which is the class's.
    is_bare_state = "model_type" not in values and {"_name_or_path", "id2label"} <= values.keys()
    return "class-less transformers" if is_bare_state else None


def base_model_type(sources: Sequence[ConfigSource]) -> str | None:
    """The model type that a trainer's settings name by a hub id, as in `model_name: google/gemma-2b`."""
    for source in sources:
        for key, value in source.values.items():
            found = _HUB_ID.fullmatch(value.lower()) if isinstance(value, str) and _BASE_KEY.search(key) else None
            if found and catalogue.has_model_type(found[1]):
                return found[1]
    return None


def _as_saved(values: dict[str, Any]) -> dict[str, Any]:
    values = {key: _as_saved(value) if isinstance(value, dict) else value for key, value in values.items()}
    dotted = values.get(PICKLED_CLASS)
    if not isinstance(dotted, str) or not dotted.startswith("transformers."):
        return values
    model_type = catalogue.model_type_of(dotted.rpartition(".")[2])
    if model_type is None:
        return values
    # The rest, such as `_attn_implementation_internal`, is the state of a process and not of the model.
    public = {key: value for key, value in values.items() if not key.startswith("_")}
    return {"architectures": None} | public | {"model_type": model_type}


def _nested(source: ConfigSource, depth: int) -> Iterator[ConfigSource]:
    if not depth or is_transformers_config(source.values) or own_class(source.values):
        return
    for key, value in source.values.items():
        if isinstance(value, dict):
            inner = ConfigSource(f"{source.origin}, under {key}", value)
            if is_transformers_config(value) or own_class(value):
                yield inner
            yield from _nested(inner, depth - 1)

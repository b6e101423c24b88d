"""The transformers configs in a checkpoint, pickled as objects or saved as dicts, as config.json would hold them."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from streamconv.core.checkpoint import PICKLED_CLASS, ConfigSource
from streamconv.model import catalogue

_DEEPEST = 4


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
    """The class of a pickled config that transformers does not have, whose model only its own code knows."""
    return str(values[PICKLED_CLASS]) if PICKLED_CLASS in values else None


def model_types_in(values: dict[str, Any]) -> set[str]:
    own = {values["model_type"]} if isinstance(values.get("model_type"), str) else set()
    return own.union(*(model_types_in(value) for value in values.values() if isinstance(value, dict)))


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

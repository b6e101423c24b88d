"""A model's config as a flat table in one spelling, and where two such tables differ."""

import json
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec import UNSET, Struct

from streamconv.architectures.base import activation_name
from streamconv.architectures.key_words import ACTIVATION_KEYS, as_number
from streamconv.architectures.rope_config import effective_rope, nested_configs, with_usual_rope_keys
from streamconv.support.privacy import without_secrets

WHOLE_FILE = "*"  # in place of a key, for a file that only one side has
_ROPE_TABLE = "rope_parameters"
_UNSCALED = (None, "default", "mrope", "axial")  # the class decides which of these it computes
_OF_ANY_ROPE = ("rope_type", "type", "rope_theta", "partial_rotary_factor")


class ConfigDifference(Struct, frozen=True):
    """One key's two values. Either is `msgspec.UNSET` where that side does not give the key."""

    a: Any = UNSET
    b: Any = UNSET
    matters: bool = True  # it changes what is computed, or may
    default: Any = UNSET  # if so, what the class takes on the side that does not give the key, where that is known

    @property
    def is_doubtful(self) -> bool:
        """Whether it may matter only because one side's value is not known."""
        return self.matters and UNSET in (self.a, self.b) and self.default is UNSET


Differences = dict[str, ConfigDifference]


def spoken(key: str) -> str:
    """A key as people are shown it. A whole file goes by its name."""
    return key.removesuffix(f":{WHOLE_FILE}")


def differing(a: Mapping[str, Any], b: Mapping[str, Any], matters: Callable[[str, Any, Any], bool]) -> Differences:
    """The dotted keys whose values differ. `matters` is asked about each key and its two values."""
    tables, found = (_public(a), _public(b)), {}
    for key in tables[0] | tables[1]:
        ours, theirs = (table.get(key, UNSET) for table in tables)
        if not are_equal(in_one_spelling(key, ours), in_one_spelling(key, theirs)):
            found[key] = ConfigDifference(ours, theirs, matters(key, ours, theirs))
    return found


def _public(document: Mapping[str, Any]) -> dict[str, Any]:
    """Its values by dotted key, as JSON has them. Credentials compute nothing, and a report must not show them."""
    return dict(flattened(without_secrets(json.loads(json.dumps(document, default=str, skipkeys=True)))[0]))


def in_one_spelling(key: str, value: Any) -> Any:
    """A key's value, with one name for each activation, and with numbers for the infinities that JSON lacks."""
    if isinstance(value, list):
        return [as_number(each.get("__float__", each)) if isinstance(each, dict) else each for each in value]
    is_an_activation = isinstance(value, str) and re.search(ACTIVATION_KEYS, key.rpartition(".")[2])
    return activation_name(value) if is_an_activation and value != "swiglu" else value  # which also says: gated


def are_equal(ours: Any, theirs: Any) -> bool:
    """Whether they are one value. Models compute with float32 constants, and llm.c's header holds no more."""
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(are_equal, ours, theirs))
    if all(isinstance(value, float) and 1e-37 < abs(value) < 1e38 for value in (ours, theirs)):
        return struct.pack("f", ours) == struct.pack("f", theirs)
    return bool(ours == theirs) or (ours != ours and theirs != theirs)  # NaN


def reads_the_context(scaling: dict[str, Any]) -> bool:
    """Whether this RoPE depends on max_position_embeddings. Some fill in from it what their table lacks."""
    is_complete = scaling.get("factor") and scaling.get("original_max_position_embeddings")
    return scaling.get("rope_type") == "dynamic" or (
        scaling.get("rope_type") in ("longrope", "yarn") and not is_complete
    )


def with_one_rope(document: Mapping[str, Any]) -> dict[str, Any]:
    """The config, and those nested in it, with RoPE's settings in one spelling."""
    nested = {key: with_one_rope(value) for key, value in nested_configs(dict(document)).items()}
    document = with_usual_rope_keys({**document, **nested})
    tables = document.get(_ROPE_TABLE)
    is_by_type_of_layer = isinstance(tables, dict) and any(isinstance(table, dict) for table in tables.values())
    if is_by_type_of_layer:
        return document
    table = document.get("rope_scaling") or tables
    if not isinstance(table, dict) or table.get("rope_type", table.get("type")) not in _UNSCALED:
        return effective_rope(document)
    sections = {key: value for key, value in table.items() if key not in _OF_ANY_ROPE}  # such as `mrope_section`
    return effective_rope(document | {"rope_scaling": table | {"rope_type": "default"}}) | {
        "rope_scaling": sections or None
    }


def flattened(table: Mapping[Any, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    """Every value by its dotted key. Labels' names stay in their tables."""
    for key, value in table.items():
        if isinstance(value, dict) and value and key not in ("id2label", "label2id"):
            yield from flattened(value, f"{path}{key}.")
        else:
            yield f"{path}{key}", value

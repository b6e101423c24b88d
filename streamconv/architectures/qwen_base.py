"""What the Qwens share: their config's defaults, and a sliding window that several of its keys decide together."""

from collections.abc import Collection
from typing import Any

from streamconv.architectures.base import Count, Field, Index
from streamconv.architectures.llama import LLAMA, SLIDING_WINDOW, defaults
from streamconv.architectures.windows import LayerTypes, length_problems
from streamconv.core.config import Basis, Config, Value
from streamconv.core.layer_types import FULL, SLIDING, TYPES, WINDOW
from streamconv.core.notes import Conflict

SWITCH, FIRST = "use_sliding_window", "max_window_layers"
_LAYERS = "num_hidden_layers"
FIELDS = {
    **defaults(num_key_value_heads=32),
    "max_position_embeddings": Field(Count, usual=32768),
    # Here a window is on whenever it is set, as Mistral's is. Only config.json has a switch.
    WINDOW: SLIDING_WINDOW,
    FIRST: Field(Index, usual=0, computes=True),  # the first layer that has the window
    TYPES: Field(LayerTypes | None, usual=None, computes=True),
}


def respell(document: dict[str, Any]) -> dict[str, Any]:
    """Remove `use_sliding_window` from a config.json, and turn the window off unless that switch was on."""
    document = dict(LLAMA.respell(document))
    if "model_type" not in document and SWITCH not in document:
        return document
    if document.pop(SWITCH, False):
        return {WINDOW: 4096, FIRST: 28} | document
    if isinstance(types := document.get(TYPES), list) and all(kind == FULL for kind in types):
        del document[TYPES]  # it says nothing more, and would overrule --set sliding_window
    return document | {WINDOW: None, FIRST: 0}


def after_set(document: dict[str, Any], changed: Collection[str]) -> dict[str, Any]:
    """Make the window's keys agree after --set. A window that is set is turned on, and stale `layer_types` go."""
    after = dict(document)
    if WINDOW in changed and SWITCH not in changed:
        after[SWITCH] = document[WINDOW] is not None
        if FIRST not in changed and not document.get(SWITCH):
            after[FIRST] = 0
    is_outdated = SWITCH in changed or FIRST in changed or after.get(SWITCH) != document.get(SWITCH)
    if is_outdated and TYPES not in changed:
        after.pop(TYPES, None)
    elif _LAYERS in changed and isinstance(after.get(TYPES), list) and isinstance(after[_LAYERS], int):
        after[TYPES] = after[TYPES][: after[_LAYERS]]
    return after


def complete(config: Config) -> tuple[Config, list[Conflict]]:
    """Complete a config as Llama does, and keep `layer_types` only if some layers have the window and some do not.

    A layout that has one window for all layers can then express every other model.
    """
    config, problems = LLAMA.complete(config)
    if config.basis(FIRST) is Basis.SET and config.basis(TYPES) is not Basis.SET:
        config = config.with_values({TYPES: Value(None, f"--set {FIRST}", Basis.DERIVED)})
    types = _layer_types(config.values)
    problems += length_problems(config, types)
    if SLIDING in types and config[WINDOW] is None:
        problems.append(Conflict("config", f"{TYPES} contains {SLIDING}, but {SWITCH} is not true"))
    if len(set(types)) > 1:
        return config, problems
    plain = {FIRST: 0, TYPES: None, WINDOW: config[WINDOW] if SLIDING in types else None}
    changed = {key: value for key, value in plain.items() if config[key] != value}
    origin = "all layers have the same type of attention"
    return config.with_values({key: Value(value, origin, Basis.DERIVED) for key, value in changed.items()}), problems


def _layer_types(values: dict[str, Any]) -> list[str]:
    if values[TYPES] is not None:
        return list(values[TYPES])
    first = values[_LAYERS] if values[WINDOW] is None else values[FIRST]
    return [FULL if layer < first else SLIDING for layer in range(values[_LAYERS])]


def spell(values: dict[str, Any]) -> dict[str, Any]:
    """Return the fields' values with the window's switch, first layer and `layer_types`, as config.json has them."""
    types = _layer_types(values)
    first = types.index(SLIDING) if SLIDING in types else len(types)
    return values | {SWITCH: SLIDING in types, FIRST: first, TYPES: types}

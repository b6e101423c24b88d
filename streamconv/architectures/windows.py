"""Sliding windows in some layers and full attention in the others."""

from typing import Any, Literal

from msgspec import UNSET
from msgspec.structs import replace

from streamconv.architectures.base import Completion, Count, Field
from streamconv.architectures.llama import SLIDING_WINDOW
from streamconv.core.config import Basis, Config, Value
from streamconv.core.layer_types import FULL, SLIDING, TYPES, WINDOW, pattern
from streamconv.core.notes import Conflict

LayerTypes = list[Literal["sliding_attention", "full_attention"]]
_LAYERS = "num_hidden_layers"


def _other_windows(config: Config) -> list[dict[str, Any]]:
    """Trainers differ on whether a window counts the token itself. The last three are the releases'."""
    return [{WINDOW: window} for window in (config[WINDOW] + 1, config[WINDOW] - 1, 128, 512, 1024)]


def _other_types(config: Config) -> list[dict[str, Any]]:
    """The releases' two patterns, a window in no layer and in all, and the config's own pattern inverted."""
    layers = config[_LAYERS]
    inverted = [FULL if kind == SLIDING else SLIDING for kind in config[TYPES]]
    return [{TYPES: types} for types in (*(pattern(layers, period) for period in (2, 6, 1, layers + 1)), inverted)]


def fields(window: int, period: int) -> dict[str, Field]:
    """Return the keys for a model whose config.json has this window and this pattern by default."""
    return {
        WINDOW: replace(SLIDING_WINDOW, type=Count, usual=UNSET, transformers=window, fine_alternatives=_other_windows),
        TYPES: Field(
            LayerTypes, usual=lambda config: pattern(config[_LAYERS], period), computes=True, alternatives=_other_types
        ),
    }


def with_layer_types(complete: Completion, period: int) -> Completion:
    """Wrap `complete`, so that it also gives `layer_types` this usual pattern, and checks them."""

    def completed(config: Config) -> tuple[Config, list[Conflict]]:
        config, problems = complete(config)
        usual = pattern(config[_LAYERS], period)
        config = config.with_defaults({TYPES: Value(usual, "the architecture's usual pattern", Basis.ASSUMED)})
        return config, problems + length_problems(config, config[TYPES])

    return completed


def length_problems(config: Config, types: list[str]) -> list[Conflict]:
    """Return a conflict unless `types` has an entry for each layer."""
    if len(types) == config[_LAYERS]:
        return []
    return [config.conflict(f"{TYPES} has {len(types)} entries, but {config.describe(_LAYERS)}", _LAYERS)]

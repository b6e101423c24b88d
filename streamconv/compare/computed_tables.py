"""What a class computes for a table that a folder lacks, so that another folder's stored table can be held to it."""

from typing import NamedTuple

from msgspec.structs import replace

from streamconv.core.dtypes import BF16, F16, F32, F64
from streamconv.core.ops.elementwise import Constants, Sinusoids
from streamconv.core.tensors import Computed, Recipe, copy_of
from streamconv.hf.config import HfConfig
from streamconv.hf.derived_keys import as_loaded, value_of
from streamconv.hf.quirks import SINUSOIDAL

_ROUNDING = {F64: 2.0**-25, F32: 2.0**-25, F16: 2.0**-12, BF16: 2.0**-9}  # at most, of a number from -1 to 1
_FLOAT32_ERROR = 2.0**-22  # relative, of a few operations
# As in tensor2tensor, their frequencies end at exactly 1 / 10000, and transformers computes the angles in float32.
_AS_IN_TENSOR2TENSOR = {"whisper", "fsmt"}


class Implied(NamedTuple):
    """The values that a model has for a tensor that it does not store, and how far rounding may take a stored one."""

    values: Recipe
    slack: float = 0


def computed_table(config: HfConfig, name: str, stored: Recipe) -> Implied | None:
    """What this config's class computes where another folder stores a table. None if its formula is not known here."""
    if stored.dtype not in _ROUNDING:
        return None
    if name.endswith("embed_positions.weight") and len(stored.shape) == 2:
        return _sinusoids(config, name, stored)
    if name.endswith("inv_freq") and config.model_type == "esm" and len(stored.shape) == 1:
        return _frequencies(config, name, stored)
    return None


def _sinusoids(config: HfConfig, name: str, stored: Recipe) -> Implied | None:
    rows, width = stored.shape
    slack = _ROUNDING[stored.dtype] + _FLOAT32_ERROR
    if config.model_type in _AS_IN_TENSOR2TENSOR and width > 2 and width % 2 == 0:
        padding = value_of(config, "pad_token_id") if config.model_type == "fsmt" else None
        op, slack = Sinusoids(width // 2, steps=width // 2 - 1, zero_row=padding), slack + rows * _FLOAT32_ERROR
    elif config.model_types.intersection(SINUSOIDAL.split()):
        op = Sinusoids((width + 1) // 2, steps=width / 2)
    else:
        return None
    return Implied(copy_of(name, Computed(stored.shape, op)), slack)


def _frequencies(config: HfConfig, name: str, stored: Recipe) -> Implied | None:
    """They span orders of magnitude, so they are rounded as the stored ones were, and no slack stands for that."""
    theta, (count,) = value_of(as_loaded(config), "rope_theta"), stored.shape
    if not isinstance(theta, int | float) or not 1 <= theta < 1e30:
        return None
    values = Computed(stored.shape, Constants(tuple(theta ** (-step / count) for step in range(count))))
    return Implied(replace(copy_of(name, values), dtype=stored.dtype), _FLOAT32_ERROR)

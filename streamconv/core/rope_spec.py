"""The settings that decide RoPE's frequencies. engine/rope_frequencies.py computes them."""

from math import log, pi, prod
from typing import Any, NamedTuple

from streamconv.core.views import Box, Shape

ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
UNSCALED = {"rope_type": "default"}
YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}  # what transformers assumes


class Rope(NamedTuple):
    """A model's RoPE settings, which are enough to compute its frequencies."""

    theta: float
    head_size: int
    scaling: dict[str, Any]  # as config.json has it, with one of ROPE_TYPES
    context: int
    length: int = 0  # of the text, on which two of the scalings depend

    @property
    def trained_length(self) -> int:
        return int(self.scaling.get("original_max_position_embeddings") or self.context)

    @property
    def factor(self) -> float:
        return float(self.scaling.get("factor") or self.context / self.trained_length)


def linear_scaling(factor: Any) -> dict[str, Any]:
    """Return config.json's table for positions that are divided by a factor."""
    return {"rope_type": "linear", "factor": factor}


def llama3_scaling(factor: Any, low: Any = 1.0, high: Any = 4.0, context: Any = 8192) -> dict[str, Any]:
    """Return config.json's table for Llama 3's scaling. The defaults are those of all of Meta's releases."""
    bands = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": context}
    return {"rope_type": "llama3", "factor": factor} | bands


def llama3_divisors(rope: Rope) -> list[float]:
    """Return what Llama 3's scaling divides each frequency by: 1 for the high ones, and the factor for the low."""
    few, many = rope.scaling["low_freq_factor"], rope.scaling["high_freq_factor"]
    divisors = []
    for feature in range(0, rope.head_size, 2):
        turns = rope.trained_length / (2 * pi * rope.theta ** (feature / rope.head_size))
        slowed = 0 if turns > many else 1 if turns <= few else (many - turns) / (many - few)
        divisors.append(1 / (1 - slowed + slowed / rope.factor))
    return divisors


def yarn_mscale(factor: float, weight: float) -> float:
    """Return YaRN's correction of attention's temperature, with this weight on the logarithm of the factor."""
    return 1 + 0.1 * weight * log(max(1, factor))


def yarn_gain(rope: Rope) -> float:
    """Return the factor by which YaRN multiplies queries and keys."""
    scaling = rope.scaling
    if scaling.get("attention_factor"):
        return float(scaling["attention_factor"])
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return yarn_mscale(rope.factor, scaling["mscale"]) / yarn_mscale(rope.factor, scaling["mscale_all_dim"])
    return yarn_mscale(rope.factor, 1)


def position_axis(shape: Shape) -> int | None:
    """Return the axis of a stored RoPE table that counts positions, or None if it holds only the frequencies.

    An axis before it may stack the cosines and the sines, and one after it may pair them.
    """
    long = [axis for axis, size in enumerate(shape) if size > 2]
    return long[0] if long and prod(shape[long[0] + 1 :]) > 1 else None


def position_box(shape: Shape, position: int) -> Box:
    """Return the box of a stored RoPE table that has one position, or all of it if it holds only the frequencies."""
    positions = position_axis(shape)
    return tuple((position, position + 1) if axis == positions else (0, size) for axis, size in enumerate(shape))

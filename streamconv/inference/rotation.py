"""RoPE: how fast each pair of a head's features turns, under each of transformers' scalings."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from streamconv.core.config import Config
from streamconv.core.tensors import Array
from streamconv.errors import ConfigError


class _Rope(NamedTuple):
    theta: float
    head_size: int
    scaling: dict[str, Any]
    context: int
    length: int  # of the text, on which two of the scalings depend

    @property
    def trained_length(self) -> int:
        return int(self.scaling.get("original_max_position_embeddings") or self.context)

    @property
    def factor(self) -> float:
        return float(self.scaling.get("factor") or self.context / self.trained_length)

    def plain(self, stretch: float = 1) -> Array:
        exponents = np.arange(0, self.head_size, 2, dtype=np.float32) / self.head_size
        return 1 / np.float32(self.theta * stretch) ** exponents


class _Turning(NamedTuple):
    speeds: Array  # in radians a position
    gain: float = 1  # on queries and on keys


def _dynamic(rope: _Rope) -> _Turning:
    overshoot = max(0, rope.length / rope.context - 1)
    return _Turning(rope.plain(stretch=(1 + rope.factor * overshoot) ** (rope.head_size / (rope.head_size - 2))))


def _blended(rope: _Rope, slowed_share: Array) -> Array:
    """Between the plain speeds, and those divided by the factor."""
    share = np.clip(slowed_share, 0, 1)
    return np.asarray(rope.plain() * (1 - share + share / rope.factor))


def _llama3(rope: _Rope) -> _Turning:
    turns = rope.plain() * rope.trained_length / (2 * math.pi)
    few, many = rope.scaling["low_freq_factor"], rope.scaling["high_freq_factor"]
    return _Turning(_blended(rope, (many - turns) / (many - few)))


def _yarn(rope: _Rope) -> _Turning:
    scaling = rope.scaling

    def pair_that_makes(turns: float) -> float:
        return rope.head_size / 2 * math.log(rope.trained_length / (2 * math.pi * turns), rope.theta)

    def gain_for(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, rope.factor))

    first, last = pair_that_makes(scaling.get("beta_fast") or 32), pair_that_makes(scaling.get("beta_slow") or 1)
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.head_size - 1)
    speeds = _blended(rope, (np.arange(rope.head_size // 2) - first) / (last - first or 0.001))
    gain = gain_for(1)
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        gain = gain_for(scaling["mscale"]) / gain_for(scaling["mscale_all_dim"])
    return _Turning(speeds, scaling.get("attention_factor") or gain)


def _longrope(rope: _Rope) -> _Turning:
    divisors = rope.scaling["long_factor" if rope.length > rope.trained_length else "short_factor"]
    gain = math.sqrt(1 + math.log(max(1, rope.factor), rope.trained_length))
    return _Turning(rope.plain() / np.asarray(divisors), rope.scaling.get("attention_factor") or gain)


_SCALINGS: dict[str, Callable[[_Rope], _Turning]] = {
    "default": lambda rope: _Turning(rope.plain()),
    "linear": lambda rope: _Turning(rope.plain() / rope.factor),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


class Rotation:
    """For the positions from `start` to `stop`, in a text of `length` tokens."""

    def __init__(self, config: Config, start: int, stop: int, length: int) -> None:
        scaling = config["rope_scaling"] or {"rope_type": "default"}
        rope = _Rope(config["rope_theta"], config["head_dim"], scaling, config["max_position_embeddings"], length)
        if scaling["rope_type"] not in _SCALINGS:
            cause = f"its RoPE is of the type {scaling['rope_type']}, which `sample` cannot run"
            raise ConfigError(config.where, cause, f"It runs {', '.join(_SCALINGS)}.")
        try:
            speeds, gain = _SCALINGS[scaling["rope_type"]](rope)
            angles = np.outer(np.arange(start, stop, dtype=np.float32), speeds.astype(np.float32))
            self.cos, self.sin = np.cos(angles) * float(gain), np.sin(angles) * float(gain)
        except (ArithmeticError, TypeError, ValueError) as error:
            cause = f"{config.describe('rope_scaling')} cannot be computed: {error}"
            raise ConfigError(config.where, cause, "Mend it, or give --set rope_scaling.KEY=VALUE") from None

    def turn(self, heads: Array) -> None:
        """In place, on (token, head, feature). Features j and j + size/2 are a pair, as Hugging Face has them."""
        first, second = np.split(heads, 2, axis=2)
        cos, sin = self.cos[:, None], self.sin[:, None]
        turned = first * cos - second * sin
        second *= cos
        second += first * sin
        first[...] = turned

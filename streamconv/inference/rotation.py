"""RoPE, applied to queries and keys."""

import numpy as np

from streamconv.core.config import Config
from streamconv.core.rope_spec import ROPE_TYPES, Rope
from streamconv.core.tensors import Array
from streamconv.engine.rope_frequencies import frequencies
from streamconv.errors import ConfigError


class Rotation:
    """For the positions from `start` to `stop`, in a text of `length` tokens."""

    def __init__(self, config: Config, start: int, stop: int, length: int) -> None:
        scaling = config["rope_scaling"] or {"rope_type": "default"}
        rope = Rope(config["rope_theta"], config["head_dim"], scaling, config["max_position_embeddings"], length)
        if scaling["rope_type"] not in ROPE_TYPES:
            cause = f"its RoPE is of the type {scaling['rope_type']}, which `sample` cannot run"
            raise ConfigError(config.where, cause, f"It runs {', '.join(ROPE_TYPES)}.")
        try:
            speeds, gain = frequencies(rope)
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

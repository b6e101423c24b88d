"""The settings that decide RoPE's frequencies. engine/rope_frequencies.py computes them."""

from math import prod
from typing import Any, NamedTuple

from streamconv.core.views import Shape

ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")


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


def position_axis(shape: Shape) -> int | None:
    """Return the axis of a stored RoPE table that counts positions, or None if it holds only the frequencies.

    An axis before it may stack the cosines and the sines, and one after it may pair them.
    """
    long = [axis for axis, size in enumerate(shape) if size > 2]
    return long[0] if long and prod(shape[long[0] + 1 :]) > 1 else None

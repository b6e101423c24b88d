"""RoPE's frequencies under each of transformers' scalings, and whether a stored table has them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from streamconv.core.rope_spec import Rope, llama3_divisors, yarn_gain
from streamconv.core.tensors import Array

# A table may have passed through bfloat16 twice, as frequencies and as sines, or through float16's subnormals.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 0.015, 1e-7
# Code applies these while it runs, so the frequencies that it stores are the plain ones.
_APPLIED_LATER = ("linear", "dynamic", "longrope")


class Frequencies(NamedTuple):
    """RoPE's inverse frequencies, and the factor by which its scaling multiplies queries and keys."""

    speeds: Array  # in radians a position
    gain: float = 1  # on queries and on keys


def frequencies(rope: Rope) -> Frequencies:
    """Compute the RoPE frequencies for these settings, as transformers does."""
    return _SCALINGS[rope.scaling["rope_type"]](rope)


def fits_table(rope: Rope, row: Array, *, has_positions: bool) -> bool:
    """Whether these are RoPE's frequencies, or the row of position 1 in a table of angles, sines, or sines and cosines.

    Each code base orders and repeats them in its own way, so only their sorted magnitudes are compared.
    """
    speeds, gain = frequencies(rope)
    candidates = [speeds]
    if has_positions:
        waves = [np.sin(speeds), np.concatenate([np.sin(speeds), np.cos(speeds)])]
        candidates += [wave * factor for wave in waves for factor in (1, gain)]
    elif rope.scaling["rope_type"] in _APPLIED_LATER:
        candidates.append(_plain(rope))
    stored = np.sort(np.abs(row))
    repeated = (np.sort(each).repeat(len(row) // len(each)) for each in candidates if len(row) % len(each) == 0)
    return any(np.allclose(stored, each, _RELATIVE_ERROR, _ABSOLUTE_ERROR) for each in repeated)


def theta_of_table(rope: Rope, row: Array, *, has_positions: bool) -> float | None:
    """Return the round theta with which unscaled RoPE gives this row, or None. The lowest frequency implies it."""
    lowest, pairs = float(np.abs(row).min()), rope.head_size // 2
    if pairs < 2 or not 1e-15 < lowest < 1:
        return None
    estimate = lowest ** (-pairs / (pairs - 1))
    plain = rope._replace(scaling={"rope_type": "default"})
    rounded = (float(f"{estimate:.{digits}g}") for digits in (1, 2, 3))
    return next((n for n in rounded if fits_table(plain._replace(theta=n), row, has_positions=has_positions)), None)


def _plain(rope: Rope, stretch: float = 1) -> Array:
    exponents = np.arange(0, rope.head_size, 2, dtype=np.float32) / rope.head_size
    return 1 / np.float32(rope.theta * stretch) ** exponents


def _dynamic(rope: Rope) -> Frequencies:
    overshoot = max(0, rope.length / rope.context - 1)
    return Frequencies(_plain(rope, stretch=(1 + rope.factor * overshoot) ** (rope.head_size / (rope.head_size - 2))))


def _yarn(rope: Rope) -> Frequencies:
    scaling = rope.scaling

    def pair_that_makes(turns: float) -> float:
        return rope.head_size / 2 * math.log(rope.trained_length / (2 * math.pi * turns), rope.theta)

    first, last = pair_that_makes(scaling.get("beta_fast") or 32), pair_that_makes(scaling.get("beta_slow") or 1)
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.head_size - 1)
    slowed = np.clip((np.arange(rope.head_size // 2) - first) / (last - first or 0.001), 0, 1)
    return Frequencies(_plain(rope) * (1 - slowed + slowed / rope.factor), yarn_gain(rope))


def _longrope(rope: Rope) -> Frequencies:
    divisors = rope.scaling["long_factor" if rope.length > rope.trained_length else "short_factor"]
    gain = math.sqrt(1 + math.log(max(1, rope.factor), rope.trained_length))
    return Frequencies(_plain(rope) / np.asarray(divisors), rope.scaling.get("attention_factor") or gain)


_SCALINGS: dict[str, Callable[[Rope], Frequencies]] = {
    "default": lambda rope: Frequencies(_plain(rope)),
    "linear": lambda rope: Frequencies(_plain(rope) / rope.factor),
    "dynamic": _dynamic,
    "llama3": lambda rope: Frequencies(_plain(rope) / np.asarray(llama3_divisors(rope), np.float32)),
    "yarn": _yarn,
    "longrope": _longrope,
}

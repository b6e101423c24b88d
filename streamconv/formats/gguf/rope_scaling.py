"""Hugging Face's `rope_scaling` in GGUF, both ways.

Linear scaling and YaRN are keys. Llama 3's scaling is a tensor, with a divisor for each of RoPE's frequencies.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from streamconv.core.rope_spec import Rope, llama3_divisors, llama3_scaling, yarn_gain

_TYPE, _FACTOR, _OLD_FACTOR = "rope.scaling.type", "rope.scaling.factor", "rope.scale_linear"
_ORIGINAL, _GAIN = "rope.scaling.original_context_length", "rope.scaling.attn_factor"
SCALING_KEYS = (_TYPE, _FACTOR, _OLD_FACTOR, _ORIGINAL, _GAIN)
_FIXED_IN_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_TOLERANCE = 2e-5  # llama.cpp's converter works its divisors out in float32


class GgufScaling(NamedTuple):
    """A scaling as a GGUF file has it."""

    keys: dict[str, Any]  # without the architecture's prefix
    divisors: Sequence[float] = ()


def to_gguf(rope: Rope) -> GgufScaling | None:
    """Return the keys and divisors with which llama.cpp computes this scaling, or None if it cannot."""
    scaling, kind = rope.scaling, rope.scaling["rope_type"]
    if kind == "linear":
        return GgufScaling({_TYPE: kind, _FACTOR: rope.factor})
    if kind == "llama3":
        return GgufScaling({}, llama3_divisors(rope))
    if kind == "longrope":
        is_constant = scaling["short_factor"] == scaling["long_factor"] and scaling.get("attention_factor") == 1
        return GgufScaling({}, scaling["long_factor"]) if is_constant else None
    is_usual = all(scaling.get(key) in (None, value) for key, value in _FIXED_IN_YARN.items())
    if kind != "yarn" or not is_usual or rope.factor < 1:
        return None
    keys = {_TYPE: kind, _FACTOR: rope.factor, _ORIGINAL: rope.trained_length}
    gain = yarn_gain(rope) / _usual_gain(rope)  # llama.cpp applies it on top of its own
    return GgufScaling(keys if gain == 1 else keys | {_GAIN: gain})


def from_gguf(stored: GgufScaling, plain: Rope) -> dict[str, Any] | None:
    """Return the `rope_scaling` of a model with these settings, or raise `ValueError` if transformers has none."""
    keys = stored.keys
    kind, gain = keys.get(_TYPE, "linear"), keys.get(_GAIN, 1)
    factor = 1 if kind == "none" else keys.get(_FACTOR) or keys.get(_OLD_FACTOR) or 1
    if kind == "yarn" and not stored.divisors:
        trained = keys.get(_ORIGINAL) or plain.context
        scaling = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": trained}
        usual = _usual_gain(plain._replace(scaling=scaling))
        return scaling if gain == 1 else scaling | {"attention_factor": float(f"{gain * usual:.7g}")}
    if kind not in ("linear", "none") or gain != 1:
        raise ValueError(f"its RoPE scaling, of the type {kind} and with an attention factor of {gain}, is unknown")
    if not stored.divisors:
        return None if factor == 1 else {"rope_type": kind, "factor": factor}
    divisors = [factor * each for each in stored.divisors]
    for scaling in _llama3_scalings(plain, largest=float(f"{max(divisors):.6g}")):
        pairs = zip(llama3_divisors(plain._replace(scaling=scaling)), divisors, strict=True)
        if all(math.isclose(*pair, rel_tol=_TOLERANCE) for pair in pairs):
            return scaling
    # LongRoPE takes any divisors as they are.
    lists = dict.fromkeys(("short_factor", "long_factor"), divisors)
    unscaled = {"factor": 1.0, "attention_factor": 1.0, "original_max_position_embeddings": plain.context}
    return {"rope_type": "longrope", **lists, **unscaled}


def _usual_gain(rope: Rope) -> float:
    return yarn_gain(rope._replace(scaling={"factor": rope.factor}))


def _llama3_scalings(plain: Rope, largest: float) -> Iterator[dict[str, Any]]:
    """The round settings that may have given some divisors, Meta's own first. The largest divisor is the factor."""
    lengths = (8192, *(1 << bits for bits in range(4, 21)), plain.context)
    for low, high, length in product((1.0, 2.0), (4.0, 8.0, 16.0, 32.0, 3.0), lengths):
        yield llama3_scaling(largest, low, high, length)

"""Hugging Face's `rope_scaling` in GGUF, both ways.

Linear scaling and YaRN are keys. Llama 3's scaling is a tensor, with a divisor for each of RoPE's frequencies.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from streamconv.core.rope_spec import Rope, llama3_divisors, llama3_scaling, yarn_gain, yarn_mscale

_TYPE, _FACTOR, _OLD_FACTOR = "rope.scaling.type", "rope.scaling.factor", "rope.scale_linear"
_ORIGINAL, _GAIN = "rope.scaling.original_context_length", "rope.scaling.attn_factor"
SCALING_KEYS = (_TYPE, _FACTOR, _OLD_FACTOR, _ORIGINAL, _GAIN)
SCORES_WEIGHT = "rope.scaling.yarn_log_multiplier"
_TOLERANCE = 2e-5  # llama.cpp's converter works its divisors out in float32


class GgufScaling(NamedTuple):
    """A scaling as a GGUF file has it."""

    keys: dict[str, Any]  # without the architecture's prefix
    divisors: Sequence[float] = ()


def to_gguf(rope: Rope) -> GgufScaling | None:
    """Return the keys and divisors with which llama.cpp computes this scaling, or None if it cannot.

    llama.cpp reads none of `YARN_DEFAULTS` from a file, so the caller checks those.
    """
    scaling, kind = rope.scaling, rope.scaling["rope_type"]
    if kind == "linear":
        return GgufScaling({_TYPE: kind, _FACTOR: rope.factor})
    if kind == "llama3":
        return GgufScaling({}, llama3_divisors(rope))
    if kind == "longrope":
        is_constant = scaling["short_factor"] == scaling["long_factor"] and scaling.get("attention_factor") == 1
        return GgufScaling({}, scaling["long_factor"]) if is_constant else None
    if kind != "yarn" or rope.factor < 1:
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
        raise ValueError(
            f"the file uses RoPE scaling of type {kind} with an attention factor of {gain}, "
            "which streamconv does not support"
        )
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


def to_deepseeks(rope: Rope) -> GgufScaling | None:
    """The same as `to_gguf` for DeepSeek's YaRN, which also multiplies the scores by the square of a second gain.

    llama.cpp's second gain is RoPE's own times 1 + w ln(factor), where w is SCORES_WEIGHT. Unless w is zero, RoPE's own
    is just the attention factor in the file. For the releases that is 1, and w is a tenth of `mscale_all_dim`.
    """
    stored, logarithm = to_gguf(rope), math.log(rope.factor)
    if stored is None or not logarithm:
        return stored if yarn_gain(rope) == 1 else None
    gain, second = yarn_gain(rope), yarn_mscale(rope.factor, rope.scaling.get("mscale_all_dim") or 0)
    if math.isclose(second, gain, rel_tol=1e-7):
        return stored
    keys = {key: value for key, value in stored.keys.items() if key != _GAIN} | ({} if gain == 1 else {_GAIN: gain})
    return GgufScaling(keys | {SCORES_WEIGHT: (second / gain - 1) / logarithm})


def from_deepseeks(stored: GgufScaling, weight: Any, plain: Rope) -> dict[str, Any] | None:
    """The same as `from_gguf` for DeepSeek's YaRN. `weight` is the value of SCORES_WEIGHT."""
    scaling = from_gguf(stored, plain)
    if scaling is None:
        return None
    is_a_number = type(weight) in (int, float) and math.isfinite(weight)
    is_yarn = scaling["rope_type"] == "yarn" and scaling["factor"] >= 1
    if not is_yarn or not is_a_number or (scaling["factor"] == 1 and _GAIN in stored.keys):
        raise ValueError(
            "with this file's RoPE scaling, "
            "llama.cpp scales attention scores in a way that transformers cannot reproduce"
        )
    if not (logarithm := math.log(scaling["factor"])):
        return scaling
    gain = stored.keys.get(_GAIN, 1) if weight else yarn_gain(plain._replace(scaling=scaling))
    all_dims = round(10 * (gain * (1 + weight * logarithm) - 1) / logarithm, 5)
    own = round(10 * (gain * yarn_mscale(scaling["factor"], all_dims) - 1) / logarithm, 5)
    scaling.pop("attention_factor", None)
    if own and all_dims:
        return scaling | {"mscale": own, "mscale_all_dim": all_dims}
    is_usual = math.isclose(gain, _usual_gain(plain._replace(scaling=scaling)), rel_tol=1e-6)
    return (
        scaling | ({"mscale_all_dim": all_dims} if all_dims else {}) | ({} if is_usual else {"attention_factor": gain})
    )


def _usual_gain(rope: Rope) -> float:
    return yarn_gain(rope._replace(scaling={"factor": rope.factor}))


def _llama3_scalings(plain: Rope, largest: float) -> Iterator[dict[str, Any]]:
    """The round settings that may have given some divisors, Meta's own first. The largest divisor is the factor."""
    lengths = (8192, *(1 << bits for bits in range(4, 21)), plain.context)
    for low, high, length in product((1.0, 2.0), (4.0, 8.0, 16.0, 32.0, 3.0), lengths):
        yield llama3_scaling(largest, low, high, length)

"""The parts that forward passes are built from, on float32 arrays: activations, causal attention and RoPE."""

import math
from collections.abc import Callable

import numpy as np

from streamconv.core.config import Config
from streamconv.core.rope_spec import ROPE_TYPES, Rope
from streamconv.core.tensors import Array
from streamconv.engine.rope_frequencies import frequencies
from streamconv.engine.tiles import even_cuts
from streamconv.errors import ConfigError
from streamconv.inference.runtime.kv_cache import KvCache

# Abramowitz and Stegun's 7.1.26, which is within 1.5e-7. numpy has no erf.
_ERF_SCALE, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_LAPLACE_MEAN, _LAPLACE_DEVIATION = 0.707107, 0.282095


def _normal_cdf(x: Array) -> Array:
    distance = np.abs(x) * math.sqrt(0.5)
    t = 1 / (1 + _ERF_SCALE * distance)
    tail = np.zeros_like(x)
    for term in _ERF_TERMS:
        tail += term
        tail *= t
    tail *= 0.5 * np.exp(-distance * distance)
    return np.where(x < 0, tail, 1 - tail)


def sigmoid(x: Array) -> Array:
    """Return the logistic function of each value."""
    return np.asarray(1 / (1 + np.exp(-x)))


def _tanh_gelu(x: Array) -> Array:
    return np.asarray(0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))))


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_new": _tanh_gelu,
    "gelu_10": lambda x: np.clip(x * _normal_cdf(x), -10, 10),
    "gelu_accurate": _tanh_gelu,
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "silu": lambda x: x * sigmoid(x),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.square(np.maximum(x, 0)),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "linear": lambda x: x,
    "laplace": lambda x: _normal_cdf((x - _LAPLACE_MEAN) / _LAPLACE_DEVIATION),
}


_SCORES = 1 << 17  # the most that are held at once


def attend(
    queries: Array,
    keys: Array,
    values: Array,
    *,
    layer: int,
    start: int,
    cache: KvCache | None,
    window: int | None,
    sinks: Array | None = None,
) -> None:
    """Replace the queries, which are already scaled, with what they attend to. All are (token, head, feature).

    `sinks` has one more score for each query head, which takes its share of the softmax and has no value.
    """
    tokens, key_heads, size = keys.shape
    group, first = queries.shape[1] // key_heads, _first_seen(start, window)
    # A short text's heads go together. Each pass cuts them alike, since the cache has them so.
    held_by_a_head = 2 * (cache.capacity if cache else tokens) * size
    for together in even_cuts(key_heads, max(1, _SCORES // held_by_a_head)):
        heads = slice(together.start * group, together.stop * group)
        entries = np.stack([keys[:, together], values[:, together]], axis=1)
        if cache:
            entries = cache.extended((layer, together.start), entries, start, first)
        own_sinks = None if sinks is None else sinks[heads]
        for cut in query_cuts(tokens, (heads.stop - heads.start) * len(entries)):
            own, position = queries[cut, heads], start - first + cut.start
            own[...] = weighted_values(own, entries[:, 0], entries[:, 1], position, window, own_sinks)


def query_cuts(tokens: int, scores_per_token: int) -> list[slice]:
    """Cut a pass's tokens so that the scores of each cut fit the memory that is set aside for them."""
    return even_cuts(tokens, max(1, _SCORES // scores_per_token))


def weighted_values(
    queries: Array, keys: Array, values: Array, position: int, window: int | None = None, sinks: Array | None = None
) -> Array:
    """Return what the queries attend to, which start at key `position`. All are (token, head, feature)."""
    (tokens, heads, size), key_heads = queries.shape, keys.shape[1]
    first, stop = _first_seen(position, window), position + tokens
    grouped = queries.swapaxes(0, 1).reshape(key_heads, -1, size)
    scores = (grouped @ keys[first:stop].transpose(1, 2, 0)).reshape(heads, tokens, -1)
    ages = np.arange(position, stop)[:, None] - np.arange(first, stop)
    np.copyto(scores, -np.inf, where=(ages < 0) | (ages >= (window or stop)))
    highest = scores.max(axis=2, keepdims=True)
    scores -= highest
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=2, keepdims=True) + (0 if sinks is None else np.exp(sinks[:, None, None] - highest))
    attended = scores.reshape(key_heads, -1, stop - first) @ values[first:stop].swapaxes(0, 1)
    return np.asarray(attended).reshape(heads, tokens, -1).swapaxes(0, 1)


def _first_seen(position: int, window: int | None) -> int:
    return max(0, position - window + 1) if window else 0


class RotaryEmbedding:
    """RoPE for the positions from `start` to `stop`."""

    def __init__(self, rope: Rope, start: int, stop: int) -> None:
        speeds, gain = frequencies(rope)
        angles = np.outer(np.arange(start, stop, dtype=np.float32), speeds.astype(np.float32))[:, None]
        self.cos, self.sin = np.cos(angles) * float(gain), np.sin(angles) * float(gain)

    def apply(self, heads: Array, *, interleaved: bool = False) -> None:
        """Rotate the leading features of (token, head, feature) in place, as many as there are frequencies for.

        Of those, features j and j + size/2 are a pair, or with `interleaved`, features 2j and 2j + 1.
        """
        rotated = heads[:, :, : 2 * self.cos.shape[2]]
        first, second = (rotated[:, :, ::2], rotated[:, :, 1::2]) if interleaved else np.split(rotated, 2, axis=2)
        turned = first * self.cos - second * self.sin
        second *= self.cos
        second += first * self.sin
        first[...] = turned


def require_computable(rope: Rope, config: Config) -> None:
    """Raise if this RoPE, which the config gives, cannot be computed."""
    if rope.scaling["rope_type"] not in ROPE_TYPES:
        cause = f"`sample` does not support the RoPE type {rope.scaling['rope_type']}"
        raise ConfigError(config.where, cause, f"The supported types are {', '.join(ROPE_TYPES)}.")
    try:
        for length in (1, rope.context):  # a scaling may differ for a long text
            RotaryEmbedding(rope._replace(length=length), 0, 1)
    except (ArithmeticError, TypeError, ValueError) as error:
        cause = f"{config.describe('rope_scaling')} cannot be computed: {error}"
        advice = "Correct the config, or override the entry with --set rope_scaling.KEY=VALUE"
        raise ConfigError(config.where, cause, advice) from None

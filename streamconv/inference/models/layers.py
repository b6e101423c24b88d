"""The parts that forward passes are built from, on float32 arrays: activations, causal attention and RoPE."""

import math
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from streamconv.core.config import Config
from streamconv.core.rope_spec import ROPE_TYPES, Rope
from streamconv.core.tensors import Array
from streamconv.engine.rope_frequencies import frequencies
from streamconv.engine.tiles import even_cuts
from streamconv.errors import ConfigError, ResourceError, os_errors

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


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _tanh_gelu(x: Array) -> Array:
    return np.asarray(0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))))


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_new": _tanh_gelu,
    "gelu_10": lambda x: np.clip(x * _normal_cdf(x), -10, 10),
    "gelu_accurate": _tanh_gelu,
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
    "silu": lambda x: x * _sigmoid(x),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.square(np.maximum(x, 0)),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "linear": lambda x: x,
    "laplace": lambda x: _normal_cdf((x - _LAPLACE_MEAN) / _LAPLACE_DEVIATION),
}


_SCORES = 1 << 17  # the most that are held at once


class KvCache:
    """The keys and values of up to `capacity` tokens. They grow with the layers, so they are in a temporary file."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        with _disk_errors():
            self.file = tempfile.TemporaryFile()  # noqa: SIM115

    def extended(self, slot: int, start: int, entries: Array) -> Array:
        """Store one head's entries for the tokens from `start`, and return those of all tokens."""
        size = entries[0].nbytes
        with _disk_errors():
            self.file.seek(slot * self.capacity * size)
            earlier = np.frombuffer(self.file.read(start * size), np.float32)
            self.file.write(entries.data)
            self.file.flush()
        return np.concatenate([earlier.reshape(start, *entries.shape[1:]), entries])

    def close(self) -> None:
        with _disk_errors():
            self.file.close()


def _disk_errors() -> AbstractContextManager[None]:
    return os_errors(ResourceError, "the temporary folder", "Free some space there, or set TMPDIR to another folder.")


def attend(
    queries: Array, keys: Array, values: Array, *, layer: int, start: int, cache: KvCache | None, window: int | None
) -> None:
    """Replace the queries, which are already scaled, with what they attend to. All are (token, head, feature)."""
    tokens, key_heads, _ = keys.shape
    group = queries.shape[1] // key_heads
    for head in range(key_heads):
        entries = np.stack([keys[:, head], values[:, head]], axis=1)
        if cache:
            entries = cache.extended(layer * key_heads + head, start, entries)
        for cut in even_cuts(tokens, max(1, _SCORES // (group * len(entries)))):
            own = queries[cut, head * group : (head + 1) * group]
            own[...] = _weighted_values(own, entries, start + cut.start, window)


def _weighted_values(queries: Array, entries: Array, position: int, window: int | None) -> Array:
    """For the heads that share one head of keys. The first query is at `position`."""
    tokens, heads, size = queries.shape
    first, stop = max(0, position - window + 1) if window else 0, position + tokens
    keys, values = entries[first:stop, 0], entries[first:stop, 1]
    scores = (queries.reshape(-1, size) @ keys.T).reshape(tokens, heads, -1)
    ages = np.arange(position, stop)[:, None, None] - np.arange(first, stop)
    np.copyto(scores, -np.inf, where=(ages < 0) | (ages >= (window or stop)))
    scores -= scores.max(axis=2, keepdims=True)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=2, keepdims=True)
    return np.asarray(scores.reshape(tokens * heads, -1) @ values).reshape(queries.shape)


class RotaryEmbedding:
    """RoPE for the positions from `start` to `stop`, in a text of `length` tokens."""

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
            raise ConfigError(config.where, cause, "Fix it, or give --set rope_scaling.KEY=VALUE") from None

    def apply(self, heads: Array) -> None:
        """In place, on (token, head, feature). Features j and j + size/2 are a pair, as Hugging Face has them."""
        first, second = np.split(heads, 2, axis=2)
        cos, sin = self.cos[:, None], self.sin[:, None]
        turned = first * cos - second * sin
        second *= cos
        second += first * sin
        first[...] = turned

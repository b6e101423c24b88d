"""Each activation that a config may name, on float32 arrays."""

import math
from collections.abc import Callable

import numpy as np

from streamconv.core.tensors import Array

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

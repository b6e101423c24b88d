"""How a router's logits choose each token's experts, and weight them."""

from typing import NamedTuple

import numpy as np

from streamconv.core.tensors import Array
from streamconv.inference.models.layers import sigmoid


class Routes(NamedTuple):
    """Each token's chosen experts and their weights. Both are (token, rank)."""

    experts: Array
    weights: Array


def softmax_routes(logits: Array, top_k: int, *, rescaled: bool) -> Routes:
    """Choose the likeliest experts. If `rescaled`, their weights add up to one."""
    shares = np.exp(logits - logits.max(axis=1, keepdims=True))
    shares /= shares.sum(axis=1, keepdims=True)
    return _weighted(_best(logits, top_k), shares, rescaled)


def sigmoid_routes(logits: Array, bias: Array, top_k: int, *, groups: int, kept_groups: int, rescaled: bool) -> Routes:
    """Choose by sigmoid scores plus a bias, among the groups whose best two are best. The weights lack the bias."""
    scores = sigmoid(logits)
    biased = (scores + bias).reshape(len(scores), groups, -1)
    ranked_groups = _best(np.sort(biased)[:, :, -2:].sum(axis=2), groups)
    np.put_along_axis(biased, ranked_groups[:, kept_groups:, None], -np.inf, axis=1)
    return _weighted(_best(biased.reshape(scores.shape), top_k), scores, rescaled)


def _best(scores: Array, count: int) -> Array:
    return np.argsort(-scores, axis=1, kind="stable")[:, :count].copy()


def _weighted(experts: Array, scores: Array, rescaled: bool) -> Routes:
    weights = np.take_along_axis(scores, experts, axis=1)
    if rescaled:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20  # every sigmoid may be zero
    return Routes(experts, weights)

"""Consumers of a pass's outputs. The logits come a block at a time, since all of them would exceed the budget."""

import math
import threading

import numpy as np

from streamconv.core.tensors import Array

MOST_TOKENS = 4096  # that are scored or compared
HIGHEST_LOSS = 700  # whose exponential a float still holds


class LogitSink:
    """Receives a pass's hidden states and logits. `tokens` says which of the text's tokens the rows belong to."""

    def stage(self, tokens: slice, name: str, hidden: Array) -> None:
        """Take the hidden state after one stage of the model."""

    def logits(self, tokens: slice, columns: slice, logits: Array) -> None:
        """Take the logits of some of the vocabulary. Several threads call this at once, in any order."""
        raise NotImplementedError


class TokenLoss(LogitSink):
    """Accumulates the cross-entropy loss of each token of a text, given the tokens before it."""

    def __init__(self, ids: Array) -> None:
        self._targets = np.append(ids[1:], -1)
        self._log_totals = np.full(len(ids), -np.inf)
        self._of_targets = np.zeros(len(ids))
        self._lock = threading.Lock()

    def logits(self, tokens: slice, columns: slice, logits: Array) -> None:
        highest = logits.max(axis=1)
        log_totals = np.log(np.exp(logits - highest[:, None]).sum(axis=1), dtype=np.float64) + highest
        targets = self._targets[tokens]
        rows = np.flatnonzero((columns.start <= targets) & (targets < columns.stop))
        with self._lock:
            self._log_totals[tokens] = np.logaddexp(self._log_totals[tokens], log_totals)
            self._of_targets[tokens][rows] = logits[rows, targets[rows] - columns.start]

    @property
    def losses(self) -> Array:
        """In nats, for every token but the first."""
        return np.asarray(self._log_totals - self._of_targets)[:-1]


def perplexity(losses: Array) -> float:
    """Return the perplexity of a text from its tokens' losses."""
    return math.exp(min(float(losses.mean()), HIGHEST_LOSS))


class GreedyToken:
    """Finds the token with the highest logit, and of equal ones the first."""

    def __init__(self) -> None:
        self._of_blocks: list[tuple[float, int]] = []

    def logits(self, columns: slice, logits: Array) -> None:
        best = int(logits[0].argmax())
        self._of_blocks.append((-float(logits[0, best]), columns.start + best))

    @property
    def token(self) -> int:
        return min(self._of_blocks)[1]

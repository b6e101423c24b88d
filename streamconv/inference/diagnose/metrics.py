"""Two measures of how right a model is: its perplexity on a text, and its distance from a reference."""

import math
from collections.abc import Generator
from typing import ClassVar, NamedTuple

import numpy as np

from streamconv.core.tensors import Array
from streamconv.inference.reference import Reference, ReferenceDistance, errors_of
from streamconv.inference.runner import Runner
from streamconv.inference.runtime.logit_sinks import HIGHEST_LOSS, TokenLoss
from streamconv.inference.runtime.network import Network
from streamconv.inference.runtime.scheduler import MatMul

FEWEST_TOKENS = 32  # of a text that can tell alternatives apart


class Score(NamedTuple):
    """The logarithm of the measure, so that differences are ratios. Lower is better."""

    value: float
    by_token: Array | None = None

    @property
    def measure(self) -> float:
        return math.exp(self.value)


Scoring = Generator[MatMul, None, Score]


class Metric:
    """A way to score a model, and to decide whether one score is better than another."""

    measure: ClassVar[str]
    indifference: ClassVar[float]  # scores this close are equal, and the likelier alternative is preferred
    tokens: int  # in all
    longest: int  # of one text
    sees_fine_changes = False
    ranks_broken_models = False  # of two models that do not work at all, the one with fewer mistakes scores better

    def score(self, runner: Runner, network: Network) -> Scoring:
        raise NotImplementedError

    def is_clearly_better(self, score: Score, other: Score) -> bool:
        raise NotImplementedError

    def is_a_lead(self, score: Score, other: Score) -> bool:
        """Whether the gain is worth another round, though a second mistake may hide most of it."""
        return self.is_clearly_better(score, other)

    def is_credible(self, score: Score) -> bool:
        """Whether it is too good to come from damage, which can flatten a wrong model's output and so improve it."""
        raise NotImplementedError

    def works(self, score: Score) -> bool:
        """Whether it is so good that no grave mistake can be left."""
        return self.is_credible(score)

    def control(self) -> "Metric | None":
        """A measure on which a model that can be judged does clearly worse."""
        return None


class PerplexityMetric(Metric):
    """Scores a model by its perplexity on a text."""

    measure, indifference = "perplexity", math.log(1.03)

    def __init__(self, ids: Array, vocabulary: int) -> None:
        self.ids, self.vocabulary = ids, vocabulary
        self.tokens = self.longest = len(ids)

    def score(self, runner: Runner, network: Network) -> Scoring:
        loss = TokenLoss(self.ids)
        yield from runner.read(network, self.ids, loss)
        losses = np.minimum(np.nan_to_num(loss.losses, nan=HIGHEST_LOSS), HIGHEST_LOSS)
        return Score(float(losses.mean()), losses)

    def is_clearly_better(self, score: Score, other: Score) -> bool:
        """By a fifth, if the tokens agree enough on that; and in any case by nearly half.

        It must gain on the first tokens too. Past the length that a model was trained on, a wrong theta really helps.
        """
        assert score.by_token is not None and other.by_token is not None
        gains = other.by_token - score.by_token
        standard_error = float(gains.std()) / math.sqrt(len(gains))
        needed = min(math.log(1.45), max(math.log(1.2), 2.5 * standard_error))
        return bool(gains.mean() >= needed and gains[:FEWEST_TOKENS].mean() >= math.log(1.1))

    def is_credible(self, score: Score) -> bool:
        """Better than knowing only how common each token is, which gives about 0.6 of an even guess's loss."""
        return score.value < 0.55 * math.log(self.vocabulary)

    def control(self) -> Metric:
        """The text backwards. A model that has learned nothing of order finds it just as likely."""
        return PerplexityMetric(np.append(self.ids[:1], self.ids[:0:-1]), self.vocabulary)


class ReferenceMetric(Metric):
    """Scores a model by its error against a reference's outputs."""

    measure, indifference = "error", math.log(1.01)
    ranks_broken_models = True
    _NOISE = 2e-7  # of float32 itself

    def __init__(self, reference: Reference) -> None:
        self.reference, self.longest = reference, len(reference.texts[0].ids)
        self.tokens, self.sees_fine_changes = self.longest * len(reference.texts), reference.is_exact

    def score(self, runner: Runner, network: Network) -> Scoring:
        """The geometric mean of the stages' errors, in which an early layer counts as much as the logits."""
        distances = yield from compare(runner, network, self.reference)
        errors = errors_of(self.reference, distances).values()
        return Score(float(np.mean([math.log(error + self._NOISE) for error in errors])))

    def is_clearly_better(self, score: Score, other: Score) -> bool:
        """Within float32's tolerance the error may be our own rounding, which each alternative draws afresh."""
        may_be_rounding = self.reference.is_exact and other.measure < self.reference.tolerance
        return other.value - score.value >= math.log(4 if may_be_rounding else 1.5)

    def is_a_lead(self, score: Score, other: Score) -> bool:
        return other.value - score.value >= math.log(1.03)

    def is_credible(self, score: Score) -> bool:
        """An output of zeros has an error of 1."""
        return score.measure < 0.25

    def works(self, score: Score) -> bool:
        """GPT-2's logits share so large an offset that even a broken model's are within a quarter of them."""
        return score.measure < max(0.03, self.reference.tolerance)


def compare(runner: Runner, network: Network, reference: Reference) -> Generator[MatMul, None, list[ReferenceDistance]]:
    """Run a model on each of the reference's texts, and return its distance from each."""
    distances = [ReferenceDistance(reference, text) for text in reference.texts]
    for text, distance in zip(reference.texts, distances, strict=True):
        yield from runner.read(network, text.ids, distance)
    return distances

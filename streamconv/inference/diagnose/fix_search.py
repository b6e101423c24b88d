"""Search for the set of fixes under which a model scores best, and report it as layout lines and options."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, combinations, islice
from math import prod
from operator import itemgetter
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.tensors import Recipe
from streamconv.inference.diagnose.candidates import CandidateFix, edited, settings_of
from streamconv.inference.diagnose.metrics import Metric, Score
from streamconv.inference.loaded_model import LoadedModel
from streamconv.inference.runner import Runner
from streamconv.inference.runtime.network import Network
from streamconv.inference.runtime.scheduler import Scheduler
from streamconv.layout.toml_format import line_of
from streamconv.support.progress import Progress

State = frozenset[CandidateFix]
AS_MAPPED: State = frozenset()
_MOST_ROUNDS = 6
# Where no single fix gives a working model, sets of fixes are tried, up to this many weights times tokens: about two
# minutes on a laptop. A large model gets a few all the same, and a small one no more than are likely to help.
_WORK_FOR_SETS, _FEWEST_SETS, _MOST_SETS = 4e12, 40, 600
_LARGEST_SET, _MOST_RANKED, _SETS_AT_ONCE = 4, 5000, 12


class FixSearch:
    """A greedy search over sets of fixes. `build` gives the model under some fixes, or None if they do not fit it."""

    def __init__(
        self,
        metric: Metric,
        changes: list[CandidateFix],
        build: Callable[[list[CandidateFix]], Network | None],
        scheduler: Scheduler,
        runner: Runner,
        at_once: int,
        progress: Progress | None,
    ) -> None:
        self.metric, self.changes, self.build = metric, changes, build
        self.scheduler, self.runner, self.at_once, self.progress = scheduler, runner, at_once, progress
        self.scores: dict[State, Score] = {}
        self._tried: set[State] = set()

    def best(self, active_parameters: int) -> State | None:
        """The changes that are each clearly needed. None if nothing that was tried can be judged."""
        is_graded = self.metric.ranks_broken_models
        state = self._descend(AS_MAPPED, among_broken=is_graded)
        affordable = int(_WORK_FOR_SETS / (active_parameters * self.metric.tokens))
        sets = islice(self._untried_sets(), min(max(affordable, _FEWEST_SETS), _MOST_SETS))
        while not self.metric.works(self.scores[state]) and (batch := list(islice(sets, _SETS_AT_ONCE))):
            state = self.ranked([state, *batch])[0]
            if is_graded or self.metric.is_credible(self.scores[state]):
                state = self._descend(state, among_broken=is_graded)
        if not self.metric.is_credible(self.scores[state]):
            return None
        state = self._without_needless(state)
        return state if self.metric.is_credible(self.scores[state]) and self._beats_the_control(state) else None

    def ranked(self, states: Iterable[State]) -> list[State]:
        """Those that fit the model, the best first."""
        states = list(states)
        self._score([state for state in states if state not in self._tried])
        return sorted((state for state in states if state in self.scores), key=lambda state: self.scores[state].value)

    def neighbours(self, state: State) -> list[State]:
        """It with one change made, undone, or put in place of those that it excludes."""
        others = [
            frozenset({change, *(made for made in state if not made.excludes(change))})
            for change in self.changes
            if change not in state
        ]
        return [*(state - {change} for change in self.changes if change in state), *others]

    def _descend(self, state: State, *, among_broken: bool) -> State:
        for _ in range(_MOST_ROUNDS):
            neighbours = self.neighbours(state)
            good_enough = self.scores[self.ranked([state, *neighbours])[0]].value + self.metric.indifference
            fitting = (each for each in (state, *neighbours) if each in self.scores)
            likeliest = next(each for each in fitting if self.scores[each].value <= good_enough)
            is_comparable = among_broken or self.metric.is_credible(self.scores[likeliest])
            if not (is_comparable and self.metric.is_a_lead(self.scores[likeliest], self.scores[state])):
                break
            state = likeliest
        return state

    def _untried_sets(self) -> Iterator[State]:
        """Yield sets of grave fixes, the likeliest first, since grave mistakes hide the gain of fixing any one of them.

        With attention switched off, a model still predicts far better if the rest of it is right. So the rest is
        settled first, and only the fixes of attention must be combined.
        """
        grave = [change for change in self.changes if change.is_grave]
        without = _without_attention(self._network(AS_MAPPED))
        others = [each for each in grave if each.edit and _without_attention(self.build([each])) not in (None, without)]
        build, tools = self.build, (self.scheduler, self.runner, self.at_once, self.progress)
        search = FixSearch(self.metric, others, lambda changes: _without_attention(build(changes)), *tools)
        first = search.ranked(islice(_sets(others, _LARGEST_SET), _FEWEST_SETS))[0]
        rest = search._descend(first, among_broken=True)
        of_attention = [change for change in grave if change not in others]
        sets = [(_rarity(more, grave), rest | more) for more in islice(_sets(of_attention, _LARGEST_SET), _MOST_RANKED)]
        sets += [(_rarity(pair, grave) + 1, pair) for pair in _sets(grave, 2)]  # in case the rest was settled wrongly
        yield from (state for _, state in sorted(sets, key=itemgetter(0)) if state not in self._tried)

    def _without_needless(self, state: State) -> State:
        while state:
            fewer = self.ranked(state - {change} for change in state)
            if not fewer or self.metric.is_clearly_better(self.scores[state], self.scores[fewer[0]]):
                break
            state = fewer[0]
        return state

    def _beats_the_control(self, state: State) -> bool:
        control, network = self.metric.control(), self._network(state)
        if control is None or network is None:
            return True
        (score,) = self.scheduler.run([control.score(self.runner, network)], self.progress)
        return self.metric.is_clearly_better(self.scores[state], score)

    def _network(self, state: State) -> Network | None:
        return self.build([change for change in self.changes if change in state])

    def _score(self, states: list[State]) -> None:
        """As many share each pass as the budget holds."""
        self._tried.update(states)
        groups = [states[first : first + self.at_once] for first in range(0, len(states), self.at_once)]
        for number, group in enumerate(groups):
            known: dict[str, list[Recipe]] = {}
            runs = {}
            for state in group:
                if network := self._network(state):
                    runs[state] = self.metric.score(self.runner, _sharing(network, known))
            scores = self.scheduler.run(list(runs.values()), self._share_of_progress(number, len(groups)))
            self.scores.update(zip(runs, scores, strict=True))

    def _share_of_progress(self, group: int, groups: int) -> Progress | None:
        progress = self.progress
        return progress and (lambda done, total: progress(group * total + done, groups * total))


def _sets(changes: list[CandidateFix], largest: int) -> Iterator[State]:
    """Yield each set of up to this many changes that do not exclude each other, the smallest first."""
    for chosen in chain.from_iterable(combinations(changes, size) for size in range(largest + 1)):
        if not any(one.excludes(other) for one, other in combinations(chosen, 2)):
            yield frozenset(chosen)


def _rarity(state: State, changes: list[CandidateFix]) -> float:
    """Return how unlikely these mistakes are together. Within a topic, `changes` has the likeliest first."""
    return sum(1 + [each for each in changes if each.topic == change.topic].index(change) / 4 for change in state)


def _without_attention(network: Network | None) -> Network | None:
    """Return the network with zeros for the weights of attention, so that each token sees only itself."""
    if network is None:
        return None
    zeros = {
        name: replace(recipe, parts=(), zeros=prod(recipe.shape))
        for name, recipe in network.tensors.items()
        if "attn." in name
    }
    return replace(network, tensors=network.tensors | zeros)


def _sharing(network: Network, known: dict[str, list[Recipe]]) -> Network:
    """With each recipe replaced by an equal one of an earlier network's, so that the passes read it once for both."""
    tensors = {}
    for name, recipe in network.tensors.items():
        variants = known.setdefault(name, [])
        if recipe not in variants:
            variants.append(recipe)
        tensors[name] = variants[variants.index(recipe)]
    return replace(network, tensors=tensors)


class ScoredChange(Struct, frozen=True):
    """One change that was tried, and the model's score."""

    change: str
    score: float


class Diagnosis(Struct, frozen=True, kw_only=True):
    """What --diagnose found: its verdict, the scores, and the rules and --set values that fix the model."""

    verdict: Literal["mistaken", "none better", "cannot judge"]
    measure: str  # "perplexity", or the "error" against a reference
    as_mapped: float
    alternatives: list[ScoredChange]  # each one change from the model as mapped, the best first
    layout: str
    renaming: str | None  # the layout that only renames, which is read before that one
    mistakes: list[ScoredChange] = []  # each change that is needed, with the score when only that one is left undone
    mended: float | None = None  # the score with every fix
    rules: list[str] = []  # the layout's lines, as they should be
    set: dict[str, Any] = {}
    undecided: list[ScoredChange] = []  # further changes that score about as well


def diagnosis_of(search: FixSearch, best: State | None, subject: LoadedModel) -> Diagnosis:
    """Return the report of a finished search, in which `best` is the set of fixes that it chose."""
    scores, state = search.scores, best or AS_MAPPED

    def trials(around: State, states: Iterable[State]) -> list[ScoredChange]:
        return [ScoredChange(change.description, scores[each].measure) for each in states for change in each - around]

    found: dict[str, Any] = {}
    if best is not None:
        close = search.ranked(search.neighbours(best))
        close = [each for each in close if not search.metric.is_clearly_better(scores[best], scores[each])]
        found["undecided"] = trials(best, close)
    made = [change for change in search.changes if change in state]
    if made:
        found["mistakes"] = [
            ScoredChange(change.description, scores.get(state - {change}, scores[AS_MAPPED]).measure) for change in made
        ]
        found["mended"] = scores[state].measure
        found["rules"] = [line_of(edited(rule, made)) for rule in subject.used_rules if edited(rule, made) != rule]
        found["set"] = settings_of(made)
    return Diagnosis(
        verdict="cannot judge" if best is None else "mistaken" if made else "none better",
        measure=search.metric.measure,
        as_mapped=scores[AS_MAPPED].measure,
        alternatives=trials(AS_MAPPED, search.ranked(search.neighbours(AS_MAPPED))),
        layout=subject.layout.name,
        renaming=renaming.name if (renaming := subject.model.source.renaming) else None,
        **found,
    )

"""What a search found, as the lines and the options that mend it."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from streamconv.inference.alternatives import edited, settings_of
from streamconv.inference.search import AS_MAPPED, Search, State
from streamconv.inference.subject import Subject
from streamconv.mapping.spelling import line_of


class Trial(Struct, frozen=True):
    change: str
    score: float


class Diagnosis(Struct, frozen=True, kw_only=True):
    verdict: Literal["mistaken", "none better", "cannot judge"]
    measure: str  # "perplexity", or the "error" against a reference
    as_mapped: float
    alternatives: list[Trial]  # each one change from the model as mapped, the best first
    layout: str
    renaming: str | None  # the layout that only renames, which is read before that one
    mistakes: list[Trial] = []  # each change that is needed, with the score when only that one is left undone
    mended: float | None = None  # the score with all of them
    rules: list[str] = []  # the layout's lines, as they should be
    set: dict[str, Any] = {}
    undecided: list[Trial] = []  # further changes that score about as well


def diagnosis_of(search: Search, best: State | None, subject: Subject) -> Diagnosis:
    scores, state = search.scores, best or AS_MAPPED

    def trials(around: State, states: Iterable[State]) -> list[Trial]:
        return [Trial(change.description, scores[each].measure) for each in states for change in each - around]

    found: dict[str, Any] = {}
    if best is not None:
        close = search.ranked(search.neighbours(best))
        close = [each for each in close if not search.judge.is_clearly_better(scores[best], scores[each])]
        found["undecided"] = trials(best, close)
    made = [change for change in search.changes if change in state]
    if made:
        found["mistakes"] = [
            Trial(change.description, scores.get(state - {change}, scores[AS_MAPPED]).measure) for change in made
        ]
        found["mended"] = scores[state].measure
        found["rules"] = [line_of(edited(rule, made)) for rule in subject.used_rules if edited(rule, made) != rule]
        found["set"] = settings_of(made)
    return Diagnosis(
        verdict="cannot judge" if best is None else "mistaken" if made else "none better",
        measure=search.judge.measure,
        as_mapped=scores[AS_MAPPED].measure,
        alternatives=trials(AS_MAPPED, search.ranked(search.neighbours(AS_MAPPED))),
        layout=subject.layout.name,
        renaming=renaming.name if (renaming := subject.model.source.renaming) else None,
        **found,
    )

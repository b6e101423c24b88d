"""Settle what no shape shows by running the model, with the search of `sample --diagnose`, and list what stays open."""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import combinations
from typing import NamedTuple

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.config import Basis, Value
from streamconv.core.names import Template
from streamconv.drafting.kinds import first_of
from streamconv.drafting.proposal import Proposal
from streamconv.drafting.words import evidence_of_names, weight_of
from streamconv.inference import numpy_backend
from streamconv.inference.diagnose.candidates import CandidateFix, edited, settings_of
from streamconv.inference.diagnose.fix_search import Diagnosis
from streamconv.inference.diagnose.metrics import PerplexityMetric
from streamconv.inference.loaded_model import LoadedModel
from streamconv.inference.sampling import Request, Sample
from streamconv.layout.schema import TensorRule
from streamconv.model.resolve import Purpose
from streamconv.transforms.pipeline import Pipeline

_WORTH_TAKING = 0.99  # of the score: a value that gains this much is the better guess, though not a sure one


class DraftedModel(LoadedModel):
    """The model that a proposal gives, without the tensors and config keys that the proposal cannot explain."""

    def __init__(self, pipeline: Pipeline, proposal: Proposal, *, with_tokenizer: bool) -> None:
        self.proposal, self.unread = proposal, pipeline.model(Purpose.REARRANGE, layout=proposal.layout()).unread
        layout = proposal.layout(ignored=[key.path for key in self.unread])
        super().__init__(pipeline, with_tokenizer=with_tokenizer, layout=layout)

    def after(self, changes: list[CandidateFix]) -> "DraftedModel":
        """Return the model of the proposal with these changes made."""
        proposal, settings = self.proposal, settings_of(changes)
        spelled = proposal.architecture.spell(self.model.config.values | settings)  # TOML has no null
        found = {key: spelled[key] if value is None else value for key, value in settings.items()}
        values = proposal.values | {key: Value(value, "a run", Basis.ASSUMED) for key, value in found.items()}
        values = {key: each for key, each in values.items() if each.value is not None}
        proposal = replace(proposal, rules=self.rules_after(changes), values=values)
        return DraftedModel(self._pipeline, proposal, with_tokenizer=self.tokenizer is not None)

    def changes(self, *, with_fine: bool) -> list[CandidateFix]:
        """The usual alternatives, but none to a value that a config gives; and other pairings of the same tensors."""
        values = self.model.config.entries | self.proposal.values
        given = {key for key, value in values.items() if value.basis in (Basis.READ, Basis.SET)}
        usual = [each for each in super().changes(with_fine=with_fine) if given.isdisjoint(each.settings)]
        outcomes = [{*self.rules_after([each])} for each in usual]
        return usual + [each for each in self._swaps if {*self.rules_after([each])} not in outcomes]

    def rules_after(self, changes: list[CandidateFix]) -> list[TensorRule]:
        return [edited(rule, changes) if rule in self.used_rules else rule for rule in self.proposal.rules]

    def names_rule_out(self, change: CandidateFix) -> bool:
        """Return whether the tensors' names speak against a change, as `gate_proj` does against being `up`."""
        evidence = partial(evidence_of_names, self.proposal.architecture)
        return evidence(self.rules_after([change])) < evidence(self.proposal.rules)

    @cached_property
    def _swaps(self) -> list[CandidateFix]:
        """A change for each two tensors of one shape that their names do not tell apart."""
        rules, tensors, swaps = self.used_rules, self.model.source.tensors, []
        first = {rule: first_of(rule.stored, tensors) for rule in rules}
        forms = {rule: (rule.stored.indices, tensor.shape) for rule, tensor in first.items()}
        biases = {one: other for one in rules for other in rules if weight_of(other.pieces[0]) == one.pieces[0]}
        for one, other in combinations(rules, 2):
            pairs = [(one, other), *([(biases[one], biases[other])] if one in biases and other in biases else [])]
            if first[one] != first[other] and all(forms[left] == forms[right] for left, right in pairs):
                new_names = {old.stored: new.stored for pair in pairs for old, new in (pair, pair[::-1])}
                description = " and ".join(sorted((one.stored.text, other.stored.text))) + " swapped"
                swaps.append(CandidateFix(description, description, edit=partial(_renamed, new_names)))
        return [swap for swap in swaps if not self.names_rule_out(swap)]


def _renamed(new_names: dict[Template, Template], rule: TensorRule) -> TensorRule:
    return replace(rule, stored=new_names.get(rule.stored, rule.stored))


class Findings(NamedTuple):
    """The best model that was found, and what running it has shown."""

    subject: DraftedModel
    result: Sample | None = None
    doubts: frozenset[str] | None = None  # the topics that it has left open, or None if it has settled nothing
    outcome: str = "The model was not run. Add --tokenizer or --reference to settle most guesses by running it."

    def leaves_open(self, topic: str) -> bool:
        return self.doubts is None or topic in self.doubts

    @property
    def is_proven(self) -> bool:
        """Whether it matches a float32 reference."""
        found = self.result.reference if self.result else None
        return found is not None and found.matches and found.dtype == "float32"


def settled(subject: DraftedModel, request: Request, reference: Checkpoint | None) -> Findings:
    """Search for the changes under which the model is best, and run it once more as the layout's text gives it."""
    diagnosis = numpy_backend.sample(subject, replace(request, diagnose=True), reference).diagnosis
    assert diagnosis is not None
    changes, needed = subject.changes(with_fine=True), {each.change for each in diagnosis.mistakes}
    coarse = {each.description for each in subject.changes(with_fine=False)}
    made = [*(each for each in changes if each.description in needed), *_better_values(diagnosis, changes)]
    subject = subject.after(made)
    result = numpy_backend.sample(subject, request, reference)
    if (found := result.reference) and not found.matches:
        error = found.errors[str(found.first_different)]
        outcome = (
            f"The model does NOT match the reference: it first differs at {found.first_different}, by {error:.2g}."
        )
        return Findings(subject, result, outcome=outcome)
    if not found and diagnosis.verdict == "cannot judge":
        outcome = (
            f"Running the model settled nothing: its perplexity is {result.perplexity:,.0f}, and no alternative gives "
            "a working model. It may be undertrained, or trained on other text. Add --text FILE or --reference FILE."
        )
        return Findings(subject, result, outcome=outcome)
    if found:
        outcome = f"The model matches the {found.dtype} reference, within {max(found.errors.values()):.2g}."
    else:
        outcome = f"The model works: its perplexity is {result.perplexity:,.1f}, and no alternative is clearly better."
    best, undecided = Findings(subject, result, outcome=outcome), {each.change for each in diagnosis.undecided}
    untried = set() if best.is_proven else {each.description for each in changes} - coarse
    return best._replace(doubts=frozenset(each.topic for each in changes if each.description in undecided | untried))


def _better_values(diagnosis: Diagnosis, changes: list[CandidateFix]) -> Iterator[CandidateFix]:
    """Yield the config values that score a little better than the best model, though not clearly; the best last."""
    by_description = {change.description: change for change in changes if change.settings}
    for trial in reversed(diagnosis.undecided if diagnosis.measure == PerplexityMetric.measure else []):
        if trial.change in by_description and trial.score < _WORTH_TAKING * (diagnosis.mended or diagnosis.as_mapped):
            yield by_description[trial.change]

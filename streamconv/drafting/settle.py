"""Settle what no shape shows by running the model, with the search of `sample --diagnose`, and list what stays open."""

from contextlib import suppress
from functools import cached_property, partial
from itertools import combinations
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from streamconv.architectures.base import HEAD
from streamconv.core.checkpoint import Checkpoint
from streamconv.core.config import TIED, Basis, Value
from streamconv.core.names import Template
from streamconv.drafting.kinds import first_of
from streamconv.drafting.proposal import TOKENIZER, Proposal
from streamconv.drafting.vocabulary import VOCABULARY, padded, unpadded
from streamconv.drafting.words import evidence_of_names, weight_of
from streamconv.errors import DataError
from streamconv.inference import numpy_backend
from streamconv.inference.diagnose.candidates import CandidateFix, edited, settings_of
from streamconv.inference.diagnose.fix_search import Diagnosis
from streamconv.inference.loaded_model import LoadedModel
from streamconv.inference.reference import Agreement, logit_count
from streamconv.inference.sampling import Request
from streamconv.layout.schema import TensorRule
from streamconv.memory.process import return_freed_memory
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
        values = proposal.values | {key: Value(value, "", Basis.ASSUMED) for key, value in found.items()}
        values = {key: each for key, each in values.items() if each.value is not None}
        proposal = replace(proposal, rules=self.rules_after(changes), values=values)
        return DraftedModel(self._pipeline, proposal, with_tokenizer=False)

    def with_proposal(self, proposal: Proposal) -> "DraftedModel":
        """Return another proposal's model, with the tokenizer of this one."""
        other = DraftedModel(self._pipeline, proposal, with_tokenizer=False)
        other.tokenizer = self.tokenizer
        return other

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
        """A change for each two matrices of one shape, and for each two such vectors that names do not tell apart."""
        rules = [rule for rule in self.used_rules if not (rule.gives(HEAD) and self.model.config[TIED])]
        tensors, swaps = self.model.source.tensors, []
        first = {rule: first_of(rule.stored, tensors) for rule in rules}
        forms = {rule: (rule.stored.indices, tensor.shape) for rule, tensor in first.items()}
        biases = {one: other for one in rules for other in rules if weight_of(other.pieces[0]) == one.pieces[0]}
        for one, other in combinations(rules, 2):
            pairs = [(one, other), *([(biases[one], biases[other])] if one in biases and other in biases else [])]
            if all(forms[left] == forms[right] for left, right in pairs):
                new_names = {old.stored: new.stored for pair in pairs for old, new in (pair, pair[::-1])}
                description = " and ".join(sorted((one.stored.text, other.stored.text))) + " swapped"
                swap = CandidateFix(description, description, edit=partial(_renamed, new_names))
                if len(first[one].shape) - len(one.stack) > 1 or not self.names_rule_out(swap):
                    swaps.append(swap)
        return swaps


def _renamed(new_names: dict[Template, Template], rule: TensorRule) -> TensorRule:
    return replace(rule, stored=new_names.get(rule.stored, rule.stored))


class Findings(NamedTuple):
    """The best model that was found, and what running it has shown."""

    subject: DraftedModel
    outcome: str = "The model was not run. Add --tokenizer or --reference to settle most guesses by running it."
    perplexity: float | None = None
    agreement: Agreement | None = None
    doubts: frozenset[str] | None = None  # the topics that it has left open, or None if it has settled nothing

    def leaves_open(self, topic: str) -> bool:
        return self.doubts is None or topic in self.doubts

    @property
    def is_proven(self) -> bool:
        """Whether it matches a float32 reference."""
        return self.agreement is not None and self.agreement.matches and self.agreement.dtype == "float32"


def settled(subject: DraftedModel, request: Request, reference: Checkpoint | None) -> Findings:
    """Search for the changes under which the model is best, by the reference if there is one.

    Rows beyond the tokenizer's may be untrained padding, whose logits would hide every other gain. So the search runs
    without them. They may also be added tokens, so they are put back unless that makes the model worse.
    """
    rows, tokens = subject.model.config[VOCABULARY], subject.tokenizer and subject.tokenizer.size
    is_open = tokens and not reference and subject.model.config.basis(VOCABULARY) is Basis.DERIVED
    cut = padded(subject.proposal, rows, Value(tokens, TOKENIZER, Basis.ASSUMED)) if is_open else subject.proposal
    if cut is subject.proposal:
        return _searched(subject, request, reference)
    found = _searched(subject.with_proposal(cut), request, reference)
    best = found.subject.proposal
    whole = subject.with_proposal(unpadded(best))
    is_padding = _perplexity(subject.with_proposal(best), request) < _WORTH_TAKING * _perplexity(whole, request)
    return found if is_padding else found._replace(subject=whole)


def _perplexity(subject: DraftedModel, request: Request) -> float:
    return_freed_memory()
    with suppress(DataError):  # rows that were never initialised may hold NaN
        return numpy_backend.sample(subject, request, None).perplexity or inf
    return inf


def _searched(subject: DraftedModel, request: Request, reference: Checkpoint | None) -> Findings:
    diagnosis = numpy_backend.sample(subject, replace(request, diagnose=True), reference).diagnosis
    assert diagnosis is not None
    return_freed_memory()
    changes = {change.description: change for change in subject.changes(with_fine=True)}
    made = [changes[each.change] for each in diagnosis.mistakes]
    if reference:
        found = _by_reference(subject.after(made), replace(request, text=None), reference)
        is_conclusive = found.agreement is not None and found.agreement.matches
    else:
        found, is_conclusive = _by_perplexity(subject, made, changes, diagnosis), diagnosis.verdict != "cannot judge"
    tried = changes if found.is_proven else [change.description for change in subject.changes(with_fine=False)]
    left_open = (changes.keys() - tried) | {each.change for each in diagnosis.undecided}
    return found._replace(doubts=frozenset(changes[each].topic for each in left_open) if is_conclusive else None)


def _by_reference(subject: DraftedModel, request: Request, reference: Checkpoint) -> Findings:
    found = numpy_backend.sample(subject, request, reference).reference
    assert found is not None
    outcome = f"The model matches the {found.dtype} reference, within {max(found.errors.values()):.2g}."
    if stage := found.first_different:
        outcome = (
            f"The model does NOT match the reference: the relative error is {found.errors[stage]:.2g} at {stage}, "
            "where it first differs. Your code may compute something that this architecture does not."
        )
    if (logits := logit_count(reference)) and logits < subject.network.vocabulary:
        outcome += (
            f" The model has more logits than the reference. If those are padding, draft and convert with --set "
            f"{VOCABULARY}={logits}."
        )
    return Findings(subject, outcome, agreement=found)


def _by_perplexity(
    subject: DraftedModel, made: list[CandidateFix], changes: dict[str, CandidateFix], diagnosis: Diagnosis
) -> Findings:
    perplexity = diagnosis.mended or diagnosis.as_mapped
    if diagnosis.verdict == "cannot judge":
        outcome = (
            f"Running the model settled nothing: its perplexity is {perplexity:.3g}, and no alternative gives a "
            "working model. It may be undertrained, or trained on other text. Add --text FILE or --reference FILE."
        )
        return Findings(subject, outcome, perplexity)
    value = next((each for each in diagnosis.undecided if changes[each.change].settings), None)
    if value and value.score < _WORTH_TAKING * perplexity:
        made, perplexity = [*made, changes[value.change]], value.score
    outcome = f"The model works: its perplexity is {perplexity:,.1f}, and no alternative is clearly better."
    return Findings(subject.after(made), outcome, perplexity)

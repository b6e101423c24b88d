"""List what a draft still assumes, as comments that tell its user what to look for in the model's code."""

from collections.abc import Iterator

from msgspec.structs import replace

from streamconv.core.config import Basis
from streamconv.core.names import LAYER
from streamconv.drafting.proposal import TOKENIZER, Guess
from streamconv.drafting.settle import DraftedModel, Findings
from streamconv.drafting.vocabulary import VOCABULARY
from streamconv.errors import LayoutError
from streamconv.hf import catalogue
from streamconv.inference.diagnose.candidates import CandidateFix
from streamconv.layout.toml_format import as_toml, line_of
from streamconv.support.text import listed

_MOST_ALTERNATIVES = 5


def remaining_guesses(found: Findings) -> list[Guess]:
    """Return what neither the shapes, the names, the configs nor a run have decided."""
    subject, is_disproven = found.subject, found.agreement is not None and not found.agreement.matches
    by_topic: dict[str, list[CandidateFix]] = {}
    for change in subject.changes(with_fine=True):
        if is_disproven or not subject.names_rule_out(change):
            by_topic.setdefault(change.topic, []).append(change)
    of_rules = (
        _of_rules(subject, changes)
        for topic, changes in by_topic.items()
        # A change to every square matrix adds nothing to the changes to each.
        if changes[0].edit and found.leaves_open(topic) and changes[0].covers.isdisjoint(by_topic)
    )
    if found.is_proven:  # any other rules that match too compute the same
        return list(_of_values(found, by_topic))
    return [*_of_the_model(subject), *_of_values(found, by_topic), *filter(None, of_rules)]


def _of_the_model(subject: DraftedModel) -> Iterator[Guess]:
    proposal, model_type = subject.proposal, subject.model.source.configs.model_type
    architecture = proposal.architecture
    comment = (
        f"The tensors fit {architecture.model_class}, but they cannot show that your code computes the same. Look for "
        "another kind of norm, scaled embeddings, scaled RoPE or a sliding window."
    )
    if model_type not in (None, architecture.name) and catalogue.has_model_type(model_type):
        comment += f" The config says that this is a {model_type} model, which probably computes something else."
    yield Guess("the architecture", "", comment)
    if rule := next((rule for rule in proposal.rules if rule.stored.offsets), None):
        first = rule.stored.offsets[LAYER]
        comment = f"The layers are taken to be numbered from {first}. Check that the checkpoint lacks no earlier layer."
        yield Guess("the first layer", rule.stored.text, comment)
    if proposal.unmapped:
        names = [name.text for name in (*proposal.dropped, *proposal.unmapped)]
        comment = (
            f"{architecture.model_class} has no place for {listed([name.text for name in proposal.unmapped])}, so "
            "converting refuses the checkpoint. If those are all zero, list them under `zeros`, which is checked. If "
            "the model's outputs do not depend on them, use this as `drop`:"
        )
        yield Guess("tensors without a rule", "", comment, [f"drop = {as_toml(names)}"])


def _of_values(found: Findings, by_topic: dict[str, list[CandidateFix]]) -> Iterator[Guess]:
    subject = found.subject
    for key, value in subject.proposal.values.items():
        is_the_context = key == subject.proposal.architecture.context_key  # which no run can show
        is_open = found.leaves_open(key) if key in by_topic else is_the_context or not found.is_proven
        if value.basis is not Basis.ASSUMED or not is_open or key == "head_dim":  # which goes with the number of heads
            continue
        others = [as_toml(each.settings[key]) for each in by_topic.get(key, ()) if each.settings[key] is not None]
        comment = f"{key} is taken from `{value.origin}`." if value.origin else f"No config gives {key}."
        if is_the_context:
            comment += " It should be the longest sequence that the model was trained on."
        elif value.origin == TOKENIZER:
            comment = (
                "The embedding's rows beyond the tokenizer's make the model worse, so they are cut off as padding."
            )
        elif key == VOCABULARY:
            comment = f"The embedding has more rows than the config's {key}, and the rest are cut off as padding."
        elif others:
            comment += f" Other common values are {', '.join(others[:_MOST_ALTERNATIVES])}."
        yield Guess(key, key, comment)


def _of_rules(subject: DraftedModel, changes: list[CandidateFix]) -> Guess | None:
    """Return the guess that these alternatives to each other call into question, or None if no rule can say them."""
    first = changes[0]
    try:
        replace(subject.proposal, rules=subject.rules_after([first])).layout()
    except LayoutError:  # such as pieces that alternate though each has a slice of its own
        return None
    pairs = zip(subject.proposal.rules, subject.rules_after([first]), strict=True)
    old, new = zip(*((before, after) for before, after in pairs if before != after), strict=True)
    others = " Other orders are possible too." if len(changes) > 1 else ""
    comment = f"Your model may instead have {first.description}.{others} In that case, write:"
    return Guess(first.topic, old[0].stored.text, comment, list(map(line_of, new)))

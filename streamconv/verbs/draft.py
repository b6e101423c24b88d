"""`layouts --draft`: write a layout for a checkpoint in unknown names."""

import time
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.notes import Note
from streamconv.core.result import Result
from streamconv.drafting.first_draft import first_draft
from streamconv.drafting.guesses import remaining_guesses
from streamconv.drafting.proposal import Proposal
from streamconv.drafting.settle import DraftedModel, Findings, settled
from streamconv.errors import ConfigError, LayoutError
from streamconv.inference.reference import logit_count, open_reference
from streamconv.inference.sampling import Request
from streamconv.memory import guard
from streamconv.memory.process import peak_rss
from streamconv.model.open_source import OpenedSource
from streamconv.options import Options
from streamconv.support.text import listed
from streamconv.transforms.context import TransformContext
from streamconv.transforms.pipeline import Pipeline


class Draft(Result, Struct, frozen=True, kw_only=True):
    """The result of `draft_layout`: the layout file's text, and how far it can be trusted."""

    text: str
    architecture: str
    outcome: str  # of running the model, for people
    perplexity: float | None  # None if the model was not run on a text
    matches_reference: bool | None  # None if there is no reference
    guesses: list[str]  # the subject of each comment in the text that marks a guess
    unmapped: list[str]  # the kinds of tensor that have no rule, and for which `convert` will refuse the source
    notes: list[Note]
    seconds: float
    peak_rss: int


def draft(opened: OpenedSource, options: Options, request: Request, started: float) -> Draft:
    """Pair the tensors, and run the model if there is a tokenizer or a reference."""
    pipeline = Pipeline(TransformContext(options=options, opened=opened, online=True, dequantize="yes"))
    reference = None if request.reference is None else open_reference(request.reference)
    with guard.limit_to(options.max_memory):
        subject = _loaded(pipeline, first_draft(pipeline, logit_count(reference) if reference else None), request)
    found = settled(subject, request, reference) if subject.tokenizer or reference else Findings(subject)
    proposal = replace(found.subject.proposal, guesses=remaining_guesses(found), outcome=found.outcome)
    if found.is_proven:  # and so the outputs do not depend on them
        proposal = replace(proposal, dropped=[*proposal.dropped, *proposal.unmapped], unmapped=[])
    return Draft(
        text=proposal.text(),
        architecture=proposal.architecture.name,
        outcome=found.outcome,
        perplexity=found.perplexity,
        matches_reference=found.agreement.matches if found.agreement else None,
        guesses=[guess.subject for guess in proposal.guesses],
        unmapped=[name.text for name in proposal.unmapped],
        notes=_notes(pipeline, found.subject),
        seconds=time.perf_counter() - started,
        peak_rss=peak_rss(),
    )


def _loaded(pipeline: Pipeline, proposal: Proposal, request: Request) -> DraftedModel:
    """The model, with the tokenizer that `sample` would use. It needs one only if a tokenizer or a text is named."""
    try:
        return DraftedModel(pipeline, proposal, with_tokenizer=request.scores_text)
    except ConfigError:
        if request.text or pipeline.options.tokenizer not in (None, "none"):
            raise
    return DraftedModel(pipeline, proposal, with_tokenizer=False)


def _notes(pipeline: Pipeline, subject: DraftedModel) -> list[Note]:
    notes = []
    with suppress(LayoutError):  # the source only resembles a built-in layout
        if (found := pipeline.detected.match) and found.rules.keys() >= pipeline.detected.source.tensors.keys():
            text = f"These names are those of the built-in layout {found.layout.name}, which needs no --from."
            notes.append(Note("names", text))
    if subject.unread:
        keys = listed([key.path for key in subject.unread])
        notes.append(Note("config", f"These config keys may change the model's outputs, so convert will ask: {keys}."))
    return notes

"""Run a known model within the budget: score a text, write, compare with a reference, and diagnose."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.config import as_ids
from streamconv.core.files import Extent
from streamconv.core.notes import Note
from streamconv.core.tensors import Array, main_dtype
from streamconv.engine.blas import blas_on_one_thread
from streamconv.engine.checks import run_checks
from streamconv.engine.pool import Engine
from streamconv.engine.reads import Reads
from streamconv.errors import DataError
from streamconv.inference import sampling
from streamconv.inference.diagnose.evaluate import check_by_perplexity, check_by_reference
from streamconv.inference.diagnose.metrics import FEWEST_TOKENS
from streamconv.inference.loaded_model import LoadedModel
from streamconv.inference.reference import ModelSizes, Reference, token_count
from streamconv.inference.runner import Runner, floats_held
from streamconv.inference.runtime.logit_sinks import MOST_TOKENS, TokenLoss, perplexity
from streamconv.inference.runtime.network import BoxReader
from streamconv.inference.runtime.pass_budget import PassBudget, make_pass_budget
from streamconv.inference.runtime.scheduler import Scheduler, Steps
from streamconv.inference.runtime.thread_pool import BandThreadPool
from streamconv.inference.sampling import USUAL_TOKENS, Request, Sample, notes_on_score
from streamconv.memory import costs
from streamconv.planning.budget import needs_of, notes_on_growth
from streamconv.storage.local_copy import LocalCopy
from streamconv.support.text import counted, file_size
from streamconv.tokenizers.encode import encode

_WEIGHTS_TO_WRITE = 16e9  # read for the tokens that are written by default: half a minute on two cores
_REMOTE_COST = 100  # of a weight, against a local one


class _Tokens(NamedTuple):
    scored: Array
    prompt: Array
    to_write: int  # tokens
    stream: sampling.TextStream
    notes: list[Note]


@blas_on_one_thread()
def sample(subject: LoadedModel, request: Request, reference_file: Checkpoint | None) -> Sample:
    """Do what the request asks with the architecture's own forward pass, within the memory budget."""
    network, options = subject.network, subject.options
    text = sampling.read_text(request.text)
    memory = _pass_budget(subject, request, text, reference_file)
    copy = LocalCopy(_extents(subject))
    tokens = _tokens(subject, request, text, downloads=not copy.fits) if request.scores_text else None
    reader = BoxReader(mmap=not options.no_mmap)
    reference = None
    if reference_file:
        positions = network.context if network.architecture.has_learned_positions else None
        sizes = ModelSizes(network.vocabulary, network.width, network.layers, positions)
        reference = Reference(reference_file, sizes, reader)

    notes = [*subject.notes, *(tokens.notes if tokens else ()), *(reference.notes if reference else ())]
    notes += notes_on_growth(options, memory.budget, "this model")
    score = found = diagnosis = None
    with Engine(memory.budget, spool_path=None) as engine:
        run_checks(engine, subject.model.checks)
    with copy.made(memory.budget.read_ahead, request.progress), closing(BandThreadPool(memory.budget)) as pool:
        scheduler = Scheduler(pool, network)
        if tokens:
            score = _score_and_write(subject, request, tokens, scheduler, Runner(reader, memory.tokens_in_a_pass(2)))
        if reference:
            found, diagnosis, more_notes = check_by_reference(subject, request, reference, scheduler, memory)
            notes += more_notes
        elif tokens and request.diagnose:
            diagnosis, more_notes = check_by_perplexity(subject, request, tokens.scored, scheduler, memory)
            notes += more_notes
    subject.sources.check_unchanged()
    if score is not None and math.isnan(score):
        if not (diagnosis and diagnosis.mistakes):
            advice = "`streamconv verify SRC DST` lists any tensors of a converted model that contain NaN."
            raise DataError(subject.sources.place, "the model's outputs are NaN", advice)
        score = None
    return Sample(
        prompt=request.prompt,
        continuation=tokens.stream.continuation if tokens else "",
        perplexity=score,
        device="cpu",
        text=request.text,
        reference=found,
        diagnosis=diagnosis,
        notes=notes + notes_on_score(score, network.vocabulary, subject.tokenizer.size if subject.tokenizer else None),
    )


def _extents(subject: LoadedModel) -> Iterator[Extent]:
    """Yield the byte ranges of a remote source's weights, which every pass would otherwise download."""
    reads = Reads()
    if any(file.remote for file in subject.sources.files):
        for recipe in subject.network.tensors.values():
            yield from reads.of(recipe)


def _pass_budget(subject: LoadedModel, request: Request, text: str, reference: Checkpoint | None) -> PassBudget:
    """Made before any text is encoded, so that a budget is refused before it is spent. A byte is at most one token."""
    scored, prompt = (min(len(each.encode()) + 2, MOST_TOKENS) for each in (text, request.prompt))
    written = prompt + (USUAL_TOKENS if request.tokens is None else request.tokens)
    longest = max(min(subject.network.context, max(scored, written)), token_count(reference) if reference else 0)
    held = parsing = 0
    if tokenizer := subject.tokenizer:
        loaded = tokenizer.runnable.loading_memory + costs.ENCODED_CHARACTER * len((text + request.prompt).encode())
        held, parsing = loaded + int(tokenizer.memory * costs.TOKENIZER_RETAINED), loaded + tokenizer.memory
    return make_pass_budget(
        needs_of(subject.sources, subject.recipes, subject.options),
        subject.network,
        subject.options,
        floats_held=floats_held(subject.network, longest),
        held=held,
        earlier=parsing,
        longest=longest,
        varying=subject.can_be_changed
        and (request.diagnose or reference is not None),  # a doubtful match is diagnosed too
    )


def _tokens(subject: LoadedModel, request: Request, text: str, *, downloads: bool) -> _Tokens:
    network, tokenizer = subject.network, subject.tokenizer
    assert tokenizer is not None
    (text_ids, given_ids), losses, spelling = encode(tokenizer.origin, tokenizer.runnable.file, [text, request.prompt])
    sampling.require_in_vocabulary(tokenizer.origin, [*text_ids, *given_ids], network.vocabulary)
    fewest = FEWEST_TOKENS if request.diagnose and not request.reference else 2
    on_losses = sampling.check_encoded(tokenizer.origin, losses)
    where = request.text or subject.sources.place
    scored, notes = sampling.ids_to_score(where, text, text_ids, network.context, fewest)

    known = {key: [n for n in as_ids(ids) if 0 <= n < network.vocabulary] for key, ids in tokenizer.ids.items()}
    stops = known["eos_token_id"]
    prompt = sampling.prompt_ids(tokenizer.origin, given_ids, known["bos_token_id"] + stops, network.context)
    count = request.tokens
    if count is None:
        cost = network.active_parameters * (_REMOTE_COST if downloads else 1)
        count = max(1, min(USUAL_TOKENS, int(_WEIGHTS_TO_WRITE / cost)))
        if count < USUAL_TOKENS:
            size = file_size(network.active_parameters * main_dtype(network.tensors.values()).size)
            each = f"each token {'downloads' if downloads else 'reads'} {size} of weights"
            notes.append(
                Note(
                    "sampling",
                    f"Generation is limited to {counted(count, 'token')}, because {each}. Use --tokens N for more.",
                )
            )
    stream = sampling.TextStream(request.prompt, prompt, spelling.text, stops, request.show)
    return _Tokens(scored, prompt, min(count, network.context - len(prompt)), stream, on_losses + notes)


def _score_and_write(
    subject: LoadedModel, request: Request, tokens: _Tokens, scheduler: Scheduler, runner: Runner
) -> float:
    """The text's first pass is the prompt's too."""
    network, loss = subject.network, TokenLoss(tokens.scored)
    runs: list[Steps] = [runner.read(network, tokens.scored, loss)]
    if tokens.to_write:
        runs.append(runner.write(network, tokens.prompt, tokens.to_write, tokens.stream.wants_more))
    scheduler.run(runs, _until(lambda: tokens.stream.has_begun, request))
    if tokens.to_write:
        tokens.stream.finish()
    return perplexity(loss.losses)


def _until(has_ended: Callable[[], bool], request: Request) -> Callable[[int, int], None]:
    """Progress, until the text itself shows it."""

    def progress(done: int, total: int) -> None:
        if request.progress and not has_ended():
            request.progress(done, total)

    return progress

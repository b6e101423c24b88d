"""Check a model by a reference or by its perplexity, and say what the check leaves in doubt."""

from streamconv.core.config import Basis
from streamconv.core.dtypes import BF16, F16
from streamconv.core.notes import Note
from streamconv.core.tensors import Array, main_dtype
from streamconv.inference.diagnose.candidates import CandidateFix
from streamconv.inference.diagnose.fix_search import Diagnosis, FixSearch, diagnosis_of
from streamconv.inference.diagnose.metrics import Metric, PerplexityMetric, ReferenceMetric, compare
from streamconv.inference.diagnose.rule_fixes import PAIRING
from streamconv.inference.loaded_model import LoadedModel
from streamconv.inference.reference import TOLERANCES, Agreement, Reference, agreement
from streamconv.inference.runner import Runner
from streamconv.inference.runtime.network import BoxReader
from streamconv.inference.runtime.pass_budget import PassBudget
from streamconv.inference.runtime.scheduler import Scheduler
from streamconv.inference.sampling import Request

_USUAL_ERROR = 5e-6  # of a right model, against a float32 reference
_SAFE_LENGTH = 72  # tokens: the fixed paragraph's, which few models were trained on less than


def check_by_perplexity(
    subject: LoadedModel, request: Request, ids: Array, scheduler: Scheduler, memory: PassBudget
) -> tuple[Diagnosis, list[Note]]:
    """Diagnose a model by its perplexity on these ids. Return the diagnosis, and notes on its limits."""
    notes: list[Note] = []
    context_key = subject.network.architecture.context_key
    if subject.network.config.basis(context_key) is Basis.ASSUMED and len(ids) > _SAFE_LENGTH:
        ids = ids[:_SAFE_LENGTH]
        notes.append(
            Note(
                "sampling",
                f"The context length is unknown, so only {_SAFE_LENGTH} tokens were scored. To score more, add "
                f"--set {context_key}=N.",
            )
        )
    return _diagnose(subject, request, PerplexityMetric(ids, subject.network.vocabulary), scheduler, memory), notes


def check_by_reference(
    subject: LoadedModel, request: Request, reference: Reference, scheduler: Scheduler, memory: PassBudget
) -> tuple[Agreement, Diagnosis | None, list[Note]]:
    """Compare a model with a reference. Return the agreement, any diagnosis, and notes on their limits.

    The model is diagnosed if the request asks for that, or if the tolerance alone would prove nothing.
    """
    found = _agreement(subject, [], request, reference, scheduler, memory)
    assert found is not None
    notes, diagnosis, doubt = _on_precision(subject, found) + _on_length(subject, reference), None, None
    if not subject.can_be_changed:
        return found, None, notes
    if found.matches and reference.is_exact and max(found.errors.values()) > _USUAL_ERROR:
        doubt = "The error is larger than float32 rounding usually causes"
    elif (
        found.matches and not reference.is_exact and _passes_when_wrong(subject, request, reference, scheduler, memory)
    ):
        doubt = "This reference would also match with a wrong head count or RoPE interleaving"
    if doubt and not request.diagnose:
        notes.append(Note("sampling", f"{doubt}, so --diagnose was run too."))
    if request.diagnose or doubt:
        diagnosis = _diagnose(subject, request, ReferenceMetric(reference), scheduler, memory)
        if diagnosis.mended and diagnosis.mended > found.tolerance:
            notes.append(
                Note(
                    "sampling",
                    "Even with the fix, the model differs from the reference. A suggested value may be only close to "
                    "the real one, or there is another mistake.",
                )
            )
    return found, diagnosis, notes


def _passes_when_wrong(
    subject: LoadedModel, request: Request, reference: Reference, scheduler: Scheduler, memory: PassBudget
) -> bool:
    """An untrained model attends almost evenly, so 16 bits can hide any mistake in its attention."""
    for change in subject.changes(with_fine=False):
        if change.topic not in (PAIRING, "rope_interleave", subject.network.architecture.head_count):
            continue
        if found := _agreement(subject, [change], request, reference, scheduler, memory):
            return found.matches
    return False


def _agreement(
    subject: LoadedModel,
    changes: list[CandidateFix],
    request: Request,
    reference: Reference,
    scheduler: Scheduler,
    memory: PassBudget,
) -> Agreement | None:
    """None if the changes do not fit the model."""
    network = subject.changed(changes)
    if network is None:
        return None
    (distances,) = scheduler.run([compare(_runner(memory), network, reference)], request.progress)
    return agreement(reference, distances)


def _diagnose(
    subject: LoadedModel, request: Request, metric: Metric, scheduler: Scheduler, memory: PassBudget
) -> Diagnosis:
    runner = _runner(memory)
    at_once = memory.alternatives_at_once(min(metric.longest, runner.tokens_in_a_pass))
    changes = subject.changes(with_fine=metric.sees_fine_changes)
    search = FixSearch(metric, changes, subject.changed, scheduler, runner, at_once, request.progress)
    return diagnosis_of(search, search.best(subject.network.active_parameters), subject)


def _runner(memory: PassBudget) -> Runner:
    return Runner(BoxReader(mmap=memory.budget.mmap), memory.tokens_in_a_pass(1))


def _on_length(subject: LoadedModel, reference: Reference) -> list[Note]:
    window, tokens = subject.network.config.get("sliding_window"), len(reference.texts[0].ids)
    if window and window >= tokens:
        return [
            Note("sampling", f"The reference's {tokens:,} tokens are too few to test the sliding window of {window:,}.")
        ]
    return []


def _on_precision(subject: LoadedModel, found: Agreement) -> list[Note]:
    """What the dtypes of the reference and of the weights leave in doubt."""
    weights = main_dtype(subject.network.tensors.values())
    if found.matches and found.dtype != "float32":
        return [
            Note(
                "sampling",
                f"A {found.dtype} reference can hide a mistake, such as a wrong epsilon or theta. Save one in float32.",
            )
        ]
    if not found.matches and weights in (BF16, F16) and max(found.errors.values()) <= TOLERANCES[weights]:
        return [
            Note(
                "sampling",
                f"These weights are {weights.name}. If the reference's model was not, rounding may explain the error.",
            )
        ]
    return []

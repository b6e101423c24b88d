"""An llm.c run folder: numbered models, the markers that say which are complete, and each rank's state."""

import re
from collections.abc import Callable

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.files import Place
from streamconv.errors import SourceError
from streamconv.formats.llmc import state as llmc_state

_MODEL = re.compile(r"model_(\d{8})\.bin")
_MARKER = re.compile(r"DONE_(\d{8})")
_COMPLETE = "complete"


class RunError(SourceError):
    """No step can be read as asked, though the steps can still be listed."""

    steps: dict[int, str]


def is_run(names: list[str]) -> bool:
    return any(_MODEL.fullmatch(name) or _MARKER.fullmatch(name) for name in names)


def steps(folder: Place) -> dict[int, str]:
    names = folder.names()
    models, markers = ({int(m[1]) for m in map(kind.fullmatch, names) if m} for kind in (_MODEL, _MARKER))
    states = dict.fromkeys(models, "incomplete: no DONE marker") | dict.fromkeys(markers, "incomplete: no model file")
    return dict(sorted((states | dict.fromkeys(models & markers, _COMPLETE)).items()))


def read(folder: Place, step: int | None, read_model: Callable[[Place], Checkpoint]) -> Checkpoint:
    found = steps(folder)

    def refusal(where: object, cause: str, advice: str) -> RunError:
        error = RunError(where, cause, advice, [f"step {number}: {state}" for number, state in found.items()])
        error.steps = found
        return error

    chosen = max((number for number in found if found[number] == _COMPLETE), default=None) if step is None else step
    if chosen is None:
        advice = "Wait for the trainer to finish a checkpoint, or choose one with --step."
        raise refusal(folder, "no step has both its model and its DONE marker:", advice)
    name = f"model_{chosen:08d}.bin"
    if not folder.has(name):
        raise refusal(folder, f"has no model for step {chosen}:", "Choose another --step.")
    try:
        checkpoint = read_model(folder / name)
    except SourceError as error:
        found[chosen] = "incomplete: its model cannot be read"
        raise refusal(error.where, error.cause, f"{error.advice} Or choose another --step.") from None
    why = "the newest that is complete" if step is None else found[chosen]
    return replace(checkpoint, steps=found, notes=[*checkpoint.notes, f"Step {chosen} of {folder}: {why}."])


def master_weights(model: Checkpoint) -> Checkpoint:
    numbered = _MODEL.fullmatch(model.place.name)
    if not numbered or not model.format.startswith("llm.c"):
        advice = "Name an llm.c run folder, or a model_NNNNNNNN.bin beside its state files."
        raise SourceError(model.place, "has no state files to take --master-weights from", advice)
    return llmc_state.read(model, int(numbered[1]))

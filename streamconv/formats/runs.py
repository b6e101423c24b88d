"""A run folder holds a model for each of several steps. This chooses one, whichever trainer wrote them."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.files import Place
from streamconv.errors import SourceError


class Step(NamedTuple):
    model: str | None  # the file or folder to open, if it is there
    lacks: str | None = None  # what shows that its save has not finished

    @property
    def state(self) -> str:
        return f"incomplete: {self.lacks}" if self.lacks else "complete"


class RunFolder(NamedTuple):
    name: str
    steps: Callable[[Place], dict[int, Step]]  # empty, unless the folder is of this kind


class RunError(SourceError):
    """No step can be read as asked, though the steps can still be listed."""

    kind: str  # the name of the run folder's row
    steps: dict[int, str]


def read(
    kind: str, folder: Place, steps: dict[int, Step], asked: int | None, open_model: Callable[[Place], Checkpoint]
) -> Checkpoint:
    """The step that was asked for, or else the newest that is complete."""
    states = {number: steps[number].state for number in sorted(steps)}

    def refusal(where: object, cause: str, advice: str, states: dict[int, str]) -> RunError:
        error = RunError(where, cause, advice, [f"step {number}: {state}" for number, state in states.items()])
        error.kind, error.steps = kind, states
        return error

    newest = max((number for number, step in steps.items() if not step.lacks), default=None)
    chosen = newest if asked is None else asked
    if chosen is None:
        advice = "Wait for the trainer to finish a checkpoint, or choose one with --step."
        raise refusal(folder, "no step is complete:", advice, states)
    model = steps[chosen].model if chosen in steps else None
    if model is None:
        raise refusal(folder, f"has no model for step {chosen}:", "Choose another --step.", states)
    try:
        checkpoint = open_model(folder / model)
    except SourceError as error:
        states[chosen] = "incomplete: it cannot be read as asked"
        raise refusal(error.where, error.cause, f"{error.advice} Or choose another --step.", states) from None
    why = "the newest that is complete" if asked is None else states[chosen]
    return replace(checkpoint, steps=states, notes=[*checkpoint.notes, f"Step {chosen} of {folder}: {why}."])

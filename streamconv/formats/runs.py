"""A run folder holds a model for each of several steps. This chooses one, whichever trainer wrote them."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.files import Place
from streamconv.errors import SourceError
from streamconv.formats.subfolders import SUFFIXES
from streamconv.formats.torch.state_dicts import SeveralWeightsError


class Step(NamedTuple):
    model: str | None  # the file or folder to open, if it is there
    lacks: str | None = None  # what shows that its save has not finished
    rivals: tuple[str, ...] = ()  # others with the same number, which another run must have left

    @property
    def state(self) -> str:
        if self.rivals:
            return f"saved more than once: {self.model}, {', '.join(self.rivals)}"
        return f"incomplete: {self.lacks}" if self.lacks else "complete"


class Tracker(NamedTuple):
    """The file in which a trainer names the step that it would resume from."""

    name: str
    step: int


class Run(NamedTuple):
    steps: dict[int, Step]
    tracker: Tracker | None = None
    final: str | None = None  # a model that is no numbered step, and outranks them
    may_be_parts: bool = False  # as `model_0.pt` and `model_1.pt` may be of one model

    @property
    def has_files(self) -> bool:
        """Whether its steps are files, rather than folders."""
        return any(step.model and step.model.endswith(SUFFIXES) for step in self.steps.values())

    @property
    def states(self) -> dict[int, str]:
        return {number: self.steps[number].state for number in sorted(self.steps)}


class RunFolder(NamedTuple):
    name: str
    find: Callable[[Place, list[str]], Run | None]  # given a folder and its names; None unless it is of this kind


class RunError(SourceError):
    """No step can be read as asked, though the steps can still be listed."""

    kind: str  # the name of the run folder's row
    steps: dict[int, str]


def read(
    kind: str, folder: Place, run: Run, asked: int | None, open_model: Callable[[Place], Checkpoint]
) -> Checkpoint:
    """The step that was asked for, or else the one that the trainer names, or else the newest that is complete."""
    states = run.states

    def refusal(where: object, cause: str, advice: str, details: list[str] | None = None) -> RunError:
        listing = [f"step {number}: {state}" for number, state in states.items()]
        error = RunError(where, cause, advice, listing if details is None else details)
        error.kind, error.steps = kind, states
        return error

    chosen, why = _choose(run, asked)
    if chosen is None:
        advice = "Wait for the trainer to finish a checkpoint, or choose one with --step."
        raise refusal(folder, "no step is complete:", advice)
    step = run.steps.get(chosen, Step(None))
    if step.model is None:
        named = f", {why}" if asked is None else ""
        raise refusal(folder, f"has no model for step {chosen}{named}:", "Choose another --step.")
    if step.rivals:
        raise refusal(folder, f"has several models for step {chosen}:", "Name the one you mean as the source.")
    try:
        checkpoint = open_model(folder / step.model)
    except SeveralWeightsError:  # as every step would have
        raise
    except SourceError as error:
        states[chosen] = "it cannot be read as asked"
        advice = error.advice if len(states) == 1 else f"{error.advice} Or choose another --step."
        raise refusal(error.where, error.cause, advice, error.details) from None
    if run.may_be_parts and asked is None:
        _refuse_parts(folder, run, checkpoint, open_model)
    why = why or states[chosen]
    notes = [*checkpoint.notes, f"Step {chosen} of {folder}: {why}."]
    if asked is None:
        newer = [(number, each) for number, each in sorted(run.steps.items()) if number > chosen]
        notes += [f"Step {number} is newer, but {each.state}." for number, each in newer if each.lacks]
    return replace(checkpoint, steps=states, notes=notes)


def with_steps_passed_over(checkpoint: Checkpoint, folder: Place, run: Run) -> Checkpoint:
    """A run's final model, which says that there are steps too."""
    if not run.steps:
        return checkpoint
    note = f"This is the final model of {folder}. Its steps go up to {max(run.steps)}, and --step chooses one."
    return replace(checkpoint, steps=run.states, notes=[*checkpoint.notes, note])


def _refuse_parts(folder: Place, run: Run, chosen: Checkpoint, open_model: Callable[[Place], Checkpoint]) -> None:
    """Refuse numbered files that hold different tensors, as steps never do."""
    names = [str(run.steps[number].model) for number in sorted(run.steps)]
    other = next(name for name in names if name != chosen.place.name)
    if open_model(folder / other).tensors.keys() != chosen.tensors.keys():
        cause = "holds several checkpoints, which are not steps of one model:"
        raise SourceError(folder, cause, "Name the one you mean as the source.", names)


def _choose(run: Run, asked: int | None) -> tuple[int | None, str | None]:
    """A step's number, and why it is the default if it is."""
    if asked is not None:
        return asked, None
    if run.tracker:
        return run.tracker.step, f"the one that `{run.tracker.name}` names"
    complete = [number for number, step in run.steps.items() if not step.lacks]
    return max(complete, default=None), "the newest that is complete"

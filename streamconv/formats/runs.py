"""A run folder holds a model for each of several steps. This chooses one, whichever trainer wrote them."""

import re
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.file_roles import WEIGHTS_SUFFIXES
from streamconv.core.files import Place
from streamconv.core.notes import Note, without_kind
from streamconv.errors import ReadOptionError, SourceError
from streamconv.formats.subfolders import NAME_ONE
from streamconv.formats.torch.state_dicts import SeveralWeightsError

_EPOCH = re.compile(r"epoch[-_=]?([0-9]{1,15})")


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
    text: str
    step: int | None  # None unless the text is that of a step


class Run(NamedTuple):
    steps: dict[int, Step]
    tracker: Tracker | None = None
    final: str | None = None  # the folder that the trainer itself puts above any steps
    may_be_parts: bool = False  # as `model_0.pt` and `model_1.pt` may be of one model
    is_surveyed: bool = True  # other weights beside the steps may be its final model, or put the newest in doubt

    @property
    def newest(self) -> int | None:
        """Of the complete steps."""
        return max((number for number, step in self.steps.items() if not step.lacks), default=None)

    @property
    def has_files(self) -> bool:
        """Whether its steps are files, rather than folders."""
        return any(step.model and step.model.endswith(WEIGHTS_SUFFIXES) for step in self.steps.values())

    @property
    def states(self) -> dict[int, str]:
        return {number: self.steps[number].state for number in sorted(self.steps)}


class RunFolder(NamedTuple):
    name: str
    find: Callable[[Place, list[str]], Run | None]  # given a folder and its names; None unless it is of this kind


class RunError(ReadOptionError):
    """No step can be read as asked, though the steps can still be listed."""

    kind: str  # the name of the run folder's row
    steps: dict[int, str]


def refusal(kind: str, run: Run, where: object, cause: str, advice: str, details: list[str] | None = None) -> RunError:
    """Its details are the steps, unless it is given others."""
    if details is None:
        details = [f"step {number}: {state}" for number, state in run.states.items()]
    error = RunError(where, cause, advice, details)
    error.kind, error.steps = kind, run.states
    return error


def read(
    kind: str, folder: Place, run: Run, asked: int | None, open_model: Callable[[Place], Checkpoint]
) -> Checkpoint:
    """The step that was asked for, or else the one that the trainer names, or else the newest that is complete."""
    chosen, why = (asked, None) if asked is not None else _default(kind, folder, run)
    step = run.steps.get(chosen, Step(None))
    if step.model is None:
        raise refusal(kind, run, folder, f"has no model for step {chosen}:", "Choose another --step.")
    if step.rivals:
        raise refusal(kind, run, folder, f"has several models for step {chosen}:", NAME_ONE)
    try:
        checkpoint = open_model(folder / step.model)
    except SeveralWeightsError:  # as every step would have
        raise
    except SourceError as error:
        another = " Or choose another --step." if len(run.steps) > 1 and not isinstance(error, ReadOptionError) else ""
        wrapped = refusal(kind, run, error.where, error.cause, error.advice + another, error.details)
        wrapped.steps[chosen] = "it cannot be read as asked"
        raise wrapped from None
    if run.may_be_parts and asked is None:
        _refuse_parts(folder, run, checkpoint, open_model)
    notes = without_kind(checkpoint.notes, "step")  # of DeepSpeed's own run folder, inside this one
    notes.append(Note("step", f"Step {chosen} of {folder}: {why or step.state}."))
    if asked is None:
        newer = [(number, each) for number, each in sorted(run.steps.items()) if number > chosen]
        notes += [Note("source", f"Step {number} is newer, but {each.state}.") for number, each in newer]
    return replace(checkpoint, steps=run.states, notes=notes)


def with_steps_passed_over(checkpoint: Checkpoint, folder: Place, run: Run) -> Checkpoint:
    """A run's final model, which says that there are steps too."""
    if not run.steps:
        return checkpoint
    if run.tracker and list(run.steps) == [run.tracker.step]:  # one save, of which these weights are the gathered form
        return replace(checkpoint, steps=run.states)
    note = f"This is the final model of {folder}. Its steps go up to {max(run.steps)}, and --step chooses one."
    return replace(checkpoint, steps=run.states, notes=[*checkpoint.notes, Note("source", note)])


def _default(kind: str, folder: Place, run: Run) -> tuple[int, str]:
    """A step's number, and why it is that one."""
    if tracker := run.tracker:
        if tracker.step is not None and tracker.step in run.steps:
            return tracker.step, f"the one that `{tracker.name}` names"
        advice = "Copy that too, or choose a step with --step." if run.steps else "Copy that folder too."
        raise refusal(kind, run, folder, f"its `{tracker.name}` names `{tracker.text}`, which is not there", advice)
    if run.newest is None:
        advice = "Wait for the trainer to finish a checkpoint, or choose one with --step."
        raise refusal(kind, run, folder, "no step is complete:", advice)
    names = [str(run.steps[number].model) for number in sorted(run.steps)]
    epochs = [int(found[1]) for found in map(_EPOCH.search, names) if found]
    if epochs != sorted(epochs):
        raise refusal(kind, run, folder, "its epochs and its steps disagree on which is the newest:", NAME_ONE, names)
    return run.newest, "the newest that is complete"


def _refuse_parts(folder: Place, run: Run, chosen: Checkpoint, open_model: Callable[[Place], Checkpoint]) -> None:
    """Refuse numbered files that hold different tensors, as steps never do."""
    names = [str(step.model) for _, step in sorted(run.steps.items()) if not step.lacks]
    if len(names) > 1 and open_model(folder / names[-2]).tensors.keys() != chosen.tensors.keys():
        raise SourceError(folder, "holds several checkpoints, which are not steps of one model:", NAME_ONE, names)

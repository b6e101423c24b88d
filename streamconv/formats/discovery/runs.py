"""Choose the model to read from a run folder: the folder's own weights, a final model, or one of the steps.

If other weights in the folder may be the ones that the user means, the folder is refused.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.file_names import WEIGHTS_SUFFIXES
from streamconv.core.files import Place
from streamconv.core.notes import Note, without_kind
from streamconv.errors import ReadOptionError, SourceError
from streamconv.formats import table
from streamconv.formats.discovery import folders
from streamconv.formats.discovery.completeness import why_incomplete
from streamconv.formats.discovery.run_table import (
    ASIDE,
    COUNTER,
    SUFFIX,
    Step,
    TrainingRun,
    require_not_stale,
    run_error,
)
from streamconv.formats.discovery.subfolders import LATEST, NAME_ONE, leads_to_weights, visible_names
from streamconv.formats.discovery.trainer_state import NoWeightsError, is_placeholder
from streamconv.formats.torch.archives import ZipArchive
from streamconv.formats.torch.objects import attributes
from streamconv.formats.torch.state_dicts import SeveralWeightsError
from streamconv.options import Options
from streamconv.support.text import listed

_EPOCH = re.compile(r"epoch[-_=]?([0-9]{1,15})")
_MODEL = "model|checkpoint|ckpt|weights"
_LAST = r"(?<![a-z])(?:final|last|latest)(?![a-z])"
_FINAL = re.compile(rf"(?P<stem>.*[-_.]|){_LAST}(?:[-_](?:{_MODEL}|v[0-9]+))?")
_COUNT = re.compile(rf"(?P<counter>{COUNTER})[-_=]?(?P<number>[0-9]{{1,15}})")
_STATE = re.compile(r"optim|sched|scaler|rng")


class RunModels(Struct, frozen=True, kw_only=True):
    """A run folder with the functions that open its files. `chosen` returns the model to read."""

    kind: str
    folder: Place
    run: TrainingRun
    options: Options
    open_below: Callable[[Place, Options], Checkpoint]  # a file or a folder in it, whatever that is
    candidate_at: folders.CandidateAt
    read_file: folders.ReadFile

    def chosen(self) -> Checkpoint:
        """Return the folder's own or final model if it has one, and otherwise a step."""
        has_usual_name = folders.usual_name(self.folder) is not None
        if has_usual_name and (own := self._own_model()):
            return self._as_final(own)
        if self.options.step is not None or not self.run.is_surveyed:
            return self._step()

        finals, rivals, notes = _survey(self.folder, self.run)
        if self.options.master_weights:  # which only a trainer's own saves have
            finals = []
        if len(finals) == 1:
            return self._as_final(self.open_below(self.folder / finals[0], self.options))
        if finals:
            raise self._doubt(finals)
        if not has_usual_name and not self.run.has_files and (own := self._own_model()):
            if not self._is_the_same_model(own):
                raise self._doubt([own.place.name])
            return self._as_final(own)
        if any(map(self._may_be_a_model, rivals)):
            raise self._doubt(rivals)
        step = self._step()
        return replace(step, notes=[*step.notes, *notes])

    def _step(self) -> Checkpoint:
        """The step that --step names, or else the one that the trainer would resume from."""
        run, asked = self.run, self.options.step
        if run.final and (asked is None or not run.steps):
            return self._as_final(self.open_below(self.folder / run.final, self.options))
        inside = replace(self.options, step=None)
        return _read_step(self.kind, self.folder, run, asked, lambda place: self.open_below(place, inside))

    def _as_final(self, checkpoint: Checkpoint) -> Checkpoint:
        require_not_stale(checkpoint.folder, self.folder)
        return _with_steps_listed(checkpoint, self.folder, self.run)

    def _own_model(self) -> Checkpoint | None:
        """The model in the run folder itself, unless the options ask for something that only the steps have."""
        if self.options.step is not None or self.options.master_weights:
            return None
        has_ranks = self.folder.has(LATEST)
        try:
            model = folders.find(self.folder, self.candidate_at, self.read_file)
        except NoWeightsError:
            if not has_ranks:
                raise
            return None
        return None if model and has_ranks and _was_not_gathered(model) else model

    def _is_the_same_model(self, own: Checkpoint) -> bool:
        """Whether a file with an unusual name is the final model, as it is if it has the steps' tensor names."""
        run = self.run
        if not run.steps and not (run.final and leads_to_weights(self.folder / run.final)):
            return True
        if ASIDE.search(own.place.name):
            return False
        try:
            return self._step().tensors.keys() == own.tensors.keys()
        except SourceError:
            return False

    def _may_be_a_model(self, name: str) -> bool:
        """Whether this entry may hold weights, and is not data or training state under an unusual name."""
        if (self.folder / name).is_folder():
            return True
        candidate = self.candidate_at(self.folder / name)
        try:
            return table.format_of(candidate) is not None and bool(self.read_file(candidate).tensors)
        except SourceError as error:
            return not isinstance(error, NoWeightsError)

    def _doubt(self, others: list[str]) -> SourceError:
        cause = (
            "it is unclear which checkpoint to read, "
            f"because the folder contains {self.run.final or 'numbered steps'} and also these:"
        )
        advice = (
            "Pass the path of the one that you want as the source, or choose a step with --step N."
            if self.run.steps
            else NAME_ONE
        )
        return run_error(self.kind, self.run, self.folder, cause, advice, others)


def _was_not_gathered(model: Checkpoint) -> bool:
    """Whether the model is what some trainers save with ZeRO-3's ranks: no tensors, or empty placeholders."""
    return not model.tensors or any(is_placeholder(name, tensor) for name, tensor in model.tensors.items())


def _read_step(
    kind: str, folder: Place, run: TrainingRun, asked: int | None, open_model: Callable[[Place], Checkpoint]
) -> Checkpoint:
    """The step that was asked for, or else the one that the trainer names, or else the newest that is complete."""
    chosen, why = (asked, None) if asked is not None else _default(kind, folder, run)
    step = run.steps.get(chosen, Step(None))
    if step.model is None:
        cause = f"the run has no model for step {chosen}. Its steps are:"
        raise run_error(kind, run, folder, cause, "Choose one of these steps with --step N.")
    if step.rivals:
        raise run_error(kind, run, folder, f"the run has more than one model for step {chosen}:", NAME_ONE)
    try:
        checkpoint = open_model(folder / step.model)
    except SeveralWeightsError:  # as every step would have
        raise
    except SourceError as error:
        another = (
            " Or choose another step with --step N."
            if len(run.steps) > 1 and not isinstance(error, ReadOptionError)
            else ""
        )
        wrapped = run_error(kind, run, error.where, error.cause, error.advice + another, error.details)
        wrapped.steps[chosen] = "cannot be read with these options"
        raise wrapped from None
    if run.may_be_parts and asked is None:
        _refuse_parts(folder, run, checkpoint, open_model)
    notes = without_kind(checkpoint.notes, "step")  # of DeepSpeed's own run folder, inside this one
    notes.append(Note("step", f"Using step {chosen} of {folder} ({why or step.state})."))
    if asked is None:
        newer = [(number, each) for number, each in sorted(run.steps.items()) if number > chosen]
        notes += [Note("source", f"Step {number} is newer, but was not used ({each.state}).") for number, each in newer]
    return replace(checkpoint, steps=run.states, notes=notes)


def _with_steps_listed(checkpoint: Checkpoint, folder: Place, run: TrainingRun) -> Checkpoint:
    """A run's final model, with the list of the run's steps and a note that --step can choose one."""
    if not run.steps:
        return checkpoint
    if run.tracker and list(run.steps) == [run.tracker.step]:  # one save, of which these weights are the gathered form
        return replace(checkpoint, steps=run.states)
    note = (
        f"Using the final model of {folder}. The run also has steps up to {max(run.steps)}; to read one, add --step N."
    )
    return replace(checkpoint, steps=run.states, notes=[*checkpoint.notes, Note("source", note)])


def _default(kind: str, folder: Place, run: TrainingRun) -> tuple[int, str]:
    """The number of the step to read when none is asked for, and the reason for that choice."""
    if tracker := run.tracker:
        if tracker.step is not None and tracker.step in run.steps:
            return tracker.step, f"the step that `{tracker.name}` points to"
        advice = (
            "Copy that checkpoint into the folder, or choose another step with --step N."
            if run.steps
            else "Copy that checkpoint into the folder."
        )
        cause = f"the file `{tracker.name}` points to `{tracker.text}`, which is not in the folder"
        raise run_error(kind, run, folder, cause, advice)
    if run.newest is None:
        advice = "Wait for the trainer to finish saving a checkpoint, or try one of these with --step N."
        raise run_error(kind, run, folder, "the run has no completely saved step:", advice)
    names = [str(run.steps[number].model) for number in sorted(run.steps)]
    epochs = [int(found[1]) for found in map(_EPOCH.search, names) if found]
    if epochs != sorted(epochs):
        cause = (
            "it is unclear which checkpoint is the newest, because the epoch and step numbers are in different orders:"
        )
        raise run_error(kind, run, folder, cause, NAME_ONE, names)
    return run.newest, "the newest complete step"


def _refuse_parts(
    folder: Place, run: TrainingRun, chosen: Checkpoint, open_model: Callable[[Place], Checkpoint]
) -> None:
    """Refuse numbered files that hold different tensors, as steps never do."""
    names = [str(step.model) for _, step in sorted(run.steps.items()) if not step.lacks]
    if len(names) > 1 and open_model(folder / names[-2]).tensors.keys() != chosen.tensors.keys():
        cause = "the folder contains numbered checkpoints with different tensors, so they are not steps of one model:"
        raise SourceError(folder, cause, NAME_ONE, names)


class _OtherWeights(NamedTuple):
    finals: list[str]  # each outranks the steps
    rivals: list[str]  # each may be newer than the newest step, or be the model that is meant
    notes: list[Note]  # on the rest


def _survey(folder: Place, run: TrainingRun) -> _OtherWeights:
    """Sort the other weights in a run folder. If a tracker names the model, they all get only a note."""
    own = {run.final, *(name for step in run.steps.values() for name in (step.model, *step.rivals))}
    found = _OtherWeights(finals=[], rivals=[], notes=[])
    ignored = []
    for name in visible_names(folder):
        if name in own or _STATE.search(name) or not _has_weights(folder / name):
            continue
        if run.tracker or ASIDE.search(name):
            ignored.append(name)
        elif not _is_final(name, run):
            (found.rivals if _is_a_rival(name, run) else ignored).append(name)
        elif fault := why_incomplete(folder / name) or _is_stale(folder, name, run):
            found.notes.append(Note("source", f"{folder / name} was ignored: {fault}."))
        else:
            found.finals.append(name)
    if ignored:
        found.notes.append(Note("source", f"These other weights in {folder} were not read: {listed(ignored)}"))
    return found


def _has_weights(place: Place) -> bool:
    try:
        return leads_to_weights(place) if place.is_folder() else place.name.endswith(WEIGHTS_SUFFIXES)
    except SourceError:  # a folder that we may not list
        return False


def _newest(run: TrainingRun) -> str:
    return "" if run.newest is None else str(run.steps[run.newest].model)


def _is_final(name: str, run: TrainingRun) -> bool:
    """Whether the name is a final model's: `final/`, `last.ckpt`, or `gpt.pt` for steps like `gpt_step_100.pt`."""
    bare, step = re.sub(f"(?:{SUFFIX})$", "", name), _newest(run)
    if found := _FINAL.fullmatch(bare):
        return step.startswith(found["stem"]) or bool(re.fullmatch(_MODEL, found["stem"][:-1]))
    return bare == "model" or (run.has_files and bool(re.match(rf"{re.escape(bare)}[-_.]?(?:{COUNTER}|[0-9])", step)))


def _is_a_rival(name: str, run: TrainingRun) -> bool:
    """Whether the name may be that of a newer model. Exports such as `hf/` or `hf-step-100/` are not."""
    if name.startswith("tmp") or name.endswith("tmp"):  # a save that is under way
        return False
    if re.search(_LAST, name) or (run.has_files and name.endswith(WEIGHTS_SUFFIXES)):
        return True
    counts, own = list(_COUNT.finditer(name)), list(_COUNT.finditer(_newest(run)))
    if not counts or not own or run.newest is None:
        return False
    is_comparable = (counts[-1]["counter"] == "epoch") == (own[-1]["counter"] == "epoch")
    return not is_comparable or int(counts[-1]["number"]) > run.newest


def _is_stale(folder: Place, name: str, run: TrainingRun) -> str | None:
    """Why a .ckpt is older than the newest step, if it is. Only one of Lightning's callbacks rewrites last.ckpt."""
    if not name.endswith(".ckpt") or run.newest is None:
        return None
    last, newest = _global_step(folder / name), _global_step(folder / _newest(run))
    return (
        f"it was saved at step {last}, before the newest step"
        if last is not None and newest is not None and last < newest
        else None
    )


def _global_step(place: Place) -> int | None:
    try:
        file = place.open()
        step = attributes(ZipArchive(file, 0, file.size).root).get("global_step")
    except SourceError:  # a folder of ranks, or a fault that reading it will name
        return None
    return step if isinstance(step, int) else None

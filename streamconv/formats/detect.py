"""Tell what a file or a folder is, by its content, and hand it to that format."""

import re
from functools import partial

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.files import Place
from streamconv.errors import SourceError
from streamconv.formats import (
    bookkeeping,
    folders,
    index,
    other_content,
    run_folders,
    runs,
    siblings,
    subfolders,
    table,
)
from streamconv.formats.candidate import Candidate
from streamconv.options import Options
from streamconv.storage.local import LocalPlace
from streamconv.support import limits


def locate(source: str) -> Place:
    if re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", source):
        from streamconv.storage.remote import open_url

        return open_url(source)
    return LocalPlace(source)


def open_checkpoint(source: str, options: Options) -> Checkpoint:
    """The checkpoint at a path or a URL."""
    return open_place(locate(source), options)


def open_place(place: Place, options: Options) -> Checkpoint:
    """The checkpoint that a file is, or that a folder holds."""
    checkpoint = _with_nearby(_open(place, options), run_folders.folders_of_the_run(place))
    if options.step is not None and not checkpoint.steps:
        raise SourceError(place, "is not a run folder, so it has no steps", "Leave out --step.")
    limits.enforce(place, "the tensor count", len(checkpoint.tensors), limits.TENSORS)
    longest = max(map(len, checkpoint.tensors), default=0)
    limits.enforce(place, "the length of a tensor's name", longest, limits.NAME_LENGTH)
    limits.enforce(
        place,
        "the size in bytes that its tensors expand to, through zero strides or shared storage,",
        sum(tensor.nbytes for tensor in checkpoint.tensors.values()),
        limits.GROWTH_FACTOR * sum(file.size for file in checkpoint.files) + limits.GROWTH_ALLOWANCE,
    )
    return checkpoint


def _open(place: Place, options: Options) -> Checkpoint:
    candidate = _candidate(place, options, is_folder=place.is_folder())
    if not candidate.is_folder:
        return bookkeeping.marked_if_bookkeeping(index.marked_if_a_shard(_read(candidate)))
    if table.format_of(candidate):
        return _read(candidate)
    names = place.names()
    for kind in run_folders.RUN_FOLDERS:
        if run := kind.find(place, names):
            return _open_run(kind.name, place, run, options)
    return folders.read(place, partial(_candidate, options=options), _read)


def _open_run(kind: str, folder: Place, run: runs.Run, options: Options) -> Checkpoint:
    """A model of a usual name, or else a final one, or else a step. Where other weights leave a doubt, none."""
    has_usual_name = folders.usual_name(folder) is not None
    if has_usual_name and (own := _own_model(folder, options)):
        return runs.with_steps_passed_over(own, folder, run)
    if options.step is not None or not run.is_surveyed:
        return _open_step(kind, folder, run, options)

    finals, rivals, notes = siblings.survey(folder, run)
    if not any(_may_be_a_model(folder / name, options) for name in rivals):
        rivals = []
    if options.master_weights:  # which only a trainer's own saves have
        finals = []
    if len(finals) == 1:
        return runs.with_steps_passed_over(_open_below(folder / finals[0], options), folder, run)
    own = None if finals or has_usual_name or run.has_files else _own_model(folder, options)
    if own is None and not finals and not rivals:
        step = _open_step(kind, folder, run, options)
        return replace(step, notes=[*step.notes, *notes])
    if own and _is_the_same_model(own, kind, folder, run, options):
        return runs.with_steps_passed_over(own, folder, run)
    others = dict.fromkeys([*finals, *rivals, *([own.place.name] if own else [])])
    cause = f"holds several checkpoints: {run.final or 'its steps'}, and these:"
    advice = "Name the one you mean as the source, or give --step." if run.steps else runs.NAME_ONE
    raise runs.refusal(kind, run, folder, cause, advice, list(others))


def _may_be_a_model(place: Place, options: Options) -> bool:
    """False for a file of data, or of training state under a name of the user's own."""
    if place.is_folder():
        return True
    candidate = _candidate(place, options)
    try:
        return table.format_of(candidate) is not None and bool(_read(candidate).tensors)
    except SourceError as error:
        return not isinstance(error, bookkeeping.NoWeightsError)


def _open_step(kind: str, folder: Place, run: runs.Run, options: Options) -> Checkpoint:
    if run.final and (options.step is None or not run.steps):
        return runs.with_steps_passed_over(_open_below(folder / run.final, options), folder, run)
    return runs.read(kind, folder, run, options.step, partial(_open_below, options=replace(options, step=None)))


def _is_the_same_model(own: Checkpoint, kind: str, folder: Place, run: runs.Run, options: Options) -> bool:
    """Whether a file of the user's own naming is the run's final model: one with the tensors of its steps, if any."""
    if not run.steps and not (run.final and subfolders.leads_to_weights(folder / run.final)):
        return True
    if siblings.ASIDE.search(own.place.name):
        return False
    try:
        return _open_step(kind, folder, run, options).tensors.keys() == own.tensors.keys()
    except SourceError:
        return False


def _own_model(folder: Place, options: Options) -> Checkpoint | None:
    """The model beside a trainer's steps or ranks, unless the options ask for what only those have."""
    if options.step is not None or options.master_weights:
        return None
    has_ranks = folder.has(subfolders.LATEST)
    try:
        model = folders.find(folder, partial(_candidate, options=options), _read)
    except bookkeeping.NoWeightsError:
        if not has_ranks:
            raise
        return None
    return None if model and has_ranks and _was_not_gathered(model) else model


def _was_not_gathered(model: Checkpoint) -> bool:
    """Whether it is what some trainers write beside ZeRO-3's ranks: no tensors, or empty placeholders."""
    is_placeholder = (tensor.shape == (0,) and name.endswith("weight") for name, tensor in model.tensors.items())
    return not model.tensors or any(is_placeholder)


def _open_below(place: Place, options: Options) -> Checkpoint:
    """A step, or a trainer's subfolder. Its config and tokenizer may lie in the folder above it."""
    return _with_nearby(_open(place, options), [place.parent])


def _with_nearby(checkpoint: Checkpoint, places: list[Place]) -> Checkpoint:
    known = {str(place) for place in (checkpoint.folder, *checkpoint.nearby)}
    return replace(checkpoint, nearby=[*checkpoint.nearby, *(place for place in places if str(place) not in known)])


def _candidate(place: Place, options: Options, *, is_folder: bool = False, is_member: bool = False) -> Candidate:
    def read_member(member: Place) -> Checkpoint:
        # Master weights belong to the whole checkpoint, so its own format finds them.
        return _read(_candidate(member, replace(options, master_weights=False), is_member=True))

    return Candidate(place=place, options=options, read_member=read_member, is_folder=is_folder, is_member=is_member)


def _read(candidate: Candidate) -> Checkpoint:
    if not candidate.is_folder and (refusal := other_content.known_refusal(candidate)):
        raise refusal
    found, options = table.format_of(candidate), candidate.options
    if found is None:
        raise other_content.unknown_refusal(candidate)
    checkpoint = found.read(candidate)
    if options.key is not None and not found.takes_key:
        raise SourceError(candidate.place, f"{checkpoint.format} has no nested keys to choose from", "Leave out --key.")
    if options.master_weights and not found.has_master_weights:
        advice = "Name the folder of a DeepSpeed or llm.c run, or leave out --master-weights."
        raise SourceError(candidate.place, "has no state files to take --master-weights from", advice)
    return checkpoint

"""Open a path or a URL as a checkpoint: detect its format from its content, and call that format's reader."""

import errno
import os
import re
from functools import partial

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.file_names import WEIGHTS_SUFFIXES
from streamconv.core.files import Place
from streamconv.errors import ReadOptionError, SourceError
from streamconv.formats import index, not_a_checkpoint, table
from streamconv.formats.candidate import Candidate
from streamconv.formats.discovery import folders, run_table, trainer_state
from streamconv.formats.discovery.runs import RunModels
from streamconv.options import Options
from streamconv.storage.locations import place_at
from streamconv.support import limits


def locate(source: str) -> Place:
    """Return the `Place` for a local path or a URL."""
    if _is_like_a_repository(source) and not os.path.lexists(source):
        advice = f"Check the path. If you meant the repository on the Hugging Face hub, pass hf://{source} instead."
        raise SourceError(source, os.strerror(errno.ENOENT), advice)
    return place_at(source)


def _is_like_a_repository(source: str) -> bool:
    """Whether the text is `owner/name`, perhaps with a revision, and does not end like a weights file."""
    found = re.fullmatch(r"\w[\w.-]*/(\w[\w.-]*)(@.+)?", source)
    return found is not None and not found[1].endswith((*WEIGHTS_SUFFIXES, ".json"))


def open_checkpoint(source: str, options: Options) -> Checkpoint:
    """Read the headers of the checkpoint at a path or a URL."""
    return open_place(locate(source), options)


def open_place(place: Place, options: Options) -> Checkpoint:
    """Read the headers of the checkpoint that a file is or a folder holds, and check it against the size limits."""
    checkpoint = _with_nearby(_open(place, options), run_table.folders_of_the_run(place))
    if options.step is not None and not checkpoint.steps:
        raise ReadOptionError(
            place, "--step was given, but this is not a training run's folder with saved steps", "Leave out --step."
        )
    limits.enforce(place, "the tensor count", len(checkpoint.tensors), limits.SHARDED_TENSORS)
    longest = max(map(len, checkpoint.tensors), default=0)
    limits.enforce(place, "the length of a tensor's name", longest, limits.NAME_LENGTH)
    limits.enforce(
        place,
        "the total size in bytes of its tensors, counting broadcast and shared storage in full,",
        sum(tensor.nbytes for tensor in checkpoint.tensors.values()),
        limits.GROWTH_FACTOR * sum(file.size for file in checkpoint.files) + limits.GROWTH_ALLOWANCE,
    )
    return checkpoint


def find_run(place: Place) -> run_table.TrainingRun | None:
    """Return the steps in a run folder, or in the subfolder where its trainer keeps them. No checkpoint is opened."""
    names = place.names() if place.is_folder() else []
    run = next(filter(None, (kind.find(place, names) for kind in run_table.RUN_FOLDERS if names)), None)
    return find_run(place / run.final) if run and run.final and not run.steps else run


def _open(place: Place, options: Options) -> Checkpoint:
    candidate = _candidate(place, options, is_folder=place.is_folder())
    if not candidate.is_folder:
        return trainer_state.marked_if_bookkeeping(index.marked_if_a_shard(_read(candidate)))
    if table.format_of(candidate):
        return _read(candidate)
    names, candidate_at = place.names(), partial(_candidate, options=options)
    for kind in run_table.RUN_FOLDERS:
        if run := kind.find(place, names):
            models = RunModels(
                kind=kind.name,
                folder=place,
                run=run,
                options=options,
                open_below=_open_below,
                candidate_at=candidate_at,
                read_file=_read,
            )
            return models.chosen()
    return folders.read(place, candidate_at, _read)


def _open_below(place: Place, options: Options) -> Checkpoint:
    """Open a step or a trainer's subfolder, whose config and tokenizer may be in the parent folder."""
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
    if not candidate.is_folder and (refusal := not_a_checkpoint.known_refusal(candidate)):
        raise refusal
    found, options = table.format_of(candidate), candidate.options
    if found is None:
        raise not_a_checkpoint.unknown_refusal(candidate)
    checkpoint = found.read(candidate)
    if options.key is not None and not found.takes_key:
        cause = f"--key was given, but a checkpoint in this format ({checkpoint.format}) has no nested keys"
        raise ReadOptionError(candidate.place, cause, "Leave out --key.")
    if options.master_weights and not found.has_master_weights:
        advice = "Pass the folder of a DeepSpeed or llm.c run as the source, or leave out --master-weights."
        cause = "--master-weights was given, but this checkpoint has no optimizer state files with master weights"
        raise ReadOptionError(candidate.place, cause, advice)
    return checkpoint

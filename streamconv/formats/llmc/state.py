"""The float32 master weights in llm.c's state files, which have no shapes: the model file supplies those."""

from functools import partial
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.dtypes import F32
from streamconv.core.files import File, Place
from streamconv.core.notes import Note
from streamconv.core.tensors import Check, copy_of
from streamconv.errors import ReadOptionError, SourceError
from streamconv.formats.distributed.rank_set import Rank, RankSet
from streamconv.formats.distributed.shards import ElementRun, ErrorContext, gather_runs
from streamconv.formats.llmc import header as llmc

_RANKS, _RANK, _HAS_MASTER, _HAS_SHUFFLE, _STEP = 2, 3, 4, 5, 10  # header slots
_GENERATOR_BYTES = 2520
_SAME_RUN = "Use the state files that were saved with this model file."
_ALL_RANKS = "Copy every rank's state file of this run into this folder, or leave out --master-weights."


class _StateFile(NamedTuple):
    """What one rank's file says: the number of ranks, and where its master weights are."""

    world: int
    elements: int
    offset: int


def master_weights(model: Checkpoint) -> Checkpoint:
    """Return the model with its weights replaced by the float32 masters in the state files of its step."""
    numbered = llmc.MODEL_FILE.fullmatch(model.place.name)
    if not numbered:
        advice = (
            "Pass an llm.c run's folder as the source, "
            "or a model_NNNNNNNN.bin that is in the same folder as its state files."
        )
        cause = "--master-weights was given, but this checkpoint has no optimizer state files with master weights"
        raise SourceError(model.place, cause, advice)
    step = int(numbered[1])
    elements = sum(prod(tensor.shape) for tensor in model.tensors.values())
    read_rank = partial(_read_rank, step, elements)
    first = read_rank(_find_ranks(model.folder, step, world=1).places[0])
    state = first.content
    ranks = _find_ranks(model.folder, step, state.world)
    list(ranks.read(read_rank, first))
    files = [first.file] if state.elements == elements else ranks.files  # without ZeRO, every rank has them all

    tensors, offset = {}, state.offset
    for name, tensor in model.tensors.items():
        # Each rank holds an equal run of the flattened tensor.
        run, rest = divmod(prod(tensor.shape), len(files))
        if rest:
            cause = f"the state file is from a different model: {name} cannot be split evenly over {len(ranks)} ranks"
            raise SourceError(first.file, cause, _SAME_RUN)
        runs = [ElementRun(file, offset, run) for file in files]
        tensors[name] = gather_runs(ErrorContext(first.file, name, _SAME_RUN), F32, tensor.shape, runs)
        offset += run * F32.size
    # Sizes cannot tell two runs of one architecture apart, but the values can.
    cause = "differs from its rounded master weight, so the state files are from a different model or step"
    checks = [
        Check("rounded", copy_of(name, model.tensors[name]), copy_of(name, tensor), cause=cause, advice=_SAME_RUN)
        for name, tensor in tensors.items()
    ]
    how = (
        f"joined from {len(ranks)} ZeRO-1 ranks"
        if len(files) > 1
        else "read from rank 0, since they are replicated on every rank"
    )
    note = f"Using the float32 master weights, {how}."
    return replace(
        model, tensors=tensors, files=model.files + files, checks=checks, notes=[*model.notes, Note("source", note)]
    )


def _find_ranks(folder: Place, step: int, world: int) -> RankSet:
    def name_of(rank: int) -> str:
        return f"state_{step:08d}_{rank:05d}.bin"

    return RankSet.find(folder, world, name_of, advice=_ALL_RANKS, error=ReadOptionError)


def _read_rank(step: int, elements: int, place: Place) -> Rank[_StateFile]:
    file, rank = place.open(), int(place.name.removesuffix(".bin").rpartition("_")[2])
    slots = llmc.read_slots(file)
    if slots[:2] != (llmc.STATE, 1) or not 0 <= slots[_RANK] < slots[_RANKS]:
        raise SourceError(file, "the file is not an llm.c state file of version 1", _SAME_RUN)
    if (slots[_STEP], slots[_RANK]) != (step, rank):
        cause = (
            f"the file contains step {slots[_STEP]} of rank {slots[_RANK]}, "
            f"but its name says step {step} of rank {rank}"
        )
        raise SourceError(file, cause, _SAME_RUN)
    if slots[_HAS_MASTER] != 1:
        raise ReadOptionError(file, "this state file was saved without master weights", "Leave out --master-weights.")
    state = _layout(file, slots, elements)
    identity = {"number of ranks": state.world, "number of weights": state.elements, "weights' offset": state.offset}
    return Rank(place=place, file=file, identity=identity, content=state)


def _layout(file: File, slots: tuple[int, ...], elements: int) -> _StateFile:
    """How many master weights the file holds, and where. No flag says, so find the reading that ends with the file."""
    counts = {elements} if elements % slots[_RANKS] else {elements, elements // slots[_RANKS]}
    for count in sorted(counts):
        for moment_size in (4, 2):
            start = llmc.HEADER + 2 * moment_size * count
            if _end(file, start + count * F32.size, bool(slots[_HAS_SHUFFLE])) == file.size:
                return _StateFile(slots[_RANKS], count, start)
    raise SourceError(
        file, f"the state file is truncated, or does not belong to this model of {elements:,} parameters", _SAME_RUN
    )


def _end(file: File, position: int, shuffled: bool) -> int:
    """Where the file ends if its master weights end at `position`. A shuffling data loader's state follows them."""
    if not shuffled:
        return position
    for _ in range(2):  # two counted lists of int32
        position += 8 + 4 * int.from_bytes(file.read(position, 8), "little")
    return position + _GENERATOR_BYTES

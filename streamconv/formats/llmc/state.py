"""The float32 master weights in llm.c's state files, which have no shapes: the model file supplies those."""

from math import prod

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.dtypes import F32
from streamconv.core.files import File, Place
from streamconv.core.tensors import Check, Chunk, Stored, copy_of
from streamconv.core.views import box_shape, flat_boxes, row_major
from streamconv.errors import SourceError
from streamconv.formats.llmc import header as llmc

_RANKS, _RANK, _HAS_MASTER, _HAS_SHUFFLE, _STEP = 2, 3, 4, 5, 10
_GENERATOR_BYTES = 2520
_SAME_RUN = "Use the state files that were saved with this model file."


def read(model: Checkpoint, step: int) -> Checkpoint:
    elements = sum(prod(tensor.shape) for tensor in model.tensors.values())
    first, slots = _open_rank(model.folder, step, 0)
    ranks = slots[_RANKS]
    share = _share(first, slots, elements)
    files = [first]
    for rank in range(1, ranks):
        file, slots = _open_rank(model.folder, step, rank)
        if slots[_RANKS] != ranks or _share(file, slots, elements) != share:
            raise SourceError(file, "is from another run than rank 0's state", _SAME_RUN)
        files.append(file)
    if share[0] == elements:  # without ZeRO, every rank has it all
        files = [first]

    tensors, offset = {}, share[1]
    for name, tensor in model.tensors.items():
        run, rest = divmod(prod(tensor.shape), len(files))
        if rest:
            raise SourceError(first, f"is from another model: {name} does not divide among {ranks} ranks", _SAME_RUN)
        tensors[name] = _gather(tensor, files, offset, run)
        offset += run * F32.size
    # Sizes cannot tell two runs of one architecture apart, but the values can.
    cause = "is not its master weight, rounded: the state files are of another model or step"
    checks = [
        Check("rounded", copy_of(name, model.tensors[name]), copy_of(name, tensor), cause, _SAME_RUN)
        for name, tensor in tensors.items()
    ]
    how = f"sharded by ZeRO-1 over {ranks} ranks" if len(files) > 1 else "replicated, from rank 0"
    note = f"Master weights: {how}."
    return replace(model, tensors=tensors, files=model.files + files, checks=checks, notes=[*model.notes, note])


def _gather(tensor: Stored, files: list[File], offset: int, run: int) -> Stored:
    """Each rank holds an equal run of the flattened tensor, which need not end with a row."""
    strides, chunks = row_major(tensor.shape), []
    for rank, file in enumerate(files):
        at = offset
        for box in flat_boxes(tensor.shape, rank * run, (rank + 1) * run):
            chunks.append(Chunk(file, at, box_shape(box), strides, tuple(start for start, _ in box)))
            at += prod(box_shape(box)) * F32.size
    return Stored(F32, tensor.shape, tuple(chunks))


def _open_rank(folder: Place, step: int, rank: int) -> tuple[File, tuple[int, ...]]:
    name = f"state_{step:08d}_{rank:05d}.bin"
    file = folder.find(name)
    if file is None:
        advice = "Copy every rank's state file into this folder, or leave out --master-weights."
        raise SourceError(folder, f"the state of rank {rank}, {name}, is missing", advice)
    slots = llmc.read_slots(file)
    if slots[:2] != (llmc.STATE, 1) or not 0 <= slots[_RANK] < slots[_RANKS]:
        raise SourceError(file, "is not an llm.c state file of version 1", _SAME_RUN)
    if (slots[_STEP], slots[_RANK]) != (step, rank):
        cause = f"holds step {slots[_STEP]} of rank {slots[_RANK]}, not step {step} of rank {rank}"
        raise SourceError(file, cause, _SAME_RUN)
    if slots[_HAS_MASTER] != 1:
        raise SourceError(file, "this state was saved without master weights", "Leave out --master-weights.")
    return file, slots


def _share(file: File, slots: tuple[int, ...], elements: int) -> tuple[int, int]:
    """How many master weights the file holds, and where. No flag says, so find the reading that ends with the file."""
    counts = {elements} if elements % slots[_RANKS] else {elements, elements // slots[_RANKS]}
    for count in sorted(counts):
        for moment_size in (4, 2):
            start = llmc.HEADER + 2 * moment_size * count
            if _end(file, start + count * F32.size, bool(slots[_HAS_SHUFFLE])) == file.size:
                return count, start
    raise SourceError(
        file, f"is truncated, or is the state of another model than one of {elements:,} weights", _SAME_RUN
    )


def _end(file: File, position: int, shuffled: bool) -> int:
    if not shuffled:
        return position
    for _ in range(2):  # two counted lists of int32
        position += 8 + 4 * int.from_bytes(file.read(position, 8), "little")
    return position + _GENERATOR_BYTES

"""Join the ranks' slices, each of which goes where the DCP_SHARDING_INFO in its file's metadata says."""

from typing import Annotated, NamedTuple

import msgspec
from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.compact import without
from streamconv.core.file_names import is_index
from streamconv.core.files import File, Place
from streamconv.core.names import skeleton
from streamconv.core.notes import Note
from streamconv.core.tensors import Check, Chunk, Stored
from streamconv.core.views import Shape, row_major
from streamconv.errors import ReadOptionError, SourceError
from streamconv.formats import safetensors
from streamconv.formats.candidate import Candidate
from streamconv.formats.discovery.library import library_files
from streamconv.formats.discovery.subfolders import visible_names
from streamconv.formats.distributed.rank_set import ONE_SAVE, replicas_equal
from streamconv.formats.distributed.safetensors import files, missing_ranks
from streamconv.formats.distributed.safetensors.files import RankFile
from streamconv.formats.distributed.shards import ErrorContext, PlacedShard, place_boxes
from streamconv.formats.index import SHARD
from streamconv.formats.safetensors import SHARDING_INFO
from streamconv.memory import costs, guard
from streamconv.storage.read_ahead import read_each
from streamconv.support.text import counted

_UNRECORDED = (
    "These files do not record the number of ranks. "
    "Only checking the tensors against a config shows that none is missing."
)


class _SavedOffsets(msgspec.Struct, gc=False):
    saved_offsets: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]


_decode_slices = msgspec.json.Decoder(dict[str, _SavedOffsets]).decode


class _Slices(NamedTuple):
    """What one file holds."""

    file: File
    placed: dict[str, PlacedShard]
    memory: int

    @property
    def is_cut(self) -> bool:
        """Whether a slice starts inside its tensor. The first rank's all start at zero, as whole tensors do."""
        return any(any(origin) for origin, _ in self.placed.values())


class _Collector:
    """One tensor's slices so far. Its shape is as far as they reach, and even an empty slice lies inside it."""

    def __init__(self, context: ErrorContext, first: Stored, tuples: dict[Shape, Shape]) -> None:
        self.context, self.dtype, self.shape = context, first.dtype, first.shape
        self.tuples = tuples  # shared by all tensors: layers are cut alike, so each shape or origin is held once
        self.chunks: dict[Shape, Chunk] = {}  # by origin

    def add(self, file: File, origin: Shape, shard: Stored) -> list[Check]:
        """Place a slice. If another is there already, return the check that it is a replica."""
        if shard.dtype != self.dtype or not len(origin) == len(shard.shape) == len(self.shape):
            found = f"{shard.dtype.name} {list(shard.shape)} at {list(origin)}"
            raise self.context.refusal(
                f"{file} has {found} for {self.context.name}, "
                "whose other slices have a different dtype or number of dimensions"
            )
        ends = (start + size for start, size in zip(origin, shard.shape, strict=True))
        self.shape = tuple(map(max, self.shape, ends))
        if not shard.nbytes:
            return []
        shape, strides, origin = (
            self.tuples.setdefault(own, own) for own in (shard.shape, row_major(shard.shape), origin)
        )
        chunk = Chunk(file, shard.offset, shape, strides, origin)
        first = self.chunks.setdefault(origin, chunk)
        if first is chunk:
            return []
        if first.shape != shape:
            raise self.context.refusal(f"the slices of {self.context.name} in {first.file} and {file} overlap")
        return replicas_equal(self.context.name, Stored(self.dtype, shape, first.file, first.offset), [shard])

    def whole(self) -> Stored:
        slices = Stored(self.dtype, self.shape, tuple(self.chunks.values()))
        return place_boxes(self.context, self.dtype, self.shape, [PlacedShard((0,) * len(self.shape), slices)])


def recognises(candidate: Candidate) -> bool:
    """Tell whether the candidate is a folder of ranks, or a step's that holds one, and has no consolidated weights."""
    return candidate.is_folder and not library_files(candidate.place) and _any_rank(candidate.place) is not None


def read(candidate: Candidate) -> Checkpoint:
    """Return the whole model of a folder that `recognises` has accepted."""
    place = _any_rank(candidate.place)
    assert place is not None
    return _joined(place.parent, files.series_of(place), candidate)


def read_file(candidate: Candidate) -> Checkpoint:
    """Read any safetensors file. One rank's file stands for all of the ranks."""
    place = candidate.place
    checkpoint = safetensors.read(place, candidate.file)
    if SHARDING_INFO not in checkpoint.metadata:
        return checkpoint
    if candidate.is_member:  # of an index, which is checked against this metadata
        if _slices_of(checkpoint).is_cut:
            raise SourceError(
                place, "the file contains only one rank's slices of its tensors", safetensors.SAVE_DISTRIBUTED
            )
        return checkpoint
    if _are_ranks(place.parent, series := files.series_of(place)):
        return _joined(place.parent, series, candidate)
    checkpoint = replace(checkpoint, metadata=without(checkpoint.metadata, [SHARDING_INFO]))
    if SHARD.search(place.name):  # so one process wrote it
        return checkpoint
    return _with_doubts(checkpoint, [RankFile(0, 1, 1, place.name)], candidate)  # it may be a first rank, renamed


def _any_rank(folder: Place) -> Place | None:
    """A rank's file, which has torch's name for one, or else is of the folder's only series of safetensors files."""
    if found := files.first_file(folder):
        return found
    names = visible_names(folder)
    weights = [name for name in names if name.endswith(".safetensors")]
    if len(weights) < 2 or len(set(map(skeleton, weights))) > 1 or any(map(is_index, names)):
        return None
    try:
        return folder / weights[0] if _are_ranks(folder, files.series_of(folder / weights[0])) else None
    except SourceError:  # they may be steps, of which one is still being written
        return None


def _are_ranks(folder: Place, series: list[RankFile]) -> bool:
    """Under other names than torch's, they may be an index's shards, or steps, which hold the same whole tensors."""
    if files.has_torchs_name(series[0].name):
        return True
    held = set()
    for each in series:
        checkpoint = safetensors.read(place := folder / each.name, place.open())
        if SHARDING_INFO not in checkpoint.metadata:
            return False
        if _slices_of(checkpoint).is_cut:
            return True
        held.add(frozenset(checkpoint.tensors))
    return len(held) > 1 and not SHARD.search(series[0].name)


def _read_slices(place: Place) -> _Slices:
    return _slices_of(safetensors.read(place, place.open()))


def _slices_of(checkpoint: Checkpoint) -> _Slices:
    [file], tensors = checkpoint.files, checkpoint.tensors
    try:
        slices = _decode_slices(checkpoint.metadata.get(SHARDING_INFO, "{}"))
    except (msgspec.MsgspecError, RecursionError) as error:
        raise SourceError(file, f"the {SHARDING_INFO} metadata is damaged: {error}", ONE_SAVE) from None
    if odd := slices.keys() ^ tensors.keys():
        cause = f"{min(odd)} is in only one of the file's header and its {SHARDING_INFO} metadata, but must be in both"
        raise SourceError(file, cause, ONE_SAVE)
    placed = {name: PlacedShard(slices[name].saved_offsets, tensor) for name, tensor in tensors.items()}
    return _Slices(file, placed, checkpoint.parsing_memory + costs.TENSOR_AT_MOST * len(placed))


def _joined(folder: Place, series: list[RankFile], candidate: Candidate) -> Checkpoint:
    collectors: dict[str, _Collector] = {}
    tuples: dict[Shape, Shape] = {}
    absent = next(missing_ranks.in_the_names(series, is_cut=True), None)
    advice = f"It seems that {absent}. {ONE_SAVE}" if absent else ONE_SAVE
    read, checks, chunks, memory = list[File](), list[Check](), 0, 0
    for slices in read_each((folder / each.name for each in series), _read_slices, memory=lambda own: own.memory):
        read.append(slices.file)
        chunks, memory = chunks + len(slices.placed), max(memory, slices.memory)
        guard.require_for_chunks(folder, chunks, tensors=len(collectors), in_all=chunks * len(series) // len(read))
        for name, (origin, shard) in slices.placed.items():
            if name not in collectors:
                collectors[name] = _Collector(ErrorContext(folder, name, advice), shard, tuples)
            checks += collectors[name].add(slices.file, origin, shard)
    memory += costs.FSDP_TUPLE * len(tuples) + costs.FSDP_SHARD * chunks + costs.TENSOR_AT_MOST * len(collectors)

    tensors = {name: collectors.pop(name).whole() for name in list(collectors)}
    joined = Checkpoint(
        place=folder,
        format=f"safetensors, {counted(len({each.rank for each in series}), 'rank')}",
        tensors=tensors,
        files=read,
        nearby=files.nearby(folder),
        if_missing=f"A rank may be missing, or the config may belong to a different model. {ONE_SAVE}",
        checks=checks,
        notes=[Note("source", _UNRECORDED)],
        parsing_memory=memory,
    )
    return _with_doubts(joined, series, candidate)


def _with_doubts(checkpoint: Checkpoint, series: list[RankFile], candidate: Candidate) -> Checkpoint:
    """The checkpoint with any sign that ranks are missing. One that proves it is an error."""
    folder, tensors = checkpoint.folder, checkpoint.tensors
    if SHARDING_INFO not in candidate.options.ignore_key and (proof := next(missing_ranks.proofs(tensors), None)):
        advice = f"{ONE_SAVE} If you are sure that these shapes are right, add --ignore-key {SHARDING_INFO}"
        raise ReadOptionError(checkpoint.place, f"the slices of some ranks are missing: {proof}", advice)
    return replace(
        checkpoint,
        doubt=next(missing_ranks.doubts(folder, series, tensors), None),
        may_lack_ranks=not missing_ranks.are_counted(folder) and not missing_ranks.would_show_a_gap(tensors),
    )

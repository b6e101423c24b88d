"""Join the state dicts that FSDP's ranks saved each by itself, under verl's or accelerate's file names.

Ranks that are placed on the same box of a tensor hold replicas of that box.
"""

import re
from typing import Any, NamedTuple

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.files import File, Place
from streamconv.core.prefixes import plain_names
from streamconv.core.tensors import Chunk, Stored
from streamconv.core.views import Shape
from streamconv.errors import SourceError
from streamconv.formats.candidate import Candidate
from streamconv.formats.discovery.library import library_files
from streamconv.formats.discovery.run_table import folders_of_the_run
from streamconv.formats.discovery.trainer_state import NAME_THE_MODEL, NoWeightsError, is_weight
from streamconv.formats.discovery.verl import VERLS_HF_FOLDER
from streamconv.formats.distributed.fsdp import dtensors
from streamconv.formats.distributed.fsdp.dtensors import LocalShards
from streamconv.formats.distributed.rank_set import (
    ONE_SAVE,
    Rank,
    RankSet,
    outline,
    replicas_equal,
    require_same_save,
    resolve_link,
)
from streamconv.formats.distributed.shards import ErrorContext, PlacedShard, place_boxes
from streamconv.formats.torch import file as torch_file
from streamconv.formats.torch.objects import CONTAINERS, attributes
from streamconv.formats.torch.one_rank import OneRankError
from streamconv.formats.torch.state_dicts import is_extra_state
from streamconv.formats.torch.tensor_records import Unreadable, is_tensor
from streamconv.memory import costs, guard
from streamconv.storage.documents import read_document
from streamconv.storage.read_ahead import read_each
from streamconv.support.text import counted

_VERL = re.compile(r"(?P<start>model_world_size_(?P<world>[1-9]\d{0,8})_rank_)(?P<rank>\d{1,9})(?P<end>\.pt)")
_ACCELERATE = re.compile(r"(?P<start>pytorch_model_fsdp(_\d+)?_rank)(?P<rank>\d{1,9})(?P<end>\.bin)")
_VERL_SETTINGS = "fsdp_config.json"

_REPLICAS = f"{ONE_SAVE} If the ranks are meant to differ, as under expert parallelism, streamconv cannot join them."


class _FileSeries(NamedTuple):
    """The names of one model's files, which differ only in the rank."""

    start: str
    end: str
    world: int | None  # where the names say

    def name(self, rank: int) -> str:
        return f"{self.start}{rank}{self.end}"

    def ranks(self, names: list[str]) -> dict[str, int]:
        """Those of the names that belong to this series, each with its rank."""
        return {found[0]: int(found["rank"]) for found in map(_match, names) if found and found["start"] == self.start}

    def progress_name(self, rank: int) -> str | None:
        """The file in which verl keeps a rank's scheduler."""
        return f"extra_state_world_size_{self.world}_rank_{rank}.pt" if self.world else None


class _StateDict(NamedTuple):
    """What one file holds, by the names in it."""

    file: File
    shares: dict[str, LocalShards]
    dropped: dict[str, str]
    unreadable: dict[str, str]


class _ShardCollector:
    """One tensor's shards so far. The first to be placed on a box is the original, and the later ones are copies."""

    def __init__(self, first: LocalShards, tuples: dict[Shape, Shape]) -> None:
        self.first = first
        self.tuples = tuples  # shared by all tensors: layers are cut alike, so each shape or origin is held once
        self.copies: list[list[Chunk]] = []  # of the whole tensor
        self.counts: dict[Shape, int] = {}  # of the shards at each origin

    def add(self, share: LocalShards) -> None:
        for own_origin, shard in share.placed:
            origin = self.tuples.setdefault(own_origin, own_origin)
            count = self.counts.get(origin, 0)
            self.counts[origin] = count + 1
            if count == len(self.copies):
                self.copies.append([])
            for chunk in shard.chunks:
                shape, strides = (self.tuples.setdefault(own, own) for own in (chunk.shape, chunk.strides))
                self.copies[count].append(Chunk(chunk.file, chunk.offset, shape, strides, origin))

    def wholes(self, context: ErrorContext) -> list[Stored]:
        dtype, shape = self.first.dtype, self.first.shape
        corner = (0,) * len(shape)
        placed = ([PlacedShard(corner, Stored(dtype, shape, tuple(chunks)))] for chunks in self.copies or [[]])
        return [place_boxes(context, dtype, shape, each) for each in placed]


def recognises(candidate: Candidate) -> bool:
    """Tell whether the candidate is one rank's file, or a folder of such files that has no gathered weights."""
    if not candidate.is_folder:
        return _series_of(candidate.place.name) is not None and torch_file.recognises(candidate)
    return bool(_series_in(candidate.place)) and not library_files(candidate.place)


def read(candidate: Candidate) -> Checkpoint:
    """Return the whole model, whether the folder or any rank's file was named."""
    folder = candidate.place if candidate.is_folder else candidate.place.parent
    series = _series_of(candidate.place.name) or _only_series(folder)
    listed = series.ranks(folder.names())
    ranks = RankSet.find(folder, series.world or max(listed.values(), default=0) + 1, series.name, listed)
    rank_0 = _read_rank(ranks.places[0])
    first = rank_0.content
    on_the_mesh = max((share.ranks for share in first.shares.values()), default=0)
    if not series.world and on_the_mesh > len(ranks):  # then only the mesh shows that the last ranks are missing
        ranks = RankSet.find(folder, on_the_mesh, series.name, listed)
    world = len(ranks)
    _require_one_step(folder, series, world)

    tuples: dict[Shape, Shape] = {}
    collectors = {name: _ShardCollector(share, tuples) for name, share in first.shares.items()}
    chunks, most_chunks = 0, world * _chunk_count(first)  # later ranks' shards may be empty
    taken: dict[Shape, File] = {}
    for rank in ranks.read(_read_rank, rank_0):
        _require_own_coordinates(rank, world, taken)
        chunks += _chunk_count(rank)
        guard.require_for_chunks(folder, chunks, tensors=len(collectors), in_all=max(chunks, most_chunks))
        for name, share in rank.shares.items():
            collectors[name].add(share)

    tensors, checks = {}, []
    memory = rank_0.memory + ranks.memory + costs.FSDP_TUPLE * len(tuples)
    memory += costs.FSDP_SHARD * sum(len(collector.counts) for collector in collectors.values())
    names = plain_names(first.shares)
    for stored, name in names.items():
        collector = collectors.pop(stored)
        tensors[name], *copies = collector.wholes(ErrorContext(folder, name, ONE_SAVE))
        if not _is_a_buffer(name, collector.first):
            checks += replicas_equal(name, tensors[name], copies, _REPLICAS)
            memory += sum(costs.FSDP_REPLICA + costs.CHUNK * len(copy.chunks) for copy in copies)
    return Checkpoint(
        place=folder,
        format=f"FSDP, {counted(world, 'rank')}",
        tensors=tensors,
        files=ranks.files,
        nearby=_nearby(folder),
        wrapped={name: stored for stored, name in names.items() if name != stored},
        dropped=first.dropped,
        unreadable=first.unreadable,
        checks=checks,
        checksums=ranks.checksums,
        parsing_memory=memory,
    )


def _series_of(name: str) -> _FileSeries | None:
    found = _match(name)
    if found is None:
        return None
    return _FileSeries(found["start"], found["end"], int(found["world"]) if found.re is _VERL else None)


def _series_in(folder: Place) -> list[_FileSeries]:
    names = folder.names()
    if not names and (settings := folder.find(_VERL_SETTINGS)):  # a folder that cannot be listed
        names = [f"model_world_size_{read_document(settings).get('world_size')}_rank_0.pt"]
    return list(dict.fromkeys(filter(None, map(_series_of, names))))


def _only_series(folder: Place) -> _FileSeries:
    found = _series_in(folder)
    if len(found) > 1:
        advice = f"Pass one of these files as the source, and its other ranks are read with it. Or: {ONE_SAVE}"
        raise SourceError(
            folder, "the folder contains rank files from different runs or models:", advice, [s.name(0) for s in found]
        )
    return found[0]


def _nearby(folder: Place) -> list[Place]:
    """verl keeps the config and the tokenizer in huggingface/, and Trainer in the run's folder if anywhere."""
    return [folder / VERLS_HF_FOLDER, *folders_of_the_run(resolve_link(folder))]


def _match(name: str) -> re.Match[str] | None:
    return _VERL.fullmatch(name) or _ACCELERATE.fullmatch(name)


def _chunk_count(rank: _StateDict) -> int:
    return sum(len(shard.chunks) for share in rank.shares.values() for _, shard in share.placed)


def _read_rank(place: Place) -> Rank[_StateDict]:
    archive = torch_file.open_archive(place.open())
    file, shares, dropped, unreadable = archive.file, {}, {}, {}
    for name, value in attributes(archive.root).items():
        if not isinstance(name, str):
            continue
        if name.endswith("_flat_param"):
            cause = (
                "this is an FSDP LOCAL_STATE_DICT: "
                f"{name} is many weights flattened into one, and their names were not saved"
            )
            raise OneRankError(file, cause, dtensors.SAVE_AS_DCP)
        if is_extra_state(name):
            dropped[name] = "a module's extra state, not a weight"
        elif is_tensor(value):
            try:
                shares[name] = dtensors.local_shards(name, value, archive)
            except Unreadable as reason:
                unreadable[name] = str(reason)
        elif isinstance(value, CONTAINERS):
            unreadable[name] = "a nested value, but a rank's file should be a flat state dict"
        else:
            dropped[name] = "not a tensor"
    if not shares and not unreadable:
        raise NoWeightsError(file, "the file contains no tensors", NAME_THE_MODEL)
    return Rank(
        place=place,
        file=file,
        identity={name: f"{whole}, {shares[name].placement}" for name, whole in outline(shares).items()},
        content=_StateDict(file, shares, dropped, unreadable),
        checksums=archive.checksums,
        memory=archive.memory,
    )


def _require_one_step(folder: Place, series: _FileSeries, world: int) -> None:
    """A rank's weights do not record their step, but the scheduler that verl saves with them does."""
    first: tuple[str, dict[str, Any]] | None = None
    names = list(filter(None, map(series.progress_name, range(world))))
    steps = read_each((folder / name for name in names), _schedulers_step, memory=None)
    for name, step in zip(names, steps, strict=True):
        if isinstance(step, int):
            first = first or (name, {"scheduler's step": step})
            require_same_save(folder / name, {"scheduler's step": step}, *first)


def _schedulers_step(place: Place) -> object:
    try:
        saved = attributes(torch_file.open_archive(place.open()).root)
    except SourceError:  # it is no part of the model, so it may be absent or damaged
        return None
    return attributes(saved.get("lr_scheduler")).get("last_epoch")


def _require_own_coordinates(rank: _StateDict, world: int, taken: dict[Shape, File]) -> None:
    """Refuse a rank whose place among all of the ranks is already taken."""
    own = next((share.coordinates for share in rank.shares.values() if share.ranks == world), None)
    if own is not None and taken.setdefault(own, rank.file) is not rank.file:
        cause = f"this file and {taken[own]} are the same rank: both were saved at mesh position {list(own)}"
        raise SourceError(rank.file, cause, ONE_SAVE)


def _is_a_buffer(name: str, share: LocalShards) -> bool:
    """Whether FSDP left it whole, and it cannot be a weight. Such statistics as BatchNorm's rightly differ by rank."""
    return share.placement == dtensors.WHOLE and not is_weight(name) and len(share.shape) < 2

"""Megatron's `mp_rank_*` folders: a torch.save file for each rank of tensor, pipeline and expert parallelism."""

import re
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.files import File, Place
from streamconv.core.ops.structural import transposed
from streamconv.core.prefixes import strip_wrappers
from streamconv.core.tensors import Check, Stored, dense
from streamconv.core.views import row_major
from streamconv.errors import ReadOptionError, SourceError
from streamconv.formats.candidate import Candidate
from streamconv.formats.distributed.megatron.hybrid import as_gpt_model
from streamconv.formats.distributed.megatron.tensor_parallel import has_gate, joined, sections_of
from streamconv.formats.distributed.rank_set import Rank, RankSet, outline, replicas_equal, require_same_save
from streamconv.formats.distributed.shards import ErrorContext
from streamconv.formats.torch import file as torch_file
from streamconv.formats.torch.archives import ZIP_MAGIC
from streamconv.formats.torch.file import open_archive
from streamconv.formats.torch.objects import attributes
from streamconv.formats.torch.state_dicts import is_extra_state
from streamconv.formats.torch.tensor_records import Unreadable, is_tensor, locate
from streamconv.memory import costs, guard

_FILE = "model_optim_rng.pt"
_CHUNK = re.compile(r"model(\d{0,9})")
_ONE_OF_A_GROUP = re.compile(r"(.*\.experts)\.(linear_fc[12]\.(?:weight|bias))(\d+)")  # Transformer Engine's
_WHOLE_GROUP = re.compile(r"(.*\.experts)\.weight([12])")  # the older GroupedMLP's
# Arguments that are the same in all files of one save.
_OF_ONE_SAVE = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "seed",
    "save",
)

_FOLDER = re.compile(r"mp_rank_\d{2,}(_\d{3,}){0,2}")
# A stack, and an index in it. Each rank counts its layers, its multi-token layers and its experts from 0.
_LAYER = re.compile(r"^((?:.*?\.)??(?:decoder|mtp)\.layers\.)(\d{1,9})(?=\.)")
_EXPERT = re.compile(r"(\.local_experts\.)(\d{1,9})(?=\.)")
_EMBEDDING, _HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
# Where torch_dist has another name for a part of a layer.
_RENAMED = {
    ".mtp_model_layer.": ".transformer_layer.",
    ".self_attention.linear_qkv_down_proj.layer_norm_": ".input_layernorm.",
}
_ALL_RANKS = "Put all the mp_rank folders of one save in the iteration's folder, and remove any others."


class _MegatronRank(Struct, frozen=True, kw_only=True):
    """What one rank's model_optim_rng.pt holds. Its experts have SequentialMLP's names, whichever module held them."""

    folder: str
    file: File
    args: dict[str, Any]
    chunks: dict[int, dict[str, Stored]]  # a virtual pipeline has several
    dropped: dict[str, str]
    unreadable: dict[str, str]


class _Grid(NamedTuple):
    """The sizes of the kinds of parallelism."""

    tensor: int
    pipeline: int
    expert: int
    expert_tensor: int

    @property
    def stage_size(self) -> int:
        """The number of ranks that save in each stage of the pipeline."""
        return max(self.tensor, self.expert * self.expert_tensor)

    def folder(self, number: int) -> str:
        """The name of a rank's folder. The ranks are numbered stage by stage.

        In its stage, rank r has slice r % tensor of the dense weights. Of the experts it has group r // expert_tensor,
        and slice r % expert_tensor. With tensor = 2, expert = 2 and expert_tensor = 1 there are two: 00_000 and 01_001.
        """
        stage, rank = divmod(number, self.stage_size)
        name = f"mp_rank_{rank % self.tensor:02d}"
        if self.pipeline > 1:
            name += f"_{stage:03d}"
        if self.expert > 1:
            name += f"_{rank // self.expert_tensor % self.expert:03d}"
        return name

    def __str__(self) -> str:
        return f"tensor parallel {self.tensor}, pipeline parallel {self.pipeline}, expert parallel {self.expert}"


def recognises(candidate: Candidate) -> bool:
    """Tell whether the candidate is an iteration's folder of mp_rank_* folders, one of those, or the file in one."""
    return _a_rank(candidate) is not None


def _a_rank(candidate: Candidate) -> Place | None:
    """A rank's folder, given it, its file, or the iteration's folder."""
    place = candidate.place
    if not candidate.is_folder:
        return place.parent if place.name == _FILE else None
    if _FOLDER.fullmatch(place.name):
        return place if place.has(_FILE) else None
    ranks = (place / name for name in sorted(place.names()) if _FOLDER.fullmatch(name))
    return next((rank for rank in ranks if rank.has(_FILE)), None)


def read(candidate: Candidate) -> Checkpoint:
    """Return the whole model, whichever of its ranks was named."""
    from streamconv.formats.distributed.megatron.arguments import ORIGIN, as_config  # large, so only when it is used

    named = _a_rank(candidate)
    assert named is not None
    first = _read_rank(named)
    as_one_file = replace(candidate, place=named / _FILE, is_folder=False)  # which is refused if it is one of several
    if first is None or candidate.options.key not in (None, "model"):
        return torch_file.read(as_one_file)
    args = first.content.args
    grid = _grid(named, args)
    if _FOLDER.fullmatch(named.name):
        folder = named.parent
        world, listed = grid.pipeline * grid.stage_size, list(filter(_FOLDER.fullmatch, folder.names()))
        advice = f"The args in {named.name} record {grid}. {_ALL_RANKS}"
        ranks = RankSet.find(folder, world, grid.folder, listed, inner_file=_FILE, advice=advice)
        count = world * _tensor_count(first.content)  # stages are about alike
        least = (costs.TENSOR_AT_LEAST + costs.CHUNK) * count  # in its rank's table, and then joined
        guard.require(folder, least, later=least + costs.TENSOR_AT_MOST * count)
    elif grid == (1, 1, 1, 1):  # the only rank, copied out of its folder
        folder, ranks = named, RankSet([named])
    else:
        return torch_file.read(as_one_file)
    saved = list(ranks.read(_read_other_rank, first))
    stages = [saved[start : start + grid.stage_size] for start in range(0, len(saved), grid.stage_size)]
    if args.get("context_parallel_size") in (None, 1):  # otherwise several ranks may have written one file
        _require_in_order(stages)

    model = _JoinedModel(folder, grid, args)
    # A virtual pipeline goes through every stage with their first chunks, then with their second.
    for chunk in sorted({chunk for rank in saved for chunk in rank.chunks}):
        for stage in stages:
            model.add_chunk(stage, chunk)
    tables = costs.TENSOR_AT_LEAST * sum(map(_tensor_count, saved))  # every rank's are held until here
    checkpoint = Checkpoint(
        place=folder,
        format=f"Megatron legacy, {grid}",
        tensors=model.tensors,
        files=ranks.files,
        configs=[as_config(args, ORIGIN, candidate.options)],
        dropped={name: why for rank in saved for name, why in rank.dropped.items()} | model.dropped,
        unreadable={name: why for rank in saved for name, why in rank.unreadable.items()} | model.unreadable,
        checks=model.checks,
        checksums=ranks.checksums,
        parsing_memory=ranks.memory + tables,
    )
    return as_gpt_model(checkpoint, candidate.options)


def _read_rank(folder: Place) -> Rank[_MegatronRank] | None:
    """Parse the file in a rank's folder. Returns None if it has no args, or a model from before Megatron-Core."""
    from streamconv.formats.distributed.megatron.arguments import recorded_arguments

    file = (folder / _FILE).open()
    if file.read(0, len(ZIP_MAGIC)) != ZIP_MAGIC:
        return None
    archive = open_archive(file)
    top, args = attributes(archive.root), recorded_arguments(archive.root)
    states = {int(found[1] or 0): attributes(top[found[0]]) for key in top if (found := _CHUNK.fullmatch(str(key)))}
    if not args or not states or any("language_model" in state for state in states.values()):
        return None

    chunks: dict[int, dict[str, Stored]] = {}
    unreadable = {}
    for number, state in states.items():
        tensors = chunks[number] = {}
        for stored, name in strip_wrappers([key for key in state if isinstance(key, str)], inner=True).items():
            if is_extra_state(name) or not is_tensor(state[stored]):
                continue
            try:
                tensors |= _by_expert(name, locate(name, state[stored], archive), args)
            except Unreadable as reason:
                unreadable[name] = str(reason)
    iteration = top.get("iteration")
    identity = {"iteration": iteration if isinstance(iteration, int) else None}
    dropped = {key: "training state" for key in ("optimizer", "rng_state") if key in top}
    return Rank(
        place=folder,
        file=file,
        identity=identity | {key: args.get(key) for key in _OF_ONE_SAVE},
        content=_MegatronRank(
            folder=folder.name, file=file, args=args, chunks=chunks, dropped=dropped, unreadable=unreadable
        ),
        checksums=archive.checksums,
        memory=archive.memory,
    )


def _by_expert(name: str, tensor: Stored, args: dict[str, Any]) -> dict[str, Stored]:
    """The tensor, under SequentialMLP's names if it is of experts."""
    if tensor.shape == (0,) and "bias" in name.rpartition(".")[2]:  # Transformer Engine's mark of no bias
        return {}
    if found := _ONE_OF_A_GROUP.fullmatch(name):
        return {f"{found[1]}.local_experts.{found[3]}.{found[2]}": tensor}
    if found := _WHOLE_GROUP.fullmatch(name):
        matrices = _split_group(tensor, found[2], args)
        return {f"{found[1]}.local_experts.{n}.linear_fc{found[2]}.weight": each for n, each in enumerate(matrices)}
    return {name: tensor}


def _split_group(tensor: Stored, which: str, args: dict[str, Any]) -> list[Stored]:
    """weight1 and weight2 have the shape of one matrix, but hold an (in, out) matrix for each expert in turn."""
    match tensor.shape, args.get("num_experts"), args.get("expert_model_parallel_size") or 1:
        case (rows, columns), int(experts), int(groups) if 0 < groups <= experts <= rows * columns:
            count = experts // groups
        case _:
            raise Unreadable("a grouped expert weight, but the args do not record the number of experts")
    shape = (rows, columns // count) if which == "1" else (rows // count, columns)
    (chunk,) = tensor.chunks
    if chunk.strides != row_major(tensor.shape) or shape[0] * shape[1] * count != rows * columns:
        raise Unreadable(f"a grouped expert weight that is not {count} matrices stored one after another")
    size = tensor.nbytes // count
    return [transposed(dense(chunk.file, chunk.offset + n * size, tensor.dtype, shape)) for n in range(count)]


def _require_in_order(stages: list[list[_MegatronRank]]) -> None:
    """Each file's arguments have its global rank, which rises within a stage and from one stage to the next.

    Megatron's converter writes every file from one process, so equal ranks show nothing.
    """
    recorded = [rank.args.get("rank") for stage in stages for rank in stage]
    if len({number for number in recorded if isinstance(number, int)}) < len(recorded):
        return
    for line in (*stages, *zip(*stages, strict=True)):
        for earlier, later in pairwise(line):
            if earlier.args["rank"] > later.args["rank"]:
                cause = (
                    f"this file was saved by rank {earlier.args['rank']} and {later.folder} by rank "
                    f"{later.args['rank']}, which is the wrong order, so one of them is in another rank's folder"
                )
                raise SourceError(
                    earlier.file, cause, "Rename each mp_rank folder back to the name that it was saved under."
                )


def _tensor_count(rank: _MegatronRank) -> int:
    return sum(map(len, rank.chunks.values()))


def _grid(rank: Place, args: Mapping[str, Any]) -> _Grid:
    def size(key: str, otherwise: int = 1) -> int:
        value = args.get(key)
        return value if isinstance(value, int) and value > 0 else otherwise

    tensor = size("tensor_model_parallel_size")
    grid = _Grid(tensor, size("pipeline_model_parallel_size"), expert=1, expert_tensor=tensor)
    if args.get("num_experts"):
        expert, expert_tensor = size("expert_model_parallel_size"), size("expert_tensor_parallel_size", tensor)
        grid = grid._replace(expert=expert, expert_tensor=expert_tensor)

    unjoinable = [key for key in ("gtp_weight_remat_size", "expert_gtp_weight_remat_size") if size(key) > 1]
    if args.get("moe_extended_tp"):
        unjoinable.append("moe_extended_tp")
    if grid.tensor % grid.expert_tensor:  # several ranks then wrote the same file
        unjoinable.append("expert_tensor_parallel_size")
    if unjoinable:
        cause = (
            f"streamconv cannot join the ranks of a checkpoint that was saved with {unjoinable[0]} = "
            f"{args[unjoinable[0]]}"
        )
        advice = "Save the checkpoint again from Megatron with --ckpt-format torch_dist, and convert that."
        raise ReadOptionError(rank.parent, cause, advice)
    return grid


def _read_other_rank(folder: Place) -> Rank[_MegatronRank]:
    rank = _read_rank(folder)
    if rank is None:
        raise SourceError(folder / _FILE, "the file does not contain a Megatron-Core model with its args", _ALL_RANKS)
    # A thousand ranks' whole copies of the args would fill the memory.
    return replace(rank, content=replace(rank.content, args={"rank": rank.content.args.get("rank")}))


class _JoinedModel:
    """The whole model's tensors, as the chunks of its pipeline are added in order."""

    def __init__(self, folder: Place, grid: _Grid, args: Mapping[str, Any]) -> None:
        self.folder, self.grid, self.sections = folder, grid, sections_of(args)
        self.is_tied = not args.get("untie_embeddings_and_output_weights")
        self.tensors: dict[str, Stored] = {}
        self.dropped: dict[str, str] = {}
        self.unreadable: dict[str, str] = {}
        self.checks: list[Check] = []
        self.layers = Counter[str]()  # so far, in each stack

    def add_chunk(self, stage: list[_MegatronRank], chunk: int) -> None:
        """Join what the ranks of one stage hold of a chunk."""
        ranks = [rank.chunks.get(chunk, {}) for rank in stage]
        first, expected = ranks[0], outline(ranks[0])
        for rank, tensors in zip(stage[1:], ranks[1:], strict=True):
            require_same_save(rank.file, outline(tensors), stage[0].file, expected, _ALL_RANKS)
        local_experts, size = _counts(_EXPERT, first), self.grid.expert_tensor
        for local_name in first:
            name = _as_in_torch_dist(_shifted(_LAYER, local_name, self.layers))
            held, is_gated = [rank[local_name] for rank in ranks], has_gate(local_name, first)
            if _EXPERT.search(name):
                for group in range(self.grid.expert):
                    expert = _shifted(_EXPERT, name, {stack: group * count for stack, count in local_experts.items()})
                    self._add(expert, held[group * size : (group + 1) * size], size, is_gated=is_gated)
            elif ".experts." in name and len(ranks) > 1:
                self.unreadable[name] = "several experts in one tensor, in an arrangement that streamconv does not know"
            elif self._is_unused_head(name, first):
                self.dropped[name] = (
                    "unused, because a stage with multi-token prediction layers ties the head to its embedding"
                )
            else:
                self._add(name, held, self.grid.tensor, is_gated=is_gated)
        self.layers.update(_counts(_LAYER, first))

    def _is_unused_head(self, name: str, chunk: dict[str, Stored]) -> bool:
        if not (self.is_tied and name.endswith(_HEAD)):
            return False
        model = name.removesuffix(_HEAD)
        return model + _EMBEDDING in chunk and any(each.startswith(f"{model}mtp.") for each in chunk)

    def _add(self, name: str, held: list[Stored], ranks: int, *, is_gated: bool) -> None:
        try:
            tensors = joined(ErrorContext(self.folder, name, _ALL_RANKS), held, ranks, self.sections, is_gated=is_gated)
        except Unreadable as reason:
            self.unreadable[name] = str(reason)
            return
        for each, copies in tensors.items():
            original = self.tensors.setdefault(each, copies[0])
            if any(copy.shape != original.shape for copy in copies):  # as between the stages that share an embedding
                raise SourceError(self.folder, f"the ranks have different shapes for {each}", _ALL_RANKS)
            self.checks += replicas_equal(each, original, copies, _ALL_RANKS)


def _as_in_torch_dist(name: str) -> str:
    for own, usual in _RENAMED.items():
        name = name.replace(own, usual)
    return name


def _counts(index: re.Pattern[str], tensors: dict[str, Stored]) -> dict[str, int]:
    """The length of each stack."""
    counts: dict[str, int] = {}
    for found in filter(None, map(index.search, tensors)):
        counts[found[1]] = max(counts.get(found[1], 0), int(found[2]) + 1)
    return counts


def _shifted(index: re.Pattern[str], name: str, by: Mapping[str, int]) -> str:
    return index.sub(lambda found: f"{found[1]}{int(found[2]) + by[found[1]]}", name, count=1)

"""One rank's model_optim_rng.pt, with its experts under one kind of name whichever module held them."""

import re
from typing import Any

from msgspec import Struct

from streamconv.core.files import File, Place
from streamconv.core.ops.structural import transposed
from streamconv.core.tensors import Stored, dense
from streamconv.core.views import row_major
from streamconv.formats.distributed.megatron.arguments import recorded_arguments
from streamconv.formats.distributed.rank_set import Rank
from streamconv.formats.torch.archives import ZIP_MAGIC
from streamconv.formats.torch.file import open_archive
from streamconv.formats.torch.objects import attributes
from streamconv.formats.torch.state_dicts import is_extra_state, unwrapped
from streamconv.formats.torch.tensor_records import Unreadable, is_tensor, locate

FILE = "model_optim_rng.pt"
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


class RankFile(Struct, frozen=True, kw_only=True):
    folder: str
    file: File
    args: dict[str, Any]
    chunks: dict[int, dict[str, Stored]]  # a virtual pipeline has several
    dropped: dict[str, str]
    unreadable: dict[str, str]


def read_rank(folder: Place) -> Rank[RankFile] | None:
    """None if it has no args, or a model from before Megatron-Core."""
    file = (folder / FILE).open()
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
        for stored, name in unwrapped([key for key in state if isinstance(key, str)], inner=True).items():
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
        content=RankFile(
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
            raise Unreadable("a group of experts whose number the args do not give")
    shape = (rows, columns // count) if which == "1" else (rows // count, columns)
    (chunk,) = tensor.chunks
    if chunk.strides != row_major(tensor.shape) or shape[0] * shape[1] * count != rows * columns:
        raise Unreadable(f"is not {count} experts' matrices, one after another")
    size = tensor.nbytes // count
    return [transposed(dense(chunk.file, chunk.offset + n * size, tensor.dtype, shape)) for n in range(count)]

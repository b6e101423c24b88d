"""Find which boxes of the whole tensor one rank holds, from its pickled DTensor or ShardedTensor."""

from math import prod
from typing import Any, NamedTuple

from streamconv.core.dtypes import DType
from streamconv.core.views import Shape
from streamconv.errors import SourceError
from streamconv.formats.distributed.rank_set import ONE_SAVE
from streamconv.formats.distributed.shards import PlacedShard
from streamconv.formats.torch.archives import SAVE_AGAIN, Archive
from streamconv.formats.torch.objects import PickleRecord
from streamconv.formats.torch.one_rank import OneRankError
from streamconv.formats.torch.tensor_records import is_one_ranks_slice, locate, named_dtype, size_of
from streamconv.support import limits

SAVE_AS_DCP = (
    "Load the checkpoint in its trainer, save a distributed checkpoint (DCP) or a full state dict, and convert that."
)
WHOLE = "a plain tensor"


class LocalShards(NamedTuple):
    """The shards of one tensor that one rank holds."""

    dtype: DType
    shape: Shape  # of the whole
    placement: str  # how it is distributed over the ranks, which all of them must agree on
    ranks: int  # how many it is distributed over
    coordinates: Shape | None  # this rank's place among those
    placed: list[PlacedShard]


def local_shards(name: str, value: PickleRecord, archive: Archive) -> LocalShards:
    """Return this rank's shards of a DTensor or a ShardedTensor. A plain tensor is a single, whole shard."""
    if not is_one_ranks_slice(value):
        whole = locate(name, value, archive)
        return LocalShards(whole.dtype, whole.shape, WHOLE, 1, None, [PlacedShard((0,) * len(whole.shape), whole)])
    try:
        _, tensor_class, (_, dtype, size, *_), state = value.args or ()
        shape = size_of(size)
        limits.enforce_shape(archive.file, name, shape)
        read = _of_dtensor if tensor_class.name.endswith(".DTensor") else _of_sharded_tensor
        return read(name, named_dtype(dtype), shape, state, archive)
    except (LookupError, TypeError, ValueError, AttributeError):
        cause = f"the record of {name} is damaged, or was saved by a version of PyTorch whose shard format is unknown"
        raise SourceError(archive.file, cause, f"{SAVE_AGAIN} {SAVE_AS_DCP}") from None


def _of_dtensor(name: str, dtype: DType, shape: Shape, state: Any, archive: Archive) -> LocalShards:
    """Each axis of the mesh in turn cuts what the earlier ones left, as torch.chunk does: late shards may be empty."""
    fields = _slots(state)
    spec = fields["_spec"].fields
    mesh = spec["mesh"].fields
    sizes, coordinates = _mesh_shape(mesh), size_of(tuple(mesh["_coordinate_on_dim"]))
    axes = [_sharded_axis(name, placement, len(shape), archive) for placement in spec["placements"]]
    _require_usual_order(name, spec.get("shard_order") or (), archive)
    origin, own = [0] * len(shape), list(shape)
    for axis, size, coordinate in zip(axes, sizes, coordinates, strict=True):
        if not 0 <= coordinate < size:
            raise ValueError
        if axis is not None:
            step = -(-own[axis] // size)
            start = min(coordinate * step, own[axis])
            origin[axis] += start
            own[axis] = min(step, own[axis] - start)
    local = locate(name, fields["_local_tensor"], archive)
    if local.shape != tuple(own) and (all(own) or local.chunks):
        cause = (
            f"this rank's shard of {name} has shape {list(local.shape)}, "
            f"but its position on the device mesh implies {own}"
        )
        raise SourceError(archive.file, cause, ONE_SAVE)
    placements = ", ".join("Replicate" if axis is None else f"Shard({axis})" for axis in axes)
    description = f"{placements} on a mesh of {list(sizes)}"
    placed = [PlacedShard(tuple(origin), local)] if local.chunks else []
    return LocalShards(dtype, shape, description, prod(sizes), coordinates, placed)


def _slots(state: Any) -> dict[str, Any]:
    """An object with slots saves a pair: its dict, and its slots."""
    parts = state if isinstance(state, tuple) else (state,)
    return {key: value for part in parts if part is not None for key, value in part.items()}


def _mesh_shape(mesh: dict[str, Any]) -> Shape:
    """Older torch keeps a tensor of ranks. Newer keeps a layout, in which an axis may be made of several."""
    if "_layout" not in mesh:
        return size_of(mesh["mesh"].args[2])
    layout = mesh["_layout"].fields
    if "axes" in layout:
        return tuple(_flat_size(axis.fields["shape"]) for axis in layout["axes"])
    shape = layout["shape"]
    return tuple(map(_flat_size, shape if isinstance(shape, tuple) else (shape,)))


def _flat_size(shape: Any) -> int:
    return prod(size_of(shape if isinstance(shape, tuple) else (shape,)))


def _sharded_axis(name: str, placement: PickleRecord, axes: int, archive: Archive) -> int | None:
    kind = placement.name.rpartition(".")[2]
    if kind == "Replicate":
        return None
    if kind == "Shard":
        axis: int = range(axes)[placement.fields["dim"]]
        return axis
    what = (
        "a sum that had not been reduced across the ranks"
        if "Partial" in kind
        else "used when FSDP is combined with tensor parallelism"
    )
    cause = f"{name} has the DTensor placement {kind}, which is {what}, and streamconv cannot join it"
    raise OneRankError(archive.file, cause, SAVE_AS_DCP)


def _require_usual_order(name: str, shard_order: Any, archive: Archive) -> None:
    for entry in shard_order:
        _, mesh_axes = entry.args
        if list(mesh_axes) != sorted(mesh_axes):
            cause = (
                f"{name} is sharded over the device mesh's dimensions in reverse order, as under tensor parallelism, "
                "and streamconv cannot join it"
            )
            raise OneRankError(archive.file, cause, SAVE_AS_DCP)


def _of_sharded_tensor(name: str, dtype: DType, shape: Shape, state: Any, archive: Archive) -> LocalShards:
    local_shards, _, group = state[:3]
    ranks, rank = size_of((group.fields["global_world_size"], group.fields["global_rank"]))
    placed = []
    for shard in local_shards:
        metadata = shard.fields["metadata"].fields
        local = locate(name, shard.fields["tensor"], archive)
        if local.chunks:
            origin = size_of(tuple(metadata["shard_offsets"]))
            if local.shape != tuple(metadata["shard_sizes"]) or not len(origin) == len(local.shape) == len(shape):
                raise ValueError
            placed.append(PlacedShard(origin, local))
    return LocalShards(dtype, shape, f"a ShardedTensor on {ranks} ranks", ranks, (rank,), placed)

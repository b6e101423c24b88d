"""Parse one rank's model file or optimizer file: its flat vectors, and what it records of its step and run."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from streamconv.core.dtypes import DType
from streamconv.core.files import File, Place
from streamconv.core.views import Shape
from streamconv.errors import SourceError
from streamconv.formats.distributed.rank_set import ONE_SAVE, Rank
from streamconv.formats.distributed.shards import ElementRun
from streamconv.formats.torch.archives import Archive
from streamconv.formats.torch.objects import attributes
from streamconv.formats.torch.one_rank import MERGE_FIRST, OneRankError
from streamconv.formats.torch.tensor_records import Unreadable, is_tensor, locate, size_of
from streamconv.support import limits

USE_ITS_TOOLS = (
    "Load the checkpoint in DeepSpeed, save the weights (for example with save_16bit_model()), and convert that."
)
STEP = "optimizer step"
_COUNTERS = ("global_steps", "skipped_steps", "global_samples", "dp_world_size", "ds_version")
_DEEPEST_SETTING = 3
_STEP_CODES = {"float32": "<f", "float64": "<d", "int32": "<i", "int64": "<q"}


class FlatVector(NamedTuple):
    """A one-dimensional, contiguous tensor in one rank's file."""

    dtype: DType
    run: ElementRun


class OptimizerState(NamedTuple):
    """The master weights in one rank's optimizer file, and the number of ranks that share them."""

    world: int
    groups: list[FlatVector]  # of masters
    gaps: list[list[int]] | None  # in each group, the elements that are skipped after each parameter


def model_identity(top: dict[Any, Any]) -> dict[str, Any]:
    """Return the counters and settings that every rank's model file of one save has in common."""
    return {key: top[key] for key in _COUNTERS if isinstance(top.get(key), int | str)} | settings(top)


def settings(top: dict[Any, Any]) -> dict[str, Any]:
    """Return the numbers and switches in `ds_config`. Strings, such as a log's name, may differ between ranks."""
    return dict(_numbers("ds_config", top.get("ds_config"), _DEEPEST_SETTING))


def _numbers(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, int | float):
        yield path, value
    elif isinstance(value, dict) and depth and len(value) < 100:
        for key, inner in value.items():
            if isinstance(key, str):
                yield from _numbers(f"{path}.{key}", inner, depth - 1)


def shapes(file: File, saved: Any) -> dict[str, Shape]:
    """Return the validated shapes in one group of `param_shapes`, or in `frozen_param_shapes`."""
    try:
        found = {name: size_of(size) for name, size in saved.items()}
    except (LookupError, TypeError, AttributeError):
        raise SourceError(file, "the record of the parameters' shapes in this file is damaged", ONE_SAVE) from None
    for name, shape in found.items():
        if not isinstance(name, str):
            raise SourceError(file, "the record of the parameters' names in this file is damaged", ONE_SAVE)
        limits.enforce_shape(file, name, shape)
    return found


def vector(name: str, value: Any, archive: Archive) -> FlatVector:
    """Locate a pickled flat vector in its file, or refuse a value that is not one."""
    try:
        tensor = locate(name, value, archive) if is_tensor(value) else None
    except Unreadable as reason:
        raise SourceError(archive.file, f"{name} is {reason}", USE_ITS_TOOLS) from None
    if tensor is None or len(tensor.shape) != 1 or any(c.strides != (1,) and c.shape != (1,) for c in tensor.chunks):
        raise SourceError(archive.file, f"{name} is missing, or is not the flat vector that ZeRO saves", ONE_SAVE)
    offset = tensor.chunks[0].offset if tensor.chunks else 0
    return FlatVector(tensor.dtype, ElementRun(archive.file, offset, tensor.shape[0]))


def optimizer_rank(place: Place, archive: Archive, *, stage_3: bool) -> Rank[OptimizerState]:
    """Find the master weights in one rank's optimizer file, and what the file records of its step and run."""
    file, top = archive.file, attributes(archive.root)
    state = attributes(top.get("optimizer_state_dict"))
    if state.get("ds_zero_partition_groups"):
        cause = (
            "this is a DeepSpeed MoE trained with AutoEP, "
            "whose experts are split over the ranks (ds_zero_partition_groups)"
        )
        raise OneRankError(file, cause, MERGE_FIRST)
    key = "fp32_flat_groups" if stage_3 else "single_partition_of_fp32_groups"
    groups, world = state.get(key), _world(state.get("partition_count"))
    if not isinstance(groups, list) or world is None:
        stage = "3" if stage_3 else "1 or 2"
        cause = (
            f"the file lacks the {key} or the single partition_count that ZeRO stage {stage} saves, "
            "so it is from a different run or from an old DeepSpeed"
        )
        raise SourceError(file, cause, ONE_SAVE)
    if _is_on_nvme(top) and (not groups or not all(map(is_tensor, groups))):
        raise nvme_refusal(file)
    vectors = [vector(f"{key}[{number}]", group, archive) for number, group in enumerate(groups)]
    if _is_on_nvme(top) and not all(each.run.elements for each in vectors):
        raise nvme_refusal(file)
    gaps = _gaps(file, state.get("param_alignment_paddings"))
    identity = {
        "partition_count": world,
        "number of groups": len(vectors),
        **_progress(state, archive),
        **settings(top),
    }
    identity |= {f"dtype of group {number}": each.dtype.name for number, each in enumerate(vectors)}
    return Rank(
        place=place,
        file=file,
        identity=identity | {"param_alignment_paddings": gaps},
        content=OptimizerState(world, vectors, gaps),
        checksums=archive.checksums,
        memory=archive.memory,
    )


def nvme_refusal(where: object) -> SourceError:
    """Return the error for a run that offloaded its master weights to NVMe."""
    cause = (
        "this run used NVMe offload, so its master weights are in swap files in offloaded_tensors/, "
        "which streamconv does not read"
    )
    return SourceError(where, cause, USE_ITS_TOOLS)


def _is_on_nvme(top: dict[Any, Any]) -> bool:
    zero = attributes(attributes(top.get("ds_config")).get("zero_optimization"))
    return bool(attributes(zero.get("offload_optimizer")).get("device") == "nvme")


def _world(count: Any) -> int | None:
    """Stages 1 and 2 give it for each group."""
    counts = count if isinstance(count, list) else [count]
    if counts and all(type(each) is int and each == counts[0] and each > 0 for each in counts):
        return int(counts[0])
    return None


def _gaps(file: File, saved: Any) -> list[list[int]] | None:
    if saved is None:
        return None
    is_sound = isinstance(saved, list) and all(isinstance(group, list) for group in saved)
    if not is_sound or not all(type(gap) is int and gap >= 0 for group in saved for gap in group):
        raise SourceError(file, "param_alignment_paddings in this file is damaged", ONE_SAVE)
    return list(saved)


def _progress(state: dict[Any, Any], archive: Archive) -> dict[str, Any]:
    """How far the inner optimizer had come. Some count in a group's settings, and then once for each sub-group."""
    inner = attributes(state.get("optimizer_state_dict", state.get("base_optimizer_state")))
    groups = inner.get("param_groups")
    first_group = attributes(groups[0]) if isinstance(groups, list) and groups else {}
    first_state = attributes(next(iter(attributes(inner.get("state")).values()), None))
    identity = {
        STEP: _scalar(first_state.get("step"), archive),
        "parameter group's step": _scalar(first_group.get("step", state.get("base_optimizer_state_step")), archive),
        "learning rate": _scalar(first_group.get("lr"), archive),
        "loss scale": _scalar(attributes(state.get("loss_scaler")).get("cur_scale"), archive),
    }
    return {key: value for key, value in identity.items() if value is not None}


def _scalar(value: Any, archive: Archive) -> float | None:
    """A number, which torch's optimizers keep in a tensor."""
    if isinstance(value, int | float):
        return value
    try:
        tensor = locate("a number in its optimizer's state", value, archive) if is_tensor(value) else None
    except Unreadable:
        return None
    if tensor is None or tensor.nbytes != tensor.dtype.size or tensor.dtype.name not in _STEP_CODES:
        return None
    data = archive.file.read(tensor.chunks[0].offset, tensor.nbytes)
    number: float = struct.unpack(_STEP_CODES[tensor.dtype.name], data)[0]
    return int(number) if float(number).is_integer() else number

"""Megatron's torch_dist checkpoints of the largest models, cut and recorded as a run with expert parallelism does.

Each expert has a chunk for its gate, one for its up and one for its down, and an `_extra_state` for each matrix. The
distributed optimizer has three chunks for each parameter, in flat buckets, and they are holes since nothing reads them.
torch's own planner makes the metadata, which ends with every rank's plan, as it does up to Megatron-Core 0.20.
"""

import gc
import io
import json
import pickle
from collections import defaultdict
from functools import cache, partial
from itertools import product
from math import prod
from typing import NamedTuple

from bench.inputs import BLOCK, block, megatron_models

_WHOLE = ("norm", "router", "gate_weight", "down_proj", "linear_proj.bias", "linear_fc2.bias")
_BY_COLUMNS = ("linear_proj.weight", "linear_fc2.weight", "out_proj.weight")
_BUCKET = 40_000_000  # parameters. Only the first stage of a pipeline has more than one bucket
_HOLE_FROM = 4096  # bytes


class Item(NamedTuple):
    """A chunk of a tensor; or an object, which has only a name."""

    name: str
    whole: tuple[int, ...] = ()
    origin: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()

    @property
    def dtype(self):
        return "float32" if self.name.startswith("optimizer.") or self.name.endswith("expert_bias") else "bfloat16"


def parameters(args, name, whole):
    """For each rank's parameter of this weight: that rank's number in its stage, the chunks, and their place."""
    halves = 2 if name.endswith(("linear_fc1.weight", "linear_fc1.bias")) else 1
    if ".experts." in name:
        experts, rows, *rest = whole
        for expert in range(experts):
            origins = [(expert, half * rows // 2, *[0] * len(rest)) for half in range(halves)]
            chunks = [Item(name, whole, origin, (1, rows // halves, *rest)) for origin in origins]
            yield expert * args.expert_model_parallel_size // experts, chunks, f"{expert}_{experts}"
        return
    ranks = 1 if any(word in name for word in _WHOLE) else args.tensor_model_parallel_size
    axis = int(name.endswith(_BY_COLUMNS))
    shape = tuple(size // (ranks * halves) if n == axis else size for n, size in enumerate(whole))
    for rank in range(ranks):
        starts = [(half * ranks + rank) * shape[axis] for half in range(halves)]
        origins = [tuple(start if n == axis else 0 for n in range(len(whole))) for start in starts]
        yield rank, [Item(name, whole, origin, shape) for origin in origins], None if rank else "0_1"


def moments(group, sizes, bucket_size):
    """The optimizer's chunks for one rank's parameters."""
    buckets = [[]]
    for size in sizes:
        if sum(buckets[-1]) >= bucket_size:
            buckets.append([])
        buckets[-1].append(size)
    for (number, bucket), kind in product(enumerate(buckets), ("param", "exp_avg", "exp_avg_sq")):
        name = f"optimizer.distributed.dp_group_idx_{group}.gbuf_idx_0.dtype_(torch.bfloat16, torch.float32)"
        name, whole, start = f"{name}.bucket_idx_{number}.{kind}", (sum(bucket),), 0
        for size in bucket:
            yield Item(name, whole, (start,), (size,))
            start += size


def items_by_rank(args):
    ranks = defaultdict(list)
    for stage, shapes in enumerate(megatron_models.stages(args)):
        sizes = defaultdict(list)
        for name, whole in shapes.items():
            for rank, chunks, place in parameters(args, name, whole):
                rank += stage * args.expert_model_parallel_size
                ranks[rank] += chunks
                sizes[rank].append(sum(prod(chunk.shape) for chunk in chunks))
                if place and name.endswith(".weight") and len(whole) > 1 and "router" not in name:
                    ranks[rank].append(Item(f"{name.removesuffix('weight')}_extra_state/shard_{place}"))
        for rank, own in sizes.items():
            ranks[rank] += moments(rank, own, float("inf") if stage else _BUCKET)
    return [ranks[rank] for rank in sorted(ranks)]


class _Ends(io.RawIOBase):
    """Keeps the short writes of torch.save with their offsets, which is all of a zip but its tensor's bytes."""

    def __init__(self):
        self.runs, self.length = [(0, bytearray())], 0

    def write(self, data):
        self.length += len(data)
        if len(data) < _HOLE_FROM:
            self.runs[-1][1].extend(data)
        else:
            self.runs.append((self.length, bytearray()))
        return len(data)


@cache
def zip_of_zeros(shape, dtype):
    import numpy as np
    import torch

    zeros = np.zeros(shape, np.float32 if dtype == "float32" else np.int16)  # whose pages are never written
    torch.save(torch.from_numpy(zeros).view(getattr(torch, dtype)), ends := _Ends())
    return ends


def write_item(file, item, sparse):
    import numpy as np
    import torch

    start = file.tell()
    if item.name.startswith("optimizer."):
        file.seek(start + 4 * prod(item.shape))
    elif not item.shape:
        file.write(pickle.dumps([None]))
    elif sparse:
        ends = zip_of_zeros(item.shape, item.dtype)
        for offset, content in ends.runs:
            file.seek(start + offset)
            file.write(content)
    else:
        values = np.resize(np.roll(block("BF16"), -(start % BLOCK)), item.shape).view(np.int16)
        torch.save(torch.from_numpy(values).view(torch.bfloat16).to(getattr(torch, item.dtype)), file)


def local_plan(items):
    import torch
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

    def write_item(item):
        if not item.shape:
            return WriteItem(MetadataIndex(item.name), WriteItemType.BYTE_IO)
        chunk = ChunkStorageMetadata(torch.Size(item.origin), torch.Size(item.shape))
        data = TensorWriteData(chunk, TensorProperties(getattr(torch, item.dtype)), torch.Size(item.whole))
        return WriteItem(MetadataIndex(item.name, item.origin), WriteItemType.SHARD, tensor_data=data)

    return SavePlan(list(map(write_item, items)))


def save(args, path, sparse=False):
    import torch
    from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
    from torch.distributed.checkpoint.filesystem import _StorageInfo
    from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta

    gc.disable()  # or collecting takes longer than saving
    path.mkdir()
    ranks = items_by_rank(args)
    plans = list(map(local_plan, ranks))
    metadata = create_default_global_save_plan(plans, rewrite_index_hints=False)[1]
    metadata.storage_data, metadata.storage_meta, metadata.all_local_plans = {}, StorageMeta(path), plans
    for rank, items in enumerate(ranks):
        name, places = f"__{rank}_0.distcp", {}
        with open(path / name, "wb") as file:
            for number, item in enumerate(sorted(items, key=lambda item: (bool(item.shape), -prod(item.shape)))):
                start = file.tell()
                write_item(file, item, sparse)
                index = MetadataIndex(item.name, item.origin, number) if item.shape else MetadataIndex(item.name)
                places[index] = _StorageInfo(name, start, file.tell() - start)
            file.truncate()
        metadata.storage_data |= pickle.loads(pickle.dumps(places))  # as when they are gathered, so no text is shared
    with open(path / ".metadata", "wb") as file:
        pickle.dump(metadata, file)
    torch.save({"args": args, "checkpoint_version": 3.0, "iteration": 500}, path / "common.pt")
    (path / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1}))


INPUTS = {
    "megatron-deepseek": partial(save, megatron_models.DEEPSEEK_V3),
    "megatron-qwen3-next": partial(save, megatron_models.QWEN3_NEXT),
    "megatron-gpt-oss": partial(save, megatron_models.GPT_OSS),
    "megatron-kimi-k2": partial(save, megatron_models.KIMI_K2, sparse=True),
    "megatron-qwen3.5-397b": partial(save, megatron_models.QWEN3_5_397B, sparse=True),
}

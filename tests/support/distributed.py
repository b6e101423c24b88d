"""Save a distributed checkpoint through torch's own writer, playing every rank in turn."""

import pickle

import pytest
import torch
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType


class Slices:
    """Cuts chunks as FSDP cuts them: equal, then ragged, then empty."""

    def __init__(self, flat, ranks, axis):
        self.flat, self.ranks, self.axis = flat, ranks, axis

    def items(self, rank, *, with_replicas):
        for name, tensor in self.flat.items():
            offsets, sizes = [0] * tensor.dim(), list(tensor.shape)
            along = self.axis(name, tensor) if tensor.dim() else None
            if along is not None:
                step = -(-sizes[along] // self.ranks)
                offsets[along] = min(sizes[along], rank * step)
                sizes[along] = min(step, sizes[along] - offsets[along])
            elif rank and not with_replicas:
                continue
            chunk = ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
            data = TensorWriteData(chunk, TensorProperties(tensor.dtype), tensor.shape)
            yield WriteItem(MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=data)

    def resolve_data(self, item):
        chunk = item.tensor_data.chunk
        box = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
        return self.flat[item.index.fqn][box].clone()


def gathered(value):
    """As the coordinator gets it from a rank, sharing no objects with what other ranks sent."""
    return pickle.loads(pickle.dumps(value))


def save_dcp(path, state, ranks, axis=lambda name, tensor: 0, *, collectives=True):
    """A tensor whose axis is None is replicated. Without collectives, each rank writes its own metadata."""
    if not collectives and torch.__version__ < "2.9":
        pytest.skip("torch saves without collectives since 2.9")
    flat, nesting = flatten_state_dict(state)
    slices = Slices(flat, ranks, axis)
    for group in [range(ranks)] if collectives else [[rank] for rank in range(ranks)]:
        writer = FileSystemWriter(path, sync_files=False)
        writer.set_up_storage_writer(True, **{} if collectives else {"rank": group[0], "use_collectives": False})
        own = (SavePlan(list(slices.items(rank, with_replicas=not collectives))) for rank in group)
        plans, metadata = create_default_global_save_plan([gathered(writer.prepare_local_plan(plan)) for plan in own])
        metadata.planner_data = nesting
        results = [gathered(writer.write_data(plan, slices).wait()) for plan in writer.prepare_global_plan(plans)]
        writer.finish(metadata, results)

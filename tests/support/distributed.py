"""Save a distributed checkpoint through torch's own writer, playing every rank in turn."""

import torch
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType


class Slices:
    def __init__(self):
        self.data = {}

    def add(self, name, tensor, axis, start, stop):
        piece = tensor.narrow(axis, start, stop - start) if tensor.dim() else tensor
        offsets = torch.Size(start if n == axis else 0 for n in range(tensor.dim()))
        self.data[name, offsets] = piece
        data = TensorWriteData(ChunkStorageMetadata(offsets, piece.shape), TensorProperties(tensor.dtype), tensor.shape)
        return WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data)

    def resolve_data(self, item):
        return self.data[item.index.fqn, item.index.offset].clone()


def save_dcp(path, state, ranks, axis=lambda name, tensor: 0):
    """Chunks are cut as FSDP cuts them: equal, then ragged, then empty."""
    flat, nesting = flatten_state_dict(state)
    slices, items = Slices(), [[] for _ in range(ranks)]
    for name, tensor in flat.items():
        along = axis(name, tensor)
        size = tensor.shape[along] if tensor.dim() else 1
        step = -(-size // ranks)
        filled = -(-size // step)
        holders = min(ranks, filled + 1) if tensor.dim() else 1  # with one empty chunk, if a rank is left for it
        for rank in range(holders):
            items[rank].append(slices.add(name, tensor, along, min(size, rank * step), min(size, (rank + 1) * step)))
    writer = FileSystemWriter(path)
    writer.set_up_storage_writer(True)
    plans, metadata = create_default_global_save_plan([writer.prepare_local_plan(SavePlan(own)) for own in items])
    metadata.planner_data = nesting
    writer.finish(metadata, [writer.write_data(plan, slices).wait() for plan in writer.prepare_global_plan(plans)])

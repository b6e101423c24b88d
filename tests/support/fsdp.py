"""Save each rank's state dict with torch's own DTensor and ShardedTensor, playing every rank in turn."""

from contextlib import contextmanager
from math import prod
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp._shard_utils import _create_chunk_sharded_tensor
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

ACTOR = Path("run/global_step_3/actor")
VERL = str(ACTOR / "model_world_size_{world}_rank_{rank}.pt")
ACCELERATE = "saved/pytorch_model_fsdp_0_rank{rank}.bin"


@contextmanager
def as_rank(rank, world):
    torch.distributed.init_process_group("fake", rank=rank, world_size=world, store=FakeStore())
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def save_ranks(world, own_state, name=VERL, only=None):
    paths = [Path(name.format(world=world, rank=rank)) for rank in range(world)]
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    for rank in range(world) if only is None else only:
        with as_rank(rank, world):
            torch.save(own_state(rank), paths[rank])
    return paths


def save_dtensors(state, mesh=(3,), placements=lambda tensor: [Shard(0)], plain=lambda rank: {}, **options):
    def own_state(rank):
        own = init_device_mesh("cpu", mesh)
        spread = {name: distribute_tensor(t, own, placements(t), src_data_rank=None) for name, t in state.items()}
        return spread | plain(rank)

    return save_ranks(prod(mesh), own_state, **options)


def save_sharded_tensors(state, world, **options):
    def sharded(tensor, rank):
        return _create_chunk_sharded_tensor(tensor, rank, world, 1, torch.distributed.group.WORLD, torch.device("cpu"))

    return save_ranks(world, lambda rank: {name: sharded(t, rank) for name, t in state.items()}, **options)

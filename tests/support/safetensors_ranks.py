"""Save ranks as safetensors through torch's own planner and writer, playing every rank in turn."""

from math import prod
from pathlib import Path

import pytest
import torch
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from tests.support.distributed import gathered
from tests.support.fsdp import as_rank


def by_rows(name, tensor):
    return [Shard(0)]


def save_slices(folder, state, mesh=(3,), placements=by_rows, parts=None, distributed=True, order=list):
    """`placements` gives None for a plain tensor. `parts` maps each name to the number of its file."""
    if torch.__version__ < "2.9":
        pytest.skip("torch's writer has these arguments since 2.9")
    planners, plans = [], []
    for rank in range(prod(mesh)):
        with as_rank(rank, prod(mesh)):
            own = init_device_mesh("cpu", mesh)
            spread = {
                name: distribute_tensor(tensor, own, how, src_data_rank=None)
                if (how := placements(name, tensor))
                else tensor
                for name, tensor in state.items()
            }
            planners.append(checkpoint.DefaultSavePlanner())
            planners[-1].set_up_planner(spread, is_coordinator=rank == 0)
            plans.append(gathered(planners[-1].create_local_plan()))
    Path(folder).mkdir(parents=True, exist_ok=True)
    writer = checkpoint.HuggingFaceStorageWriter(str(folder), parts, save_distributed=distributed)
    writer.sync_files = False
    plans, metadata = planners[0].create_global_plan(plans)
    turns = order(list(zip(writer.prepare_global_plan(plans), planners, strict=True)))
    writer.finish(metadata, [writer.write_data(plan, planner).wait() for plan, planner in turns])
    return sorted(Path(folder).glob("*.safetensors"))

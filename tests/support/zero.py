"""Write a model as DeepSpeed does, playing every rank in turn. Nothing here uses streamconv."""

from pathlib import Path

import torch
from torch.nn.functional import pad

TAG = Path("run/global_step7")


def optimizer_file(rank, tag=TAG, prefix="bf16_"):
    return tag / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def model_file(rank=None, tag=TAG):
    return tag / ("mp_rank_00_model_states.pt" if rank is None else f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")


def name_as_ulysses(size, tag=TAG):
    """Before 0.19.6, the mp_rank in a file's name was its rank's place among those that share a sequence."""
    for path in list(tag.glob("*zero_pp_rank_*")):
        saved, rank = torch.load(path, weights_only=False), int(path.name.split("_rank_")[1].split("_")[0])
        path.unlink()
        torch.save(saved, path.with_name(path.name.replace("mp_rank_00", f"mp_rank_{rank % size:02}")))


def edit(path, change):
    saved = torch.load(path, weights_only=False)
    change(saved)
    torch.save(saved, path)


def slice_of(tensor, rank, world):
    flat = tensor.detach().flatten()
    return pad(flat, (0, -len(flat) % world)).view(world, -1)[rank].clone()


def stretch_of(tensors, gap, rank, world):
    """A view that stops before the group's padding, as stages 1 and 2 save it."""
    flat = torch.cat([pad(tensor.detach().flatten(), (0, gap)) for tensor in tensors])
    own = pad(flat, (0, -len(flat) % (2 * world))).view(world, -1)[rank].clone()
    return own[: max(0, len(flat) - rank * len(own))]


def save_zero(model, stage, world=3, dtype=torch.bfloat16, groups=2, gap=0, tag=TAG, step=7, exclude_frozen=False):
    """Save a float32 model, whose values are the masters. Returns the state that a run in `dtype` computes with."""
    parameters = dict(model.named_parameters())
    every_name = dict(model.named_parameters(remove_duplicate=False))
    first_names = {id(parameter): name for name, parameter in parameters.items()}
    frozen = {name: parameter for name, parameter in parameters.items() if not parameter.requires_grad}
    trained = [name for name in parameters if name not in frozen]
    grouped = [{name: parameters[name] for name in trained[n::groups]} for n in range(groups)]
    rounded = {name: parameter.detach().to(dtype) for name, parameter in parameters.items()}
    live = dict(model.state_dict()) | {name: rounded[first_names[id(p)]] for name, p in every_name.items()}

    common = {"ds_config": {"zero_optimization": {"stage": stage}, "gradient_clipping": 1.0}, "ds_version": "0.20.4"}
    module = live | {name: torch.empty(0, dtype=dtype) for name in every_name if stage == 3}
    saved = {
        "module": {name: tensor for name, tensor in module.items() if not (exclude_frozen and name in frozen)},
        "buffer_names": [name for name in live if name not in every_name],
        "param_shapes": [{name: p.shape for name, p in group.items()} for group in grouped] if stage else None,
        "shared_params": {name: first_names[id(p)] for name, p in every_name.items() if name not in parameters},
        "frozen_param_shapes": None,
        "frozen_param_fragments": None,
        "global_steps": step,
        "dp_world_size": world,
        "mp_world_size": 1,
    }
    tag.mkdir(parents=True, exist_ok=True)
    for rank in range(world if stage == 3 else 1):
        if stage >= 2 and not exclude_frozen:
            saved["frozen_param_shapes"] = {name: parameter.shape for name, parameter in frozen.items()}
            saved["frozen_param_fragments"] = {
                name: slice_of(rounded[name], rank, world) if stage == 3 else rounded[name] for name in frozen
            }
        torch.save(saved | common, model_file(rank if stage == 3 else None, tag))
        saved["shared_params"] = {}

    for rank in range(world if stage else 0):
        adam = {"state": {0: {"step": torch.tensor(float(step)), "exp_avg": torch.randn(500)}}, "param_groups": [{}]}
        if stage == 3:
            flats = [torch.cat([slice_of(p, rank, world) for p in group.values()]) for group in grouped]
            state = {"partition_count": world, "optimizer_state_dict": adam, "fp32_flat_groups": flats}
        else:
            flats = [stretch_of(group.values(), gap, rank, world) for group in grouped]
            state = {"partition_count": [world] * groups, "base_optimizer_state": adam}
            state["single_partition_of_fp32_groups"] = flats
            if gap:
                state["param_alignment_paddings"] = [[gap] * len(group) for group in grouped]
        path = optimizer_file(rank, tag, "bf16_" if dtype == torch.bfloat16 else "")
        torch.save({"optimizer_state_dict": state} | common, path)
    (tag.parent / "latest").write_text(tag.name)
    if hasattr(model, "config"):
        model.config.architectures, model.config.dtype = [type(model).__name__], dtype
        model.config.save_pretrained(tag.parent)
    return live

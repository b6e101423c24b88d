"""Run the real torchtitan's Trainer on a CPU, from the recipe in a converted folder.

This is a program: `python titan_trainer.py JOBS.json`, with torchtitan on PYTHONPATH. It imports once and forks each
job's ranks, which talk through gloo on loopback. Stand-ins replace the GPU's kernels, the data, and the few names that
torchtitan needs from a newer torch. They live only in this process.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import json
import math
import multiprocessing
import os
import sys
import types
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import MagicMock

os.environ.update(TORCHDYNAMO_DISABLE="1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1", WANDB_MODE="disabled")

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Modules that torchtitan imports and these runs never call."""

    NAMES = ("grain", "datasets", "renderers", "tensorboard", "torch.utils.tensorboard", "attn_gym")
    NAMES += ("torchtitan.models.common.dist_moe",)

    def find_spec(self, name, path, target=None):
        is_absent = any(f"{name}.".startswith(f"{each}.") for each in self.NAMES)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_absent else None

    def exec_module(self, module):
        def anything(name):
            if name.startswith("__"):
                raise AttributeError(name)
            members = {"Config": type("Config", (), {}), "__class_getitem__": classmethod(lambda cls, _: cls)}
            if name.lstrip("_")[0].isupper():
                return type(name, (torch.autograd.Function,) if "gym" in module.__name__ else (), members)
            return importlib.import_module(f"{module.__name__}.{name}") if name == "python" else MagicMock()

        module.__getattr__ = anything


def grouped_mm(rows, matrices, offs, **_):
    stops = offs.tolist()
    parts = [rows[start:stop] @ each for start, stop, each in zip([0, *stops], stops, matrices, strict=False)]
    return torch.cat([*parts, rows.new_zeros(len(rows) - stops[-1], matrices.shape[-1])])


def attend(self, q_THK, k_THK, v_THV, *, scale=None, out_transform=None, **_):
    """One document, with axes of tokens, heads and features. torchtitan shards the arguments by their names."""
    q, k, v = (each.repeat_interleave(q_THK.shape[1] // each.shape[1], 1) for each in (q_THK, k_THK, v_THV))
    scores = torch.einsum("thd,shd->hts", q, k) * (scale or q.shape[-1] ** -0.5)
    back = torch.arange(len(q))[:, None] - torch.arange(len(q))
    reach = len(q) if self.window_size[0] < 0 else self.window_size[0]
    scores = scores.masked_fill((back < 0) | (back > reach), -math.inf)
    out = torch.einsum("hts,shd->thd", scores.softmax(-1), v)
    return out_transform(out, scores.logsumexp(-1).T) if out_transform else out


def delta_rule(q, k, v, decay, beta, scale, **_):
    """One document, with axes of batch, tokens, heads and features."""
    q, k = (each[0].repeat_interleave(v.shape[2] // k.shape[2], 1) for each in (q, k))
    state, outputs = q.new_zeros(v.shape[2], q.shape[-1], v.shape[-1]), []
    for t in range(len(q)):
        state = state * decay[0, t].exp()[:, None, None]
        error = v[0, t] - torch.einsum("hk,hkv->hv", k[t], state)
        state = state + k[t, :, :, None] * (beta[0, t, :, None] * error)[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", q[t] * scale, state))
    return torch.stack(outputs)[None], None


def all_to_all(outputs, inputs, group):
    """gloo's own takes only parts of one size."""
    sent = [None] * group.size()
    dist.all_gather_object(sent, [each.detach() for each in inputs], group=group)
    for output, theirs in zip(outputs, sent, strict=True):
        output.copy_(theirs[group.rank()])


def stand_in_for_torch_2_15():
    """Its FSDP takes plain parameters that spmd_types has annotated, where that of 2.13 wants DTensors."""
    import spmd_types as spmd
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torchtitan.distributed import fsdp

    shard, unshard, policy = FSDPParam._init_sharded_param, FSDPParam.init_unsharded_param, fsdp.MixedPrecisionPolicy

    def sharded(self, param, device, shard_placement_fn, mesh_info):
        found = shard_placement_fn and shard_placement_fn(param)
        self.sums_over = []
        if (mesh := getattr(found, "mesh_info", mesh_info).spmd_mesh) is not None:
            axes = {name: spmd.MeshAxis.of(mesh.get_group(name)) for name in mesh.mesh_dim_names}
            cuts = {axis: Shard(n) for n, axis in enumerate(spmd.get_partition_spec(param) or ())}
            if "tp" in axes and spmd.get_local_type(param).get(axes["tp"]) is spmd.R:
                self.sums_over = [mesh.get_group("tp")]
            placements = [cuts.get(axis, Replicate()) for axis in axes.values()]
            param = torch.nn.Parameter(DTensor.from_local(param.detach(), mesh, placements))
        shard(self, param, device, lambda _: found, mesh_info)

    def unsharded(self):
        self._unsharded_dtensor_spec = None
        unshard(self)

    def gradient(self, grad):
        for group in self.sums_over:
            dist.all_reduce(grad, group=group)
        return grad

    FSDPParam._init_sharded_param, FSDPParam.init_unsharded_param = sharded, unsharded
    FSDPParam._get_grad_inner_tensor = gradient
    fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn, **others: policy(**others)
    torch._C._set_storage_data_ptr_access_error_msg = dist.set_timeout = lambda *_: None


def stand_in_for_the_gpu():
    from torchtitan.tools import utils

    utils.device_type, utils.device_module = "cpu", MagicMock()
    utils.device_module.get_device_name.return_value = "CPU"
    utils.device_module.get_device_properties.return_value.total_memory = 1 << 30
    utils.device_module.current_device.return_value = 0
    utils.device_module.memory_stats.return_value = {}
    utils.get_local_device, utils.get_peak_flops = lambda: torch.device("cpu"), lambda _: 1e12

    from torchtitan.models.common import attention
    from torchtitan.models.common.attention import gdn

    attention.VarlenInnerAttention.forward = attend
    gdn.l2norm = lambda x, **_: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
    gdn.chunk_gdn, gdn.chunk_kernel_options = delta_rule, lambda _: None
    torch._grouped_mm, dist.all_to_all = grouped_mm, all_to_all
    FSDPModule.set_gradient_divide_factor = lambda self, _: self.set_force_sum_reduction_for_comms(True)  # for gloo
    torch.Tensor.bfloat16 = lambda tensor: tensor  # the experts' kernel wants that type, and the logits float32


def one_document(tokens, mtp_layers):
    """The config of a data loader that repeats these tokens."""
    from torchtitan.components.data.collators import TextCollator
    from torchtitan.components.data.loader import BaseDataLoader

    sizes = {"num_tokens_per_microbatch": len(tokens), "max_context_length": len(tokens)}
    collate = TextCollator(None, context=types.SimpleNamespace(num_mtp_layers=mtp_layers, **sizes))
    row = types.SimpleNamespace(input_ids=tokens, labels=tokens.roll(-1), positions=None, padding_mask=None)

    class OneDocument(BaseDataLoader):
        @dataclass(kw_only=True, slots=True)
        class Config(BaseDataLoader.Config):
            pass

        def __init__(self, **_):
            pass

        def __iter__(self):
            return iter(lambda: collate([row]), None)

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    return OneDocument.Config()


@torch.no_grad()
def logits_of(trainer):
    engine, batch = trainer.engine, next(iter(trainer.dataloader))
    (model,), context = engine.model_parts, engine.parallelism_context
    inputs, _, arguments, _ = engine._preprocess_microbatch_group(
        [batch], global_routing_token_counts=batch.routing_token_counts
    )
    model._skip_lm_head = False
    with context.activate_spmd():
        output = model.eval()(inputs, **arguments)
    model.train()._skip_lm_head = True
    shares = [output[0] if isinstance(output, tuple) else output] * context.tp
    if context.tp > 1:
        dist.all_gather_object(shares, shares[0], group=context.get_mesh("tp").get_group())
    return torch.cat(shares, -1)


def run_rank(job, rank):
    """Save the logits after loading, and then train for a step and save those again."""
    from torchtitan.config import ConfigLoader

    output = Path(job["output"]).absolute()
    dist.init_process_group("gloo", f"file://{output}/store", rank=rank, world_size=job["ranks"])
    sys.path.insert(0, job["folder"])
    choices = importlib.import_module(job["arguments"][1])
    tokens = torch.tensor(job["tokens"])
    choices.PARALLELISM = replace(choices.PARALLELISM, **job["parallelism"])
    choices.SEQ_LEN, choices.STEPS, choices.LEARNING_RATE = len(tokens), 1, 1e-2
    config = ConfigLoader().load([*job["arguments"], "--output-dir", str(output)])
    config.dataloader = one_document(tokens, config.dataloader.num_mtp_layers)
    config.training.mixed_precision_param = "float32"
    trainer = config.build()
    assert trainer.engine.load_checkpoint()
    logits = {"loaded": logits_of(trainer)}
    if job["trains"]:
        trainer.train()
        logits["trained"] = logits_of(trainer)
    torch.save(logits, output / f"logits-{rank}.pt")
    trainer.close()
    dist.destroy_process_group()


def run_job(job):
    """Whether every rank succeeded. One that fails ends the others, which would wait for it."""
    Path(job["output"]).mkdir(parents=True)
    ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=(job, n)) for n in range(job["ranks"])]
    for rank in ranks:
        rank.start()
    while (running := [rank for rank in ranks if rank.is_alive()]) and not any(rank.exitcode for rank in ranks):
        running[0].join(0.05)
    for rank in running:
        rank.kill()
    return all(rank.exitcode == 0 for rank in ranks)


if __name__ == "__main__":
    import torch._dynamo

    sys.meta_path.insert(0, Absent())
    stand_in_for_the_gpu()
    stand_in_for_torch_2_15()
    for module in ("train", "components.data.text_datasets", "models.qwen3_5", "models.gpt_oss"):
        importlib.import_module(f"torchtitan.{module}")
    failed = [job["output"] for job in json.loads(Path(sys.argv[1]).read_text()) if not run_job(job)]
    sys.exit(f"failed: {failed}" if failed else 0)

"""Answer each request, a line of JSON, by forking ranks that load a checkpoint and save its logits."""

import json
import os
import signal
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.real_megatron import cpu

# isort: split
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.utils import unwrap_model
from megatron.training import argument_utils, arguments, checkpointing, global_vars

# None of these describes the model.
_OF_A_USER = "--seq-length 32 --micro-batch-size 1 --train-iters 1 --lr 1 --tokenizer-type NullTokenizer --mock-data"
_FOR_A_CPU = "--use-cpu-initialization --distributed-backend gloo --no-gradient-accumulation-fusion --no-rope-fusion"
_FOR_A_CPU += " --no-masked-softmax-fusion --no-persist-layer-norm --no-one-logger --disable-jit-fuser"


def _by_flags(folder, flags, sizes):
    """As pretrain_gpt.py builds and loads a model."""
    words = f"{(folder / 'megatron_args.txt').read_text()} {_OF_A_USER} {_FOR_A_CPU}".split()
    words += [f"--{kind}-model-parallel-size={size}" for kind, size in sizes.items()]
    sys.argv = ["pretrain_gpt.py", *words, "--load", str(folder), "--exit-on-missing-checkpoint", *flags]
    args = arguments.parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(args)
    global_vars.set_run_config(config)
    config.finalize()
    global_vars.initialize_runtime_services(args, training=True)
    _make_groups(sizes, args.expert_tensor_parallel_size)
    model = config.model.get_builder_cls()(config.model).build_model(ProcessGroupCollection.use_mpu_process_groups())
    assert checkpointing.load_checkpoint([model], None, None, restore_training_state=True)[0] == 0
    return model


def _by_bridge(folder, flags, sizes):
    _make_groups(sizes, sizes["tensor"])
    overrides = {f"{kind}_model_parallel_size": size for kind, size in sizes.items()}
    overrides |= {"expert_tensor_parallel_size": sizes["tensor"], "gradient_accumulation_fusion": False}
    overrides |= {"pipeline_dtype": torch.float32}
    load = cpu.import_bridge().load_megatron_model
    return unwrap_model(load(str(folder / "release"), use_cpu_init=True, mp_overrides=overrides))[0]


def _make_groups(sizes, expert_tensor):
    experts = {"expert_model_parallel_size": sizes["expert"], "expert_tensor_parallel_size": expert_tensor}
    parallel_state.initialize_model_parallel(sizes["tensor"], sizes["pipeline"], **experts)
    tensor_parallel.model_parallel_cuda_manual_seed(1)


@torch.no_grad()
def _logits(model, tokens):
    """Through each stage in turn, in float32, and without the multi-token prediction layers."""
    assert not [name for name, parameter in model.named_parameters() if parameter.isnan().any()]
    model.float().eval()
    for module in model.modules():
        if config := getattr(module, "config", None):
            config.params_dtype, config.bf16, config.fp16, config.mtp_num_layers = torch.float32, False, False, None
    model.mtp_process, length = False, tokens.shape[1]
    group, passed = parallel_state.get_pipeline_model_parallel_group(), [None]
    for stage in range(group.size()):
        if stage == group.rank():
            model.set_input_tensor(passed[0])
            hidden = torch.ones(1, 1, length, length).triu(1).bool()
            passed = [model(tokens, torch.arange(length)[None], hidden, runtime_gather_output=True)]
        dist.broadcast_object_list(passed, group=group, group_src=stage)
    return passed[0][0]


def _run_rank(rank, world, load, folder, tokens, flags, sizes):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world))
    dist.init_process_group("gloo", store=dist.FileStore("megatron.store", world), rank=rank, world_size=world)
    logits = _logits(load(folder, flags, sizes), torch.tensor(tokens))
    if rank == 0:
        torch.save(logits, "logits.pt")
    dist.barrier()


def _run(folder, tokens, flags, sizes):
    """Return whether every rank succeeded. Their output is in megatron.log."""
    load = _by_flags if (folder / "megatron_args.txt").exists() else cpu.import_bridge() and _by_bridge
    world, running = sizes["tensor"] * sizes["pipeline"] * sizes["expert"], set()
    Path("megatron.store").unlink(missing_ok=True)
    with open("megatron.log", "w", buffering=1) as log:
        for rank in range(world):
            if pid := os.fork():
                running.add(pid)
                continue
            sys.stdout = sys.stderr = log
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            try:
                _run_rank(rank, world, load, folder, tokens, flags, sizes)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
    succeeded = True
    while running:
        pid, status = os.wait()
        running.discard(pid)
        succeeded &= not status
        for waiting in running if status else ():
            os.kill(waiting, signal.SIGKILL)
    return succeeded


if __name__ == "__main__":
    for line in sys.stdin:
        place, folder, *request = json.loads(line)
        os.chdir(place)
        print(json.dumps(_run(Path(folder), *request)), flush=True)

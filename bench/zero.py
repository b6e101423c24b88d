"""ZeRO-3 checkpoints, timed against a durable copy of their masters and against DeepSpeed's own zero_to_fp32.

`python -m bench.zero write PATH RANKS` makes the input, and `python -m bench.zero check PATH DTYPE` tests a result.
"""

import json
import sys
from importlib.util import find_spec
from math import prod
from pathlib import Path

from bench.harness import STREAMCONV, MiB, module, remove, run, set_cached, size

TARGET = 1.3  # copies
WIDTH, MLP, KV, VOCABULARY, LAYERS = 1536, 4096, 384, 32003, 32  # Llama 8B's 291 tensors, in 3.6 GB of float32
SUB_GROUPS = 4
JOBS = {"bfloat16": [], "float32": ["--master-weights"]}


def shapes():
    """Return the shape of each parameter of a narrowed Llama 8B."""
    layer = {"self_attn.q_proj": (WIDTH, WIDTH), "self_attn.k_proj": (KV, WIDTH), "self_attn.v_proj": (KV, WIDTH)}
    layer |= {"self_attn.o_proj": (WIDTH, WIDTH), "mlp.gate_proj": (MLP, WIDTH), "mlp.up_proj": (MLP, WIDTH)}
    layer |= {"mlp.down_proj": (WIDTH, MLP), "input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    found = {"model.embed_tokens.weight": (VOCABULARY, WIDTH)}
    found |= {f"model.layers.{i}.{name}.weight": shape for i in range(LAYERS) for name, shape in layer.items()}
    return found | {"model.norm.weight": (WIDTH,), "lm_head.weight": (VOCABULARY, WIDTH)}


def values(name, start, count):
    """Some values of a flattened parameter. Each parameter starts at its own place in the repeated block."""
    from zlib import crc32

    import numpy as np
    import torch

    from bench.inputs import BLOCK, block

    first = (crc32(name.encode()) + start) % BLOCK
    repeated = block("F32") if first + count <= BLOCK else np.tile(block("F32"), (first + count) // BLOCK + 1)
    return torch.from_numpy(repeated[first : first + count])


def write(path, ranks):
    """Save the checkpoint. Adam's moments are one expanded element each, so the files are as large as the masters."""
    import torch

    ranks, tag = int(ranks), path / "global_step1"
    tag.mkdir(parents=True)
    every = [(name, torch.Size(shape)) for name, shape in shapes().items()]
    step = -(-len(every) // SUB_GROUPS)
    groups = [dict(every[start : start + step]) for start in range(0, len(every), step)]
    common = {"ds_config": {"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}}, "ds_version": "0.20.4"}
    model = {"module": {name: torch.empty(0, dtype=torch.bfloat16) for name, _ in every}, "param_shapes": groups}
    model |= {"buffer_names": [], "shared_params": {}, "frozen_param_shapes": {}, "frozen_param_fragments": {}}
    model |= {"global_steps": 1, "dp_world_size": ranks, "mp_world_size": 1}
    for rank in range(ranks):
        flats = []
        for group in groups:
            lengths = {name: -(-shape.numel() // ranks) for name, shape in group.items()}
            flats.append(torch.cat([values(name, rank * length, length) for name, length in lengths.items()]))
        moments = [torch.zeros(1).expand(len(flat)) for flat in flats]
        adam = {
            n: {"step": torch.tensor(1.0), "exp_avg": zeros, "exp_avg_sq": zeros} for n, zeros in enumerate(moments)
        }
        state = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": flats}
        state["optimizer_state_dict"] = {"state": adam, "param_groups": [{"lr": 1e-4}]}
        optimizer = {"optimizer_state_dict": state}
        torch.save(optimizer | common, tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        torch.save(model | common, tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
    (path / "latest").write_text(tag.name)
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": False}
    config |= {"hidden_size": WIDTH, "intermediate_size": MLP, "vocab_size": VOCABULARY, "num_hidden_layers": LAYERS}
    config |= {"num_attention_heads": WIDTH // 128, "num_key_value_heads": KV // 128}
    (path / "config.json").write_text(json.dumps(config))


def check(path, dtype):
    """Exit with an error unless the converted folder has the masters, rounded to `dtype`."""
    import torch
    from safetensors import safe_open

    with safe_open(path / "model.safetensors", "pt") as result:
        for name, shape in shapes().items():
            expected = values(name, 0, prod(shape)).view(shape).to(getattr(torch, dtype))
            found = result.get_tensor(name)
            if found.dtype != expected.dtype or not torch.equal(found, expected):
                raise SystemExit(f"{name} is wrong")


def checkpoint(space, ranks):
    """Write the input with this many ranks, after removing the workspace's previous input."""
    if space.current:
        remove(space.current)
    space.current = space.folder / f"zero3-{ranks}"
    module("zero", "write", space.current, ranks, sync=True)
    return space.current


def timed(space, source, ranks, dtype):
    """Return the figures of one conversion, from paired runs against a copy."""
    options = JOBS[dtype]
    results = [space.convert(source, *options, keep=True)]
    module("zero", "check", space.out, dtype)
    remove(space.out)
    more, timing = space.paired(source, options, source, True, space.pairs)
    row = {"job": f"zero3, {ranks} ranks, to {dtype}", "GB": size(source) / 1e9, **memory(results + more)}
    return row | timing | {"target": TARGET}


def memory(results, most=128 * MiB):
    """Return the peak RSS and the plan's projection, and whether the first is within the second."""
    plan, rss = results[0].json, max(result.rss for result in results)
    fits = rss <= plan["projected_peak_rss"] <= plan["max_memory"] <= (most or plan["max_memory"])
    return {"rss MiB": rss / MiB, "projected MiB": plan["projected_peak_rss"] / MiB, "within budget": fits}


def zero3(space):
    """Yield the figures for 8 ranks, and for zero_to_fp32 if DeepSpeed is installed."""
    source = checkpoint(space, 8)
    for dtype in JOBS:
        yield timed(space, source, 8, dtype)
    if find_spec("deepspeed"):
        set_cached(source, True)
        script = [sys.executable, "-m", "deepspeed.utils.zero_to_fp32"]
        result = run(*script, source, space.out, "--safe_serialization", sync=True)
        remove(space.out)
        yield {"job": "zero3, 8 ranks: zero_to_fp32", "seconds": result.seconds, "rss MiB": result.rss / MiB}


def many_ranks(space):
    """The same model on more ranks, with at most 64 files open. The default budget may grow, and says so."""
    limited = ["sh", "-c", 'ulimit -n 64 && exec "$@"', "sh"]
    for ranks in (64, 256, 1024):
        source = checkpoint(space, ranks)
        planning = run(*STREAMCONV, "plan", source, "--json")
        result = space.convert(source, keep=True, prefix=limited)
        module("zero", "check", space.out, "bfloat16")
        remove(space.out)
        row = {"job": f"zero3, {ranks} ranks", "seconds": result.seconds, "plan seconds": planning.seconds}
        yield row | memory([result], most=None)


if __name__ == "__main__":
    verb, path, argument = sys.argv[1:]
    {"write": write, "check": check}[verb](Path(path), argument)

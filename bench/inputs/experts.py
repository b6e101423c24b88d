"""Qwen3 mixtures of experts, as Megatron and transformers store them."""

from functools import partial
from math import prod

from bench.inputs import sharded_folder, write_values

VOCAB, HEAD, KV_HEADS, CHOSEN = 151936, 128, 4, 8
# Four layers of Qwen3-30B-A3B, with fewer experts: 3.2 GB, of which the experts' stacked gate and up take 1.2 GB.
CUT_DOWN = {"layers": 4, "width": 2048, "heads": 32, "experts": 48, "expert_width": 768}
QWEN3_235B = {"layers": 94, "width": 4096, "heads": 64, "experts": 128, "expert_width": 1536}


def megatron_args(layers, width, heads, experts, expert_width, **changes):
    from tests.support.megatron import arguments

    args = {"num_layers": layers, "hidden_size": width, "ffn_hidden_size": 3 * width}
    args |= {"num_attention_heads": heads, "num_query_groups": KV_HEADS, "kv_channels": HEAD}
    args |= {"num_experts": experts, "moe_ffn_hidden_size": expert_width, "moe_router_topk": CHOSEN}
    args |= {"vocab_size": VOCAB, "padded_vocab_size": VOCAB + 128}
    args |= {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}
    return arguments("qwen3_moe", **args, **changes)


def write_hole(file, chunk):
    import torch

    with torch.serialization.skip_data():
        torch.save(torch.empty(chunk.values.shape, dtype=chunk.values.dtype), file)


def megatron_run(path):
    """Every weight is a window on one scratch file. Adam's moments are holes, since nothing reads them."""
    import torch

    from tests.support.megatron import model_shapes
    from tests.support.megatron_files import save_torch_dist, write_chunk

    def write(file, chunk):
        writer = write_hole if chunk.name.startswith("optimizer.") else write_chunk
        writer(file, chunk)

    args = megatron_args(**CUT_DOWN)
    shapes = model_shapes(args)
    count = max(map(prod, shapes.values())) + len(shapes)
    path.mkdir()
    with open(path / "scratch", "wb") as file:
        write_values(file, "BF16", count)
    values = torch.from_file(str(path / "scratch"), shared=False, size=count, dtype=torch.bfloat16)
    (path / "scratch").unlink()
    state = {name: values[n : n + prod(shape)].view(shape) for n, (name, shape) in enumerate(shapes.items())}
    save_torch_dist(args, state, path, write_chunk=write)


def megatron_235b(path):
    """A sparse checkpoint of 37,000 chunks. An expert is not split among tensor ranks, but gate and up are apart."""
    import torch

    from tests.support.megatron import model_shapes
    from tests.support.megatron_files import save_torch_dist

    args = megatron_args(**QWEN3_235B, expert_tensor_parallel_size=1)
    state = {name: torch.empty((), dtype=torch.bfloat16).expand(shape) for name, shape in model_shapes(args).items()}
    save_torch_dist(args, state, path, optimizer=False, write_chunk=write_hole)


def hf_stand_in(path, layers, width, heads, experts, expert_width, sparse=True):
    """With each expert under its own names, and a shard for each layer."""
    layer = {"input_layernorm": (width,), "post_attention_layernorm": (width,), "mlp.gate": (experts, width)}
    layer |= {"self_attn.q_proj": (heads * HEAD, width), "self_attn.o_proj": (width, heads * HEAD)}
    layer |= {f"self_attn.{x}_proj": (KV_HEADS * HEAD, width) for x in "kv"}
    layer |= {f"self_attn.{x}_norm": (HEAD,) for x in "qk"}
    for e in range(experts):
        layer |= {f"mlp.experts.{e}.{x}_proj": (expert_width, width) for x in ("gate", "up")}
        layer[f"mlp.experts.{e}.down_proj"] = (width, expert_width)
    shards = [{f"model.layers.{i}.{name}": shape for name, shape in layer.items()} for i in range(layers)]
    shards.append({"model.embed_tokens": (VOCAB, width), "model.norm": (width,), "lm_head": (VOCAB, width)})
    config = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "vocab_size": VOCAB}
    config |= {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 3 * width}
    config |= {"num_attention_heads": heads, "num_key_value_heads": KV_HEADS, "head_dim": HEAD, "rope_theta": 1e6}
    config |= {"num_experts": experts, "moe_intermediate_size": expert_width, "num_experts_per_tok": CHOSEN}
    tensors = [{f"{name}.weight": ("BF16", shape) for name, shape in shapes.items()} for shapes in shards]
    sharded_folder(path, tensors, config | {"norm_topk_prob": True}, sparse)


INPUTS = {
    "megatron-experts": megatron_run,
    "megatron-235b": megatron_235b,
    "hf-experts": partial(hf_stand_in, **CUT_DOWN, sparse=False),
    "hf-235b": partial(hf_stand_in, **QWEN3_235B),
}

"""Megatron-Core's GPT in its own terms: its args, its parameters whole and numbered by layer, and its forward pass."""

import math
from argparse import Namespace

import torch
import torch.nn.functional as F

from tests.support import models
from tests.support.models import HEADS, KV_HEADS, MLP, TOKENS, VOCAB, WIDTH, rms_norm, under

PADDED = 112
ARGS = {
    "num_layers": 4,
    "hidden_size": WIDTH,
    "ffn_hidden_size": MLP,
    "num_attention_heads": HEADS,
    "group_query_attention": True,
    "num_query_groups": KV_HEADS,
    "kv_channels": 12,  # not the width over the heads
    "seq_length": 32,
    "max_position_embeddings": 16384,
    "position_embedding_type": "rope",
    "add_position_embedding": True,  # Megatron's default, which has no effect beside RoPE
    "rotary_base": 30000,
    "rotary_percent": 1.0,
    "rotary_interleaved": False,
    "rotary_seq_len_interpolation_factor": None,
    "use_rope_scaling": False,
    "rope_scaling_factor": 8.0,
    "normalization": "RMSNorm",
    "layernorm_epsilon": 3e-3,
    "layernorm_zero_centered_gamma": False,
    "swiglu": True,
    "add_bias_linear": False,
    "add_qkv_bias": False,
    "qk_layernorm": False,
    "window_size": None,
    "untie_embeddings_and_output_weights": True,
    "tokenizer_type": "NullTokenizer",
    "null_tokenizer_eod_id": None,
    "vocab_size": VOCAB,
    "padded_vocab_size": PADDED,
    "num_experts": None,
    "moe_ffn_hidden_size": None,
    "moe_layer_freq": 1,
    "moe_router_topk": 2,
    "moe_router_pre_softmax": False,
    "moe_router_score_function": "softmax",
    "moe_router_load_balancing_type": "aux_loss",
    "moe_grouped_gemm": False,
    "moe_use_legacy_grouped_gemm": False,
    "transformer_impl": "transformer_engine",
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "virtual_pipeline_model_parallel_size": None,
    "decoder_first_pipeline_num_layers": None,
    "expert_model_parallel_size": 1,
    "expert_tensor_parallel_size": None,
    "params_dtype": torch.float32,
}
# An expert's gate and up together are as wide as the model, so that no shape gives a transposition away.
EXPERTS = {"num_experts": 4, "moe_router_topk": 3, "moe_ffn_hidden_size": WIDTH // 2}
FAMILY = {
    "llama": {},
    "mistral": {"window_size": (3, 0)},
    "qwen2": {"add_qkv_bias": True},
    "qwen3": {"qk_layernorm": True},
    "mixtral": EXPERTS,
    "qwen3_moe": EXPERTS | {"qk_layernorm": True},
}


def arguments(member="llama", **changes):
    return Namespace(**ARGS | FAMILY[member] | changes)


def kv_heads(args):
    return args.num_query_groups if args.group_query_attention else args.num_attention_heads


def has_experts(args, layer):
    if not args.num_experts:
        return False
    if isinstance(args.moe_layer_freq, list):
        return bool(args.moe_layer_freq[layer])
    return layer % args.moe_layer_freq == 0


def layer_shapes(args, layer):
    width, head = args.hidden_size, args.kv_channels
    qkv = (args.num_attention_heads + 2 * kv_heads(args)) * head
    shapes = {
        "input_layernorm.weight": (width,),
        "self_attention.linear_qkv.weight": (qkv, width),
        "self_attention.linear_proj.weight": (width, args.num_attention_heads * head),
        "pre_mlp_layernorm.weight": (width,),
    }
    if has_experts(args, layer):
        shapes["mlp.router.weight"] = (args.num_experts, width)
        shapes["mlp.experts.experts.linear_fc1.weight"] = (args.num_experts, 2 * args.moe_ffn_hidden_size, width)
        shapes["mlp.experts.experts.linear_fc2.weight"] = (args.num_experts, width, args.moe_ffn_hidden_size)
    else:
        shapes["mlp.linear_fc1.weight"] = (2 * args.ffn_hidden_size, width)
        shapes["mlp.linear_fc2.weight"] = (width, args.ffn_hidden_size)
    if args.add_bias_linear:
        shapes |= {name.replace("weight", "bias"): shape[:-1] for name, shape in shapes.items() if "linear" in name}
    if args.add_qkv_bias:
        shapes["self_attention.linear_qkv.bias"] = (qkv,)
    if args.qk_layernorm:
        shapes |= {f"self_attention.{x}_layernorm.weight": (head,) for x in "qk"}
    return shapes


def model_shapes(args):
    table = (args.padded_vocab_size, args.hidden_size)
    shapes = {"embedding.word_embeddings.weight": table}
    for layer in range(args.num_layers):
        shapes |= {f"decoder.layers.{layer}.{name}": shape for name, shape in layer_shapes(args, layer).items()}
    shapes["decoder.final_layernorm.weight"] = (args.hidden_size,)
    if args.untie_embeddings_and_output_weights:
        shapes["output_layer.weight"] = table
    return shapes


def random_state(args):
    return models.random_state(model_shapes(args))


def norm(args, x, weight):
    return rms_norm(x, weight + 1 if args.layernorm_zero_centered_gamma else weight, args.layernorm_epsilon)


def linear(x, module, name):
    return F.linear(x, module[f"{name}.weight"], module.get(f"{name}.bias"))


def self_attention(args, module, x):
    q, k, v = models.ungroup(linear(x, module, "linear_qkv"), kv_heads(args), args.kv_channels)
    if args.qk_layernorm:
        q, k = norm(args, q, module["q_layernorm.weight"]), norm(args, k, module["k_layernorm.weight"])
    factors = args.rope_scaling_factor, args.rotary_seq_len_interpolation_factor or 1
    turns = models.angles(len(x), args.rotary_base, args.use_rope_scaling, args.kv_channels, *factors)
    rotate = models.rotate_pairs if args.rotary_interleaved else models.rotate_halves
    window = args.window_size[0] + 1 if args.window_size else math.inf
    return linear(models.attend(rotate(q, turns), rotate(k, turns), v, window), module, "linear_proj")


def mlp(module, x):
    gate, up = linear(x, module, "linear_fc1").chunk(2, -1)
    return linear(F.silu(gate) * up, module, "linear_fc2")


def experts(args, module, x):
    scores = linear(x, module, "router")
    if args.moe_router_pre_softmax:
        weights, chosen = scores.softmax(-1).topk(args.moe_router_topk)
    else:
        best, chosen = scores.topk(args.moe_router_topk)
        weights = best.softmax(-1)
    stacked = under("experts.experts.", module)
    outputs = [mlp({name: tensor[e] for name, tensor in stacked.items()}, x) for e in range(args.num_experts)]
    return models.mix(outputs, weights, chosen)


def forward(args, state):
    """The logits of the whole padded vocabulary."""
    embedding = state["embedding.word_embeddings.weight"]
    x = embedding[TOKENS[0]]
    for i in range(args.num_layers):
        layer = under(f"decoder.layers.{i}.", state)
        h = norm(args, x, layer["input_layernorm.weight"])
        x = x + self_attention(args, under("self_attention.", layer), h)
        h = norm(args, x, layer["pre_mlp_layernorm.weight"])
        x = x + (experts(args, under("mlp.", layer), h) if has_experts(args, i) else mlp(under("mlp.", layer), h))
    return norm(args, x, state["decoder.final_layernorm.weight"]) @ state.get("output_layer.weight", embedding).T

"""A layout that stacks layers and experts, with a forward pass in its own terms."""

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from tests.support.models import (
    HEAD,
    HEADS,
    KV,
    KV_HEADS,
    LAYERS,
    TOKENS,
    VOCAB,
    WIDTH,
    angles,
    attend,
    random,
    rms_norm,
)
from tests.support.plain import write

EXPERTS, CHOSEN, EXPERT_WIDTH = 3, 2, 32
LAYOUT = """
architecture = "mixtral"

[config]
num_attention_heads = "heads"
num_experts_per_tok = { key = "top_k", within = "router" }
rms_norm_eps = { default = 1e-5 }
rope_theta = { default = 10000.0 }

[tensors]
"embed" = "model.embed_tokens.weight"
"blocks.norm1" = { name = "model.layers.{i}.input_layernorm.weight", stack = ["i"] }
"blocks.qkv" = { stack = ["i"], transpose = true, concat = [
    "model.layers.{i}.self_attn.q_proj.weight",
    "model.layers.{i}.self_attn.k_proj.weight",
    "model.layers.{i}.self_attn.v_proj.weight",
] }
"blocks.out" = { name = "model.layers.{i}.self_attn.o_proj.weight", stack = ["i"], transpose = true }
"blocks.norm2" = { name = "model.layers.{i}.post_attention_layernorm.weight", stack = ["i"] }
"blocks.router" = { name = "model.layers.{i}.block_sparse_moe.gate.weight", stack = ["i"], transpose = true }
"blocks.w_in" = { stack = ["i", "e", "piece"], transpose = true, concat = [
    "model.layers.{i}.block_sparse_moe.experts.{e}.w1.weight",
    "model.layers.{i}.block_sparse_moe.experts.{e}.w3.weight",
] }
"blocks.w_out" = { stack = ["i", "e"], transpose = true, concat = [
    "model.layers.{i}.block_sparse_moe.experts.{e}.w2.weight",
] }
"norm" = "model.norm.weight"
"head" = { name = "lm_head.weight", transpose = true }
"""


def stacked_state():
    shapes = {
        "norm1": (WIDTH,),
        "qkv": (WIDTH, WIDTH + 2 * KV),
        "out": (WIDTH, WIDTH),
        "norm2": (WIDTH,),
        "router": (WIDTH, EXPERTS),
        "w_in": (EXPERTS, 2, WIDTH, EXPERT_WIDTH),
        "w_out": (EXPERTS, EXPERT_WIDTH, WIDTH),
    }
    blocks = {f"blocks.{name}": random(LAYERS, *shape) * 2 for name, shape in shapes.items()}
    return blocks | {"embed": random(VOCAB, WIDTH), "norm": random(WIDTH), "head": random(WIDTH, VOCAB)}


def stacked_logits(state):
    def rotate(x):
        turned = torch.complex(*x.chunk(2, -1)) * angles(len(x), 1e4)
        return torch.cat([turned.real, turned.imag], -1)

    x = state["embed"][TOKENS[0]]
    for layer in range(LAYERS):
        w = {name.removeprefix("blocks."): t[layer] for name, t in state.items() if name.startswith("blocks.")}
        qkv = rms_norm(x, w["norm1"], 1e-5) @ w["qkv"]
        q, k, v = qkv.unflatten(1, (-1, HEAD)).split([HEADS, KV_HEADS, KV_HEADS], 1)
        x = x + attend(rotate(q), rotate(k), v) @ w["out"]
        h = rms_norm(x, w["norm2"], 1e-5)
        scores, chosen = (h @ w["router"]).topk(CHOSEN)
        gate, up = torch.einsum("td,tkpdf->ptkf", h, w["w_in"][chosen])
        x = x + torch.einsum("tk,tkf,tkfd->td", scores.softmax(-1), F.silu(gate) * up, w["w_out"][chosen])
    return rms_norm(x, state["norm"], 1e-5) @ state["head"]


def save(state, layout=LAYOUT):
    write("in/config.json", {"heads": HEADS, "router": {"top_k": CHOSEN}})
    save_file({name: tensor.contiguous() for name, tensor in state.items()}, "in/weights.safetensors")
    write("mine.toml", layout)

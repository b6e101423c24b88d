"""A random model in litgpt's own terms, and its forward pass, without streamconv."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
import yaml

from tests.support.models import (
    HEAD,
    HEADS,
    KV_HEADS,
    LAYERS,
    MLP,
    POSITIONS,
    TOKENS,
    VOCAB,
    WIDTH,
    attend,
    mix,
    random_state,
    rms_norm,
    rotate_halves,
    under,
    ungroup,
)

# What litgpt assumes of the keys that a config leaves out.
DEFAULTS = {"bias": True, "attn_bias": False, "norm_qk": False, "n_expert": 0, "norm_eps": 1e-5, "rope_base": 10000}
DEFAULTS |= dict.fromkeys(["sliding_window_size", "rope_adjustments", "moe_intermediate_size", "first_k_dense_replace"])
LLAMA = DEFAULTS | {
    "name": "tiny",
    "block_size": POSITIONS,
    "vocab_size": VOCAB,
    "padded_vocab_size": 128,
    "n_layer": LAYERS,
    "n_embd": WIDTH,
    "n_head": HEADS,
    "n_query_groups": KV_HEADS,
    "head_size": HEAD,
    "intermediate_size": MLP,
    "norm_eps": 1e-2,
    "rope_base": 50,
    "bias": False,
    "rotary_percentage": 1.0,
    "parallel_residual": False,
    "norm_class_name": "RMSNorm",
    "mlp_class_name": "LLaMAMLP",
    "gelu_approximate": "none",
    "n_expert_per_token": 0,
    "norm_topk_prob": False,
}
EXPERTS = {"mlp_class_name": "LLaMAMoE", "n_expert": 4, "n_expert_per_token": 2}


def random_model(config, qkv="qkv"):
    size, rows = config["head_size"], config["padded_vocab_size"]
    shapes = {"transformer.wte.weight": (rows, WIDTH), "transformer.ln_f.weight": (WIDTH,)}
    for i in range(LAYERS):
        linear = {f"attn.{qkv}": ((HEADS + 2 * KV_HEADS) * size, WIDTH), "attn.proj": (WIDTH, HEADS * size)}
        layer = {"norm_1.weight": (WIDTH,), "norm_2.weight": (WIDTH,)}
        mlps, width = ["mlp"], config["intermediate_size"]
        if config["n_expert"] and i >= (config["first_k_dense_replace"] or 0):
            layer["mlp.gate.weight"] = (config["n_expert"], WIDTH)
            mlps = [f"mlp.experts.{e}" for e in range(config["n_expert"])]
            width = config["moe_intermediate_size"] or width
        for mlp in mlps:
            linear |= {f"{mlp}.fc_1": (width, WIDTH), f"{mlp}.fc_2": (width, WIDTH), f"{mlp}.proj": (WIDTH, width)}
        for name, shape in linear.items():
            layer[f"{name}.weight"] = shape
            if config["bias"] or (config["attn_bias"] and name == f"attn.{qkv}"):
                layer[f"{name}.bias"] = shape[:1]
        if config["norm_qk"]:
            layer |= {"attn.norm_q.weight": (size,), "attn.norm_k.weight": (size,)}
        shapes |= {f"transformer.h.{i}.{name}": shape for name, shape in layer.items()}
    return random_state(shapes | {"lm_head.weight": (rows, WIDTH)})


def save(config, saved, folder="run"):
    Path(folder).mkdir(parents=True)
    torch.save(saved, Path(folder, "lit_model.pth"))
    Path(folder, "model_config.yaml").write_text(yaml.safe_dump(config))
    return folder


def _turns(config):
    size, table = config["head_size"], config["rope_adjustments"] or {}
    frequencies = config["rope_base"] ** -(torch.arange(0, size, 2) / size)
    kept = 0
    if "low_freq_factor" in table:
        waves, low = table["original_max_seq_len"] * frequencies / (2 * math.pi), table["low_freq_factor"]
        kept = ((waves - low) / (table["high_freq_factor"] - low)).clamp(0, 1)
    frequencies = frequencies * (kept + (1 - kept) / table.get("factor", 1))
    positions = torch.arange(TOKENS.shape[1]) / config.get("rope_condense_ratio", 1)
    return torch.polar(torch.ones(1), torch.outer(positions, frequencies))[:, None]


def _linear(x, w, name):
    return F.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))


def _mlp(x, w):
    return _linear(F.silu(_linear(x, w, "fc_1")) * _linear(x, w, "fc_2"), w, "proj")


def forward(config, state):
    config = DEFAULTS | config
    eps, size, groups, turns = config["norm_eps"], config["head_size"], config["n_query_groups"], _turns(config)
    x = state["transformer.wte.weight"][TOKENS[0]]
    for i in range(config["n_layer"]):
        w = under(f"transformer.h.{i}.", state)
        h = rms_norm(x, w["norm_1.weight"], eps)
        if "attn.attn.weight" in w:
            q, k, v = ungroup(_linear(h, w, "attn.attn"), groups, size)
        else:
            q, k, v = _linear(h, w, "attn.qkv").unflatten(1, (-1, size)).split([config["n_head"], groups, groups], 1)
        if config["norm_qk"]:
            q, k = rms_norm(q, w["attn.norm_q.weight"], eps), rms_norm(k, w["attn.norm_k.weight"], eps)
        attended = attend(
            rotate_halves(q, turns), rotate_halves(k, turns), v, config["sliding_window_size"] or math.inf
        )
        x = x + _linear(attended, w, "attn.proj")
        h = rms_norm(x, w["norm_2.weight"], eps)
        if config["mlp_class_name"] == "LLaMAMoE" and i >= (config["first_k_dense_replace"] or 0):
            scores, chosen = _linear(h, w, "mlp.gate").topk(config["n_expert_per_token"])
            outputs = [_mlp(h, under(f"mlp.experts.{e}.", w)) for e in range(config["n_expert"])]
            x = x + mix(outputs, scores.softmax(-1), chosen)
        else:
            x = x + _mlp(h, under("mlp.", w))
    return _linear(rms_norm(x, state["transformer.ln_f.weight"], eps), state, "lm_head")

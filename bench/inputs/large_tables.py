"""Sources whose tables outweigh the buffers: many tensors, long names, and a large tokenizer."""

import json
import random
from functools import partial

from bench.inputs import safetensors

WIDTH, LAYERS, VOCABULARY = 16, 60, 262_144


def experts_shapes(experts):
    """Qwen3-MoE's tensors, all tiny but the embedding and the head, which fill the workers' buffers."""
    layer = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,), "mlp.gate": (experts, WIDTH)}
    layer |= {f"self_attn.{x}_proj": (WIDTH, WIDTH) for x in "qkvo"} | {f"self_attn.{x}_norm": (8,) for x in "qk"}
    for e in range(experts):
        layer |= {f"mlp.experts.{e}.{x}_proj": (WIDTH, WIDTH) for x in ("gate", "up", "down")}
    shapes = {f"model.layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (1 << 21, WIDTH), "model.norm": (WIDTH,), "lm_head": (1 << 21, WIDTH)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def folder_with_config(path, experts):
    config = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "vocab_size": 1 << 21}
    config |= {"num_hidden_layers": LAYERS, "hidden_size": WIDTH, "intermediate_size": WIDTH}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "rope_theta": 1e6}
    config |= {"num_experts": experts, "moe_intermediate_size": WIDTH, "num_experts_per_tok": 8}
    path.mkdir()
    (path / "config.json").write_text(json.dumps(config))


def safetensors_folder(path, experts):
    folder_with_config(path, experts)
    safetensors(path / "model.safetensors", {name: ("BF16", shape) for name, shape in experts_shapes(experts).items()})


def training_checkpoint(path, experts):
    """As torch saves a wrapped module's state dict: with `module.` in front, and with each module's version."""
    from collections import OrderedDict

    import torch

    folder_with_config(path, experts)
    state = OrderedDict(
        (f"module.{name}", torch.ones(shape, dtype=torch.bfloat16)) for name, shape in experts_shapes(experts).items()
    )
    state._metadata = OrderedDict((name.rsplit(".", up)[0], {"version": 1}) for name in state for up in (1, 2))
    torch.save({"model": state, "step": 1}, path / "checkpoint.pt")


def long_names(path):
    path.mkdir()
    safetensors(path / "weights.safetensors", {f"{'block.' * 70}{n}.weight": ("F32", (4,)) for n in range(45_000)})


def large_tokenizer(path):
    """A small Llama that was saved whole, with a 30 MB tokenizer.json of Gemma 3's proportions."""
    choose = random.Random(0)
    words = ("".join(choose.choices("abcdefghijklmnopqrstuvwxyz▁", k=18)) for _ in range(3000))
    # Every part of a token comes before it, so both sides of each merge are tokens.
    parts = (word[start : start + size] for word in words for size in range(1, 19) for start in range(19 - size))
    tokens = list(dict.fromkeys(parts))[:VOCABULARY]
    merges = [[token[:cut], token[cut:]] for cut in (1, 2) for token in tokens if len(token) > cut]
    model = {"type": "BPE", "vocab": {token: n for n, token in enumerate(tokens)}, "merges": merges[:480_000]}
    path.mkdir()
    (path / "tokenizer.json").write_text(json.dumps({"model": model}, indent=2, ensure_ascii=False))
    params = {"dim": WIDTH, "n_layers": 1, "n_heads": 2, "n_kv_heads": 2, "head_dim": 8, "hidden_dim": WIDTH}
    params |= {"norm_eps": 1e-5, "rope_theta": 1e6, "vocab_size": VOCABULARY}
    (path / "params.json").write_text(json.dumps(params))
    matrices = [*(f"attention.w{x}" for x in "qkvo"), *(f"feed_forward.w{x}" for x in "123")]
    shapes = {f"layers.0.{name}": (WIDTH, WIDTH) for name in matrices}
    shapes |= dict.fromkeys(["layers.0.attention_norm", "layers.0.ffn_norm", "norm"], (WIDTH,))
    shapes |= dict.fromkeys(["tok_embeddings", "output"], (VOCABULARY, WIDTH))
    safetensors(path / "consolidated.safetensors", {f"{name}.weight": ("F32", s) for name, s in shapes.items()})


INPUTS = {
    "90000-safetensors": partial(safetensors_folder, experts=497),
    "90000-pytorch": partial(training_checkpoint, experts=497),
    "190000-safetensors": partial(safetensors_folder, experts=1053),
    "45000-long-names": long_names,
    "30MB-tokenizer": large_tokenizer,
}

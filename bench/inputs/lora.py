"""A 2.4 GB Llama, with an adapter on every projection in its subfolder `adapter`."""

import json
import re
from functools import partial

from bench.inputs import safetensors

LAYERS, WIDTH, MLP, KEY_WIDTH, VOCAB = 24, 2048, 5472, 512, 64000
PROJECTIONS = {
    **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (WIDTH, WIDTH)),
    **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (KEY_WIDTH, WIDTH)),
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (MLP, WIDTH)),
    "mlp.down_proj": (WIDTH, MLP),
}
MODULES = {f"model.layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in PROJECTIONS.items()}


def shapes_and_config():
    norms = [f"model.layers.{i}.{kind}_layernorm" for i in range(LAYERS) for kind in ("input", "post_attention")]
    shapes = {"model.embed_tokens": (VOCAB, WIDTH)} | MODULES | dict.fromkeys([*norms, "model.norm"], (WIDTH,))
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
    config |= {"vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": MLP, "num_hidden_layers": LAYERS}
    return shapes, config | {"num_attention_heads": 16, "num_key_value_heads": 4}


def plain_base(path):
    shapes, config = shapes_and_config()
    path.mkdir()
    safetensors(path / "model.safetensors", {f"{name}.weight": ("BF16", shape) for name, shape in shapes.items()})
    (path / "config.json").write_text(json.dumps(config))


def with_adapter(path, rank, dora=False, base=plain_base):
    """The factors are float32, as PEFT saves them."""
    base(path)
    shapes = {}
    for module, (outputs, inputs) in MODULES.items():
        shapes |= {f"{module}.lora_A.weight": (rank, inputs), f"{module}.lora_B.weight": (outputs, rank)}
        if dora:
            shapes[f"{module}.lora_magnitude_vector"] = (outputs,)
    (path / "adapter").mkdir()
    tensors = {f"base_model.model.{name}": ("F32", shape) for name, shape in shapes.items()}
    safetensors(path / "adapter/adapter_model.safetensors", tensors)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "use_dora": dora, "target_modules": "all-linear"}
    (path / "adapter/adapter_config.json").write_text(json.dumps(config))


def with_rank_patterns(path, count):
    """Tiny experts, each with its own entry in `rank_pattern`."""
    modules = [f"model.layers.{n % 10}.mlp.experts.{n // 10}.up_proj" for n in range(count)]
    (path / "adapter").mkdir(parents=True)
    safetensors(path / "model.safetensors", {f"{module}.weight": ("BF16", (16, 16)) for module in modules})
    shapes = {"A": (2, 16), "B": (16, 2)}
    factors = {f"base_model.model.{m}.lora_{x}.weight": ("F32", shape) for m in modules for x, shape in shapes.items()}
    safetensors(path / "adapter/adapter_model.safetensors", factors)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["up_proj"]}
    config["rank_pattern"] = dict.fromkeys(map(re.escape, modules), 2)
    (path / "adapter/adapter_config.json").write_text(json.dumps(config))


INPUTS = {
    **{f"{count}-rank-patterns": partial(with_rank_patterns, count=count) for count in (640, 6400)},
    "lora": partial(with_adapter, rank=32),
    "lora-256": partial(with_adapter, rank=256),
    "dora": partial(with_adapter, rank=16, dora=True),
}

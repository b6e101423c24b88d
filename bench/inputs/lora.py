"""A 2.4 GB Llama, with an adapter on every projection in its subfolder `adapter`."""

import json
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


INPUTS = {
    "lora": partial(with_adapter, rank=16),
    "lora-32": partial(with_adapter, rank=32),
    "lora-256": partial(with_adapter, rank=256),
    "dora": partial(with_adapter, rank=16, dora=True),
}

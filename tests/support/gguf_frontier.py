"""The models of frontier.py in sizes and settings that llama.cpp runs, and their logits beside llama.cpp's."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.frontier import logits_of, tiny
from tests.support.gguf_files import VOCAB, in_llama_cpp, save_tokenizer

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR, SLIDING, FULL = "linear_attention", "sliding_attention", "full_attention"
_DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_EXPERTS = {"moe_intermediate_size": 32}
_QWEN_EXPERTS = _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 96}
_RUNNABLE = {
    "deepseek_v3": _EXPERTS | {"q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 24},
    "glm4_moe": _EXPERTS,
    "qwen3_next": _QWEN_EXPERTS | {"mlp_only_layers": []},
    "qwen3_5_moe_text": _QWEN_EXPERTS,
    "qwen3_5_text": _DELTA_NET,
    "gpt_oss": {"swiglu_limit": 7.0, "rope_scaling": YARN},
    "gemma3_text": {"query_pre_attn_scalar": 16},
}


def saved(model_type, width=64, dtype=torch.float32, **settings):
    """Save the model and a tokenizer in hf/."""
    sizes = {"vocab_size": VOCAB, "hidden_size": width, "bos_token_id": 0, "eos_token_id": 0}
    if model_type != "qwen3_5_moe_text":
        sizes["intermediate_size"] = 96
    model = tiny(model_type, **sizes | _RUNNABLE[model_type] | settings)
    for name, tensor in model.state_dict().items():
        if name.endswith("norm.weight"):  # so that attention is not flat
            tensor += 0.5
        tensor.copy_(
            (tensor * (16 / width) ** 0.5 if tensor.shape[-1] == width and tensor.ndim > 1 else tensor).to(dtype)
        )
    model.save_pretrained("hf")
    edit(lambda state: {name: tensor.to(dtype) for name, tensor in state.items()})
    save_tokenizer("hf")
    return model


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def edit(change, **config):
    """Replace the tensors in hf/ by `change` of them, and set these keys."""
    state = {name: each.contiguous().clone() for name, each in change(load_file("hf/model.safetensors")).items()}
    save_file(state, "hf/model.safetensors", {"format": "pt"})
    Path("hf/config.json").write_text(json.dumps(json.loads(Path("hf/config.json").read_text()) | config))


def add_multi_token_layers(model_type, count=1):
    """Give the three layers in hf/ these too, as the releases store them. transformers saves none."""

    def added(state):
        width, is_qwen = len(state["model.norm.weight"]), model_type.startswith("qwen")
        like = {name.removeprefix("model.layers.1."): each for name, each in state.items() if ".layers.1." in name}
        joining, norm = torch.empty(width, 2 * width), state["model.norm.weight"]
        if is_qwen:
            new = {f"mtp.{name}.weight": norm for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")}
            new["mtp.fc.weight"] = joining
        else:
            like |= {f"{name}.weight": norm for name in ("enorm", "hnorm", "shared_head.norm")}
            like, new = like | {"eh_proj.weight": joining}, {}
        for prefix in (f"mtp.layers.{m}." if is_qwen else f"model.layers.{3 + m}." for m in range(count)):
            new |= {prefix + name: each for name, each in like.items()}
            if not is_qwen:
                state[f"{prefix}embed_tokens.weight"] = state["model.embed_tokens.weight"]
                state[f"{prefix}shared_head.head.weight"] = state["lm_head.weight"]
        generator = torch.Generator().manual_seed(1)
        return state | {name: torch.randn(each.shape, generator=generator).to(norm.dtype) for name, each in new.items()}

    edit(added, **{"mtp_num_hidden_layers" if model_type.startswith("qwen") else "num_nextn_predict_layers": count})


def distance(path, model, *options):
    """How far llama.cpp's logits for a text are from the model's, as a share of their spread."""
    ids, logits = in_llama_cpp(path, options=options)
    expected = logits_of(model, torch.tensor([ids]))[-1]
    return float((logits - expected).std() / expected.std())

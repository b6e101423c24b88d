"""Tiny random transformers models of DeepSeek-V3, GLM-4.5, Qwen3-Next, Qwen3.5, gpt-oss and Gemma 3."""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.models import TOKENS, VOCAB

_COMMON = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
_COMMON |= {"max_position_embeddings": 256, "tie_word_embeddings": False, "bos_token_id": 1, "eos_token_id": 2}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
_SIGMOID = {"intermediate_size": 40, "moe_intermediate_size": 12, "n_routed_experts": 8, "n_shared_experts": 2}
_SIGMOID |= {"num_experts_per_tok": 4, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
_DELTA_NET = _GROUPED | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 3}
_DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 10}
_QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
_QWEN_EXPERTS |= {"shared_expert_intermediate_size": 20}
_WINDOWS = _GROUPED | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}

SETTINGS = {
    "deepseek_v3": _SIGMOID
    | {"num_key_value_heads": 4, "q_lora_rank": 20, "kv_lora_rank": 12, "v_head_dim": 10, "qk_nope_head_dim": 6}
    | {"qk_rope_head_dim": 8, "rope_scaling": _YARN | {"mscale": 0.8, "mscale_all_dim": 1.2}},
    "glm4_moe": _SIGMOID | _GROUPED | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 1.5},
    "qwen3_next": _DELTA_NET | _QWEN_EXPERTS | {"intermediate_size": 40, "mlp_only_layers": [1]},
    "qwen3_5_moe_text": _DELTA_NET | _QWEN_EXPERTS,
    "qwen3_5_text": _DELTA_NET | {"intermediate_size": 40},
    "gpt_oss": _WINDOWS
    | {"intermediate_size": 24, "num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 1.5}
    | {"rope_scaling": _YARN | {"truncate": False}},
    "gemma3_text": _WINDOWS
    | {"intermediate_size": 40, "query_pre_attn_scalar": 24, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
}
MODEL_TYPES = list(SETTINGS)


def tiny(model_type, seed=0, **settings):
    """A float32 model in which every parameter and selection bias is random."""
    values = _COMMON | SETTINGS[model_type] | settings
    config = AutoConfig.for_model(model_type, **{k: dict(v) if isinstance(v, dict) else v for k, v in values.items()})
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.state_dict().values():
        tensor.copy_(torch.randn(tensor.shape, generator=generator) * 0.3)
    return model


@torch.no_grad()
def logits_of(model, tokens=TOKENS):
    return model(tokens).logits[0]


def loaded_logits(folder, tokens=TOKENS):
    """The logits of a folder, which must have every weight of its class."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return logits_of(model, tokens)


def with_mtp(folder):
    """Add a multi-token prediction layer to a saved model, as its releases store one. Return all of its tensors."""
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    width, layers, is_qwen = config["hidden_size"], config["num_hidden_layers"], "qwen" in config["model_type"]
    generator = torch.Generator().manual_seed(1)
    if is_qwen:  # it has full attention, and experts if any layer has
        prefix, stems = "mtp.layers.0.", ("model.layers.1.self_attn", "model.layers.2.mlp", "model.layers.1.[ip]")
        shapes = dict.fromkeys(("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"), (width,))
        shapes["mtp.fc"] = (width, 2 * width)
    else:
        prefix, stems = f"model.layers.{layers}.", ("model.layers.2.",)
        shapes = {prefix + norm: (width,) for norm in ("enorm", "hnorm", "shared_head.norm")}
        shapes[f"{prefix}eh_proj"] = (width, 2 * width)
        tensors[f"{prefix}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{prefix}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    shapes = {f"{module}.weight": shape for module, shape in shapes.items()}
    alike = (name for name in list(tensors) if any(re.match(stem, name) for stem in stems))
    shapes |= {prefix + name.split(".", 3)[3]: tensors[name].shape for name in alike}
    tensors |= {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors

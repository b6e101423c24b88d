"""The layouts of GGUF files, which are generated from llama.cpp's name for each module."""

import json

from streamconv.architectures import delta_net
from streamconv.architectures.base import HEAD, Architecture
from streamconv.formats.gguf.architectures import BY_MODEL_TYPE, ROPE_FREQS
from streamconv.layout.gguf_forms import MTP_PREFIX

_BLOCK, _ONLY_MTP = "blk.{i}.", MTP_PREFIX.format(m=0)
# By the end of Hugging Face's name, without the weight or the bias. The first that fits is taken, and several weights
# that take the same name are concatenated.
_NAMES = {
    "token_embd": ("model.embed_tokens", "wte"),
    "position_embd": ("wpe",),
    "output_norm": ("model.norm", "ln_f"),
    "output": ("lm_head",),
    "blk.{i}.attn_norm": ("input_layernorm", "ln_1"),
    "blk.{i}.attn_qkv": ("c_attn", "in_proj_q", "in_proj_k", "in_proj_v"),
    "blk.{i}.attn_q": ("q_proj", "query", "output_gate"),
    "blk.{i}.attn_k": ("k_proj",),
    "blk.{i}.attn_v": ("v_proj",),
    "blk.{i}.attn_q_norm": ("q_norm",),
    "blk.{i}.attn_k_norm": ("k_norm",),
    "blk.{i}.attn_output": ("o_proj", "attn.c_proj"),
    "blk.{i}.ffn_norm": ("post_attention_layernorm", "pre_feedforward_layernorm", "ln_2"),
    "blk.{i}.post_ffw_norm": ("post_feedforward_layernorm",),
    "blk.{i}.ffn_gate": ("mlp.gate_proj",),
    "blk.{i}.ffn_up": ("mlp.up_proj", "c_fc"),
    "blk.{i}.ffn_down": ("mlp.down_proj", "mlp.c_proj"),
    # Experts
    "blk.{i}.ffn_gate_inp": (".gate", "router"),
    "blk.{i}.ffn_gate_exps": ("{e}.gate_proj", "w1"),
    "blk.{i}.ffn_up_exps": ("{e}.up_proj", "w3"),
    "blk.{i}.ffn_down_exps": ("{e}.down_proj", "w2"),
    "blk.{i}.ffn_gate_inp_shexp": ("shared_expert_gate",),
    "blk.{i}.ffn_gate_shexp": ("shared_experts.gate_proj", "shared_expert.gate_proj"),
    "blk.{i}.ffn_up_shexp": ("shared_experts.up_proj", "shared_expert.up_proj"),
    "blk.{i}.ffn_down_shexp": ("shared_experts.down_proj", "shared_expert.down_proj"),
    # Latent attention
    "blk.{i}.attn_q_a": ("q_a_proj",),
    "blk.{i}.attn_q_a_norm": ("q_a_layernorm",),
    "blk.{i}.attn_q_b": ("q_b_proj",),
    "blk.{i}.attn_kv_a_mqa": ("kv_a_proj_with_mqa",),
    "blk.{i}.attn_kv_a_norm": ("kv_a_layernorm",),
    "blk.{i}.attn_kv_b": ("kv_b_proj",),
    # The delta net
    "blk.{i}.attn_gate": ("in_proj_z",),
    "blk.{i}.ssm_beta": ("in_proj_b",),
    "blk.{i}.ssm_alpha": ("in_proj_a",),
    "blk.{i}.ssm_conv1d": ("conv_q", "conv_k", "conv_v"),
    "blk.{i}.ssm_norm": ("linear_attn.norm",),
    "blk.{i}.ssm_out": ("out_proj",),
    # Multi-token prediction. Qwen's layers share these weights, and llama.cpp takes only one such layer.
    "blk.{i}.nextn.eh_proj": ("eh_proj",),
    "blk.{i}.nextn.enorm": ("enorm",),
    "blk.{i}.nextn.hnorm": ("hnorm",),
    "blk.{i}.nextn.shared_head_norm": ("shared_head.norm",),
    "blk.{i}.nextn.shared_head_head": ("shared_head.head",),
    "blk.{i}.nextn.embed_tokens": ("{i}.embed_tokens",),
    f"{_ONLY_MTP}nextn.eh_proj": ("mtp.fc",),
    f"{_ONLY_MTP}nextn.enorm": ("pre_fc_norm_embedding",),
    f"{_ONLY_MTP}nextn.hnorm": ("pre_fc_norm_hidden",),
    f"{_ONLY_MTP}nextn.shared_head_norm": ("mtp.norm",),
}
# Those that are neither a weight nor a bias, by the last word of Hugging Face's name.
_PARAMETERS = {
    "e_score_correction_bias": "exp_probs_b.bias",
    "sinks": "attn_sinks.weight",
    "dt_bias": "ssm_dt.bias",
    "A_log": "ssm_a_log",
}
# The names that come first for some architectures, by their names in GGUF.
_POST_NORM: dict[str, tuple[str, ...]] = {"blk.{i}.post_attention_norm": ("post_attention_layernorm",)}
_OWN_NAMES = {
    **dict.fromkeys(("glm4moe", "qwen35", "qwen35moe", "gpt-oss", "gemma3"), _POST_NORM),
    "qwen3next": {**_POST_NORM, "blk.{i}.ssm_ba": ("in_proj_b", "in_proj_a")},
}
# Where concatenated weights take turns, the key that says how many turns there are.
_GROUPS = {"blk.{i}.attn_q": "num_attention_heads", "blk.{i}.ssm_ba": delta_net.KEY_HEADS}


def gguf_text(architecture: Architecture) -> str:
    """Return the layout in which GGUF keeps an architecture's plain forms, as a user would write it."""
    row = BY_MODEL_TYPE[architecture.name]
    lines = [f'architecture = "{architecture.name}"', f'drop = ["{ROPE_FREQS}"]']
    if architecture.mtp_prefix:
        lines += ["[same_as]", f'"{MTP_PREFIX}" = "{_BLOCK}"']
    by_stored: dict[str, list[str]] = {}
    for name in architecture.weights:
        by_stored.setdefault(_stored_name(name, row.name), []).append(name)
    lines.append("[tensors]")
    for stored, names in by_stored.items():
        weight, groups = architecture.weights[names[0]], _GROUPS.get(stored.rpartition(".")[0])
        settings = {
            f"concat = {json.dumps(names)}": len(names) > 1,
            f'groups = "{groups}"': len(names) > 1 and groups is not None,
            f'name = "{names[0]}"': len(names) == 1,
            "transpose = true": weight.output_axis == 1,
            "interleave = true": row.interleaves and weight.role in ("query", "key"),
            "minus_one = false": weight.minus_one,
            'stack = ["e"]': "{e}" in names[0],
            "optional = true": names == [HEAD] and row.may_tie,
        }
        lines.append(f'"{stored}" = {{ {", ".join(setting for setting, applies in settings.items() if applies)} }}')
    return "\n".join(lines) + "\n"


def _stored_name(name: str, gguf_architecture: str) -> str:
    module, _, leaf = name.rpartition(".")
    if leaf in _PARAMETERS:
        return _BLOCK + _PARAMETERS[leaf]
    names = [*_OWN_NAMES.get(gguf_architecture, {}).items(), *_NAMES.items()]
    return next(f"{stored}.{leaf}" for stored, endings in names if module.endswith(endings))

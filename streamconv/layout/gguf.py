"""The layouts of GGUF files, which are generated from llama.cpp's name for each module."""

from streamconv.architectures.base import HEAD, Architecture
from streamconv.formats.gguf.architectures import BY_MODEL_TYPE, ROPE_FREQS

# By the end of Hugging Face's name, without the weight or the bias.
_NAMES = {
    "token_embd": ("embed_tokens", "wte"),
    "position_embd": ("wpe",),
    "output_norm": ("model.norm", "ln_f"),
    "output": ("lm_head",),
    "blk.{i}.attn_norm": ("input_layernorm", "ln_1"),
    "blk.{i}.attn_qkv": ("c_attn",),
    "blk.{i}.attn_q": ("q_proj",),
    "blk.{i}.attn_k": ("k_proj",),
    "blk.{i}.attn_v": ("v_proj",),
    "blk.{i}.attn_q_norm": ("q_norm",),
    "blk.{i}.attn_k_norm": ("k_norm",),
    "blk.{i}.attn_output": ("o_proj", "attn.c_proj"),
    "blk.{i}.ffn_norm": ("post_attention_layernorm", "ln_2"),
    "blk.{i}.ffn_gate": ("mlp.gate_proj",),
    "blk.{i}.ffn_up": ("mlp.up_proj", "c_fc"),
    "blk.{i}.ffn_down": ("mlp.down_proj", "mlp.c_proj"),
    "blk.{i}.ffn_gate_inp": ("gate",),
    "blk.{i}.ffn_gate_exps": ("{e}.gate_proj", "w1"),
    "blk.{i}.ffn_up_exps": ("{e}.up_proj", "w3"),
    "blk.{i}.ffn_down_exps": ("{e}.down_proj", "w2"),
}


def gguf_text(architecture: Architecture) -> str:
    """Return the layout in which GGUF keeps an architecture, as a user would write it."""
    interleaves = BY_MODEL_TYPE[architecture.name].interleaves
    lines = [f'architecture = "{architecture.name}"', f'drop = ["{ROPE_FREQS}"]', "[tensors]"]
    for name, weight in architecture.weights.items():
        module, _, leaf = name.rpartition(".")
        stored = next(stored for stored, endings in _NAMES.items() if module.endswith(endings))
        settings = {
            "transpose = true": weight.output_axis == 1,
            "interleave = true": interleaves and weight.role in ("query", "key"),
            'stack = ["e"]': "{e}" in name,
            "optional = true": name == HEAD,
        }
        entries = [f'name = "{name}"', *(setting for setting, applies in settings.items() if applies)]
        lines.append(f'"{stored}.{leaf}" = {{ {", ".join(entries)} }}')
    return "\n".join(lines) + "\n"

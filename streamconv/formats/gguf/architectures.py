"""What llama.cpp makes of each architecture that we know: its name there, its keys, and what it cannot vary."""

from collections.abc import Mapping
from typing import Any, NamedTuple

ROPE_FREQS = "rope_freqs.weight"
OUTPUT = "output.weight"
WINDOW = "attention.sliding_window"  # llama.cpp's llama ignores it, so it may only record one that covers the context


class GgufArchitecture(NamedTuple):
    """One of Hugging Face's model types in GGUF. To add one, give it a row in `BY_MODEL_TYPE`."""

    name: str  # `general.architecture`, which is also the prefix of its keys
    model_class: str
    keys: dict[str, str]  # each of GGUF's, with the key of Hugging Face's that has the same value
    fixed: dict[str, Any]  # what llama.cpp computes with, whatever the file says
    interleaves: bool = False  # RoPE turns adjacent features, so q and k are stored in Meta's order
    scalings: tuple[str, ...] = ()  # the types of RoPE scaling that it has
    biases: Mapping[str, str] = {}  # Hugging Face's flags for those that it may have, each with a tensor that shows it
    has_free_heads: bool = True  # if not, the heads together must be as wide as the model


_GPT2 = {
    "block_count": "n_layer",
    "context_length": "n_positions",
    "embedding_length": "n_embd",
    "feed_forward_length": "n_inner",
    "attention.head_count": "n_head",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
}
_LLAMA = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "head_dim",
    "vocab_size": "vocab_size",
}
_TOP_K = {"expert_used_count": "num_experts_per_tok"}
_SILU = {"hidden_act": "silu"}
_NO_WINDOW = _SILU | {"sliding_window": None}

_llama = GgufArchitecture(
    "llama", "LlamaForCausalLM", _LLAMA, _SILU, interleaves=True, scalings=("linear", "yarn", "llama3", "longrope")
)
_qwen3 = GgufArchitecture(
    "qwen3", "Qwen3ForCausalLM", _LLAMA, _NO_WINDOW | {"attention_bias": False}, scalings=("linear", "yarn")
)

# A file is read as the first row that has its name, and has experts only if it does.
BY_MODEL_TYPE = {
    "gpt2": GgufArchitecture(
        "gpt2",
        "GPT2LMHeadModel",
        _GPT2,
        {"activation_function": "gelu_new", "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    ),
    "llama": _llama._replace(biases={"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}),
    "mistral": _llama._replace(model_class="MistralForCausalLM", fixed=_NO_WINDOW),
    "mixtral": _llama._replace(
        model_class="MixtralForCausalLM", keys=_LLAMA | _TOP_K | {"expert_count": "num_local_experts"}, fixed=_NO_WINDOW
    ),
    "qwen2": _qwen3._replace(name="qwen2", model_class="Qwen2ForCausalLM", fixed=_NO_WINDOW, has_free_heads=False),
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3._replace(
        name="qwen3moe",
        model_class="Qwen3MoeForCausalLM",
        keys=_LLAMA | _TOP_K | {"expert_count": "num_experts", "expert_feed_forward_length": "moe_intermediate_size"},
        fixed=_qwen3.fixed | {"norm_topk_prob": True, "mlp_only_layers": []},
    ),
}


def model_type_of(name: object, *, has_experts: bool) -> str | None:
    """Return Hugging Face's model type for a file's `general.architecture`, or None if we do not know it."""
    rows = BY_MODEL_TYPE.items()
    return next((key for key, row in rows if row.name == name and ("expert_count" in row.keys) == has_experts), None)

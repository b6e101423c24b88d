"""What llama.cpp makes of each architecture that we know: its name there, its keys, and what it cannot vary."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from streamconv.core.layer_types import LINEAR, SLIDING
from streamconv.core.rope_spec import UNSCALED
from streamconv.formats.gguf import features
from streamconv.formats.gguf.features import ROTATED, WINDOW, Feature, LayerPattern, MultiTokenLayers
from streamconv.formats.gguf.own_keys import MOST_LAYERS

ROPE_FREQS = "rope_freqs.weight"
OUTPUT = "output.weight"


class GgufArchitecture(NamedTuple):
    """One of Hugging Face's model types in GGUF. To add one, give it a row in `BY_MODEL_TYPE`."""

    name: str  # `general.architecture`, which is also the prefix of its keys
    model_class: str
    keys: dict[str, str]  # each of GGUF's, with the key of Hugging Face's that has the same value
    fixed: dict[str, Any]  # what llama.cpp computes with, whatever the file says
    interleaves: bool = False  # RoPE pairs adjacent features, so q and k are stored in Meta's order
    scalings: tuple[str, ...] = ()  # the types of RoPE scaling that it has
    flags: Mapping[str, str] = {}  # Hugging Face's for its optional tensors, each with one of those
    has_free_heads: bool = True  # if not, the heads together must be as wide as the model
    features: tuple[Feature, ...] = ()  # its other keys, in the order in which they are read
    inert: tuple[str, ...] = ()  # keys that llama.cpp's converter writes, and that change nothing
    yarn_scales_scores: bool = False  # as DeepSeek's does, by `mscale_all_dim`
    unscaled: Mapping[str, str] | None = None  # the `rope_scaling` that means none
    may_tie: bool = True  # if not, a tied head is written as a copy
    keeps_mxfp4: bool = False  # its releases were trained for that type, so weights that are in it stay so

    @property
    def multi_token_layers(self) -> MultiTokenLayers | None:
        return next((each for each in self.features if isinstance(each, MultiTokenLayers)), None)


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
    ROTATED: "head_dim",
    "vocab_size": "vocab_size",
}
_TOP_K = {"expert_used_count": "num_experts_per_tok"}
_EXPERTS = _TOP_K | {"expert_count": "num_experts", "expert_feed_forward_length": "moe_intermediate_size"}
_SIGMOID_EXPERTS = _EXPERTS | {"expert_count": "n_routed_experts"}
_QWEN_EXPERTS = _EXPERTS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
_PARTIAL = {key: hf_key for key, hf_key in _LLAMA.items() if key != ROTATED}
_LATENT = {key: hf_key for key, hf_key in _LLAMA.items() if hf_key not in ("head_dim", "num_key_value_heads")} | {
    ROTATED: "qk_rope_head_dim",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.value_length_mla": "v_head_dim",
}
_DELTA_NET = _PARTIAL | {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_WINDOWED = _LLAMA | {WINDOW: "sliding_window"}
_SILU = {"hidden_act": "silu"}
_NO_WINDOW = _SILU | {"sliding_window": None}
_NO_BIAS = _SILU | {"attention_bias": False}
_SCALINGS = ("linear", "yarn")
_NEXT_N, _QWEN_MTP = "num_nextn_predict_layers", "mtp_num_hidden_layers"
_PERIOD = "attention.sliding_window_pattern"
_INTERVAL = LayerPattern("full_attention_interval", 4, LINEAR, "attention.recurrent_layers")
_HYBRID = (
    features.PartialRope(),
    features.DeltaNet(),
    features.InnerEpsilon("the norms of the gated delta net"),
    _INTERVAL,
)

_llama = GgufArchitecture(
    "llama", "LlamaForCausalLM", _LLAMA, _SILU, interleaves=True, scalings=("linear", "yarn", "llama3", "longrope")
)
_qwen3 = GgufArchitecture("qwen3", "Qwen3ForCausalLM", _LLAMA, _NO_WINDOW | _NO_BIAS, scalings=_SCALINGS)
_qwen3_5 = GgufArchitecture(
    "qwen35",
    "Qwen3_5ForCausalLM",
    _DELTA_NET,
    _NO_BIAS,
    scalings=_SCALINGS,
    features=(MultiTokenLayers(_QWEN_MTP, most=1), *_HYBRID, features.MultimodalRope()),
)

# A file is read as the first row that has its name, and has experts only if it does.
BY_MODEL_TYPE = {
    "gpt2": GgufArchitecture(
        "gpt2",
        "GPT2LMHeadModel",
        _GPT2,
        {"activation_function": "gelu_new", "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    ),
    "llama": _llama._replace(flags={"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}),
    "mistral": _llama._replace(model_class="MistralForCausalLM", fixed=_NO_WINDOW),
    "mixtral": _llama._replace(
        model_class="MixtralForCausalLM", keys=_LLAMA | _TOP_K | {"expert_count": "num_local_experts"}, fixed=_NO_WINDOW
    ),
    "qwen2": _qwen3._replace(name="qwen2", model_class="Qwen2ForCausalLM", fixed=_NO_WINDOW, has_free_heads=False),
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3._replace(
        name="qwen3moe",
        model_class="Qwen3MoeForCausalLM",
        keys=_LLAMA | _EXPERTS,
        fixed=_qwen3.fixed | {"norm_topk_prob": True, "mlp_only_layers": []},
    ),
    "deepseek_v3": GgufArchitecture(
        "deepseek2",
        "DeepseekV3ForCausalLM",
        _LATENT | _SIGMOID_EXPERTS,
        _NO_BIAS | {"rope_interleave": True},
        scalings=("yarn",),
        features=(
            MultiTokenLayers(_NEXT_N, most=0),
            features.SigmoidRouting(is_usual=False),
            features.LatentAttention(),
            features.InnerEpsilon("the norms of latent attention"),
        ),
        yarn_scales_scores=True,
    ),
    "glm4_moe": GgufArchitecture(
        "glm4moe",
        "Glm4MoeForCausalLM",
        _PARTIAL | _SIGMOID_EXPERTS,
        _SILU,
        scalings=_SCALINGS,
        flags={"attention_bias": "blk.0.attn_q.bias", "use_qk_norm": "blk.0.attn_q_norm.weight"},
        features=(
            MultiTokenLayers(_NEXT_N, most=MOST_LAYERS),
            features.SigmoidRouting(is_usual=True),
            features.PartialRope(),
        ),
    ),
    "qwen3_next": GgufArchitecture(
        "qwen3next",
        "Qwen3NextForCausalLM",
        _DELTA_NET | _QWEN_EXPERTS,
        _NO_BIAS | {"norm_topk_prob": True, "mlp_only_layers": []},
        scalings=_SCALINGS,
        features=(MultiTokenLayers(_QWEN_MTP, most=0), *_HYBRID),
    ),
    "qwen3_5_moe_text": _qwen3_5._replace(
        name="qwen35moe",
        model_class="Qwen3_5MoeForCausalLM",
        keys={key: hf_key for key, hf_key in _DELTA_NET.items() if hf_key != "intermediate_size"} | _QWEN_EXPERTS,
        inert=("feed_forward_length",),
    ),
    "qwen3_5_text": _qwen3_5,
    "gpt_oss": GgufArchitecture(
        "gpt-oss",
        "GptOssForCausalLM",
        _WINDOWED | _TOP_K | {"expert_count": "num_local_experts", "expert_feed_forward_length": "intermediate_size"},
        {"attention_bias": True, "swiglu_limit": 7.0, "swiglu_alpha": 1.702},
        scalings=_SCALINGS,
        features=(LayerPattern(_PERIOD, 2, SLIDING, _PERIOD),),
        unscaled=UNSCALED,
        may_tie=False,
        keeps_mxfp4=True,
    ),
    "gemma3_text": GgufArchitecture(
        "gemma3",
        "Gemma3ForCausalLM",
        _WINDOWED | {"rope.freq_base_swa": "rope_local_base_freq"},
        {"hidden_activation": "gelu_new", "attention_bias": False},
        scalings=("linear",),
        features=(LayerPattern(_PERIOD, 6, SLIDING, _PERIOD), features.GemmaScales()),
    ),
}


def model_type_of(name: object, *, has_experts: bool) -> str | None:
    """Return Hugging Face's model type for a file's `general.architecture`, or None if we do not know it."""
    rows = BY_MODEL_TYPE.items()
    return next((key for key, row in rows if row.name == name and ("expert_count" in row.keys) == has_experts), None)

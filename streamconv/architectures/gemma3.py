"""Gemma3ForCausalLM: norms before and after attention and the MLP, and local layers with a RoPE of their own."""

from typing import Any

from msgspec.structs import replace

from streamconv.architectures import windows
from streamconv.architectures.base import Count, Field, Positive, WeightSpec, tied
from streamconv.architectures.key_words import Traits
from streamconv.architectures.llama import LLAMA, context_field, defaults, stored_minus_one
from streamconv.architectures.qwen3 import QK_NORMS, QWEN3
from streamconv.architectures.rope_config import effective_layered_rope
from streamconv.core.config import TIED, Config
from streamconv.core.layer_types import TYPES, pattern
from streamconv.core.rope_spec import linear_scaling
from streamconv.support import limits

_ACTIVATION, _LOCAL_THETA, _PERIOD = "hidden_activation", "rope_local_base_freq", 6
_SCALAR = "query_pre_attn_scalar"
_NORM = WeightSpec(("hidden_size",))


def _respell(document: dict[str, Any]) -> dict[str, Any]:
    """Replace an older config's `sliding_window_pattern` by `layer_types`."""
    period, layers = document.get("sliding_window_pattern"), document.get("num_hidden_layers")
    if isinstance(period, int) and period > 0 and isinstance(layers, int) and layers <= limits.LAYERS:
        document = {key: value for key, value in document.items() if key != "sliding_window_pattern"}
        document[TYPES] = document.get(TYPES) or pattern(layers, period)
    return LLAMA.respell(effective_layered_rope(document, _LOCAL_THETA))


def _other_scalars(config: Config) -> list[dict[str, Any]]:
    """The head's size, as most releases have it, the width over the heads, as the 27B has, and the class's default."""
    scalars = (config["head_dim"], config["hidden_size"] // config[LLAMA.head_count], 256)
    return [{_SCALAR: scalar} for scalar in scalars]


def _spell(values: dict[str, Any]) -> dict[str, Any]:
    """vLLM takes the tanh GELU only by this name."""
    return values | {_ACTIVATION: "gelu_pytorch_tanh"} if values.get(_ACTIVATION) == "gelu_new" else values


GEMMA3 = LLAMA.extend(
    "gemma3_text",
    "Gemma3ForCausalLM",
    new_family=True,
    text_model_of=("gemma3",),
    decoder="streamconv.inference.models.gemma3:Gemma3Decoder",
    fields={
        **defaults(num_key_value_heads=4, num_attention_heads=8, rope_theta=1e6),
        **context_field(usual=131072, transformers=131072),
        **windows.fields(window=4096, period=_PERIOD),
        _ACTIVATION: replace(LLAMA.fields["hidden_act"], usual="gelu_new"),
        _LOCAL_THETA: Field(Positive, transformers=1e4, computes=True, alternatives=(1e4, 1e6)),
        _SCALAR: Field(Count, transformers=256, computes=True, alternatives=_other_scalars),
        "rope_scaling": replace(LLAMA.fields["rope_scaling"], fine_alternatives=(linear_scaling(8.0),)),
        "final_logit_softcapping": Field(Positive | None, usual=None, computes=True, alternatives=(None, 30.0)),
        "head_dim": Field(Count, transformers=256),
        TIED: tied(True),
    },
    weights=stored_minus_one(
        {
            **LLAMA.weights,
            **QK_NORMS,
            "model.layers.{i}.post_attention_layernorm.weight": _NORM._replace(role="attention_output_norm"),
            "model.layers.{i}.pre_feedforward_layernorm.weight": _NORM._replace(role="mlp_norm"),
            "model.layers.{i}.post_feedforward_layernorm.weight": _NORM._replace(role="mlp_output_norm"),
        }
    ),
    without=["mlp_bias", "hidden_act"],
    has_irregular_releases=True,
    respell=_respell,
    complete=windows.with_layer_types(LLAMA.complete, _PERIOD),
    spell=_spell,
    traits=QWEN3.traits | Traits(words=("geglu",), inert=("_sliding_window_pattern",)),
)

"""GptOssForCausalLM: attention sinks, a window in every other layer, and experts with biases and a clamped gate."""

from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from streamconv.architectures import moe, windows
from streamconv.architectures.base import Count, Field, FusedTensor, Positive, WeightSpec
from streamconv.architectures.key_words import Traits
from streamconv.architectures.llama import LLAMA, context_field, defaults
from streamconv.core.config import Basis, Config, Value
from streamconv.core.notes import Conflict
from streamconv.core.rope_spec import UNSCALED

_EXPERTS, _WIDTH, _MLP = "num_local_experts", "hidden_size", "intermediate_size"
_AT = "model.layers.{i}.mlp"
_GATE_BIAS, _UP_BIAS, _DOWN_BIAS = (name.replace(".weight", ".bias") for name in (moe.GATE, moe.UP, moe.DOWN))
_PERIOD = 2
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
}


def _respell(document: dict[str, Any]) -> dict[str, Any]:
    """In a config.json, no RoPE table means the releases' YaRN."""
    if "model_type" in document and not (document.get("rope_scaling") or document.get("rope_parameters")):
        document = document | {"rope_scaling": _YARN}
    return LLAMA.respell(document)


def _other_rounding(config: Config) -> list[dict[str, Any]]:
    """The config's own YaRN, with the ends of its ramp rounded if they are not, and the other way round."""
    own = config["rope_scaling"] or {}
    return (
        [{"rope_scaling": own | {"truncate": not own.get("truncate", True)}}] if own.get("rope_type") == "yarn" else []
    )


def _spell(values: dict[str, Any]) -> dict[str, Any]:
    """transformers reads a null `rope_scaling` as YaRN, so plain RoPE is written with the `rope_type` default."""
    return values | {"rope_scaling": values.get("rope_scaling") or dict(UNSCALED)}


def _complete(config: Config) -> tuple[Config, list[Conflict]]:
    """The sinks count the heads, so the shapes give their size too."""
    size = Value(max(1, config[LLAMA.query_width] // config[LLAMA.head_count]), "the shapes", Basis.DERIVED)
    return LLAMA.complete(config.with_defaults({"head_dim": size}))


GPT_OSS = LLAMA.extend(
    "gpt_oss",
    "GptOssForCausalLM",
    new_family=True,
    decoder="streamconv.inference.models.gpt_oss:GptOssDecoder",
    fields={
        **defaults(num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=150000.0, attention_bias=True),
        **context_field(usual=131072, transformers=131072),
        **windows.fields(window=128, period=_PERIOD),
        "rope_scaling": replace(
            LLAMA.fields["rope_scaling"], usual=UNSET, alternatives=(None, _YARN), fine_alternatives=_other_rounding
        ),
        "head_dim": Field(Count, transformers=64),
        _EXPERTS: Field(Count),
        moe.TOP_K: moe.top_k_field(4),
        "swiglu_limit": Field(Positive, transformers=7.0, computes=True, fine_alternatives=(7.0,)),
        "swiglu_alpha": Field(Positive, usual=1.702, computes=True),
    },
    weights={
        "model.layers.{i}.self_attn.sinks": WeightSpec((LLAMA.head_count,)),
        f"{_AT}.router.weight": WeightSpec((_EXPERTS, _WIDTH)),
        f"{_AT}.router.bias": WeightSpec((_EXPERTS,)),
        **moe.gated_mlp("mlp.experts.{e}", _MLP),
        _GATE_BIAS: WeightSpec((_MLP,), role="gate"),
        _UP_BIAS: WeightSpec((_MLP,), role="up"),
        _DOWN_BIAS: WeightSpec((_WIDTH,)),
    },
    counts={moe.EXPERT: _EXPERTS},
    without=["mlp_bias", "hidden_act", *moe.DENSE_MLP],
    implied={"norm_topk_prob": True},
    synonyms={"num_experts": _EXPERTS, moe.ROUTER: f"{_AT}.router.weight"},
    fused={
        # With a group for each feature, the gate has the even columns and up has the odd ones.
        f"{_AT}.experts.gate_up_proj": FusedTensor((moe.GATE, moe.UP), groups=_MLP, transpose=True),
        f"{_AT}.experts.gate_up_proj_bias": FusedTensor((_GATE_BIAS, _UP_BIAS), groups=_MLP),
        f"{_AT}.experts.down_proj": FusedTensor((moe.DOWN,), transpose=True),
        f"{_AT}.experts.down_proj_bias": FusedTensor((_DOWN_BIAS,)),
    },
    has_irregular_releases=True,
    respell=_respell,
    complete=moe.with_top_k_check(windows.with_layer_types(_complete, _PERIOD), _EXPERTS),
    spell=_spell,
    traits=LLAMA.traits
    | moe.TRAITS
    | Traits({r"^(norm_topk_prob|route_norm|((attn|attention)_)?sinks?)$": (True,)}, inert=("hidden_act",)),
)

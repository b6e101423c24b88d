"""DeepseekV3ForCausalLM, which Kimi K2 is too: latent attention, and experts with sigmoid routing."""

from typing import Any

from msgspec.structs import replace

from streamconv.architectures import moe, sigmoid_moe
from streamconv.architectures.base import Count, Field, WeightSpec
from streamconv.architectures.key_words import Traits
from streamconv.architectures.llama import LLAMA, context_field, scaling_problems
from streamconv.architectures.sizes import derive
from streamconv.core.config import Config
from streamconv.core.notes import Conflict

_WIDTH, _HEADS, _Q_RANK, _KV_RANK = "hidden_size", "num_attention_heads", "q_lora_rank", "kv_lora_rank"
_PLAIN, _ROTATED, _VALUE = "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
# Of all heads together: the plain and rotated queries, the plain keys and the values, and the values alone.
_QUERIES, _KEYS_AND_VALUES, _VALUES = LLAMA.query_width, LLAMA.kv_width, "value_width"
_LATENT = "latent_width"  # the compressed keys and values, and the rotated key that all heads share
_YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_ATTENTION = {
    "q_proj.weight": WeightSpec((_QUERIES, _WIDTH), unless=_Q_RANK),
    "q_a_proj.weight": WeightSpec((_Q_RANK, _WIDTH), _Q_RANK),
    "q_a_proj.bias": WeightSpec((_Q_RANK,), "attention_bias"),
    "q_a_layernorm.weight": WeightSpec((_Q_RANK,), _Q_RANK, role="other_norm"),
    "q_b_proj.weight": WeightSpec((_QUERIES, _Q_RANK), _Q_RANK),
    "kv_a_proj_with_mqa.weight": WeightSpec((_LATENT, _WIDTH)),
    "kv_a_proj_with_mqa.bias": WeightSpec((_LATENT,), "attention_bias"),
    "kv_a_layernorm.weight": WeightSpec((_KV_RANK,), role="other_norm"),
    "kv_b_proj.weight": WeightSpec((_KEYS_AND_VALUES, _KV_RANK)),
    "o_proj.weight": WeightSpec((_WIDTH, _VALUES)),
}
_LLAMAS_OWN = [
    name for name in LLAMA.weights if name.endswith("q_proj.bias") or ".k_proj." in name or ".v_proj." in name
]


def _complete(config: Config) -> tuple[Config, list[Conflict]]:
    """The shapes give every size of latent attention, even the number of heads."""
    problems = scaling_problems(config)
    rotated = config[_LATENT] - config[_KV_RANK]
    plain_keys = config[_KEYS_AND_VALUES] - config[_VALUES]
    if min(rotated, plain_keys, config[_QUERIES] - plain_keys) <= 0 or rotated % 2:
        return config, [
            *problems,
            Conflict("tensors", "the attention tensors' shapes do not match multi-head latent attention"),
        ]
    heads = (config[_QUERIES] - plain_keys) / rotated
    sizes = {_HEADS: heads, LLAMA.kv_head_count: heads, _ROTATED: rotated}
    for key, size in (sizes | {_PLAIN: plain_keys / heads, _VALUE: config[_VALUES] / heads}).items():
        config = derive(config, problems, key, size)
    return config, problems


def _other_scalings(config: Config) -> list[dict[str, Any]]:
    """No scaling, the releases' YaRN, and the config's own YaRN with or without its scaling of the scores."""
    scalings = [None, _YARN]
    if (own := config["rope_scaling"]) and own["rope_type"] == "yarn":
        mscale = own.get("mscale") or 1.0
        scalings.append(own | {"mscale": mscale, "mscale_all_dim": 0.0 if own.get("mscale_all_dim") else mscale})
    return [{"rope_scaling": scaling} for scaling in scalings]


def _respell(document: dict[str, Any]) -> dict[str, Any]:
    """transformers takes a null flag for false, though an absent one is true."""
    nulls = (key for key in ("rope_interleave", "norm_topk_prob") if document.get(key, True) is None)
    return LLAMA.respell(document | dict.fromkeys(nulls, False) if "model_type" in document else document)


def _spell(values: dict[str, Any]) -> dict[str, Any]:
    """transformers ignores these keys. Without them, vLLM and DeepSeek's own code route by softmax."""
    return values | {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


DEEPSEEK_V3 = LLAMA.extend(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    new_family=True,
    other_types=("kimi_k2",),
    decoder="streamconv.inference.models.deepseek_v3:DeepseekV3Decoder",
    fields={
        **context_field(usual=163840, transformers=4096),
        **sigmoid_moe.fields(groups=8, chosen_groups=4, scale=2.5),
        _HEADS: Field(Count, spellings=LLAMA.fields[_HEADS].spellings),
        _Q_RANK: Field(Count | None),
        **dict.fromkeys((_KV_RANK, _PLAIN, _ROTATED, _VALUE), Field(Count)),
        "rope_scaling": replace(LLAMA.fields["rope_scaling"], alternatives=_other_scalings, fine_alternatives=()),
        "rope_interleave": Field(bool, usual=True, computes=True, alternatives=(True, False)),
    },
    weights={f"model.layers.{{i}}.self_attn.{name}": each for name, each in _ATTENTION.items()} | sigmoid_moe.WEIGHTS,
    counts={moe.EXPERT: sigmoid_moe.EXPERTS},
    without=["head_dim", "mlp_bias", *_LLAMAS_OWN],
    synonyms=sigmoid_moe.SYNONYMS,
    in_memory=moe.FUSED,
    mtp_count=sigmoid_moe.MTP_LAYERS,
    may_be_zero=(sigmoid_moe.SHARED_WIDTH,),
    has_irregular_releases=True,
    derived=(),
    complete=sigmoid_moe.with_routing(_complete),
    respell=_respell,
    spell=_spell,
    traits=LLAMA.traits
    | sigmoid_moe.TRAITS
    | Traits(words=("mla",), inert=("head_dim", "qk_head_dim"), parts=("latent attention",)),
)

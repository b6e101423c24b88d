"""Qwen3NextForCausalLM: delta nets and gated attention, with routed experts and a gated shared one."""

from typing import Any

from msgspec.structs import replace

from streamconv.architectures import delta_net, moe, mtp
from streamconv.architectures.base import PARTIAL_ROTARY, UNIT, Count, Field, FusedTensor, Index, WeightSpec
from streamconv.architectures.key_words import Traits
from streamconv.architectures.llama import LLAMA, PARTIAL_ROTARY_FIELD, context_field, defaults, stored_minus_one
from streamconv.architectures.qwen3 import QK_NORMS, QWEN3
from streamconv.architectures.qwen3_moe import with_dense_layers_listed
from streamconv.core.config import Basis, Config, Value
from streamconv.core.layer_types import TYPES
from streamconv.core.notes import Conflict

EXPERTS, DENSE, SHARED_MLP = "num_experts", "mlp_only_layers", "shared_expert_intermediate_size"
_MTP_LAYERS = "mtp_num_hidden_layers"
_AT = "model.layers.{i}.self_attn"
# Hugging Face's q_proj has each head's query, and then the gate whose sigmoid multiplies that head's output.
GATED_QUERIES = {
    f"{_AT}.q_proj.{leaf}": FusedTensor((f"{_AT}.query.{leaf}", f"{_AT}.output_gate.{leaf}"), LLAMA.head_count)
    for leaf in ("weight", "bias")
}
CONVOLUTION = {delta_net.name_of("conv1d"): delta_net.fusion("conv", "qkv")}
DENSE_TRAITS = QWEN3.traits | Traits(
    {r"^(attn|attention)_output_gate$": (True,), r"^output_gate_type$": ("swish", "silu")},
    inert=("full_attention_interval", "mrope_*"),
    parts=("multi-token prediction",),
)
_SHARED_EXPERT = moe.gated_mlp("mlp.shared_expert", SHARED_MLP)


def experts(dense: str | None) -> dict[str, WeightSpec]:
    """Return the routed experts and the shared one, and the MLP of any layers that the key `dense` lists."""
    shared = _SHARED_EXPERT | {"model.layers.{i}.mlp.shared_expert_gate.weight": WeightSpec((UNIT, "hidden_size"))}
    return moe.sparse_layers(EXPERTS, dense) | {name: weight._replace(not_in=dense) for name, weight in shared.items()}


def _full_attention() -> dict[str, WeightSpec]:
    weights = {name: weight for name, weight in LLAMA.weights.items() if name.startswith(_AT)} | QK_NORMS
    for name, fusion in GATED_QUERIES.items():
        query, gate = fusion.weights
        weights |= {query: weights[name], gate: weights[name]._replace(role="output_gate")}
    return {name: weight._replace(not_in=TYPES) for name, weight in weights.items()}


def respell(document: dict[str, Any]) -> dict[str, Any]:
    """Remove the keys of multimodal RoPE, which is plain RoPE for text."""
    document = LLAMA.respell(document)
    if not isinstance(scaling := document.get("rope_scaling"), dict):
        return document
    return document | {"rope_scaling": {key: value for key, value in scaling.items() if not key.startswith("mrope_")}}


def complete(config: Config) -> tuple[Config, list[Conflict]]:
    """Complete a config as Llama does, and then its delta net's keys."""
    config, linear_problems = delta_net.complete(moe.with_unused_widths(config))
    if LLAMA.query_width not in config:  # no layer has full attention
        heads = {LLAMA.query_width: LLAMA.head_count, LLAMA.kv_width: LLAMA.kv_head_count}
        sizes = {width: config[count] * config["head_dim"] for width, count in heads.items()}
        config = config.with_values({width: Value(size, "derived", Basis.DERIVED) for width, size in sizes.items()})
    config, problems = LLAMA.complete(config)
    return config, problems + linear_problems


QWEN3_NEXT = LLAMA.extend(
    "qwen3_next",
    "Qwen3NextForCausalLM",
    new_family=True,
    decoder="streamconv.inference.models.qwen3_next:Qwen3NextDecoder",
    fields={
        **defaults(num_key_value_heads=2),
        "head_dim": Field(Count, transformers=256),
        **context_field(usual=262144, transformers=32768),
        **delta_net.FIELDS,
        PARTIAL_ROTARY: replace(PARTIAL_ROTARY_FIELD, transformers=0.25),
        **dict.fromkeys((EXPERTS, moe.EXPERTS_MLP, SHARED_MLP), Field(Count)),
        DENSE: Field(list[Index], transformers=[]),
        moe.TOP_K: moe.top_k_field(10),
        "norm_topk_prob": Field(bool, transformers=True, computes=True, alternatives=(True, False)),
        _MTP_LAYERS: mtp.COUNT,
    },
    weights={
        **stored_minus_one(LLAMA.weights | _full_attention()),
        **delta_net.WEIGHTS,
        **experts(DENSE),
        **mtp.shared_weights(_MTP_LAYERS),
    },
    counts={moe.EXPERT: EXPERTS},
    without=["mlp_bias", *GATED_QUERIES],
    fused={
        **GATED_QUERIES,
        **CONVOLUTION,
        delta_net.name_of("in_proj_qkvz"): delta_net.fusion("in_proj", "qkvz", delta_net.KEY_HEADS),
        delta_net.name_of("in_proj_ba"): delta_net.fusion("in_proj", "ba", delta_net.KEY_HEADS),
    },
    in_memory=moe.FUSED,
    mtp_count=_MTP_LAYERS,
    mtp_prefix="mtp.layers.{m}.",
    has_irregular_releases=True,
    respell=lambda document: with_dense_layers_listed(respell(document)),
    complete=moe.with_top_k_check(complete, EXPERTS),
    spell=lambda values: values | {"decoder_sparse_step": 1},
    traits=DENSE_TRAITS | moe.SOFTMAX_TRAITS,
)

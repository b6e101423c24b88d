"""MixtralForCausalLM: a Mistral with experts."""

from streamconv.architectures import moe
from streamconv.architectures.base import Count, Field, FusedTensor, WeightSpec
from streamconv.architectures.key_words import Traits
from streamconv.architectures.llama import LLAMA, SLIDING_WINDOW, defaults
from streamconv.architectures.mistral import MISTRAL

_EXPERTS = "num_local_experts"
_WIDTH, _MLP = "hidden_size", "intermediate_size"
_ROUTER = "model.layers.{i}.block_sparse_moe.gate.weight"
_GATE, _DOWN, _UP = (f"model.layers.{{i}}.block_sparse_moe.experts.{{e}}.w{n}.weight" for n in (1, 2, 3))

MIXTRAL = MISTRAL.extend(
    "mixtral",
    "MixtralForCausalLM",
    decoder=LLAMA.decoder,
    fields={
        **defaults(rms_norm_eps=1e-5, rope_theta=1e6),
        "sliding_window": SLIDING_WINDOW,
        _EXPERTS: Field(Count, transformers=8),
        moe.TOP_K: moe.top_k_field(2),
    },
    weights={
        _ROUTER: WeightSpec((_EXPERTS, _WIDTH)),
        _GATE: WeightSpec((_MLP, _WIDTH), role="gate"),
        _UP: WeightSpec((_MLP, _WIDTH), role="up"),
        _DOWN: WeightSpec((_WIDTH, _MLP)),
    },
    counts={moe.EXPERT: _EXPERTS},
    without=moe.DENSE_MLP,
    implied={"norm_topk_prob": True},
    synonyms={
        "num_experts": _EXPERTS,
        moe.ROUTER: _ROUTER,
        moe.GATE: _GATE,
        moe.UP: _UP,
        moe.DOWN: _DOWN,
    },
    in_memory=moe.FUSED | {moe.ROUTER: FusedTensor((moe.ROUTER,))},
    complete=moe.with_top_k_check(MISTRAL.complete, _EXPERTS),
    traits=LLAMA.traits | moe.TRAITS | Traits({r"^(norm_topk_prob|route_norm)$": (True,)}),
)

"""MixtralForCausalLM: a Mistral with experts."""

from streamconv.architectures import experts
from streamconv.architectures.key_words import Traits
from streamconv.architectures.llama import LLAMA, SLIDING_WINDOW, defaults
from streamconv.architectures.mistral import MISTRAL
from streamconv.architectures.tables import Count, Field, Weight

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
        experts.TOP_K: experts.top_k_field(2),
    },
    weights={
        _ROUTER: Weight((_EXPERTS, _WIDTH)),
        _GATE: Weight((_MLP, _WIDTH), role="gate"),
        _UP: Weight((_MLP, _WIDTH), role="up"),
        _DOWN: Weight((_WIDTH, _MLP)),
    },
    counts={experts.EXPERT: _EXPERTS},
    without=experts.DENSE_MLP,
    implied={"norm_topk_prob": True},
    synonyms={
        "num_experts": _EXPERTS,
        experts.ROUTER: _ROUTER,
        experts.GATE: _GATE,
        experts.UP: _UP,
        experts.DOWN: _DOWN,
    },
    in_memory=experts.FUSED | {experts.ROUTER: (experts.ROUTER,)},
    complete=experts.with_top_k_check(MISTRAL.complete, _EXPERTS),
    traits=LLAMA.traits | experts.TRAITS | Traits({r"^(norm_topk_prob|route_norm)$": (True,)}),
)

"""MistralForCausalLM, a Llama with a window; and MixtralForCausalLM, a Mistral with experts."""

from typing import Any

from streamconv.architectures import experts
from streamconv.architectures.llama import LLAMA, defaults
from streamconv.architectures.tables import Count, Field, Weight

_WINDOW, _EXPERTS = "sliding_window", "num_local_experts"
_WIDTH, _MLP = "hidden_size", "intermediate_size"
_ROUTER = "model.layers.{i}.block_sparse_moe.gate.weight"
_GATE, _DOWN, _UP = (f"model.layers.{{i}}.block_sparse_moe.experts.{{e}}.w{n}.weight" for n in (1, 2, 3))


def _respell(document: dict[str, Any]) -> dict[str, Any]:
    """params.json may have a window for each layer. If they differ, the list is left unread, and so refused."""
    document = LLAMA.respell(document)
    windows = document.get(_WINDOW)
    if not isinstance(windows, list) or not windows:
        return document
    if all(window == windows[0] for window in windows):
        return document | {_WINDOW: windows[0]}
    return document | {_WINDOW: None, "sliding_window_by_layer": str(windows)}


MISTRAL = LLAMA.extend(
    "mistral",
    "MistralForCausalLM",
    fields={
        **defaults(num_key_value_heads=8),
        "max_position_embeddings": Field(Count, usual=32768, transformers=131072),
        _WINDOW: Field(Count | None, usual=None, transformers=4096, computes=True),
    },
    without=["attention_bias", "mlp_bias"],
    respell=_respell,
    traits=LLAMA.traits | {"^use_sliding_window$": (True,)},  # it has no such switch
)

MIXTRAL = MISTRAL.extend(
    "mixtral",
    "MixtralForCausalLM",
    fields={
        **defaults(rms_norm_eps=1e-5, rope_theta=1e6),
        _WINDOW: Field(Count | None, usual=None, computes=True),
        _EXPERTS: Field(Count, transformers=8),
        "num_experts_per_tok": Field(Count, transformers=2, computes=True),
    },
    weights={
        _ROUTER: Weight((_EXPERTS, _WIDTH)),
        _GATE: Weight((_MLP, _WIDTH)),
        _UP: Weight((_MLP, _WIDTH)),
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
    complete=experts.checking_the_choice(MISTRAL.complete, _EXPERTS),
    traits=experts.TRAITS | {r"^(norm_topk_prob|route_norm)$": (True,)},
    inert=experts.INERT,
)

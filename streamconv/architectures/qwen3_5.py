"""Qwen3.5's text models, with experts and dense. They compute as Qwen3-Next does, and fuse their delta nets less."""

from streamconv.architectures import delta_net, moe, qwen3_next
from streamconv.architectures.key_words import Traits
from streamconv.architectures.llama import defaults
from streamconv.architectures.qwen3_next import QWEN3_NEXT

_FUSED = {
    **qwen3_next.GATED_QUERIES,
    **qwen3_next.CONVOLUTION,
    delta_net.name_of("in_proj_qkv"): delta_net.fusion("in_proj", "qkv"),
}
_EXPERTS = qwen3_next.experts(dense=None)

QWEN3_5_MOE = QWEN3_NEXT.extend(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    text_model_of=("qwen3_5_moe",),
    decoder=QWEN3_NEXT.decoder,
    fields={moe.TOP_K: moe.top_k_field(8)},
    weights=_EXPERTS,
    without=["intermediate_size", "norm_topk_prob", qwen3_next.DENSE, *moe.DENSE_MLP],
    implied={"norm_topk_prob": True},
    fused=_FUSED,
    respell=qwen3_next.respell,
    spell=dict,
    traits=QWEN3_NEXT.traits | Traits({r"^(norm_topk_prob|route_norm)$": (True,)}),
)
QWEN3_5 = QWEN3_NEXT.extend(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    text_model_of=("qwen3_5",),
    decoder=QWEN3_NEXT.decoder,
    fields=defaults(num_key_value_heads=4),
    weights=moe.DENSE_MLP,
    without=[
        *(qwen3_next.EXPERTS, qwen3_next.DENSE, qwen3_next.SHARED_MLP, moe.EXPERTS_MLP, moe.TOP_K, "norm_topk_prob"),
        *_EXPERTS,
    ],
    fused=_FUSED,
    in_memory={},
    respell=qwen3_next.respell,
    complete=qwen3_next.complete,
    spell=dict,
    traits=qwen3_next.DENSE_TRAITS,
)

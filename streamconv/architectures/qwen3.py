"""Qwen3ForCausalLM: a Llama with norms on q and k."""

from streamconv.architectures import qwen_base
from streamconv.architectures.base import WeightSpec
from streamconv.architectures.key_words import Traits
from streamconv.architectures.llama import LLAMA, defaults

QK_NORMS = {
    "model.layers.{i}.self_attn.q_norm.weight": WeightSpec(("head_dim",), role="query_norm"),
    "model.layers.{i}.self_attn.k_norm.weight": WeightSpec(("head_dim",), role="key_norm"),
}

QWEN3 = LLAMA.extend(
    "qwen3",
    "Qwen3ForCausalLM",
    decoder=LLAMA.decoder,
    fields=qwen_base.FIELDS | defaults(head_dim=128),
    weights=QK_NORMS,
    without=["mlp_bias"],
    respell=qwen_base.respell,
    complete=qwen_base.complete,
    spell=qwen_base.spell,
    after_set=qwen_base.after_set,
    traits=LLAMA.traits | Traits({r"^(use_)?qk_?(layer_?)?norm$": (True,)}),
)

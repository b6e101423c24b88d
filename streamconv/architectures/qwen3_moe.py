"""Qwen3MoeForCausalLM: a Qwen3 with experts in some or all of its layers."""

from typing import Any

from streamconv.architectures import moe, qwen_base
from streamconv.architectures.base import Count, Field, Index
from streamconv.architectures.key_words import Traits
from streamconv.architectures.llama import LLAMA, defaults
from streamconv.architectures.qwen3 import QWEN3
from streamconv.core.config import Config
from streamconv.core.layer_types import TYPES, WINDOW
from streamconv.core.notes import Conflict
from streamconv.support import limits

_LAYERS = "num_hidden_layers"
_EXPERTS, _DENSE, _STEP = "num_experts", "mlp_only_layers", "decoder_sparse_step"


def with_dense_layers_listed(document: dict[str, Any]) -> dict[str, Any]:
    """Replace `decoder_sparse_step` by a list of the dense layers. Without a layer count, the tensors decide."""
    step, layers, listed = document.get(_STEP, 1), document.get(_LAYERS), document.get(_DENSE) or []
    if not isinstance(listed, list) or not (_DENSE in document or _STEP in document):
        return document
    rest = {key: value for key, value in document.items() if key not in (_STEP, _DENSE)}
    if not (isinstance(step, int) and step > 0 and isinstance(layers, int) and layers <= limits.LAYERS):
        return document if step == 1 else rest
    return rest | {_DENSE: [layer for layer in range(layers) if layer in listed or (layer + 1) % step]}


def _complete(config: Config) -> tuple[Config, list[Conflict]]:
    return LLAMA.complete(moe.with_unused_widths(config))


def _spell(values: dict[str, Any]) -> dict[str, Any]:
    return values | {qwen_base.SWITCH: values[WINDOW] is not None, _STEP: 1}


QWEN3_MOE = QWEN3.extend(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    decoder=LLAMA.decoder,
    fields={
        **defaults(num_key_value_heads=4),
        "head_dim": LLAMA.fields["head_dim"],
        _EXPERTS: Field(Count, transformers=128),
        moe.EXPERTS_MLP: Field(Count),
        _DENSE: Field(list[Index], transformers=[]),
        moe.TOP_K: moe.top_k_field(8),
        "norm_topk_prob": Field(bool, transformers=False, computes=True, alternatives=(True, False)),
    },
    weights=moe.sparse_layers(_EXPERTS, _DENSE),
    counts={moe.EXPERT: _EXPERTS},
    without=[qwen_base.FIRST, TYPES],  # its window is in every layer or in none
    synonyms={"num_local_experts": _EXPERTS},
    in_memory=moe.FUSED,
    respell=lambda document: with_dense_layers_listed(qwen_base.respell(document)),
    complete=moe.with_top_k_check(_complete, _EXPERTS),
    spell=_spell,
    traits=QWEN3.traits | moe.TRAITS | Traits(inert=(qwen_base.FIRST,)),
)

"""Qwen3MoeForCausalLM: a Qwen3 with experts in some or all of its layers."""

from typing import Any

from streamconv.architectures import moe, qwen_base
from streamconv.architectures.base import Count, Field, Index, WeightSpec
from streamconv.architectures.key_words import Traits
from streamconv.architectures.llama import LLAMA, defaults
from streamconv.architectures.qwen3 import QWEN3
from streamconv.core.config import Basis, Config, Value
from streamconv.core.notes import Conflict
from streamconv.support import limits

_LAYERS, _WIDTH, _EXPERTS_MLP = "num_hidden_layers", "hidden_size", "moe_intermediate_size"
_EXPERTS, _DENSE, _STEP = "num_experts", "mlp_only_layers", "decoder_sparse_step"


def _respell(document: dict[str, Any]) -> dict[str, Any]:
    """Replace `decoder_sparse_step` by a list of the dense layers. Without a layer count, the tensors decide."""
    document = qwen_base.respell(document)
    step, layers, listed = document.get(_STEP, 1), document.get(_LAYERS), document.get(_DENSE) or []
    if not isinstance(listed, list) or not (_DENSE in document or _STEP in document):
        return document
    rest = {key: value for key, value in document.items() if key not in (_STEP, _DENSE)}
    if not (isinstance(step, int) and step > 0 and isinstance(layers, int) and layers <= limits.LAYERS):
        return document if step == 1 else rest
    return rest | {_DENSE: [layer for layer in range(layers) if layer in listed or (layer + 1) % step]}


def _complete(config: Config) -> tuple[Config, list[Conflict]]:
    unused = Value(config.get(_EXPERTS_MLP), "no layer is dense", Basis.ASSUMED)
    return LLAMA.complete(config.with_defaults({"intermediate_size": unused}))


def _spell(values: dict[str, Any]) -> dict[str, Any]:
    return values | {qwen_base.SWITCH: values[qwen_base.WINDOW] is not None, _STEP: 1}


QWEN3_MOE = QWEN3.extend(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    decoder=LLAMA.decoder,
    fields={
        **defaults(num_key_value_heads=4),
        "head_dim": LLAMA.fields["head_dim"],
        _EXPERTS: Field(Count, transformers=128),
        _EXPERTS_MLP: Field(Count),
        _DENSE: Field(list[Index], transformers=[]),
        moe.TOP_K: moe.top_k_field(8),
        "norm_topk_prob": Field(bool, transformers=False, computes=True, alternatives=(True, False)),
    },
    weights={
        **{name: weight._replace(only_in=_DENSE) for name, weight in moe.DENSE_MLP.items()},
        moe.ROUTER: WeightSpec((_EXPERTS, _WIDTH), not_in=_DENSE),
        moe.GATE: WeightSpec((_EXPERTS_MLP, _WIDTH), not_in=_DENSE, role="gate"),
        moe.UP: WeightSpec((_EXPERTS_MLP, _WIDTH), not_in=_DENSE, role="up"),
        moe.DOWN: WeightSpec((_WIDTH, _EXPERTS_MLP), not_in=_DENSE),
    },
    counts={moe.EXPERT: _EXPERTS},
    without=[qwen_base.FIRST, qwen_base.TYPES],  # its window is in every layer or in none
    synonyms={"num_local_experts": _EXPERTS},
    in_memory=moe.FUSED,
    respell=_respell,
    complete=moe.with_top_k_check(_complete, _EXPERTS),
    spell=_spell,
    traits=QWEN3.traits | moe.TRAITS | Traits(inert=(qwen_base.FIRST,)),
)

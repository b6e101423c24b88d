"""Qwen2, a Llama with biases on q, k and v; Qwen3, one with norms on q and k; and Qwen3-MoE, a Qwen3 with experts."""

from collections.abc import Collection
from typing import Any, Literal

from streamconv.architectures import experts
from streamconv.architectures.llama import LLAMA, defaults
from streamconv.architectures.tables import Count, Field, Index, Weight
from streamconv.core.config import Basis, Config, Value
from streamconv.core.notes import Conflict
from streamconv.support import limits

_WINDOW, _SWITCH, _FIRST, _TYPES = "sliding_window", "use_sliding_window", "max_window_layers", "layer_types"
_SLIDING, _FULL = "sliding_attention", "full_attention"
_LAYERS, _WIDTH, _EXPERTS_MLP = "num_hidden_layers", "hidden_size", "moe_intermediate_size"
_EXPERTS, _DENSE, _STEP = "num_experts", "mlp_only_layers", "decoder_sparse_step"
_FIELDS = {
    **defaults(num_key_value_heads=32),
    "max_position_embeddings": Field(Count, usual=32768),
    # Here a window is on whenever it is set, as Mistral's is. Only config.json has a switch.
    _WINDOW: Field(Count | None, usual=None, computes=True),
    _FIRST: Field(Index, usual=0, computes=True),  # the first layer that has the window
    _TYPES: Field(list[Literal["sliding_attention", "full_attention"]] | None, usual=None, computes=True),
}


def _respell(document: dict[str, Any]) -> dict[str, Any]:
    """A config.json without its switch. Published ones have a window that is turned off."""
    document = dict(LLAMA.respell(document))
    if "model_type" not in document and _SWITCH not in document:
        return document
    if document.pop(_SWITCH, False):
        return {_WINDOW: 4096, _FIRST: 28} | document
    if isinstance(types := document.get(_TYPES), list) and all(kind == _FULL for kind in types):
        del document[_TYPES]  # it says nothing more, and would overrule --set sliding_window
    return document | {_WINDOW: None, _FIRST: 0}


def _after_set(document: dict[str, Any], changed: Collection[str]) -> dict[str, Any]:
    """A window that is set is meant to be on. And a saved list of the layers' types would overrule any change."""
    after = dict(document)
    if _WINDOW in changed and _SWITCH not in changed:
        after[_SWITCH] = document[_WINDOW] is not None
        if _FIRST not in changed and not document.get(_SWITCH):
            after[_FIRST] = 0
    is_outdated = _SWITCH in changed or _FIRST in changed or after.get(_SWITCH) != document.get(_SWITCH)
    if is_outdated and _TYPES not in changed:
        after.pop(_TYPES, None)
    elif _LAYERS in changed and isinstance(after.get(_TYPES), list) and isinstance(after[_LAYERS], int):
        after[_TYPES] = after[_TYPES][: after[_LAYERS]]
    return after


def _complete(config: Config) -> tuple[Config, list[Conflict]]:
    """Say which layers slide only if some do and some do not, so that a layout with one window can take the rest."""
    config, problems = LLAMA.complete(config)
    if config.basis(_FIRST) is Basis.SET and config.basis(_TYPES) is not Basis.SET:
        config = config.with_values({_TYPES: Value(None, f"--set {_FIRST}", Basis.DERIVED)})
    types = _layer_types(config.values)
    if len(types) != config[_LAYERS]:
        problems.append(config.conflict(f"{_TYPES} has {len(types)} entries, for {config.describe(_LAYERS)}", _LAYERS))
    if _SLIDING in types and config[_WINDOW] is None:
        problems.append(Conflict("config", f"{_TYPES} has {_SLIDING}, but {_SWITCH} is not true"))
    if len(set(types)) > 1:
        return config, problems
    plain = {_FIRST: 0, _TYPES: None, _WINDOW: config[_WINDOW] if _SLIDING in types else None}
    changed = {key: value for key, value in plain.items() if config[key] != value}
    origin = "every layer is alike"
    return config.with_values({key: Value(value, origin, Basis.DERIVED) for key, value in changed.items()}), problems


def _layer_types(values: dict[str, Any]) -> list[str]:
    if values[_TYPES] is not None:
        return list(values[_TYPES])
    first = values[_LAYERS] if values[_WINDOW] is None else values[_FIRST]
    return [_FULL if layer < first else _SLIDING for layer in range(values[_LAYERS])]


def _spell(values: dict[str, Any]) -> dict[str, Any]:
    types = _layer_types(values)
    first = types.index(_SLIDING) if _SLIDING in types else len(types)
    return values | {_SWITCH: _SLIDING in types, _FIRST: first, _TYPES: types}


def _respell_moe(document: dict[str, Any]) -> dict[str, Any]:
    """With one list of the dense layers. Without the number of layers there can be none, and the tensors decide."""
    document = _respell(document)
    step, layers, listed = document.get(_STEP, 1), document.get(_LAYERS), document.get(_DENSE) or []
    if not isinstance(listed, list) or not (_DENSE in document or _STEP in document):
        return document
    rest = {key: value for key, value in document.items() if key not in (_STEP, _DENSE)}
    if not (isinstance(step, int) and step > 0 and isinstance(layers, int) and layers <= limits.LAYERS):
        return document if step == 1 else rest
    return rest | {_DENSE: [layer for layer in range(layers) if layer in listed or (layer + 1) % step]}


def _complete_moe(config: Config) -> tuple[Config, list[Conflict]]:
    unused = Value(config.get(_EXPERTS_MLP), "no layer is dense", Basis.ASSUMED)
    return LLAMA.complete(config.with_defaults({"intermediate_size": unused}))


def _spell_moe(values: dict[str, Any]) -> dict[str, Any]:
    return values | {_SWITCH: values[_WINDOW] is not None, _STEP: 1}


QWEN2 = LLAMA.extend(
    "qwen2",
    "Qwen2ForCausalLM",
    fields=_FIELDS,
    weights={
        name: weight._replace(when=None)
        for name, weight in LLAMA.weights.items()
        if name.endswith(("q_proj.bias", "k_proj.bias", "v_proj.bias"))
    },
    without=["attention_bias", "mlp_bias"],
    respell=_respell,
    complete=_complete,
    spell=_spell,
    after_set=_after_set,
)

QWEN3 = LLAMA.extend(
    "qwen3",
    "Qwen3ForCausalLM",
    fields=_FIELDS | defaults(head_dim=128),
    weights={f"model.layers.{{i}}.self_attn.{name}_norm.weight": Weight(("head_dim",)) for name in "qk"},
    without=["mlp_bias"],
    respell=_respell,
    complete=_complete,
    spell=_spell,
    after_set=_after_set,
    traits=LLAMA.traits | {r"^(use_)?qk_?(layer_?)?norm$": (True,)},
)

QWEN3_MOE = QWEN3.extend(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    fields={
        **defaults(num_key_value_heads=4),
        "head_dim": LLAMA.fields["head_dim"],
        _EXPERTS: Field(Count, transformers=128),
        _EXPERTS_MLP: Field(Count),
        _DENSE: Field(list[Index], transformers=[]),
        "num_experts_per_tok": Field(Count, transformers=8, computes=True),
        "norm_topk_prob": Field(bool, transformers=False, computes=True),
    },
    weights={
        **{name: weight._replace(only_in=_DENSE) for name, weight in experts.DENSE_MLP.items()},
        experts.ROUTER: Weight((_EXPERTS, _WIDTH), not_in=_DENSE),
        experts.GATE: Weight((_EXPERTS_MLP, _WIDTH), not_in=_DENSE),
        experts.UP: Weight((_EXPERTS_MLP, _WIDTH), not_in=_DENSE),
        experts.DOWN: Weight((_WIDTH, _EXPERTS_MLP), not_in=_DENSE),
    },
    counts={experts.EXPERT: _EXPERTS},
    without=[_FIRST, _TYPES],  # its window is in every layer or in none
    synonyms={"num_local_experts": _EXPERTS},
    in_memory=experts.FUSED,
    respell=_respell_moe,
    complete=experts.checking_the_choice(_complete_moe, _EXPERTS),
    spell=_spell_moe,
    traits=QWEN3.traits | experts.TRAITS,
    inert=(*experts.INERT, _FIRST),
)

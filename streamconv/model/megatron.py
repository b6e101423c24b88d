"""The arguments with which Megatron computes a model. Reading them back shows whether it can.

They are named as in the `args` that Megatron-LM records. The few that it has no flag for are Megatron-Bridge's.
"""

from math import log
from typing import Any

from streamconv.architectures.base import PARTIAL_ROTARY, Architecture
from streamconv.architectures.moe import EXPERT, EXPERTS_MLP, TOP_K
from streamconv.architectures.sigmoid_moe import CHOSEN_GROUPS, DENSE, GROUPS, SCALE, SHARED_EXPERTS
from streamconv.core.compact import without
from streamconv.core.config import TIED, Config
from streamconv.core.layer_types import FULL, LINEAR, SLIDING, TYPES, WINDOW, pattern
from streamconv.core.notes import Note
from streamconv.core.rope_spec import YARN_DEFAULTS, Rope, llama3_scaling, yarn_gain, yarn_mscale
from streamconv.errors import LayoutError
from streamconv.formats.distributed.megatron.arguments import NORMS_MINUS_ONE, UNTIED, as_config
from streamconv.formats.distributed.megatron.translation import attention, gemma, mlp
from streamconv.formats.distributed.megatron.translation.layers import MTP
from streamconv.formats.distributed.megatron.translation.positions import (
    FACTORS_USED_SINCE,
    KIND,
    LINEAR_FACTOR,
    LLAMA3_BANDS,
    SCALING,
)
from streamconv.options import Options
from streamconv.support.text import set_flags

Arguments = dict[str, Any]

ALL_BIASES = "add_bias_linear"
_LAYERS, _HEADS, _KV_HEADS = "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
_BANDS = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_NUMBERS = (*_BANDS, *YARN_DEFAULTS, "factor", "attention_factor", "mscale", "mscale_all_dim")
# The classes in which a bias on attention's output can be had, with one on every other linear layer. Megatron's shared
# experts and delta nets have no biases, and nor has a layer that Gemma normalises.
_MAY_HAVE_ALL_BIASES = ("llama", "qwen3", "qwen3_moe")
# Megatron cannot divide an expert that has biases. Its fused operations refuse them too, or clamp before adding them.
_BIASED_EXPERTS = {"expert_tensor_parallel_size": 1} | dict.fromkeys(
    ("bias_dropout_fusion", "bias_swiglu_fusion", "bias_gelu_fusion"), False
)


def arguments_for(architecture: Architecture, config: Config) -> tuple[Arguments, list[Note]]:
    """Return the arguments, and a note on each small difference. Refuse a model that they would not compute."""
    values = architecture.implied | architecture.hf_config(config)
    if any(not isinstance(_rope_of(values).scaling.get(entry, 0), int | float) for entry in _NUMBERS):
        raise cannot_compute(config, [f"{config.describe(SCALING)} has an entry that should be a number"])
    args = _of_any_model(architecture, values)
    if architecture.name == "gemma3_text":
        args |= _heads(values) | _gemma(values)
    elif "kv_lora_rank" in values:
        args |= _latent_attention(values) | _activation(values)
    else:
        args |= _heads(values) | _rope(values) | _layer_types(values) | _activation(values)
    if EXPERT in architecture.counts:
        args |= _experts(values, values[architecture.counts[EXPERT]]) | (_BIASED_EXPERTS if args[ALL_BIASES] else {})
    args = {name: value for name, value in args.items() if value is not None}
    return args, _read_back(architecture, config, args)


def _read_back(architecture: Architecture, config: Config, args: Arguments) -> list[Note]:
    """Refuse the arguments unless they are read as this model.

    Multi-token prediction layers do not change its logits, and nor do biases that it lacks, which are written as zeros.
    """
    recorded = without(args, [MTP]) | {"checkpoint_version": FACTORS_USED_SINCE}
    read = as_config(recorded, "Megatron", Options(), model_type=architecture.name)
    if refused := [f"{name} would be {why}" for name, why in read.unread.items() if name != ALL_BIASES]:
        raise cannot_compute(config, refused)
    ours = {key: config.get(key) for key in architecture.fields}
    stated = architecture.normalised(without(read.values, read.assumed))
    ours, theirs = architecture.spell(ours), architecture.spell(ours | stated)
    computing = (key for key, field in architecture.fields.items() if field.computes)
    if changes := {key: theirs[key] for key in computing if _effect(theirs, key) != _effect(ours, key)}:
        details = [f"{config.describe(key)}, but Megatron would use {value}" for key, value in changes.items()]
        way_out = f"To convert anyway, and get a model with different outputs, add {set_flags(changes)}"
        raise cannot_compute(config, details, way_out)
    return list(read.notes)


def cannot_compute(config: Config, reasons: list[str], way_out: str = "") -> LayoutError:
    """Return the error that refuses a model for Megatron."""
    advice = f"Choose another layout with --to. {way_out}".strip()
    return LayoutError(config.where, "Megatron does not support this model's settings:", advice, reasons)


def _effect(values: dict[str, Any], key: str) -> Any:
    """A key's value. Two tables that scale RoPE alike have the same, whatever they leave to its default."""
    if key != SCALING:
        return values[key]
    rope = _rope_of(values)
    kind, table = _kind(rope), rope.scaling
    if kind == "yarn":
        on_scores = yarn_mscale(rope.factor, table.get("mscale_all_dim", 0)) if "kv_lora_rank" in values else 1
        ramp = [table[entry] for entry in YARN_DEFAULTS]
        return kind, rope.factor, rope.trained_length, ramp, round(yarn_gain(rope), 9), on_scores
    return (kind, rope.factor, *(table[entry] for entry in _BANDS if kind == "llama3")) if kind else ()


def _rope_of(values: dict[str, Any]) -> Rope:
    given = {key: value for key, value in (values[SCALING] or {}).items() if value is not None}
    return Rope(values["rope_theta"], 0, YARN_DEFAULTS | given, values["max_position_embeddings"])


def _kind(rope: Rope) -> str | None:
    """The type of its scaling, or None if that changes nothing."""
    kind = rope.scaling.get("rope_type", "default")
    has_only_a_factor = kind in ("linear", "llama3") or (kind == "yarn" and yarn_gain(rope) == 1)
    return None if kind == "default" or (has_only_a_factor and rope.factor == 1) else str(kind)


def _of_any_model(architecture: Architecture, values: dict[str, Any]) -> Arguments:
    weights = architecture.weights
    has_qk_norms = any(name.endswith(("k_norm.weight", "kv_a_layernorm.weight")) for name in weights)
    has_biases = values.get("attention_bias", architecture.name == "qwen2")
    everywhere = values.get("mlp_bias") or (has_biases and architecture.name in _MAY_HAVE_ALL_BIASES)
    return {
        "num_layers": values[_LAYERS],
        "hidden_size": values["hidden_size"],
        "ffn_hidden_size": values.get("intermediate_size") or values[EXPERTS_MLP],
        "num_attention_heads": values[_HEADS],
        "max_position_embeddings": values["max_position_embeddings"],
        "vocab_size": values["vocab_size"],
        UNTIED: not values[TIED],
        "normalization": "RMSNorm",
        "layernorm_epsilon": values["rms_norm_eps"],
        NORMS_MINUS_ONE: any(weight.minus_one for weight in weights.values()),
        "qk_layernorm": values.get("use_qk_norm", has_qk_norms),
        ALL_BIASES: bool(everywhere) or architecture.name == "gpt_oss",
        "add_qkv_bias": has_biases,
        "attention_dropout": values["attention_dropout"] or 0.0,
        "hidden_dropout": 0.0,
        MTP: values.get(architecture.mtp_count or "") or None,
        KIND: "rope",
        "rotary_base": values["rope_theta"],
    }


def _heads(values: dict[str, Any]) -> Arguments:
    return {"kv_channels": values["head_dim"], "group_query_attention": True, "num_query_groups": values[_KV_HEADS]}


def _activation(values: dict[str, Any]) -> Arguments:
    if "swiglu_limit" not in values:
        return {"swiglu": True}
    clamped = {"quick_geglu": True, "glu_linear_offset": 1.0, "activation_func_clamp_value": values["swiglu_limit"]}
    return clamped | {"softmax_type": "learnable"}


def _rope(values: dict[str, Any]) -> Arguments:
    """Megatron has nothing for any other scaling, which reading back then finds."""
    rope, args = _rope_of(values), {"rotary_percent": values.get(PARTIAL_ROTARY)}
    table = rope.scaling
    match _kind(rope):
        case "linear":
            args[LINEAR_FACTOR] = rope.factor
        case "llama3":
            args |= {"use_rope_scaling": True, "rope_scaling_factor": rope.factor}
            if any(table[key] != llama3_scaling(1)[key] for key in _BANDS):
                args[LLAMA3_BANDS] = [table[key] for key in _BANDS]
        case "yarn" if values.get(PARTIAL_ROTARY, 1) == 1:  # Megatron's YaRN always rotates the whole head
            args |= {KIND: "yarn", "yarn_correction_range_round_to_int": bool(table["truncate"])}
            args |= _yarn(rope, "yarn_")
    return args


def _yarn(rope: Rope, prefix: str) -> Arguments:
    """Megatron scales queries and keys by the ratio of its two mscales' effects, so any gain is some `mscale`."""
    all_dim = rope.scaling.get("mscale_all_dim", 0.0)
    gain = yarn_gain(rope) * yarn_mscale(rope.factor, all_dim)
    return {
        "rotary_scaling_factor": rope.factor,
        f"{prefix}original_max_position_embeddings": rope.trained_length,
        f"{prefix}beta_fast": rope.scaling["beta_fast"],
        f"{prefix}beta_slow": rope.scaling["beta_slow"],
        "mscale": round((gain - 1) / (0.1 * log(rope.factor)), 12) if rope.factor > 1 else 1.0,
        "mscale_all_dim": all_dim,
    }


def _latent_attention(values: dict[str, Any]) -> Arguments:
    rope = _rope_of(values)
    args = {
        "multi_latent_attention": True,
        "kv_channels": values["v_head_dim"],
        "q_lora_rank": values["q_lora_rank"],
        "kv_lora_rank": values["kv_lora_rank"],
        "qk_head_dim": values["qk_nope_head_dim"],
        "qk_pos_emb_head_dim": values["qk_rope_head_dim"],
        "v_head_dim": values["v_head_dim"],
    }
    if _kind(rope) != "yarn":  # Megatron refuses to fuse a plain RoPE here, and scales scores by the factor anyway
        return args | {"rope_type": "rope", "rotary_scaling_factor": 1.0, "apply_rope_fusion": False}
    return args | {"rope_type": "yarn"} | _yarn(rope, "")


def _layer_types(values: dict[str, Any]) -> Arguments:
    """Delta nets or a window. Megatron's window does not count the current token."""
    types = values.get(TYPES) or [SLIDING if values.get(WINDOW) else FULL] * values[_LAYERS]
    if "linear_num_key_heads" in values:
        args = {"experimental_attention_variant": "gated_delta_net", "attention_output_gate": True}
        sizes = {key: values[key] for key in attention.DELTA_NET_SIZES}
        return args | {"linear_attention_freq": _frequency(types, LINEAR)} | sizes
    if SLIDING not in types:
        return {}
    skipped = _frequency(types, SLIDING) if FULL in types else None
    return {"window_size": [values[WINDOW] - 1, 0], "window_attn_skip_freq": skipped}


def _frequency(types: list[str], kind: str) -> int | list[int]:
    """The period of the layers with full attention, or else a flag for each layer that is of the other kind."""
    period = [*types, FULL].index(FULL) + 1
    return period if types == pattern(len(types), period, kind) else [int(each == kind) for each in types]


def _gemma(values: dict[str, Any]) -> Arguments:
    """The settings of Megatron-Bridge's provider, in which several names have a meaning of their own."""
    rope, period = _rope_of(values), _frequency(values[TYPES], SLIDING)
    return {
        "gated_linear_unit": True,
        "activation_func": "fast_gelu",
        "softmax_scale": values["query_pre_attn_scalar"] ** -0.5,
        "window_size": values[WINDOW],
        gemma.PATTERN: [period - 1, 1] if isinstance(period, int) else values[TYPES],
        "rotary_base": [values["rope_local_base_freq"], values["rope_theta"]],
        "rope_scaling_factor": rope.factor if _kind(rope) == "linear" else 1.0,
    }


def _experts(values: dict[str, Any], count: int) -> Arguments:
    width = values.get(EXPERTS_MLP) or values["intermediate_size"]
    dense = values.get("mlp_only_layers") or range(values.get(DENSE, 0))
    sparse = [int(layer not in dense) for layer in range(values[_LAYERS])]
    args = {"num_experts": count, "moe_ffn_hidden_size": width, "moe_router_topk": values[TOP_K]}
    args["moe_layer_freq"] = None if all(sparse) else sparse
    if SCALE not in values:
        shared = values.get("shared_expert_intermediate_size")
        gated = {mlp.SHARED_WIDTH: shared, "moe_shared_expert_gate": True} if shared else {}
        return args | {"moe_router_pre_softmax": not values["norm_topk_prob"]} | gated
    if values[GROUPS] > 1:
        args |= {"moe_router_num_groups": values[GROUPS], "moe_router_group_topk": values[CHOSEN_GROUPS]}
    return args | {
        mlp.SCORE_FUNCTION: "sigmoid",
        "moe_router_dtype": "fp32",
        "moe_router_topk_scaling_factor": values[SCALE],
        "moe_router_enable_expert_bias": True,
        "moe_router_bias_update_rate": 0.0,  # as in transformers, where training leaves that bias alone
        mlp.SHARED_WIDTH: values[SHARED_EXPERTS] * width or None,
    }

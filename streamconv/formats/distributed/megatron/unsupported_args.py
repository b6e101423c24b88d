"""Megatron's arguments that no Hugging Face class of the Llama family can express."""

from collections.abc import Mapping
from typing import Any

_OFF = (None, False)
_BALANCING_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss", "none")

# Each argument, and its harmless values. One that a release lacks is harmless too.
_OF_ANY_MODEL: dict[str, tuple[Any, ...]] = {
    "normalization": ("RMSNorm",),
    "apply_residual_connection_post_layernorm": _OFF,
    "swiglu": (True,),
    "squared_relu": _OFF,
    "quick_geglu": _OFF,
    "activation_func_clamp_value": _OFF,
    "activation_func_tanh_clamp_scale": _OFF,
    "activation_func_tanh_clamp_scale_linear": _OFF,
    "glu_linear_offset": _OFF,
    "position_embedding_type": ("rope",),
    "rotary_percent": (1,),
    "no_rope_freq": _OFF,
    "mrope_section": _OFF,
    "qk_l2_norm": _OFF,
    "softmax_type": (None, "vanilla"),
    "softmax_scale": (None,),
    "attn_logit_softcapping": _OFF,
    "attention_output_gate": _OFF,
    "multi_latent_attention": _OFF,
    "experimental_attention_variant": _OFF,
    "linear_attention_freq": _OFF,
    "is_hybrid_model": _OFF,
    "hybrid_override_pattern": _OFF,
    "hybrid_layer_pattern": _OFF,
    "hybrid_attention_ratio": _OFF,
    "hybrid_mlp_ratio": _OFF,
    "heterogeneous_layers_config_path": _OFF,
    "heterogeneous_layers_config_encoded_json": _OFF,
    "heterogeneous_block_specs": _OFF,
    "enable_mhc_connections": _OFF,
    "wide_residual_num_streams": _OFF,
    "wide_residual": _OFF,
    "use_mup": _OFF,
    "mtp_num_layers": _OFF,
    "retro_add_retriever": _OFF,
    # With these the model is built by other code, or from another file, than the arguments describe.
    "spec": (None, [], ["local"]),
    "custom_model_provider_path": _OFF,
    "yaml_cfg": _OFF,
    "ckpt_format": (None, "torch", "torch_dist"),
}
# A dense model records these too, and ignores them.
_OF_EXPERTS: dict[str, tuple[Any, ...]] = {
    "moe_router_score_function": ("softmax",),
    "moe_router_enable_expert_bias": _OFF,
    "moe_router_topk_scaling_factor": (None, 1),
    "moe_router_num_groups": (None, 1),
    "moe_router_group_topk": (None, 1),
    "moe_router_topk_limited_devices": _OFF,
    "moe_router_force_load_balancing": _OFF,
    "moe_router_force_biased": (None,),
    "moe_shared_expert_intermediate_size": _OFF,
    "moe_apply_probs_on_input": _OFF,
    "moe_latent_size": _OFF,
    "moe_num_hash_layers": _OFF,
    "moe_shortcut_connection": _OFF,
    "moe_mlp_glu_interleave_size": _OFF,
    # Tokens beyond an expert's capacity are dropped, in evaluation too.
    "moe_expert_capacity_factor": (None,),
    "moe_expert_rank_capacity_factor": (None,),
}
LINEAR_FACTOR = "rotary_seq_len_interpolation_factor"
CHECKED_ARGS = {*_OF_ANY_MODEL, *_OF_EXPERTS, "window_attn_skip_freq", LINEAR_FACTOR}


def unsupported_args(args: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that cannot be expressed, each with its value or with the reason why."""
    harmless = _OF_ANY_MODEL | _OF_EXPERTS if args.get("num_experts") else _OF_ANY_MODEL
    found = {key: args[key] for key, values in harmless.items() if key in args and args[key] not in values}
    if has_window(args):
        found |= _of_a_window(args)
    if args.get("num_experts"):
        found |= _of_a_router(args)
    if has_linear_scaling(args) and args.get("use_rope_scaling"):
        found[LINEAR_FACTOR] = f"{args[LINEAR_FACTOR]}, but transformers cannot apply it on top of Llama 3's scaling"
    is_llama = not (has_window(args) or args.get("num_experts") or args.get("qk_layernorm"))
    if args.get("add_bias_linear") and not is_llama:
        found["add_bias_linear"] = "True, but only a plain Llama has biases in its MLP"
    return found


def has_window(args: Mapping[str, Any]) -> bool:
    """Tell whether the arguments turn on sliding-window attention."""
    return args.get("window_size") not in (None, [-1, 0])


def has_linear_scaling(args: Mapping[str, Any]) -> bool:
    """Tell whether the arguments divide RoPE's positions by a factor."""
    return args.get(LINEAR_FACTOR) not in (None, 1)


def _of_a_window(args: Mapping[str, Any]) -> dict[str, Any]:
    match args["window_size"]:
        case [int(behind), 0] if behind >= 0:
            pass
        case other:
            return {"window_size": f"{other}, which is not a number of tokens behind and none ahead"}
    if args.get("window_attn_skip_freq") is not None:
        return {"window_attn_skip_freq": args["window_attn_skip_freq"]}
    return {}


def _of_a_router(args: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    balancing = args.get("moe_router_load_balancing_type") or "none"
    kinds = balancing if isinstance(balancing, list) else [balancing]
    if any(kind not in _BALANCING_LOSSES for kind in kinds):
        found["moe_router_load_balancing_type"] = balancing
    if args.get("qk_layernorm"):
        return found

    # Without q and k norms it must be a Mixtral.
    if args.get("moe_router_pre_softmax"):
        found["moe_router_pre_softmax"] = "True, but Mixtral always rescales the chosen experts' weights"
    if args.get("add_qkv_bias"):
        found["add_qkv_bias"] = "True, but Mixtral has no biases"
    frequency = args.get("moe_layer_freq") or 1
    if frequency != 1 and not (isinstance(frequency, list) and all(frequency)):
        found["moe_layer_freq"] = f"{frequency}, but Mixtral has experts in every layer"
    return found

"""The arguments that no part of an architecture has read: some are refused by name, and others are unknown."""

import re
from typing import Any

from streamconv.formats.distributed.megatron.translation.base import Translation

_OFF = (None, False)

# Each argument, and the values with which it changes nothing. One that a release lacks changes nothing either.
_OF_ANY_MODEL: dict[str, tuple[Any, ...]] = {
    "normalization": ("RMSNorm",),
    "apply_residual_connection_post_layernorm": _OFF,
    "swiglu": _OFF,
    "squared_relu": _OFF,
    "quick_geglu": _OFF,
    "activation_func_clamp_value": _OFF,
    "activation_func_tanh_clamp_scale": _OFF,
    "activation_func_tanh_clamp_scale_linear": _OFF,
    "glu_linear_offset": _OFF,
    "add_bias_linear": _OFF,
    "add_qkv_bias": _OFF,
    "qk_layernorm": _OFF,
    "window_size": (None, [-1, 0]),
    "rotary_seq_len_interpolation_factor": (None, 1),
    "yarn_rotary_scaling_factor": (None, 1),  # which scales queries and keys under any RoPE
    "rotary_percent": (1,),
    "no_rope_freq": _OFF,
    "mrope_section": _OFF,
    "qk_l2_norm": _OFF,
    "softmax_type": (None, "vanilla"),
    "attn_logit_softcapping": _OFF,
    "attention_output_gate": _OFF,
    "multi_latent_attention": _OFF,
    "is_hybrid_model": _OFF,
    "hybrid_attention_ratio": _OFF,
    "hybrid_mlp_ratio": _OFF,
    "heterogeneous_layers_config_path": _OFF,
    "heterogeneous_layers_config_encoded_json": _OFF,
    "heterogeneous_block_specs": _OFF,
    "enable_mhc_connections": _OFF,
    "wide_residual_num_streams": _OFF,
    "wide_residual": _OFF,
    "use_mup": _OFF,
    "retro_add_retriever": _OFF,
    # With these the model is built by other code, or from another file, than the arguments describe.
    "spec": (None, [], ["local"]),
    "custom_model_provider_path": _OFF,
    "yaml_cfg": _OFF,
    "ckpt_format": (None, "torch", "torch_dist"),
}
# A dense model records these too, and ignores them.
_OF_EXPERTS: dict[str, tuple[Any, ...]] = {
    "moe_router_enable_expert_bias": _OFF,
    "moe_router_topk_scaling_factor": (None, 1),
    "moe_router_num_groups": (None, 1),
    "moe_router_group_topk": (None, 1),
    "moe_router_topk_limited_devices": _OFF,
    "moe_router_force_load_balancing": _OFF,
    "moe_router_force_biased": (None,),
    "moe_shared_expert_intermediate_size": _OFF,
    "moe_shared_expert_glu_interleave_size": _OFF,
    "moe_apply_probs_on_input": _OFF,
    "moe_latent_size": _OFF,
    "moe_num_hash_layers": _OFF,
    "moe_shortcut_connection": _OFF,
    "moe_mlp_glu_interleave_size": _OFF,
    # Tokens beyond an expert's capacity are dropped, in evaluation too.
    "moe_expert_capacity_factor": (None,),
    "moe_expert_rank_capacity_factor": (None,),
}
# Their words suggest arithmetic. They choose only how it is done, or belong to a variant that is refused by its switch.
_HARMLESS = re.compile(
    r"(csa|dino|dsa|gdn|gdp|linear|logits_load|mhc|mtp|mup|retriever|retro|wide_residual|yarn)_.*"
    r"|moe_(shortcut|shared_expert|routing_trace|input_jitter)_.*"
    r"|qk_clip.*|qk_.*_dim|mscale.*|rope_type|(rope|rotary)_scaling_factor|original_max_position_embeddings"
    r"|attention_latent_norm_epsilon|add_position_embedding|use_rotary_position_embeddings|embedding_min_norm"
    r"|apply_query_key_layer_scaling|apply_wd_to_qk_layernorm|(no_)?persist_layer_norm|window_attn_skip_freq"
    r"|use_te_activation_func|openai_gelu|use_grouped_gemm_.*"
    r"|router_.*"  # of slime's load balancer; the experts' router has moe_router_
)


def refuse_the_rest(translation: Translation) -> None:
    """Refuse each argument that changes the model, and that no part has read."""
    for argument, values in (_OF_ANY_MODEL | _OF_EXPERTS if translation.has_experts else _OF_ANY_MODEL).items():
        if argument not in translation.taken:
            translation.require(argument, *values)
    translation.ignore(*_OF_EXPERTS)


def unknown_arguments(translation: Translation) -> dict[str, Any]:
    """Return the arguments that are set and that we do not know, such as a fork's. Their names are checked later."""
    unread = ((key, value) for key, value in translation.args.items() if value and key not in translation.taken)
    return {key: value for key, value in unread if not _HARMLESS.fullmatch(key)}

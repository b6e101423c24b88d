"""The arguments of large published models in Megatron's terms, and the shapes of their weights."""

from argparse import Namespace

_USUAL = {
    "normalization": "RMSNorm",
    "layernorm_epsilon": 1e-6,
    "position_embedding_type": "rope",
    "rotary_percent": 1.0,
    "max_position_embeddings": 131072,
    "group_query_attention": True,
    "swiglu": True,
    "add_bias_linear": False,
    "untie_embeddings_and_output_weights": True,
    "tokenizer_type": "NullTokenizer",
    "null_tokenizer_eod_id": None,
    "multi_latent_attention": False,
    "linear_attention_freq": None,
    "mtp_num_layers": None,
    "moe_layer_freq": 1,
    "moe_router_score_function": "softmax",
    "tensor_model_parallel_size": 2,
    "expert_tensor_parallel_size": 1,
}
_LATENT = {"multi_latent_attention": True, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_layernorm": True}
_LATENT |= {"qk_head_dim": 128, "qk_pos_emb_head_dim": 64, "v_head_dim": 128, "group_query_attention": False}
_LATENT |= {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}
_DEEPSEEK = _LATENT | {"hidden_size": 7168, "ffn_hidden_size": 18432, "kv_channels": 128, "moe_router_topk": 8}
_DEEPSEEK |= {"moe_ffn_hidden_size": 2048, "moe_shared_expert_intermediate_size": 2048, "rotary_scaling_factor": 32}
_DEEPSEEK |= {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
_DEEPSEEK |= {"moe_router_topk_scaling_factor": 2.5, "rotary_base": 50000}
_QWEN = {"experimental_attention_variant": "gated_delta_net", "linear_attention_freq": 4, "linear_conv_kernel_dim": 4}
_QWEN |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_QWEN |= {"num_query_groups": 2, "kv_channels": 256, "attention_output_gate": True, "qk_layernorm": True}
_QWEN |= {"rotary_base": 10**7, "rotary_percent": 0.25, "layernorm_zero_centered_gamma": True}
_QWEN |= {"moe_router_topk": 10, "moe_shared_expert_gate": True, "ffn_hidden_size": 5120}
_MROPE = {"position_embedding_type": "mrope", "mrope_section": [11, 11, 10]}
_GPT_OSS = {"hidden_size": 2880, "ffn_hidden_size": 2880, "moe_ffn_hidden_size": 2880, "moe_router_topk": 4}
_GPT_OSS |= {"num_attention_heads": 64, "num_query_groups": 8, "kv_channels": 64, "add_bias_linear": True}
_GPT_OSS |= {"swiglu": False, "quick_geglu": True, "glu_linear_offset": 1.0, "activation_func_clamp_value": 7.0}
_GPT_OSS |= {"softmax_type": "learnable", "window_size": (127, 0), "window_attn_skip_freq": 2, "rotary_base": 150000}


def _model(family, layers, experts, vocabulary, stages, expert_ranks, **changes):
    sizes = {"num_layers": layers, "num_experts": experts, "vocab_size": vocabulary, "padded_vocab_size": vocabulary}
    ranks = {"pipeline_model_parallel_size": stages, "expert_model_parallel_size": expert_ranks}
    return Namespace(**_USUAL | family | sizes | ranks | changes)


def _qwen(width, heads, value_heads, expert_width):
    sizes = {"hidden_size": width, "num_attention_heads": heads, "linear_num_value_heads": value_heads}
    return _QWEN | sizes | dict.fromkeys(("moe_ffn_hidden_size", "moe_shared_expert_intermediate_size"), expert_width)


KIMI_K2 = _model(_DEEPSEEK, 61, 384, 163840, 16, 16, num_attention_heads=64, moe_layer_freq=[0] + [1] * 60)
QWEN3_5_397B = _model(_qwen(4096, 32, 64, 1024), 60, 512, 248320, 8, 32, mtp_num_layers=1, **_MROPE)
# These have the releases' matrices, with fewer layers, experts and tokens.
DEEPSEEK_V3 = _model(_DEEPSEEK, 2, 16, 16384, 2, 4, num_attention_heads=128, moe_layer_freq=[0, 1])
QWEN3_NEXT = _model(_qwen(2048, 16, 32, 512), 4, 112, 16384, 2, 4)
GPT_OSS = _model(_GPT_OSS, 2, 32, 16384, 2, 4)


def _attention(args, layer):
    width, heads = args.hidden_size, args.num_attention_heads
    if args.multi_latent_attention:
        queries, latent, rotated = args.q_lora_rank, args.kv_lora_rank, args.qk_pos_emb_head_dim
        return {
            "linear_q_down_proj.weight": (queries, width),
            "linear_q_up_proj.layer_norm_weight": (queries,),
            "linear_q_up_proj.weight": (heads * (args.qk_head_dim + rotated), queries),
            "linear_kv_down_proj.weight": (latent + rotated, width),
            "linear_kv_up_proj.layer_norm_weight": (latent,),
            "linear_kv_up_proj.weight": (heads * (args.qk_head_dim + args.v_head_dim), latent),
            "linear_proj.weight": (width, heads * args.v_head_dim),
        }
    if args.linear_attention_freq and layer < args.num_layers and (layer + 1) % args.linear_attention_freq:
        heads, keys = args.linear_num_value_heads, args.linear_num_key_heads * args.linear_key_head_dim
        values = heads * args.linear_value_head_dim
        convolved = {"query": keys, "key": keys, "value": values}
        shapes = {f"conv1d.weight.{name}": (rows, 1, args.linear_conv_kernel_dim) for name, rows in convolved.items()}
        for name, rows in (convolved | {"z": values, "beta": heads, "alpha": heads}).items():
            shapes[f"in_proj.weight.{name}"] = (rows, width)
        shapes |= {"in_proj.layer_norm_weight": (width,), "out_norm.weight": (args.linear_value_head_dim,)}
        return shapes | {"A_log": (heads,), "dt_bias": (heads,), "out_proj.weight": (width, values)}
    rows = (heads * (2 if args.linear_attention_freq else 1) + 2 * args.num_query_groups) * args.kv_channels
    shapes = {"linear_qkv.layer_norm_weight": (width,), "linear_qkv.weight": (rows, width)}
    shapes["linear_proj.weight"] = (width, heads * args.kv_channels)
    if args.add_bias_linear:
        shapes["core_attention.softmax_offset"] = (heads,)
        return shapes | {"linear_qkv.bias": (rows,), "linear_proj.bias": (width,)}
    return shapes | dict.fromkeys(("q_layernorm.weight", "k_layernorm.weight"), (args.kv_channels,))


def _mlp(name, width, inner, *stack):
    return {
        f"{name}.linear_fc1.weight": (*stack, 2 * inner, width),
        f"{name}.linear_fc2.weight": (*stack, width, inner),
    }


def layer_shapes(args, layer):
    """The experts are stacked. A multi-token layer is numbered after the others."""
    width, experts = args.hidden_size, args.num_experts
    shapes = {f"self_attention.{name}": shape for name, shape in _attention(args, layer).items()}
    if args.multi_latent_attention:
        shapes["input_layernorm.weight"] = (width,)
        if not args.moe_layer_freq[layer]:
            return shapes | {"mlp.linear_fc1.layer_norm_weight": (width,)} | _mlp("mlp", width, args.ffn_hidden_size)
        shapes["mlp.router.expert_bias"] = (experts,)
    shapes |= {"pre_mlp_layernorm.weight": (width,), "mlp.router.weight": (experts, width)}
    routed = _mlp("mlp.experts.experts", width, args.moe_ffn_hidden_size, experts)
    if args.add_bias_linear:
        biases = {name.replace("weight", "bias"): shape[:-1] for name, shape in routed.items()}
        return shapes | routed | biases | {"mlp.router.bias": (experts,)}
    if args.linear_attention_freq:
        shapes["mlp.shared_experts.gate_weight"] = (1, width)
    return shapes | routed | _mlp("mlp.shared_experts", width, args.moe_shared_expert_intermediate_size)


def stages(args):
    """The shapes of the weights that each stage of the pipeline has, under their names in torch_dist."""
    width, count = args.hidden_size, args.pipeline_model_parallel_size
    held = [{} for _ in range(count)]
    held[0]["embedding.word_embeddings.weight"] = (args.padded_vocab_size, width)
    for layer in range(args.num_layers):
        shapes = {f"decoder.layers.{layer}.{name}": shape for name, shape in layer_shapes(args, layer).items()}
        held[layer * count // args.num_layers] |= shapes
    held[-1] |= {"decoder.final_layernorm.weight": (width,), "output_layer.weight": (args.padded_vocab_size, width)}
    if args.mtp_num_layers:
        own = {f"transformer_layer.{name}": shape for name, shape in layer_shapes(args, args.num_layers).items()}
        own |= {f"{name}.weight": (width,) for name in ("enorm", "hnorm", "final_layernorm")}
        own["eh_proj.weight"] = (width, 2 * width)
        held[-1] |= {f"mtp.layers.0.{name}": shape for name, shape in own.items()}
    return held

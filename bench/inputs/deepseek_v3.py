"""DeepSeek-V3 as it is published: the names, shapes and config of the release, with holes for its values."""

from functools import partial

from bench.inputs import sharded_folder, write_values

CONFIG = {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "torch_dtype": "bfloat16"}
CONFIG |= {"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048}
CONFIG |= {"num_hidden_layers": 61, "first_k_dense_replace": 3, "num_nextn_predict_layers": 1, "moe_layer_freq": 1}
CONFIG |= {"num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512}
CONFIG |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "attention_bias": False}
CONFIG |= {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
CONFIG |= {"norm_topk_prob": True, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
CONFIG |= {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "ep_size": 1}
CONFIG |= {"max_position_embeddings": 163840, "rope_theta": 10000, "bos_token_id": 0, "eos_token_id": 1}
CONFIG["rope_scaling"] = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
CONFIG["rope_scaling"] |= {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
TENSORS_A_SHARD = 565  # which gives the release's 163 shards


def mlp(name, width, inner):
    return {f"{name}.gate_proj": (inner, width), f"{name}.up_proj": (inner, width), f"{name}.down_proj": (width, inner)}


def layer_tensors(config, layer):
    width, heads, experts = config["hidden_size"], config["num_attention_heads"], config["n_routed_experts"]
    queries, latent, rotated = config["q_lora_rank"], config["kv_lora_rank"], config["qk_rope_head_dim"]
    plain, values = config["qk_nope_head_dim"], config["v_head_dim"]
    linear = {
        "self_attn.q_a_proj": (queries, width),
        "self_attn.q_b_proj": (heads * (plain + rotated), queries),
        "self_attn.kv_a_proj_with_mqa": (latent + rotated, width),
        "self_attn.kv_b_proj": (heads * (plain + values), latent),
        "self_attn.o_proj": (width, heads * values),
    }
    others = {"self_attn.q_a_layernorm": (queries,), "self_attn.kv_a_layernorm": (latent,)}
    others |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,))
    tensors = {}
    if layer < config["first_k_dense_replace"]:
        linear |= mlp("mlp", width, config["intermediate_size"])
    else:
        others["mlp.gate"] = (experts, width)
        tensors["mlp.gate.e_score_correction_bias"] = "F32", (experts,)
        for name in ("shared_experts", *(f"experts.{e}" for e in range(experts))):
            linear |= mlp(f"mlp.{name}", width, config["moe_intermediate_size"])
    if layer >= config["num_hidden_layers"]:
        others |= dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (width,)) | {"eh_proj": (width, 2 * width)}
        others |= dict.fromkeys(("embed_tokens", "shared_head.head"), (config["vocab_size"], width))
    tensors |= {f"{name}.weight": ("BF16", shape) for name, shape in others.items()}
    for name, shape in linear.items():
        tensors[f"{name}.weight"] = "F8_E4M3", shape
        tensors[f"{name}.weight_scale_inv"] = "F32", tuple(-(-size // 128) for size in shape)
    return {f"model.layers.{layer}.{name}": tensor for name, tensor in tensors.items()}


def write_tensor(file, name, dtype, count):
    """Each kind has values of its own. A multi-token layer's copies of the embedding and the head are thus equal."""
    write_values(file, dtype, count, start=len(name) if dtype == "F8_E4M3" else name.endswith("head.weight"))


def release(path, sparse=True, **changes):
    config = CONFIG | changes
    matrix = "BF16", (config["vocab_size"], config["hidden_size"])
    tensors = {"model.embed_tokens.weight": matrix, "lm_head.weight": matrix}
    tensors["model.norm.weight"] = "BF16", (config["hidden_size"],)
    for layer in range(config["num_hidden_layers"] + config["num_nextn_predict_layers"]):
        tensors |= layer_tensors(config, layer)
    listed = list(tensors.items())
    shards = [dict(listed[start : start + TENSORS_A_SHARD]) for start in range(0, len(listed), TENSORS_A_SHARD)]
    sharded_folder(path, shards, config | {"quantization_config": FP8}, sparse, write_tensor)


# The same matrices in fewer layers and experts, with values: 3.2 GB once they are dequantized.
CUT_DOWN = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0, "vocab_size": 8192}
CUT_DOWN |= {"n_routed_experts": 16, "n_group": 1, "topk_group": 1}

# Every tensor of the release, with values. All are tiny but the embedding, the head and the dense layers.
NARROW = {"hidden_size": 32, "moe_intermediate_size": 16, "intermediate_size": 1 << 18, "vocab_size": 1 << 19}
NARROW |= {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 16}

INPUTS = {
    "deepseek-v3-fp8": release,
    "deepseek-v3-fp8-cut-down": partial(release, sparse=False, **CUT_DOWN),
    "deepseek-v3-fp8-narrow": partial(release, sparse=False, **NARROW),
}

"""Tiny configs of multimodal models."""

import torch

from tests.support.classes import VOCAB, WIDTH

STACK = {"hidden_size": WIDTH, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = STACK | {"vocab_size": VOCAB, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
TEXT |= {"bos_token_id": 1, "eos_token_id": 2}
MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}}
ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
QWEN = TEXT | MROPE | {"layer_types": ["linear_attention", "full_attention"]}
QWEN |= {f"linear_{kind}_head_dim": 8 for kind in ("key", "value")}
QWEN |= {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": WIDTH}
QWEN_VISION |= {"patch_size": 4}
VISION = STACK | {"image_size": 16, "patch_size": 8}  # as wide and as deep as the text, so that shapes tell nothing
GEMMA4 = TEXT | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 |= {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 4}
GEMMA4 |= {"global_head_dim": 8}
PROJECTOR = {"vision_output_dim": WIDTH, "projector_input_dim": WIDTH, "projector_output_dim": WIDTH}
# For each model type: its text config, its vision config, and the class that loads only its language model.
MODELS = {
    "qwen3_5": (QWEN, QWEN_VISION, "AutoModelForCausalLM"),
    "qwen3_5_moe": (QWEN | ROUTED | {"shared_expert_intermediate_size": 8}, QWEN_VISION, "AutoModelForCausalLM"),
    "llama4": (
        TEXT | {"intermediate_size_mlp": 24, "num_local_experts": 4},
        VISION | PROJECTOR,
        "AutoModelForCausalLM",
    ),
    "mllama": (
        TEXT | {"num_hidden_layers": 3, "cross_attention_layers": [1]},
        VISION | {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 2 * WIDTH},
        "AutoModelForCausalLM",
    ),
    "gemma3": (TEXT, VISION, None),
    "gemma4": (GEMMA4, STACK | {"num_key_value_heads": 4, "head_dim": 8, "position_embedding_size": 16}, None),
    "qwen3_vl_moe": (TEXT | MROPE | ROUTED, QWEN_VISION | {"deepstack_visual_indexes": []}, None),
}


def randomized(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.3)
    return model.eval()

"""DeepSeek-V3, GLM-4.5, Qwen3-Next, Qwen3.5, gpt-oss and Gemma 3 run rightly in llama.cpp, or are refused."""

import re

import gguf
import numpy as np
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import streamconv
from streamconv.errors import ConfigError, DataError, LayoutError, MismatchError, SourceError
from tests.support import quantizers
from tests.support.frontier import MODEL_TYPES, loaded_logits, logits_of
from tests.support.gguf_files import keys_of, rewritten, run, tensors_of, types_of, widened
from tests.support.gguf_frontier import (
    FULL,
    LINEAR,
    SLIDING,
    YARN,
    add_multi_token_layers,
    distance,
    edit,
    loaded,
    saved,
)
from tests.support.plain import contents, noted, refusal

CLOSE = 4e-3
TIED = {"tie_word_embeddings": True}
LINEAR_ROPE = {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}
RUNNABLE = [
    *((name, {}) for name in MODEL_TYPES),
    ("deepseek_v3", TIED | {"q_lora_rank": None, "rope_scaling": None, "n_group": 1, "topk_group": 1}),
    ("deepseek_v3", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "first_k_dense_replace": 0}),
    ("deepseek_v3", {"rope_scaling": YARN, "topk_group": 4, "norm_topk_prob": False, "rms_norm_eps": 1e-5}),
    ("deepseek_v3", {"rope_scaling": YARN | {"attention_factor": 1.3, "mscale_all_dim": 0.7}}),
    ("glm4_moe", TIED | {"attention_bias": False, "use_qk_norm": False, "partial_rotary_factor": 0.75}),
    ("glm4_moe", {"rope_scaling": YARN, "first_k_dense_replace": 0, "norm_topk_prob": False}),
    ("qwen3_next", TIED | {"layer_types": [LINEAR, LINEAR, FULL], "rope_scaling": YARN}),
    ("qwen3_5_moe_text", {"linear_num_value_heads": 2, "partial_rotary_factor": 1.0, "rope_scaling": YARN}),
    ("qwen3_5_text", TIED | {"linear_num_key_heads": 3, "partial_rotary_factor": 0.5, "linear_conv_kernel_dim": 4}),
    ("gpt_oss", TIED | {"layer_types": [SLIDING, SLIDING, FULL], "rope_scaling": {"rope_type": "default"}}),
    ("gpt_oss", LINEAR_ROPE),
    ("gemma3_text", TIED | {"query_pre_attn_scalar": 5, "final_logit_softcapping": 2.0, "rope_scaling": None}),
    ("gemma3_text", {"layer_types": [SLIDING, SLIDING, FULL], "rope_local_base_freq": 50.0}),
    ("gemma3_text", {"num_hidden_layers": 62, "layer_types": [SLIDING, FULL] * 31, "num_attention_heads": 2}),
]


@pytest.mark.parametrize(("model_type", "settings"), RUNNABLE)
def test_llama_cpp_computes_the_model_and_the_file_converts_back(model_type, settings):
    model = saved(model_type, **settings)
    streamconv.convert("hf", "model.gguf")
    assert distance("model.gguf", model) < CLOSE
    streamconv.convert("model.gguf", "back", ignore_key="tokenizer_class")
    torch.testing.assert_close(loaded_logits("back"), logits_of(model), atol=2e-4, rtol=0)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_mix_has_llama_quantizes_types_and_is_verified_compared_and_copied(model_type):
    model = saved(model_type, width=256, dtype=torch.bfloat16)
    if model_type in ("glm4_moe", "qwen3_5_text"):
        add_multi_token_layers(model_type)
    streamconv.convert("hf", "plain.gguf")
    streamconv.convert("hf", "ours.gguf", quantize="q4_k_m")
    run("llama-quantize", "plain.gguf", "theirs.gguf", "q4_k_m", 1)
    assert types_of("ours.gguf") == types_of("theirs.gguf")
    streamconv.verify("hf", "ours.gguf", quantize="q4_k_m")
    assert streamconv.diff("hf", "plain.gguf", tolerance=1e-6).same
    streamconv.convert("hf", "trainers", to="megatron")
    streamconv.convert("trainers", "again.gguf")
    assert streamconv.diff("plain.gguf", "again.gguf", tolerance=1e-6).same
    streamconv.convert("ours.gguf", "copy.gguf")
    assert contents("copy.gguf") == contents("ours.gguf")
    streamconv.convert("ours.gguf", "back", dtype="fp32", ignore_key="tokenizer_class")
    assert distance(widened("ours.gguf"), loaded("back")) < CLOSE < distance("ours.gguf", model) < 1


@pytest.mark.parametrize(
    ("model_type", "count", "is_kept"),
    [
        ("deepseek_v3", 1, False),
        ("glm4_moe", 2, True),
        ("qwen3_next", 1, False),
        ("qwen3_5_moe_text", 1, True),
        ("qwen3_5_text", 2, False),
    ],
)
def test_multi_token_layers_are_kept_where_llama_cpp_loads_them(model_type, count, is_kept):
    model = saved(model_type)
    add_multi_token_layers(model_type, count)
    plan = streamconv.convert("hf", "model.gguf").plan
    assert distance("model.gguf", model) < CLOSE
    assert ("blk.3.nextn.eh_proj.weight" in tensors_of("model.gguf")) == is_kept
    assert bool(noted(plan.notes, "output", "multi-token")) == bool(plan.report.dropped) != is_kept
    streamconv.convert("model.gguf", "back", ignore_key="tokenizer_class")
    before, after = load_file("hf/model.safetensors"), load_file("back/model.safetensors")
    kept = {name: each for name, each in before.items() if is_kept or not re.match(r"mtp|model.layers.3", name)}
    torch.testing.assert_close(after, kept)


def test_mxfp4_experts_keep_their_bits():
    model = saved("gpt_oss", dtype=torch.bfloat16)
    experts = {name: each for name, each in model.named_parameters() if name.endswith("_proj")}
    packed = {}
    for name, parameter in experts.items():
        stored = quantizers.mxfp4(parameter.mT.shape, "gpt-oss").stored
        codes, scales = stored["weight_blocks"], stored["weight_scales"] % 3 + 120
        packed |= {f"{name}_blocks": codes, f"{name}_scales": scales}
        parameter.data = convert_moe_packed_tensors(codes, scales, dtype=torch.float32).cpu()
    settings = {"quantization_config": {"quant_method": "mxfp4"}}
    edit(lambda state: {name: each for name, each in state.items() if name not in experts} | packed, **settings)

    for name, options in {"kept": {}, "mixed": {"quantize": "q8_0"}, "wide": {"dtype": "fp32"}}.items():
        streamconv.convert("hf", f"{name}.gguf", **options)
        streamconv.verify("hf", f"{name}.gguf", **options)
    assert distance(widened("kept.gguf"), model) < CLOSE and distance("kept.gguf", model) < 0.1
    kept, mixed, wide = (tensors_of(f"{name}.gguf") for name in ("kept", "mixed", "wide"))
    assert {name for name, kind in types_of("mixed.gguf").items() if kind == "MXFP4"} == {
        f"blk.{layer}.ffn_{role}_exps.weight" for layer in range(3) for role in ("gate", "up", "down")
    }
    for name, tensor in kept.items():
        np.testing.assert_array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), wide[name].data)
        assert not name.endswith("exps.weight") or tensor.data.tobytes() == mixed[name].data.tobytes()
    assert keys_of("kept.gguf")["general.file_type"] == gguf.LlamaFileType.MOSTLY_MXFP4_MOE
    assert streamconv.diff("hf", "kept.gguf").same
    streamconv.convert("kept.gguf", "again.gguf", quantize="q8_0")
    assert contents("again.gguf") == contents("mixed.gguf")


def test_a_release_in_fp8_with_its_own_code_and_a_multi_token_layer():
    saved("deepseek_v3", dtype=torch.bfloat16)
    add_multi_token_layers("deepseek_v3")
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    model = loaded("hf")

    def in_fp8(state):
        for name in [name for name in state if re.search(r"(?<!eh)_proj(_with_mqa)?\.weight", name)]:
            scales = torch.rand([-(-size // 16) for size in state[name].shape]) + 0.5
            state |= {name: state[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        return state

    edit(in_fp8, quantization_config=settings)
    streamconv.convert("hf", "wide", dtype="fp32")
    edit(dict, model_type="kimi_k2", auto_map={"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"})
    streamconv.convert("hf", "model.gguf", quantize="q8_0")
    assert distance(widened("model.gguf"), loaded("wide")) < 0.05 < distance("model.gguf", model)


def test_a_folder_with_a_vision_tower_needs_text_only():
    model = saved("qwen3_5_text")
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "out_hidden_size": 64}
    whole = transformers.Qwen3_5ForConditionalGeneration(
        transformers.Qwen3_5Config(text_config=model.config.to_dict(), vision_config=vision)
    )
    whole.model.language_model, whole.lm_head = model.model, model.lm_head
    whole.save_pretrained("hf")
    with refusal(LayoutError, "--text-only"):
        streamconv.convert("hf", "model.gguf")
    streamconv.convert("hf", "model.gguf", text_only=True)
    assert distance("model.gguf", model) < CLOSE


REFUSED = [
    ("deepseek_v3", {"rope_interleave": False}, ["rope_interleave"]),
    ("deepseek_v3", {"rms_norm_eps": 1e-3}, ["rms_norm_eps", "0.001"]),
    ("deepseek_v3", LINEAR_ROPE, ["rope_scaling", "linear"]),
    ("deepseek_v3", {"rope_scaling": YARN | {"beta_fast": 1.0}}, ["beta_fast", "--yarn-beta-fast 1.0"]),
    ("glm4_moe", {"hidden_act": "relu"}, ["hidden_act", "relu"]),
    ("qwen3_next", {"norm_topk_prob": False}, ["norm_topk_prob"]),
    ("gpt_oss", {"swiglu_limit": 2.0}, ["swiglu_limit", "2.0"]),
    ("gpt_oss", {"rope_scaling": YARN | {"truncate": False}}, ["rope_scaling.truncate"]),
    ("gemma3_text", {"hidden_activation": "silu"}, ["hidden_activation", "silu"]),
]


@pytest.mark.parametrize(("model_type", "settings", "names"), REFUSED)
def test_what_llama_cpp_computes_differently_is_refused_and_the_advice_works(model_type, settings, names):
    model = saved(model_type, **settings)
    with refusal(LayoutError, *names) as caught:
        streamconv.convert("hf", "model.gguf")
    key, _, value = caught.value.advice.partition("--set ")[2].partition("=")
    streamconv.convert("hf", "model.gguf", set={key: yaml.safe_load(value) if key != "rms_norm_eps" else float(value)})
    assert distance("model.gguf", model) > CLOSE
    if "beta_fast" in names:
        assert distance("model.gguf", model, "--yarn-beta-fast", 1) < CLOSE


@pytest.mark.parametrize(
    ("model_type", "settings", "names"),
    [
        ("deepseek_v3", {"attention_bias": True}, ["attention_bias", "True"]),
        ("deepseek_v3", {"num_hidden_layers": 26, "first_k_dense_replace": 25}, ["q_lora_rank", "96", "26"]),
        ("qwen3_next", {"mlp_only_layers": [1]}, ["mlp_only_layers", "[1]"]),
        ("qwen3_5_text", {"linear_value_head_dim": 16}, ["linear_value_head_dim", "16"]),
        ("qwen3_5_text", {"layer_types": [LINEAR] * 3}, ["layer_types", "linear_attention"]),
        ("qwen3_5_text", {"layer_types": [FULL, LINEAR, FULL]}, ["layer_types", "full_attention"]),
        ("gpt_oss", {"attention_bias": False}, ["attention_bias", "False"]),
        ("gemma3_text", {"layer_types": [SLIDING, FULL, FULL]}, ["layer_types", "full_attention"]),
        ("gemma3_text", {"attention_bias": True}, ["attention_bias", "True"]),
    ],
)
def test_a_model_that_no_setting_can_fit_is_refused(model_type, settings, names):
    saved(model_type, **settings)
    with refusal(LayoutError, *names) as caught:
        streamconv.convert("hf", "model.gguf")
    assert "--set" not in caught.value.advice


@pytest.mark.parametrize(
    ("model_type", "keys", "tensors", "kind", "named"),
    [
        ("deepseek_v3", {"deepseek2.expert_gating_func": 1}, {}, SourceError, "expert_gating_func"),
        ("deepseek_v3", {"deepseek2.attention.key_length_mla": None}, {}, SourceError, "key_length_mla"),
        ("deepseek_v3", {"deepseek2.attention.temperature_scale": 0.1}, {}, ConfigError, "temperature_scale"),
        ("deepseek_v3", {}, {"blk.1.attn_v_b.weight": None}, MismatchError, "blk.1.attn_k_b.weight"),
        ("glm4_moe", {"glm4moe.rope.dimension_sections": [1, 1, 2, 0]}, {}, ConfigError, "dimension_sections"),
        ("qwen3_5_text", {"qwen35.rope.dimension_sections": [2, 0, 0, 0]}, {}, SourceError, "dimension_sections"),
        ("qwen3_5_text", {"qwen35.nextn_predict_layers": 3}, {}, SourceError, "nextn_predict_layers"),
        ("qwen3_5_text", {}, {"blk.0.ssm_a": np.zeros(6, "f4")}, DataError, "blk.0.ssm_a"),
        ("qwen3_5_text", {}, {"blk.0.attn_gate.weight": np.zeros((6, 64), "f4")}, MismatchError, "blk.0.attn_gate"),
    ],
)
def test_a_file_that_cannot_be_read_rightly_is_refused_by_name(model_type, keys, tensors, kind, named):
    saved(model_type)
    streamconv.convert("hf", "model.gguf")
    rewritten("model.gguf", "odd.gguf", keys, tensors)
    with refusal(kind, named):
        streamconv.convert("odd.gguf", "out")

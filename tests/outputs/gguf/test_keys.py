"""Each architecture and setting gives transformers' ids and logits in llama.cpp, or is refused by name."""

import re
import shlex

import pytest

import streamconv
from streamconv.architectures import ARCHITECTURES
from streamconv.errors import LayoutError
from streamconv.formats.gguf.architectures import BY_MODEL_TYPE
from tests.support.frontier import MODEL_TYPES
from tests.support.gguf_files import SETTINGS, assert_same_outputs, saved_model
from tests.support.plain import command, noted, refusal


def scaled(kind, **entries):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0} | entries}


ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)
DIVISORS = [1.0, 1.1, 1.5, 2.0, 2.0, 3.0, 5.0, 9.0]
RUNNABLE = [
    *((name, {}) for name in SETTINGS),
    ("gpt2", {"n_inner": 96, "tie_word_embeddings": False, "layer_norm_epsilon": 0.1}),
    ("gpt2", {"activation_function": "gelu"}),
    ("llama", {"tie_word_embeddings": True, "rms_norm_eps": 0.1, "num_key_value_heads": 1}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    ("llama", scaled("linear")),
    ("llama", LLAMA3),
    ("llama", scaled("llama3", low_freq_factor=0.3, high_freq_factor=2.5, **ORIGINAL)),
    ("llama", scaled("yarn", **ORIGINAL)),
    ("llama", scaled("yarn", attention_factor=0.7, **ORIGINAL)),
    ("llama", scaled("yarn", mscale=2.0, mscale_all_dim=0.5, **ORIGINAL)),
    ("llama", scaled("longrope", short_factor=DIVISORS, long_factor=DIVISORS, attention_factor=1.0, **ORIGINAL)),
    ("mistral", {"sliding_window": 4096, "head_dim": 8}),
    ("mixtral", LLAMA3 | {"num_local_experts": 8, "num_experts_per_tok": 3, "tie_word_embeddings": True}),
    ("qwen2", scaled("yarn", **ORIGINAL) | {"sliding_window": 5, "tie_word_embeddings": True}),
    ("qwen3", scaled("linear") | {"tie_word_embeddings": True}),
    ("qwen3_moe", scaled("yarn", **ORIGINAL) | {"head_dim": 32, "tie_word_embeddings": True}),
]


@pytest.mark.parametrize(("architecture", "config"), RUNNABLE)
def test_llama_cpp_computes_the_model_and_the_file_converts_back(architecture, config):
    saved_model(architecture, **config)
    streamconv.convert("hf", "model.gguf")
    assert_same_outputs("model.gguf", "hf")
    streamconv.convert("model.gguf", "back")
    assert_same_outputs("model.gguf", "back")


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_setting_that_changes_the_outputs_is_a_key_or_is_fixed(name):
    row, fields = BY_MODEL_TYPE[name], ARCHITECTURES[name].fields
    follow_from_the_window = {"max_window_layers", "layer_types"}
    accounted = {*row.keys.values(), *row.fixed, *follow_from_the_window, "rope_scaling"}
    accounted.update(key for feature in row.features for key in feature.fields)
    assert {key for key, field in fields.items() if field.computes} <= accounted
    assert row.model_class == ARCHITECTURES[name].model_class and name in (*SETTINGS, *MODEL_TYPES)


WINDOW = {"use_sliding_window": True, "sliding_window": 150}
REFUSED = [
    ("gpt2", {"activation_function": "relu"}, ["activation_function", "relu"]),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, ["scale_attn_by_inverse_layer_idx", "True"]),
    ("gpt2", {"scale_attn_weights": False}, ["scale_attn_weights", "False"]),
    ("llama", {"hidden_act": "gelu"}, ["hidden_act", "gelu"]),
    ("llama", scaled("dynamic"), ["rope_scaling", "dynamic"]),
    ("llama", scaled("yarn", beta_fast=2.0, **ORIGINAL), ["rope_scaling.beta_fast", "2.0"]),
    ("llama", scaled("yarn", truncate=False, **ORIGINAL), ["rope_scaling.truncate", "False"]),
    ("llama", scaled("longrope", short_factor=[1.0] * 8, long_factor=DIVISORS, **ORIGINAL), ["longrope"]),
    ("mistral", {"sliding_window": 150}, ["sliding_window", "150"]),
    ("mixtral", {"sliding_window": 150}, ["sliding_window", "150"]),
    ("qwen2", WINDOW | {"max_window_layers": 1}, ["sliding_window", "150"]),
    ("qwen2", LLAMA3, ["rope_scaling", "llama3", "qwen2"]),
    ("qwen3_moe", {"norm_topk_prob": False}, ["norm_topk_prob", "False"]),
]


@pytest.mark.parametrize(("architecture", "config", "names"), REFUSED)
def test_what_llama_cpp_computes_differently_is_refused_and_the_advice_works(architecture, config, names):
    saved_model(architecture, **config)
    with refusal(LayoutError, *names) as caught:
        streamconv.convert("hf", "model.gguf")
    advice = caught.value.advice
    ran = command("convert", "hf", "model.gguf", *shlex.split(re.search("--set .*", advice)[0]))
    assert ran.returncode == 0, ran.stderr
    if "dynamic" in names or "sliding_window" in names:  # which change nothing within a shorter context
        assert_same_outputs("model.gguf", "hf", text="The cat sat there. " * 5)


@pytest.mark.parametrize(
    ("architecture", "config", "names"),
    [
        ("qwen3_moe", {"mlp_only_layers": [0]}, ["mlp_only_layers", "[0]"]),
        ("qwen3_moe", {"attention_bias": True}, ["attention_bias", "True"]),
        ("qwen3", {"attention_bias": True}, ["attention_bias", "True"]),
        ("qwen2", {"head_dim": 32}, ["head_dim", "32"]),
        ("gemma", {}, ["gemma", "GGUF"]),
    ],
)
def test_a_model_that_no_setting_can_fit_is_refused(architecture, config, names):
    saved_model(architecture, **config)
    with refusal(LayoutError, *names) as caught:
        streamconv.convert("hf", "model.gguf")
    assert "--set" not in caught.value.advice and "folder" in caught.value.advice


def test_a_model_without_its_head_is_refused_by_its_class():
    saved_model("llama", "whole").model.save_pretrained("hf")
    with refusal(LayoutError, "LlamaModel", "LlamaForCausalLM"):
        streamconv.convert("hf", "model.gguf")


def test_the_exact_gelu_gets_a_note():
    saved_model("gpt2", activation_function="gelu")
    assert noted(streamconv.plan("hf", "model.gguf").notes, "config", "GELU", "tanh")

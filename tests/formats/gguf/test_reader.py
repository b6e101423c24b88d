"""GGUF as a source: files that llama.cpp's programs and the `gguf` package wrote."""

import os
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import streamconv
from streamconv.errors import ConfigError, MismatchError, ReadOptionError, SourceError
from tests.support.gguf_files import (
    TEXT,
    assert_same_outputs,
    config_of,
    rewritten,
    run,
    saved_model,
    tensors_of,
    widened,
)
from tests.support.outputs import assert_same_bits, load, tensors
from tests.support.plain import command, mentions, refusal, swap, write
from tests.support.sources import hf_model


@pytest.fixture
def plain():
    saved_model("llama", width=256)
    streamconv.convert("hf", "plain.gguf")
    return "plain.gguf"


@pytest.mark.parametrize("mix", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k_m", "q4_k_s", "q5_k_m", "q6_k"])
def test_llama_quantizes_files_convert_back(plain, mix):
    run("llama-quantize", plain, "theirs.gguf", mix, 1)
    with refusal(ReadOptionError, mix[:4], "--dtype"):
        streamconv.convert("theirs.gguf", "back")
    streamconv.convert("theirs.gguf", "back", dtype="fp32")
    stored = tensors_of("theirs.gguf")["blk.1.ffn_down.weight"]
    expected = gguf.dequantize(stored.data, stored.tensor_type)
    np.testing.assert_array_equal(tensors("back")["model.layers.1.mlp.down_proj.weight"], expected)
    assert_same_outputs(widened("theirs.gguf"), "back")


@pytest.mark.parametrize("architecture", ["gpt2", "mistral", "mixtral", "qwen2", "qwen3_moe"])
def test_an_unquantized_file_is_the_same_model_as_its_source(architecture):
    saved_model(architecture, dtype=torch.bfloat16)
    streamconv.convert("hf", "model.gguf")
    assert streamconv.diff("hf", "model.gguf").same
    streamconv.convert("model.gguf", "back", dtype="bf16")
    assert_same_bits(tensors("back"), tensors("hf"))


@pytest.mark.parametrize("architecture", ["mistral", "mixtral"])
def test_a_window_that_covers_the_context_comes_back(architecture):
    saved_model(architecture, sliding_window=4096)
    streamconv.convert("hf", "model.gguf")
    difference = streamconv.diff("hf", "model.gguf")
    assert difference.same and difference.b.architecture == architecture


def test_the_other_verbs_read_a_quantized_file(plain):
    streamconv.convert("hf", "model.gguf", quantize="q4_k_m")
    streamconv.convert("model.gguf", "back", dtype="fp32")
    streamconv.verify("model.gguf", "back", dtype="fp32")

    found = streamconv.inspect("model.gguf")
    parameters = sum(tensor.numel() for tensor in tensors("hf").values())
    assert (found.architecture, found.config["num_key_value_heads"].value) == ("llama", 2)
    assert sum(amount.parameters for amount in found.dtypes.values()) == parameters
    assert mentions(command("inspect", "model.gguf", "-v").stdout, "output.weight: q6_k [320, 256]")

    difference = streamconv.diff("hf", "model.gguf")
    assert not difference.same and not any(each.matters for each in difference.config.values())
    assert 0.05 < difference.tensors["model.layers.0.self_attn.q_proj.weight"].relative < 0.08

    write("text.txt", TEXT)
    perplexities = [
        streamconv.sample(each, text="text.txt", tokens=2).perplexity for each in ("model.gguf", "back", "hf")
    ]
    assert perplexities[0] == pytest.approx(perplexities[1], rel=1e-4) != perplexities[2]

    module = hf_model(
        "llama",
        **{
            key: config_of("hf")[key]
            for key in ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
        },
    )
    streamconv.load_into(module, "model.gguf")
    assert_same_bits(module.state_dict(), load("back").state_dict())


def test_the_files_in_its_folder_are_not_its_own(plain):
    saved_model("qwen2", "other")
    shutil.move(plain, "other")
    Path("other/tokenizer.json").write_text("{}")
    streamconv.convert("other/plain.gguf", "back")
    assert_same_outputs("other/plain.gguf", "back")
    assert config_of("back")["model_type"] == "llama"


def test_llama_cpps_splits_are_read_from_any_of_them_or_from_their_folder(plain):
    os.mkdir("splits")
    run("llama-gguf-split", "--split-max-tensors", 8, "--no-tensor-first-split", plain, "splits/model")
    names = sorted(map(str, Path("splits").iterdir()))
    for source in (names[0], names[2], "splits"):
        assert streamconv.diff("hf", source).same

    swap(names[1], names[2])
    with refusal(SourceError, "model-00002-of-00004.gguf:", "split 2"):
        streamconv.convert(names[0], "out")
    os.rename(names[1], "alone.gguf")
    with refusal(SourceError, "missing", "model-00002-of-00004.gguf"):
        streamconv.convert(names[0], "out")
    with refusal(SourceError, "alone.gguf", "4", "split"):
        streamconv.convert("alone.gguf", "out")


def test_another_alignment_and_llama_cpps_defaults():
    saved_model("llama", num_key_value_heads=4)
    streamconv.convert("hf", "model.gguf")
    keys = ("rope.freq_base", "attention.head_count_kv", "attention.key_length", "attention.value_length", "vocab_size")
    idle = {"llama.expert_count": 0, "llama.rope.scaling.type": "none", "llama.tensor_data_layout": "Meta"}
    rewritten("model.gguf", "old.gguf", dict.fromkeys(f"llama.{key}" for key in keys) | idle, alignment=256)
    assert streamconv.diff("hf", "old.gguf").same


def test_llama_3s_scaling_comes_back_in_its_own_terms():
    scaling = {
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    scaling["rope_type"] = "llama3"
    saved_model("llama", head_dim=64, max_position_embeddings=131072, rope_parameters=scaling | {"rope_theta": 5e5})
    streamconv.convert("hf", "model.gguf")
    streamconv.convert("model.gguf", "back")
    assert config_of("back")["rope_scaling"] == scaling


@pytest.mark.parametrize(
    ("keys", "changed", "kind", "names"),
    [
        (
            {"general.architecture": "gemma2"},
            {},
            SourceError,
            ["general.architecture", "gemma2", "llama"],
        ),
        ({"general.type": "adapter"}, {}, SourceError, ["general.type", "adapter"]),
        ({"llama.attention.head_count": None}, {}, SourceError, ["llama.attention.head_count"]),
        ({"llama.attention.head_count": [4, 4]}, {}, SourceError, ["llama.attention.head_count", "integer"]),
        ({"llama.rope.dimension_count": 32}, {}, SourceError, ["rope.dimension_count", "32"]),
        ({"llama.rope.scaling.type": "longrope"}, {}, SourceError, ["RoPE", "longrope"]),
        ({"llama.attention.scale": 0.5}, {}, ConfigError, ["llama.attention.scale", "0.5"]),
        ({"llama.attention.sliding_window": 8}, {}, ConfigError, ["llama.attention.sliding_window", "8"]),
        ({"llama.attention.causal": False}, {}, ConfigError, ["llama.attention.causal"]),
        ({"llama.block_count": 3}, {}, MismatchError, ["num_hidden_layers", "3"]),
        ({}, {"blk.1.ffn_up.weight": None}, MismatchError, ["blk.1.ffn_up.weight"]),
        ({}, {"rope_factors_long.weight": np.ones(32, "f4")}, MismatchError, ["rope_factors_long.weight"]),
        ({}, {"rope_freqs.weight": np.zeros(32, "f4")}, SourceError, ["rope_freqs.weight", "0.0"]),
        (
            {},
            {"output.weight": (np.zeros((320, 136), "u1"), gguf.GGMLQuantizationType.IQ4_XS)},
            SourceError,
            ["IQ4_XS"],
        ),
    ],
)
def test_what_cannot_be_read_rightly_is_refused_by_name_but_inspected(plain, keys, changed, kind, names):
    rewritten(plain, "odd.gguf", keys, changed)
    with refusal(kind, *names):
        streamconv.convert("odd.gguf", "out", dtype="bf16")
    found = streamconv.inspect("odd.gguf")
    assert found.obstacle and "token_embd.weight" in found.source.tensors


def test_an_unknown_architecture_gives_plain_tensors_on_request(plain):
    rewritten(plain, "odd.gguf", {"general.architecture": "gemma2"})
    streamconv.convert("odd.gguf", "out", from_="none")
    assert tensors().keys() == tensors_of(plain).keys()

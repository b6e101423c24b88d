"""The type of each tensor, against llama-quantize's choices, and the values that no type can hold."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import streamconv
from streamconv.core.ggml.mixes import MIXES
from streamconv.errors import DataError, ReadOptionError
from tests.support.gguf_files import (
    assert_same_outputs,
    in_llama_cpp,
    in_transformers,
    keys_of,
    run,
    saved_model,
    tensors_of,
    types_of,
)
from tests.support.plain import contents, refusal

MODELS = [
    ("gpt2", 256, {"n_layer": 9, "n_inner": 96}),
    ("llama", 256, {"num_hidden_layers": 16, "intermediate_size": 40, "tie_word_embeddings": True}),
    ("llama", 96, {"intermediate_size": 256}),
    ("llama", 40, {}),
    ("mixtral", 256, {"num_local_experts": 8, "intermediate_size": 32}),
    ("qwen3_moe", 256, {"num_hidden_layers": 8, "num_experts": 3, "moe_intermediate_size": 256}),
    *(
        pytest.param(name, 256, {"num_hidden_layers": 80, "intermediate_size": 32} | heads, marks=pytest.mark.slow)
        for name in ("llama", "qwen2", "qwen3")
        for heads in ({}, {"num_key_value_heads": 4})
    ),
]


@pytest.mark.parametrize(("architecture", "width", "config"), MODELS)
def test_each_mix_has_llama_quantizes_types_and_its_simple_types_its_bytes(architecture, width, config):
    saved_model(architecture, width=width, dtype=torch.bfloat16, **config)
    streamconv.convert("hf", "plain.gguf")
    for mix in MIXES:
        streamconv.convert("hf", f"{mix}.gguf", quantize=mix.upper())
        if width == 40 or (config.get("intermediate_size") == 40 and mix.endswith("_0")):
            assert types_of(f"{mix}.gguf")["blk.0.ffn_down.weight"] == "F16"  # where llama-quantize gives up
            continue
        run("llama-quantize", "plain.gguf", "theirs.gguf", mix, 1)
        assert types_of(f"{mix}.gguf") == types_of("theirs.gguf"), mix
        assert keys_of(f"{mix}.gguf")["general.file_type"] == keys_of("theirs.gguf")["general.file_type"]
        ours = tensors_of(f"{mix}.gguf")
        for name, tensor in tensors_of("theirs.gguf").items():
            if not tensor.tensor_type.name.endswith("_K"):
                assert ours[name].data.tobytes() == tensor.data.tobytes(), (mix, name)


@pytest.mark.parametrize("mix", MIXES)
def test_llama_cpp_runs_a_quantized_file_as_well_as_its_own(mix):
    saved_model("llama", width=256)
    streamconv.convert("hf", "plain.gguf")
    streamconv.convert("hf", "ours.gguf", quantize=mix)
    run("llama-quantize", "plain.gguf", "theirs.gguf", mix, 1)
    exact = in_transformers("hf")[1]
    ours, theirs = ((in_llama_cpp(path)[1] - exact).norm() for path in ("ours.gguf", "theirs.gguf"))
    assert ours < 1.5 * theirs < exact.norm()


@pytest.mark.parametrize(
    ("stored", "asked", "written", "file_type"),
    [
        (torch.bfloat16, None, "BF16", 32),
        (torch.float16, None, "F16", 1),
        (torch.float32, "fp16", "F16", 1),
        (torch.bfloat16, "fp32", "F32", 0),
    ],
)
def test_matrices_keep_their_dtype_or_take_one_and_the_rest_is_never_rounded(stored, asked, written, file_type):
    model = saved_model("mixtral", dtype=stored)
    streamconv.convert("hf", "model.gguf", dtype=asked)
    for name, kind in types_of("model.gguf").items():
        assert kind == ("F32" if "norm" in name or "gate_inp" in name else written), name
    assert keys_of("model.gguf")["general.file_type"] == file_type
    assert tensors_of("model.gguf")["output_norm.weight"].data.tolist() == model.model.norm.weight.tolist()


def test_float64_needs_a_type():
    saved_model("llama", dtype=torch.float64)
    with refusal(ReadOptionError, "embed_tokens.weight", "float64", "--dtype"):
        streamconv.convert("hf", "model.gguf")
    streamconv.convert("hf", "model.gguf", quantize="q8_0")
    assert_same_outputs("model.gguf", "hf", 0.05)


@pytest.mark.parametrize("options", [{}, {"dtype": "fp16"}, {"quantize": "q8_0"}, {"quantize": "q4_k_m"}])
@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
@pytest.mark.parametrize("name", ["model.layers.1.block_sparse_moe.experts.2.w3.weight", "model.norm.weight"])
def test_a_weight_that_is_not_finite_is_refused_by_its_own_name(options, value, name):
    saved_model("mixtral", width=256, dtype=torch.bfloat16, intermediate_size=32)
    state = load_file("hf/model.safetensors")
    state[name].view(-1)[-3] = value
    save_file(state, "hf/model.safetensors", {"format": "pt"})
    with refusal(DataError, "model.safetensors", name, abs(value)):
        streamconv.convert("hf", "model.gguf", **options)


def test_a_copied_block_whose_scale_is_nan_is_refused():
    saved_model("llama")
    streamconv.convert("hf", "first.gguf", quantize="q8_0")
    with open("first.gguf", "r+b") as file:
        file.seek(tensors_of("first.gguf")["blk.1.attn_k.weight"].data_offset + 34 * 5)
        file.write(np.float16("nan").tobytes())
    with refusal(DataError, "blk.1.attn_k.weight", "NaN"):
        streamconv.convert("first.gguf", "copy.gguf")


def test_a_quantized_gguf_keeps_its_blocks_wherever_their_type_stays():
    saved_model("mixtral", width=256)
    streamconv.convert("hf", "first.gguf", quantize="q4_k_m")
    assert "dequantized" not in str(streamconv.convert("first.gguf", "copy.gguf").plan.result)
    streamconv.convert("first.gguf", "again.gguf", quantize="q4_k_m")
    assert contents("first.gguf") == contents("copy.gguf") == contents("again.gguf")

    streamconv.convert("first.gguf", "wide.gguf", dtype="fp32")
    wide = tensors_of("wide.gguf")
    for name, tensor in tensors_of("first.gguf").items():
        np.testing.assert_array_equal(wide[name].data, gguf.dequantize(tensor.data, tensor.tensor_type))

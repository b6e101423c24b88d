"""Writing llm.c's model.bin: its bytes, and the models that it cannot hold."""

import struct
from pathlib import Path

import pytest

import streamconv
from streamconv.errors import LayoutError
from tests.support.models import meta_state
from tests.support.plain import contents, refusal
from tests.support.sources import hf_folder, llmc_gpt2, llmc_llama


@pytest.mark.parametrize("version", [3, 5])
def test_writing_gpt2_gives_llmcs_own_bytes(version):
    streamconv.convert(llmc_gpt2(version=version), "hf")
    streamconv.convert("hf", "back.bin", to="llmc")
    assert contents("back.bin") == contents("model.bin")


@pytest.mark.parametrize("tied", [False, True])
def test_writing_llama_gives_variant_c(tied):
    streamconv.convert(llmc_llama(meta_state(tied), "C"), "hf")
    streamconv.convert("hf", "back.bin", to="llmc")
    written, original = Path("back.bin").read_bytes(), Path("model.bin").read_bytes()
    assert (written[:32], written[36:48], written[2048:]) == (original[:32], original[36:48], original[2048:])
    (multiple,), (multiplier, *floats) = struct.unpack_from("<i", written, 32), struct.unpack_from("<3f", written, 1024)
    assert -(-int(multiplier * (8 * 48 // 3)) // multiple) * multiple == 80
    assert floats == pytest.approx([1e-5, 5e5])


@pytest.mark.parametrize(
    ("architecture", "config", "options", "names"),
    [
        ("gpt2", {}, {"dtype": "fp16"}, ["--dtype"]),
        ("gpt2", {"tie_word_embeddings": False}, {}, ["head", "tie_word_embeddings=true"]),
        ("gpt2", {"activation_function": "relu"}, {}, ["--set activation_function=gelu_new"]),
        ("gpt2", {"layer_norm_epsilon": 1e-6}, {}, ["--set layer_norm_epsilon=1e-05"]),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, {}, ["scale_attn_by_inverse_layer_idx=false"]),
        ("gpt2", {"n_inner": 100}, {}, ["n_inner", "100"]),
        ("llama", {"attention_bias": True}, {}, ["llmc-llama", "q_proj.bias"]),
        ("llama", {"head_dim": 16}, {}, ["head_dim"]),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, {}, ["rope_scaling"]),
        ("llama", {"rms_norm_eps": 1e-6}, {}, ["--set rms_norm_eps=1e-5"]),
        ("mistral", {}, {}, ["sliding_window", "4096"]),
    ],
)
def test_what_llmc_cannot_express_is_refused(architecture, config, options, names):
    hf_folder(architecture, **config)
    with refusal(LayoutError, *names):
        streamconv.convert("hf", "model.bin", to="llmc", **options)


def test_the_named_option_accepts_the_change():
    hf_folder("gpt2", activation_function="relu")
    streamconv.convert("hf", "model.bin", to="llmc", set={"activation_function": "gelu_new"})
    assert streamconv.inspect("model.bin").source.format == "llm.c GPT-2, version 3"

"""Each transform in the table, and one that a test adds to it, against numpy."""

from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors import deserialize

import streamconv
from streamconv.core.dtypes import BY_NAME, F8_E4M3
from streamconv.core.tensors import copy_of
from tests.support.numpy_models import arrays, assert_same_arrays, edit_model, random_adapter, random_llama
from tests.support.plain import document, refused
from tests.support.trial_ops import quantized, with_transform

MODULES = ["model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"]
UP = "model.layers.0.mlp.up_proj.weight"
BY_ROW = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
INT8 = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": BY_ROW}},
}


@pytest.fixture
def weights():
    return arrays(random_llama())


def assert_close(actual, expected, tolerance=1e-6):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, tolerance, 4 * tolerance, err_msg=name)


def save_as_int8(weights):
    """Quantize the folder's matrices, as llm-compressor does. Returns the weights that the codes stand for."""
    stored, meant = dict(weights), dict(weights)
    for name in (name for name in weights if name.endswith("_proj.weight")):
        stored[f"{name}_scale"] = scales = np.abs(weights[name]).max(1, keepdims=True) / 127
        stored[name] = np.rint(weights[name] / scales).astype(np.int8)
        meant[name] = stored[name] * scales
    edit_model("hf", stored, quantization_config=INT8)
    return meant


def test_a_cast_changes_the_tensors_and_the_config(weights):
    streamconv.convert("hf", "out", dtype="fp16")
    assert_same_arrays(arrays(), {name: array.astype(np.float16) for name, array in weights.items()})
    assert document("out/config.json")["dtype"] == "float16"


def test_a_quantized_model_is_copied_unless_a_dtype_is_asked_for(weights):
    meant = save_as_int8(weights)
    streamconv.convert("hf", "copy")
    assert_same_arrays(arrays("copy"), arrays("hf"))
    streamconv.convert("hf", "out", dtype="fp32")
    assert_same_arrays(arrays(), meant)
    assert ["quantization_config" in document(f"{folder}/config.json") for folder in ("copy", "out")] == [True, False]


@pytest.mark.parametrize(("config", "scale"), [({}, 6 / 3), ({"use_rslora": True}, 6 / 3**0.5)])
def test_an_adapter_is_merged(weights, config, scale):
    products = random_adapter(MODULES, **config)
    streamconv.convert("hf", "out", lora="adapter")
    assert_close(arrays(), weights | {name: weights[name] + scale * each for name, each in products.items()})
    streamconv.verify("hf", "out", lora="adapter")


def test_an_adapter_for_another_model_is_refused(weights):
    random_adapter(MODULES, width=32)
    with refused("q_proj"):
        streamconv.convert("hf", "out", lora="adapter")


def test_a_model_is_dequantized_then_merged_then_cast(weights):
    meant, products = save_as_int8(weights), random_adapter(MODULES)
    streamconv.convert("hf", "out", lora="adapter", dtype="fp16")
    assert {array.dtype.name for array in arrays().values()} == {"float16"}
    assert_close(arrays(), meant | {name: meant[name] + 2 * each for name, each in products.items()}, 5e-4)


def quantizer(dtype, largest_code):
    def quantize(model, context):
        codes, scales = quantized(model.tensors[UP], dtype, largest_code)
        both = {UP: copy_of(UP, codes), f"{UP}_scale": copy_of(f"{UP}_scale", scales)}
        return replace(model, tensors=model.tensors | both)

    return quantize


def test_a_cast_leaves_an_added_quantizers_integers_and_scales_alone(weights, monkeypatch):
    with_transform(monkeypatch, quantizer(BY_NAME["int8"], 127))
    streamconv.convert("hf", "out", dtype="fp32")
    scales = (np.abs(weights[UP]).max(1, keepdims=True) / 127).astype(np.float16)
    codes = np.rint((weights[UP] / scales).clip(-127, 127)).astype(np.int8)
    assert_same_arrays(arrays(), weights | {UP: codes, f"{UP}_scale": scales})
    streamconv.verify("hf", "out", dtype="fp32")


def test_a_cast_leaves_its_fp8_codes_alone_though_they_are_floats(weights, monkeypatch):
    with_transform(monkeypatch, quantizer(F8_E4M3, 448))
    found = []
    for folder, dtype in (("plain", None), ("cast", "bf16")):
        streamconv.convert("hf", folder, dtype=dtype)
        found.append(dict(deserialize(Path(folder, "model.safetensors").read_bytes())))
    plain, cast = found
    assert [cast[name]["dtype"] for name in (UP, f"{UP}_scale", "lm_head.weight")] == ["F8_E4M3", "F16", "BF16"]
    assert (cast[UP], cast[f"{UP}_scale"]) == (plain[UP], plain[f"{UP}_scale"])

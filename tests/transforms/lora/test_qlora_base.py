"""An adapter that records a bitsandbytes base is merged into another base only on request."""

import pytest

import streamconv
from tests.support.adapters import adapt, set_in_config
from tests.support.bitsandbytes import quantized_model
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import refusal


@pytest.mark.parametrize(
    "record", [{"base_model_name_or_path": "unsloth/Llama-3.2-1B-bnb-4bit"}, {"unsloth_load_in_4bit": True}]
)
def test_the_unquantized_base_is_refused_until_the_difference_is_accepted(record):
    adapt(quantized_model("LlamaForCausalLM"), target_modules="all-linear")
    streamconv.convert("plain", "unrecorded", lora="adapter")
    set_in_config(**record)
    streamconv.convert("in", "trained", lora="adapter")
    with refusal(streamconv.ConfigError, "bitsandbytes", "--ignore-key quantization_config"):
        streamconv.convert("plain", "out", lora="adapter")
    streamconv.convert("plain", "out", lora="adapter", ignore_key=["quantization_config"])
    assert_same_bits(tensors("out"), tensors("unrecorded"))

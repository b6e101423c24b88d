"""What `inspect` counts."""

import json

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from tests.support.bitsandbytes import quantized_model
from tests.support.models import HEADS, LinearGpt2
from tests.support.numpy_models import random_adapter
from tests.support.outputs import tensors
from tests.support.plain import command
from tests.support.sources import hf_folder, save_mixed


def test_each_dtype_has_its_parameters_and_bytes():
    assert json.loads(command("inspect", save_mixed(), "--json").stdout)["dtypes"] == {
        "bfloat16": {"tensors": 2, "parameters": 20, "bytes": 40},
        "float32": {"tensors": 1, "parameters": 2, "bytes": 8},
        "int64": {"tensors": 1, "parameters": 1, "bytes": 8},
    }
    assert "bfloat16: 20 parameters, 40 B, in 2 tensors" in command("inspect", "in.safetensors").stdout


@pytest.mark.parametrize("options", [{}, {"set": {"n_head": HEADS}}])
def test_a_tied_head_counts_once_and_a_mask_not_at_all(options):
    model = LinearGpt2()
    torch.save(model.state_dict() | {"blocks.0.attn.mask": torch.ones(4, 4)}, "model.pt")
    counted = streamconv.inspect("model.pt", **options).dtypes["float32"]
    assert counted.parameters == sum(parameter.numel() for parameter in model.parameters())


def test_a_mask_that_a_copy_would_keep_is_no_parameter():
    hf_folder("gpt2")
    weights = tensors("hf")
    masks = {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    save_file(weights | masks, "hf/model.safetensors", {"format": "pt"})
    assert streamconv.inspect("hf").dtypes["float32"].parameters == sum(each.numel() for each in weights.values())


@pytest.mark.parametrize("base", ["owner/base", None])
def test_an_adapter_is_shown_with_its_base_and_the_command_that_merges_it(base):
    random_adapter(["model.layers.0.self_attn.q_proj"], base_model_name_or_path=base)
    shown = str(streamconv.inspect("adapter"))
    assert all(each in shown for each in ("PEFT adapter", base or "unnamed", "--lora adapter"))


def test_a_quantized_model_is_shown_with_its_scheme():
    quantized_model("LlamaForCausalLM")
    assert "4 bits (bitsandbytes)" in str(streamconv.inspect("in"))
    assert "quantized" not in str(streamconv.inspect("plain"))

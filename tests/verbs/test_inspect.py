"""What `inspect` counts, and what --keep leaves."""

import json

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from tests.support.models import HEADS, LinearGpt2
from tests.support.outputs import assert_logits, tensors
from tests.support.plain import command, refused
from tests.support.sources import hf_folder


def save_mixed():
    state = {"a.0.weight": torch.ones(3, 5).bfloat16(), "a.1.weight": torch.ones(5).bfloat16()}
    save_file(state | {"a.1.bias": torch.ones(2), "b.count": torch.tensor(7)}, "in.safetensors")
    return "in.safetensors"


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


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({"keep": "a.{i}.weight"}, {"a.0.weight", "a.1.weight"}),
        ({"keep": ["*.bias", "b.*"]}, {"a.1.bias", "b.count"}),
        ({"keep": "a.*", "drop": "a.1.*"}, {"a.0.weight"}),
    ],
)
def test_keep_leaves_what_matches_and_is_not_dropped(options, left):
    result = streamconv.convert(save_mixed(), "out", **options)
    assert tensors().keys() == left
    assert len(result.plan.report.dropped) == 4 - len(left)


def test_keep_takes_one_model_of_two():
    models = {"student": LinearGpt2(), "teacher": LinearGpt2()}
    torch.save(torch.nn.ModuleDict(models).state_dict(), "both.pt")
    command("convert", "both.pt", "out", "--keep", "teacher.*", "--set", f"n_head={HEADS}")
    assert_logits(models["teacher"]())


def test_keep_cannot_make_half_a_model():
    torch.save(LinearGpt2().state_dict(), "model.pt")
    with refused("missing"):
        streamconv.plan("model.pt", keep="blocks.*", set={"n_head": HEADS})


def test_a_pattern_that_keeps_nothing_is_a_mistake():
    save_mixed()
    with refused("no tensor matches --keep c"):
        streamconv.plan("in.safetensors", keep=["a.*", "c.*"])

"""Layers and experts along the axes of one tensor."""

import pytest
import torch

import streamconv
from streamconv.core import plans
from streamconv.errors import LayoutError, MismatchError
from tests.support.outputs import assert_logits, assert_same_bits, tensors
from tests.support.plain import refusal
from tests.support.stacked import EXPERTS, LAYOUT, save, stacked_logits, stacked_state
from tests.support.trial_ops import scale_every_tensor


@pytest.mark.parametrize("spooled", [False, True])
def test_stacked_layers_and_experts_convert_both_ways(spooled, tiny_tiles, monkeypatch):
    if spooled:
        monkeypatch.setattr(plans, "CACHEABLE", 0)
    save(state := stacked_state())
    streamconv.convert("in", "out", from_="mine.toml")
    assert_logits(stacked_logits(state))
    plan = streamconv.convert("out", "back", to="mine.toml").plan
    assert (plan.disk_needed > plan.size) == spooled
    assert_same_bits(tensors("back"), state)
    streamconv.convert("back", "again", to="mine.toml")
    assert_same_bits(tensors("again"), state)


def test_an_index_may_be_in_the_name_and_the_axes_in_any_order():
    state = stacked_state()
    stored = {name: tensor for name, tensor in state.items() if name not in ("blocks.w_in", "blocks.w_out")}
    stored["blocks.w_in"] = state["blocks.w_in"].permute(2, 1, 0, 3, 4)
    stored |= {f"down.{e}": state["blocks.w_out"][:, e].clone() for e in range(EXPERTS)}
    layout = LAYOUT.replace('["i", "e", "piece"]', '["piece", "e", "i"]')
    save(stored, layout.replace('"blocks.w_out"', '"down.{e}"').replace('["i", "e"]', '["i"]'))
    streamconv.convert("in", "out", from_="mine.toml")
    assert_logits(stacked_logits(state))


def test_a_strided_stack_in_a_pytorch_file():
    state = stacked_state()
    save(state)
    torch.save({name: t.transpose(0, -1).contiguous().transpose(0, -1) for name, t in state.items()}, "in/state.pt")
    streamconv.convert("in/state.pt", "out", from_="mine.toml")
    assert_logits(stacked_logits(state))


def test_a_computed_stack(monkeypatch, tiny_tiles):
    save(stacked_state())
    streamconv.convert("in", "plain", from_="mine.toml")
    scale_every_tensor(monkeypatch, 2.0)
    streamconv.convert("in", "out", from_="mine.toml")
    assert_same_bits(tensors(), {name: tensor * 2 for name, tensor in tensors("plain").items()})


def test_a_stack_that_lacks_a_layer_is_the_one_to_be_blamed():
    state = stacked_state()
    save(state | {"blocks.out": state["blocks.out"][:1]})
    with refusal(MismatchError, "wrong shape", "blocks.out", "[1, 48, 48]", "[2, 48, 48]"):
        streamconv.convert("in", "out", from_="mine.toml")


@pytest.mark.parametrize(
    ("old", "new", "kind", "names"),
    [
        ('["i", "e"]', '["i"]', LayoutError, ["blocks.w_out", "{e}", "stack"]),
        ('["i", "e"]', '["i", "e", "e"]', LayoutError, ["blocks.w_out", "{e}", "once"]),
        ('["i", "e"]', '["i", "expert"]', LayoutError, ["blocks.w_out", "placeholder"]),
        ('["i", "e"]', '["e", "i"]', MismatchError, ["wrong shape", "blocks.w_out"]),
        ('{ stack = ["i"], transpose', '{ stack = ["i", "piece"], transpose', LayoutError, ["blocks.qkv", "shape"]),
        ('architecture = "mixtral"', 'architecture = "qwen2"', LayoutError, ["num_experts_per_tok", "qwen2"]),
    ],
)
def test_a_mistake_names_the_rule_at_fault(old, new, kind, names):
    assert old in LAYOUT
    save(stacked_state(), LAYOUT.replace(old, new))
    with refusal(kind, *names):
        streamconv.convert("in", "out", from_="mine.toml")

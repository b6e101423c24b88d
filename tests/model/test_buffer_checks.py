"""Stored RoPE tables and masks are checked against the config that is written."""

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.errors import DataError
from tests.support.models import (
    HEAD,
    MLP,
    POSITIONS,
    TOKENS,
    VOCAB,
    angles,
    fused_logits,
    fused_state,
    meta_logits,
    meta_state,
)
from tests.support.outputs import assert_logits, tensors
from tests.support.plain import document, refusal
from tests.support.sources import PARAMS, fused, hf_model, llama2c, meta

SQUARE = torch.ones(POSITIONS, POSITIONS)
# Each makes a table from the complex one, whose shape is (positions, pairs).
TABLES = {
    "rope.inv_freq": lambda turns: turns[1].angle(),
    "layers.1.attn.rotary.inv_freq": lambda turns: turns[1].angle().half(),
    "freqs_cis": lambda turns: turns,
    "rope.cache": lambda turns: torch.view_as_real(turns).bfloat16(),
    "rope.sin_cached": lambda turns: turns.imag.repeat(1, 2)[None, None],
}


def saved_with(model, buffers):
    model.save_pretrained("in")
    save_file(tensors("in") | buffers, "in/model.safetensors")
    return model(TOKENS).logits[0].detach()


@pytest.mark.parametrize("name", TABLES)
def test_a_table_of_another_theta_is_refused_with_the_option_that_fits(name):
    state = fused_state()
    fused(state | {name: TABLES[name](angles(POSITIONS, 2e4)[:, 0]).clone()})
    with refusal(DataError, name, "RoPE", "--set rope_theta=20000"):
        streamconv.convert("checkpoint", "out")
    streamconv.convert("checkpoint", "out", set={"rope_theta": 20000})
    assert_logits(fused_logits(state, theta=2e4))


def test_a_dropped_table_lets_rope_be_changed_on_purpose():
    meta(state := meta_state())
    with refusal(DataError, "rope.freqs", "RoPE", "--drop rope.freqs"):
        streamconv.convert("checkpoint", "out", set={"rope_theta": 50})
    streamconv.convert("checkpoint", "out", set={"rope_theta": 50}, drop=["rope.freqs"])
    assert_logits(meta_logits(state, theta=50))


def test_a_table_shows_whether_rope_was_scaled():
    state, params = meta_state(), PARAMS | {"rope_theta": 5e5}
    meta(state | {"rope.freqs_cis": angles(POSITIONS, 5e5, scaled=True)[:, 0]}, params=params)
    with refusal(DataError, "freqs_cis", "RoPE", "scaling", "--config"):
        streamconv.convert("checkpoint", "out")
    meta(
        state | {"rope.freqs_cis": angles(POSITIONS, 5e5, scaled=True)[:, 0]}, params=params | {"use_scaled_rope": True}
    )
    streamconv.convert("checkpoint", "out")
    assert_logits(meta_logits(state, theta=5e5, scaled=True))


def test_llama2cs_tables():
    llama2c(state := meta_state(), version=0, theta=1e6)
    with refusal(DataError, "RoPE", "--set rope_theta=1000000"):
        streamconv.convert("model.bin", "out")
    streamconv.convert("model.bin", "out", set={"rope_theta": 1e6})
    assert_logits(meta_logits(state, theta=1e6))


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("gpt_neox", "gpt_neox.layers.1.attention.rotary_emb.inv_freq"),  # which rotates half of each head here
    ],
)
@pytest.mark.parametrize("scaling", [{"rope_type": "default"}, {"rope_type": "yarn", "factor": 4.0}])
def test_the_table_that_transformers_computes_fits_only_its_own_config(architecture, name, scaling):
    share = {"partial_rotary_factor": 0.5} if architecture == "gpt_neox" else {}
    model = hf_model(architecture, rope_parameters={"rope_theta": 900.0} | scaling | share)
    table = model.base_model.rotary_emb.inv_freq
    assert len(table) == HEAD // 2 * share.get("partial_rotary_factor", 1)
    expected = saved_with(model, {name: table})
    streamconv.convert("in", "out")
    assert_logits(expected)
    saved_with(model, {name: table.square()})
    with refusal(DataError, "inv_freq", "RoPE", "900"):
        streamconv.convert("in", "other")


def test_a_table_shows_how_much_of_each_head_has_rope():
    model = hf_model(
        "gpt_neox", rope_parameters={"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    )
    whole_head = 1e4 ** -(torch.arange(0, HEAD, 2) / HEAD)
    saved_with(model, {"gpt_neox.layers.1.attention.rotary_emb.inv_freq": whole_head})
    with refusal(DataError, "inv_freq"):
        streamconv.convert("in", "out")


@pytest.mark.parametrize("mask", [SQUARE.tril(), SQUARE.triu(1).bool(), torch.full_like(SQUARE, -torch.inf).triu(1)])
def test_a_causal_mask_in_any_form_is_accepted_in_any_layout(mask):
    state = fused_state()
    fused(state | {"layers.0.attn.mask": mask})
    streamconv.convert("checkpoint", "out")
    assert_logits(fused_logits(state))


@pytest.mark.parametrize("mask", [SQUARE, SQUARE.tril().triu(-3)])
def test_a_mask_that_is_not_causal_is_refused_in_any_layout(mask):
    meta(meta_state() | {"layers.1.attention.mask": mask})
    with refusal(DataError, "layers.1.attention.mask", "causal"):
        streamconv.convert("checkpoint", "out")


def test_a_mask_must_have_the_configs_window():
    state, name = meta_state(), "layers.0.attention.mask"
    params = PARAMS | {"vocab_size": VOCAB, "head_dim": HEAD, "hidden_dim": MLP, "rope_theta": 1e4, "sliding_window": 4}
    meta(state | {name: SQUARE.tril().triu(-3)}, params=params)
    streamconv.convert("checkpoint", "out")
    assert document("out/config.json")["sliding_window"] == 4
    meta(state | {name: SQUARE.tril().triu(-4)}, params=params)
    with refusal(DataError, "attention.mask", "sliding window", "4"):
        streamconv.convert("checkpoint", "other")

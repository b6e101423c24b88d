"""A trainer's default applies only to that trainer's own, complete config. Otherwise the value is asked for."""

import pytest
import torch

import streamconv
from streamconv.core.config import MissingValuesError
from tests.support.models import (
    HEADS,
    LAYERS,
    POSITIONS,
    VOCAB,
    WIDTH,
    LinearGpt2,
    fused_logits,
    fused_state,
    meta_logits,
    meta_state,
    nanogpt_state,
)
from tests.support.outputs import assert_logits
from tests.support.plain import refusal, write
from tests.support.sources import FUSED_CONFIG, PARAMS, fused

WITHOUT_THETA = FUSED_CONFIG.replace("rope_theta: 500000.0\n", "")
SIZES = {"n_layer": LAYERS, "n_head": HEADS, "n_embd": WIDTH, "block_size": POSITIONS, "vocab_size": VOCAB}


@pytest.mark.parametrize(
    "line",
    [
        "defaults:\n  - base\n  - _self_",
        "_base_: ../base.py",
        "extends: small",
        "from: base.yaml",
        "base_config: base.yaml",
    ],
)
def test_a_config_that_inherits_is_asked_for_theta(line):
    fused(state := fused_state(), f"{line}\n{WITHOUT_THETA}")
    with refusal(MissingValuesError, "config.yaml", "--set rope_theta=VALUE"):
        streamconv.convert("checkpoint", "out")
    streamconv.convert("checkpoint", "out", set={"rope_theta": 300, "rms_norm_eps": 1e-6})
    assert_logits(fused_logits(state, theta=300))


@pytest.mark.parametrize("line", ["", "defaults: [_self_]", "base: null"])
def test_a_complete_config_gets_its_trainers_theta(line):
    fused(state := fused_state(), f"{line}\n{WITHOUT_THETA}")
    streamconv.convert("checkpoint", "out")
    assert_logits(fused_logits(state, theta=1e4))


def test_a_partial_config_is_asked_for_theta():
    write("in/params.json", {key: PARAMS[key] for key in ("n_heads", "n_kv_heads", "norm_eps")})
    torch.save(state := meta_state(), "in/consolidated.00.pth")
    with refusal(MissingValuesError, "--set rope_theta=VALUE"):
        streamconv.convert("in", "out")
    streamconv.convert("in", "out", set={"rope_theta": 300})
    assert_logits(meta_logits(state, theta=300))


@pytest.mark.parametrize("entry", ["config", "hparams", None])
def test_the_gelu_is_asked_for_unless_nanogpt_wrote_the_checkpoint(entry):
    model, settings = LinearGpt2(gelu="tanh"), SIZES | {"bias": True, "dropout": 0.0}
    write("in/config.json", {} if entry else settings)
    torch.save({"model": nanogpt_state(model)} | ({entry: settings} if entry else {}), "in/ckpt.pt")
    with refusal(MissingValuesError, "--set activation_function=VALUE"):
        streamconv.convert("in", "out")
    streamconv.convert("in", "out", set={"activation_function": "gelu_new"})
    assert_logits(model())


def test_nanogpts_own_checkpoint_has_the_exact_gelu():
    model = LinearGpt2(gelu="none")
    torch.save({"model": nanogpt_state(model), "model_args": SIZES | {"bias": True, "dropout": 0.0}}, "ckpt.pt")
    streamconv.convert("ckpt.pt", "out")
    assert_logits(model())

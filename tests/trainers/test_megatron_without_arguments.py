"""What is asked for a Megatron checkpoint that does not record its arguments."""

from pathlib import Path

import pytest

import streamconv
from tests.support.plain import mentions, noted, refusal
from tests.support.sources import hf_folder

FLAGS = {"layernorm_zero_centered_gamma": False, "rotary_interleaved": False}
ASKED = FLAGS | {"num_attention_heads": 4, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "rope_scaling": None}
WEIGHTS = "bare/model.safetensors"


@pytest.fixture(autouse=True)
def _weights():
    hf_folder("llama", "hf", hidden_size=32, num_attention_heads=4, num_key_value_heads=2, head_dim=16)
    streamconv.convert("hf", "bare", to="megatron")
    for path in Path("bare").glob("*.json"):
        path.unlink()


def test_a_hint_names_megatrons_flag():
    with refusal(streamconv.ConfigError, "--num-attention-heads", "--config"):
        streamconv.plan(WEIGHTS)


def test_a_wider_head_is_blamed_on_neither_a_rank_nor_set():
    with refusal(streamconv.MismatchError, "--set head_dim=16") as caught:
        streamconv.plan(WEIGHTS, set=ASKED)
    assert not mentions(str(caught.value), "rank")
    assert not mentions(caught.value.advice, "--set")
    assert streamconv.plan(WEIGHTS, set=ASKED | {"head_dim": 16}).architecture == "llama"


@pytest.mark.parametrize("config", ["hf", "hf/config.json"])
def test_config_is_not_advised_again(config):
    with refusal(streamconv.ConfigError, *FLAGS) as caught:
        streamconv.plan(WEIGHTS, config=config)
    assert not mentions(caught.value.advice, "--config")
    assert noted(streamconv.plan(WEIGHTS, config=config, set=FLAGS).notes, "config", "--use-rope-scaling")

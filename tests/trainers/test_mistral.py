"""Mistral's consolidated.safetensors, and its params.json."""

import pytest

import streamconv
from streamconv.errors import ConfigError
from tests.support.outputs import assert_logits
from tests.support.plain import document, refusal
from tests.support.titan import CHOSEN, EXPERTS, Model, save_consolidated


@pytest.mark.parametrize("key", ["max_position_embeddings", "max_seq_len"])
def test_the_context_length_is_the_models_own(key):
    model = Model("mistral", "mistral")
    streamconv.convert(save_consolidated(model.state, model.params() | {key: 65536}), "out")
    config = document("out/config.json")
    assert config["max_position_embeddings"] == 65536
    assert config["sliding_window"] is None  # left out, it would mean 4096


def test_a_window_under_its_other_key_and_nulls_are_read():
    model = Model("mistral", "mistral", window=4)
    params = model.params() | dict.fromkeys(["moe", "vision_encoder", "yarn", "q_lora_rank"])
    params["_sliding_window"] = params.pop("sliding_window")
    streamconv.convert(save_consolidated(model.state, params), "out")
    assert_logits(model.forward())


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("sliding_window", [None, 4]),
        ("llama_4_scaling", {"original_max_position_embeddings": 8, "beta": 0.1}),
        ("yarn", {"original_max_position_embeddings": 8, "factor": 16, "apply_scale": False, "beta": 32, "alpha": 1}),
        ("activation", "gelu"),
    ],
)
def test_a_setting_that_mistrals_class_lacks_is_refused_by_name(key, value):
    model = Model("mistral", "mistral")
    save_consolidated(model.state, model.params() | {key: value})
    with refusal(ConfigError, key):
        streamconv.convert("run", "out")


@pytest.mark.parametrize(("key", "value"), [("routed_scale", 2.5), ("num_expert_groups", 5)])
def test_a_router_that_mixtral_lacks_is_refused_by_name(key, value):
    model = Model("mistral", "mixtral")
    router = {"num_experts": EXPERTS, "num_experts_per_tok": CHOSEN, key: value}
    save_consolidated(model.state, model.params() | {"moe": router})
    with refusal(ConfigError, key):
        streamconv.convert("run", "out")

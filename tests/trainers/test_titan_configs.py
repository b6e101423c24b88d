"""torchtitan records no config, so the one that is given must be one that the run can have had."""

import shutil

import pytest

import streamconv
from tests.support.outputs import assert_logits, logits
from tests.support.plain import document, refusal, write
from tests.support.sources import hf_folder

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def run_from(folder):
    """The checkpoint to start from, and a run that has saved only its weights."""
    streamconv.convert(folder, "start", to="torchtitan", format="dcp")
    shutil.copytree("start", "run", ignore=shutil.ignore_patterns("*.json", "*.py"))


@pytest.mark.parametrize(
    ("key", "given", "used"),
    [
        ("rope_scaling", YARN, None),
        ("rope_scaling", {"rope_type": "dynamic", "factor": 4.0}, None),
        ("hidden_act", "gelu", "silu"),
    ],
)
def test_a_setting_that_torchtitan_cannot_compute_is_refused(key, given, used):
    run_from(hf_folder("qwen3"))
    config = document("hf/config.json")
    config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], key: given}
    with refusal(streamconv.ConfigError, "torchtitan", f"--set {key}", f"--ignore-key {key}"):
        streamconv.convert("run", "out", config=config)
    streamconv.convert("run", "out", config=config, set={key: used})
    assert_logits(logits("hf"))
    assert streamconv.plan("run", config=config, ignore_key=[key]).config[key].value == given


def test_llama_3_0s_folder_does_not_decide_whether_the_run_scaled_rope():
    run_from(hf_folder("llama", rope_theta=500000.0))
    with refusal(streamconv.ConfigError, "--set rope_scaling.factor=8", "--set rope_scaling=null"):
        streamconv.convert("run", "out", config="hf")
    streamconv.convert("run", "out", config="hf", set={"rope_scaling": None})
    assert_logits(logits("hf"))
    assert streamconv.plan("run", config="start").config["rope_scaling"].value is None


@pytest.mark.parametrize(
    ("model_type", "key", "value", "own_key"),
    [
        ("mistral", "sliding_window", 4, "sliding_window_size"),
        ("qwen3", "rope_scaling", YARN | {"attention_factor": 1.0}, "rope_scaling"),
    ],
)
def test_a_key_that_was_deleted_from_model_args_is_off_as_in_the_recipe(model_type, key, value, own_key):
    run_from(hf_folder(model_type, **{key: value}))
    assert streamconv.plan("run", config="start").config[key].value
    arguments = document("start/model_args.json")
    del arguments[own_key]
    write("start/model_args.json", arguments)
    assert streamconv.plan("run", config="start").config[key].value is None

"""litgpt's folders, read and written."""

import pickle
import re
import zipfile
from pathlib import Path

import pytest
import torch
import yaml

import streamconv
from streamconv.errors import ConfigError, LayoutError, SourceError
from tests.support import litgpt
from tests.support.litgpt import EXPERTS, LLAMA
from tests.support.outputs import assert_logits, tensors
from tests.support.plain import document, refusal, write

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_seq_len": 12}
YARN = {"factor": 4.0, "beta_fast": 32, "beta_slow": 1, "original_max_seq_len": 8}
WINDOW = {"sliding_window_size": 4, "sliding_window_indices": [1, 1]}
MODELS = {
    "llama": {},
    "llama-biases": {"bias": True},
    "llama-3": {"rope_adjustments": LLAMA3},
    "llama-linear": {"rope_adjustments": {"factor": 4.0}},
    "llama-condensed": {"rope_condense_ratio": 8},
    "mistral": WINDOW,
    "mixtral": EXPERTS,
    "mixtral-narrow": EXPERTS | WINDOW | {"moe_intermediate_size": 24},
    "qwen2": {"attn_bias": True},
    "qwen3": {"norm_qk": True, "head_size": 16},
    "qwen3_moe": EXPERTS | {"norm_qk": True, "moe_intermediate_size": 24, "first_k_dense_replace": 1},
}


def saved(config=LLAMA):
    state = litgpt.random_model(config)
    litgpt.save(config, state)
    return state


@pytest.mark.parametrize("name", MODELS)
def test_the_logits_are_litgpts_both_ways(name):
    config = LLAMA | MODELS[name]
    expected = litgpt.forward(config, saved(config))
    streamconv.convert("run", "out")
    assert document("out/config.json")["model_type"] == name.split("-")[0]
    assert_logits(expected)

    streamconv.convert("out", "back", to="litgpt")
    written = yaml.safe_load(Path("back/model_config.yaml").read_text())
    assert written.keys() <= config.keys()  # litgpt rejects any other
    assert (written["rotary_percentage"], written["parallel_residual"], written["bias"]) == (1, False, config["bias"])
    torch.testing.assert_close(litgpt.forward(written, tensors("back")), expected)


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_the_older_grouped_qkv(name):
    config = LLAMA | MODELS[name]
    state = litgpt.random_model(config, qkv="attn")
    streamconv.convert(litgpt.save(config, {"model": state, "iter_num": 3}), "out")
    assert_logits(litgpt.forward(config, state))


@pytest.mark.parametrize("model_type", ["gpt_neox", "llama"])
def test_the_config_json_that_it_copies_in_is_not_read(model_type):
    state = saved()
    write("run/config.json", {"model_type": model_type, "rope_theta": 7.0, "tie_word_embeddings": True})
    streamconv.convert("run", "out")
    assert_logits(litgpt.forward(LLAMA, state))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("mlp_class_name", "GemmaMLP"),
        ("norm_class_name", "LayerNorm"),
        ("rotary_percentage", 0.5),
        ("parallel_residual", True),
        ("rope_interleave", True),
        ("scale_embeddings", True),
        ("attention_scores_scalar", 144),
        ("final_logit_softcapping", 30.0),
        ("sliding_window_indices", [1, 0]),
        ("rope_adjustments", YARN),
        ("name", "Gemma-2b"),
    ],
)
def test_a_model_that_would_give_different_outputs_is_refused_by_key(key, value):
    saved(LLAMA | {key: value})
    with refusal(ConfigError, key):
        streamconv.convert("run", "out")
    streamconv.convert("run", "out", from_="none")


@pytest.mark.parametrize("adjustments", [LLAMA3, {"factor": 8.0}])
def test_a_second_rope_scaling_is_not_lost(adjustments):
    saved(LLAMA | {"rope_adjustments": adjustments, "rope_condense_ratio": 8})
    with refusal(ConfigError, "rope_condense_ratio"):
        streamconv.convert("run", "out")


def test_the_key_is_named_even_when_the_tensors_do_not_fit():
    config = LLAMA | {"post_mlp_norm": True}
    litgpt.save(config, litgpt.random_model(config) | {"transformer.h.0.post_mlp_norm.weight": torch.ones(48)})
    with refusal(ConfigError, "post_mlp_norm", "True"):
        streamconv.convert("run", "out")


def test_a_key_that_is_left_out_has_litgpts_default():
    state = saved({key: value for key, value in LLAMA.items() if key != "rotary_percentage"})
    with refusal(ConfigError, "rotary_percentage", "0.25", "model_config.yaml", "--set rotary_percentage=1"):
        streamconv.convert("run", "out")
    streamconv.convert("run", "out", set={"rotary_percentage": 1})
    assert_logits(litgpt.forward(LLAMA, state))


@pytest.mark.parametrize(
    ("name", "changes", "key"),
    [
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_scaling"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
    ],
)
def test_what_litgpt_cannot_compute_is_not_written(name, changes, key):
    saved(LLAMA | MODELS[name])
    streamconv.convert("run", "out")
    write("out/config.json", document("out/config.json") | changes)
    with refusal(LayoutError, key):
        streamconv.convert("out", "back", to="litgpt")


def test_its_own_writer_numbers_the_storages():
    """`litgpt download` saves so. Each key is an integer, where torch's is a string of digits."""
    state = saved()
    with zipfile.ZipFile("run/lit_model.pth") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    text_key = re.compile(rb"X[\x01\x02]\0\0\0([0-9]+)(?=[qr])")
    members["lit_model/data.pkl"], count = text_key.subn(
        lambda found: pickle.BININT1 + bytes([int(found[1])]), members["lit_model/data.pkl"]
    )
    assert count == len(state)
    with zipfile.ZipFile("run/lit_model.pth", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    streamconv.convert("run", "out")
    assert_logits(litgpt.forward(LLAMA, state))


def test_a_run_gives_its_final_model_or_else_its_newest_whole_step():
    for name in ("step-00000010", "step-00000020", "step-00000030"):
        litgpt.save(LLAMA, {"model": litgpt.random_model(LLAMA)}, f"run/{name}")
    Path("run/step-00000030/model_config.yaml").unlink()
    assert "step-00000020" in str(streamconv.plan("run").source.place)
    litgpt.save(LLAMA, litgpt.random_model(LLAMA), "run/final")
    assert "final" in str(streamconv.plan("run").source.place)


def test_an_adapter_is_not_taken_for_the_model():
    for name in ("step-000010", "final"):
        litgpt.save(LLAMA, {"model": {"transformer.h.0.attn.qkv.lora_A": torch.ones(2, 48)}}, f"run/{name}")
        Path(f"run/{name}/lit_model.pth").rename(f"run/{name}/lit_model.pth.lora")
    with refusal(SourceError, "litgpt merge_lora"):
        streamconv.plan("run")
    torch.save(litgpt.random_model(LLAMA), "run/final/lit_model.pth")
    assert streamconv.plan("run").kind == "known model"

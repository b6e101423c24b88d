"""An architecture is a table. These add two, as docs/architecture.md says, and change nothing else."""

import pytest
import torch

import streamconv
from streamconv.architectures import ARCHITECTURES
from streamconv.architectures.llama import LLAMA
from streamconv.architectures.tables import Count, Field, Weight
from streamconv.mapping import finding
from tests.support.models import meta_state
from tests.support.outputs import assert_logits, assert_same_bits, logits, tensors
from tests.support.plain import document, refused, write
from tests.support.sources import PARAMS, hf_folder, meta

WINDOW = {"sliding_window": Field(Count | None, usual=None, transformers=4096, computes=True)}
MISTRAL = LLAMA.extend("mistral", "MistralForCausalLM", fields=WINDOW, without=["attention_bias", "mlp_bias"])
EXPERT = "model.layers.{i}.block_sparse_moe.experts.{e}"
MIXTRAL = MISTRAL.extend(
    "mixtral",
    "MixtralForCausalLM",
    fields={"num_local_experts": Field(Count), "num_experts_per_tok": Field(Count, usual=2, computes=True)},
    weights={
        "model.layers.{i}.block_sparse_moe.gate.weight": Weight(("num_local_experts", "hidden_size")),
        f"{EXPERT}.w1.weight": Weight(("intermediate_size", "hidden_size")),
        f"{EXPERT}.w2.weight": Weight(("hidden_size", "intermediate_size")),
        f"{EXPERT}.w3.weight": Weight(("intermediate_size", "hidden_size")),
    },
    counts={"e": "num_local_experts"},
    without=[name for name in LLAMA.weights if ".mlp." in name],
)


@pytest.fixture(autouse=True)
def two_more(monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "mistral", MISTRAL)
    monkeypatch.setitem(ARCHITECTURES, "mixtral", MIXTRAL)
    yield
    finding.builtin.cache_clear()


@pytest.mark.parametrize("window", [3, None])
def test_the_config_picks_the_member_and_its_window_is_kept(window):
    hf_folder("mistral", sliding_window=window)
    assert streamconv.convert("hf", "out", from_="hf").plan.from_layout == "hf-mistral"
    assert document("out/config.json")["sliding_window"] == window
    assert_logits(logits("hf"))


def test_the_familys_layouts_serve_it_unless_they_would_lose_something():
    hf_folder("mistral", sliding_window=3)
    with refused("sliding_window = 3.*meta fixes it at None"):
        streamconv.convert("hf", "out", to="meta")
    meta(meta_state(), params=PARAMS | {"model_type": "mistral", "sliding_window": None})
    streamconv.convert("checkpoint", "out")
    assert document("out/config.json")["architectures"] == ["MistralForCausalLM"]


def test_a_second_index_needs_only_its_count():
    hf_folder("mixtral", num_local_experts=3, num_experts_per_tok=2)
    mine = streamconv.layouts("hf-mixtral").replace(f'"{EXPERT}.w1.weight" =', '"up.{e}.of.{i}" =')
    write("mine.toml", mine)
    streamconv.convert("hf", "mine", to="mine.toml")
    expected = tensors("hf")["model.layers.1.block_sparse_moe.experts.2.w1.weight"]
    assert torch.equal(tensors("mine")["up.2.of.1"], expected)
    streamconv.convert("mine", "out")
    assert_same_bits(tensors(), tensors("hf"))
    with refused(r"missing: up.1.of.\{0-1\}"):
        streamconv.convert("mine", "other", drop="up.1.of.{i}")


def test_a_new_value_must_say_what_the_family_does_without_it():
    with pytest.raises(ValueError, match="cap needs a `usual`"):
        LLAMA.extend("x", "X", fields={"cap": Field(float, computes=True)})


def family_layout(window):
    return write("mine.toml", streamconv.layouts("meta").replace("[config]", f"[config]\nsliding_window = {window}"))


@pytest.mark.parametrize(
    ("rule", "window"), [('"span"', 3), ("{ default = 3 }", 3), ('{ key = "span", default = 3 }', None)]
)
def test_a_users_layout_gives_the_member_back(rule, window):
    hf_folder("mistral", sliding_window=window)
    streamconv.convert("hf", "mine", to=family_layout(rule))
    streamconv.convert("mine", "out")
    assert_logits(logits("hf"))


def test_a_value_of_one_member_never_vanishes_into_another():
    meta(meta_state(), params=PARAMS | {"span": 3})
    mine = family_layout('"span"')
    with refused("span = 3"):
        streamconv.plan("checkpoint", from_=mine)
    meta(meta_state())
    assert streamconv.plan("checkpoint", from_=family_layout("{ default = 3 }")).architecture == "mistral"
    hf_folder("llama", rms_norm_eps=1e-5)
    with refused("mine.toml"):
        streamconv.plan("hf", to="mine.toml")

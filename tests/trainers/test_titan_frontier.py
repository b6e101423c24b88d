"""torchtitan's DeepSeek-V3, gpt-oss and Qwen3.5, against forward passes in its own terms."""

from functools import partial

import pytest
import torch

import streamconv
from streamconv.core.config import MissingValuesError
from streamconv.errors import ConfigError, DataError, LayoutError
from tests.support.frontier import loaded_logits
from tests.support.hollow import hollow_safetensors
from tests.support.outputs import tensors
from tests.support.plain import document, refusal, write
from tests.support.titan import save_titan
from tests.support.titan_frontier import EXPERTS, LAYERS, DeepSeek, GptOss, Qwen35

MODELS = {
    "deepseek": DeepSeek,
    "deepseek-without-q-rank": partial(DeepSeek, q_rank=0),
    "gpt-oss": GptOss,
    "qwen-with-experts": Qwen35,
    "qwen-dense": partial(Qwen35, "qwen3_5_text"),
}
RUNS = [
    (name, release) for name in MODELS for release in ("0.4", "0.3", "0.2") if release != "0.2" or "qwen" not in name
]
SIGMOID = {"scoring_func": "sigmoid"}


def save(model, release="0.4"):
    save_titan(model.saved_by(release), optimizer=False)
    return model


def assert_computes(model):
    torch.testing.assert_close(loaded_logits("out"), model.forward(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "release"), RUNS)
def test_the_result_has_the_trainers_logits(name, release):
    model = save(MODELS[name](), release)
    streamconv.convert("run", "out", config=model.config())
    assert_computes(model)


@pytest.mark.parametrize("name", ["deepseek", "gpt-oss", "qwen-with-experts", "qwen-dense"])
def test_one_question_asks_for_all_that_no_shape_shows(name):
    model = save(MODELS[name]())
    answers = model.settings() | (SIGMOID if name == "deepseek" else {})
    with refusal(MissingValuesError, "--config") as caught:
        streamconv.convert("run", "out")
    assert {each.partition("=")[0] for each in caught.value.arguments[1::2]} == answers.keys()
    streamconv.convert("run", "out", set=answers)
    assert document("out/config.json")["model_type"] == model.model_type
    assert_computes(model)


@pytest.mark.parametrize("release", ["0.4", "0.3"])
def test_a_multi_token_layer_follows_the_others(release):
    model = DeepSeek()
    model.add_mtp_layer()
    save(model, release)
    streamconv.convert("run", "out", config=model.config(), dtype="fp16")
    written, own = tensors(), {"shared_head.norm": "mtp_norm", "self_attn.o_proj": "attention.wo"}
    for name, stored in (own | {name: name for name in ("enorm", "hnorm", "eh_proj")}).items():
        assert written[f"model.layers.{LAYERS}.{name}.weight"].equal(
            model.state[f"mtp_layers.0.{stored}.weight"].half()
        )
    bias = written[f"model.layers.{LAYERS}.mlp.gate.e_score_correction_bias"]
    assert bias.equal(model.state["mtp_layers.0.feed_forward.expert_bias_E"])
    config = document("out/config.json")
    assert (config["num_hidden_layers"], config["num_nextn_predict_layers"]) == (LAYERS, 1)


def test_a_run_without_load_balancing_has_no_selection_bias():
    model = DeepSeek()
    model.state = {name: tensor for name, tensor in model.state.items() if "expert_bias" not in name}
    streamconv.convert("run", "out", config=save(model).config())
    assert_computes(model)


@pytest.mark.parametrize(
    ("change", "kind", "named"),
    [
        ({"scoring_func": "softmax"}, ConfigError, "scoring_func"),
        ({"moe_args": {"score_func": "softmax"}}, ConfigError, "score_func"),
        ({"rope_interleave": False}, ConfigError, "rope_interleave"),
        (
            {"rope_scaling": DeepSeek().settings()["rope_scaling"] | {"mscale_all_dim": 0}},
            ConfigError,
            "mscale_all_dim",
        ),
        (
            {"model_type": "deepseek_v2", "auto_map": {"AutoModel": "modeling.DeepseekV2Model"}},
            LayoutError,
            "deepseek_v2",
        ),
    ],
)
def test_a_config_that_the_trainer_or_the_class_cannot_compute_is_refused(change, kind, named):
    model = save(DeepSeek())
    with refusal(kind, named):
        streamconv.convert("run", "out", config=model.config() | change)


def hollow_debug_model(release):
    """A model with the vocabulary, the width, the depth and the experts of torchtitan's debugmodel."""
    model = DeepSeek()
    for i in range(LAYERS, 6):
        model.state |= {name: torch.empty(shape) for name, shape in model.block_shapes(f"layers.{i}.", i).items()}
    vocabulary, width = model.state["lm_head.weight"].shape
    sizes = {vocabulary: 2048, width: 256}
    shapes = {name: [sizes.get(size, size) for size in each.shape] for name, each in model.saved_by(release).items()}
    hollow_safetensors("weights.safetensors", shapes)
    return partial(streamconv.plan, "weights.safetensors", from_="torchtitan", config=model.config())


def test_a_flavour_that_routes_by_softmax_is_known_by_its_sizes():
    assert hollow_debug_model("0.4")().architecture == "deepseek_v3"
    plan = hollow_debug_model("0.3")
    with refusal(ConfigError, "softmax", "sigmoid"):
        plan()
    assert plan(set=SIGMOID).architecture == "deepseek_v3"


def test_a_releases_yarn_is_not_assumed_for_a_run_of_0_2():
    model = save(DeepSeek(), "0.2")
    write("base/config.json", model.config())
    with refusal(ConfigError, "seq_len"):
        streamconv.convert("run", "out", config="base")
    streamconv.convert("run", "out", config="base", set={"rope_scaling.factor": 8})
    assert_computes(model)


@pytest.mark.parametrize("make", [GptOss, Qwen35])
def test_a_selection_bias_that_the_class_lacks_must_be_zero(make):
    model = make()
    bias = model.state["layers.1.feed_forward.expert_bias_E"] = torch.zeros(EXPERTS)
    streamconv.convert("run", "out", config=save(model, "0.3").config())
    bias[2] = 1e-3
    save_titan(model.saved_by("0.3"), step=600, optimizer=False)
    with refusal(DataError, "expert_bias"):
        streamconv.convert("run", "other", config=model.config())

"""torchtitan's run folders, which record no config."""

from pathlib import Path

import pytest
import torch

import streamconv
from streamconv.core.config import MissingValuesError
from streamconv.errors import DataError, MismatchError
from tests.support.models import HEADS, WIDTH
from tests.support.outputs import assert_logits
from tests.support.plain import refusal, write
from tests.support.titan import CHOSEN, EPSILON, GENERATIONS, SELECTION_BIAS, THETA, Model, mlp_shapes, save_titan


def convert(model, folder="out", **options):
    streamconv.convert("run", folder, config=write("given.json", model.hf_config()), **options)


def test_the_last_finished_step_is_read_unless_one_is_chosen():
    models = {step: Model("0.4", "qwen3") for step in (90, 500, 1000)}
    for step, model in models.items():
        save_titan(model.state, step=step, optimizer=step == 90)
    Path("run/step-1000/.metadata").unlink()
    convert(models[500], "last")
    assert_logits(models[500].forward(), "last")
    convert(models[90], "chosen", step=90)
    assert_logits(models[90].forward(), "chosen")


@pytest.mark.parametrize("generation", GENERATIONS)
@pytest.mark.parametrize("member", ["llama", "qwen3", "qwen3_moe"])
def test_a_config_is_asked_for(generation, member):
    save_titan(Model(generation, member).state)
    with refusal(MissingValuesError, "--config"):
        streamconv.convert("run", "out")


@pytest.mark.parametrize("generation", GENERATIONS)
def test_a_few_values_stand_in_for_the_config_but_none_is_guessed(generation):
    model = Model(generation, "qwen3_moe")
    save_titan(model.state)
    needed = {"num_experts_per_tok": CHOSEN, "rope_theta": THETA}
    others = {"num_attention_heads": HEADS, "rms_norm_eps": EPSILON, "max_position_embeddings": 64}
    for key in needed:
        with refusal(MissingValuesError, key):
            streamconv.convert("run", "out", set=others | {k: value for k, value in needed.items() if k != key})
    streamconv.convert("run", "out", set=others | needed)
    assert_logits(model.forward())


@pytest.mark.parametrize(("generation", "name"), SELECTION_BIAS.items())
def test_a_trained_selection_bias_is_refused(generation, name):
    model = Model(generation, "qwen3_moe")
    model.state[f"layers.1.{name}"][-1] = 1e-3
    save_titan(model.state)
    write("given.json", model.hf_config())
    with refusal(DataError, "expert_bias"):
        convert(model)


def test_shared_experts_are_refused():
    model = Model("0.2", "qwen3_moe")
    shared = {name: torch.ones(shape) for name, shape in mlp_shapes("layers.0.moe.shared_experts", WIDTH).items()}
    save_titan(model.state | shared)
    write("given.json", model.hf_config())
    with refusal(MismatchError, "shared_experts"):
        convert(model)


@pytest.mark.parametrize("generation", GENERATIONS)
@pytest.mark.parametrize(("member", "other"), [("qwen3", "llama"), ("llama", "qwen3")])
def test_the_config_of_another_member_is_refused(generation, member, other):
    save_titan(Model(generation, member).state)
    write("given.json", Model(generation, other).hf_config())
    with refusal(MismatchError, "q_norm", "k_norm"):
        streamconv.convert("run", "out", config="given.json")


def test_a_config_that_ties_two_different_heads_is_refused():
    model = Model("0.4", "qwen3")
    save_titan(model.state)
    write("given.json", model.hf_config() | {"tie_word_embeddings": True})
    with refusal(DataError, "lm_head"):
        streamconv.convert("run", "out", config="given.json")

"""PyTorch files that hold no whole model: a trainer's own state, and one rank of several."""

import random
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch

from streamconv.formats.detect import open_checkpoint
from streamconv.formats.discovery.subfolders import NoModelError
from streamconv.formats.discovery.trainer_state import NoWeightsError
from streamconv.formats.torch.one_rank import OneRankError
from streamconv.options import Options
from tests.support.plain import mentions, refusal

MEGATRON = {
    "embedding.word_embeddings.weight": torch.ones(8, 4),
    "decoder.layers.0.mlp.linear_fc1.weight": torch.ones(4, 4),
}
LLAMA = {"model.embed_tokens.weight": torch.ones(8, 4), "model.layers.0.mlp.up_proj.weight": torch.ones(4, 4)}


def save(content, path="in/saved.pt"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path)
    return path


def opened(source, **options):
    return open_checkpoint(source, Options(**options))


def adam_state():
    weight = torch.nn.Parameter(torch.ones(3, 3))
    optimizer = torch.optim.AdamW([weight])
    weight.sum().backward()
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize(
    "make",
    [
        adam_state,
        lambda: [adam_state(), adam_state()],
        lambda: {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()},
        lambda: {"step": 3, "torch_manual_seed": torch.get_rng_state(), "cuda": [torch.zeros(16, dtype=torch.uint8)]},
        lambda: {"step": torch.tensor(5), "consumed_train_samples": torch.tensor(40)},
        lambda: Namespace(learning_rate=0.1),
    ],
)
def test_training_state_is_known_by_its_content(make):
    path = save(make(), "in/a.pt")
    for source in (path, "in"):
        with refusal(NoModelError if source == "in" else NoWeightsError):
            opened(source)
    save(LLAMA, "in/b.pt")
    assert opened("in").tensors.keys() == LLAMA.keys()


def test_an_optimizer_under_any_key_is_no_rival_of_the_weights():
    assert opened(save({"student": LLAMA, "adam": adam_state()})).tensors.keys() == LLAMA.keys()


def test_a_key_still_copies_training_state():
    assert opened(save(adam_state()), key=".").tensors.keys() == {
        f"state.0.{n}" for n in ("step", "exp_avg", "exp_avg_sq")
    }


def test_a_bookkeeping_name_that_the_user_gives_is_a_model_only_if_it_holds_weights():
    assert mentions(opened(save({"tokens": torch.arange(9)}, "data.pt")).incomplete, "data.pt")
    assert opened(save({"model": LLAMA, "optimizer": adam_state()}, "train_state.pt")).incomplete is None


def megatron(state=MEGATRON, **args):
    return {"model": state, "args": Namespace(**args), "iteration": 5}


def deepspeed(stage=2, **others):
    return {"module": LLAMA, "mp_world_size": 1, "ds_config": {"zero_optimization": {"stage": stage}}} | others


@pytest.mark.parametrize(
    ("content", "names"),
    [
        (megatron(tensor_model_parallel_size=2), ["tensor_model_parallel_size", "2"]),
        (
            megatron(tensor_model_parallel_size=2, padded_vocab_size=16, vocab_size=7),
            ["tensor_model_parallel_size", "2"],
        ),
        (megatron(pipeline_model_parallel_size=4, padded_vocab_size=8), ["pipeline_model_parallel_size", "4"]),
        (megatron(expert_model_parallel_size=2, padded_vocab_size=8), ["expert_model_parallel_size", "2"]),
        (megatron(LLAMA, tensor_model_parallel_size=2) | {"checkpoint_version": 3.0}, ["rank", "parallel_size"]),
        (megatron(LLAMA, tensor_model_parallel_size=2, vocab_size=16), ["rank", "parallel_size"]),
        (megatron(LLAMA, pipeline_model_parallel_size=2, num_layers=2), ["rank", "parallel_size"]),
        (
            {"state_dict": MEGATRON, "hyper_parameters": {"cfg": {"tensor_model_parallel_size": 2}}},
            ["rank", "parallel_size"],
        ),
        (deepspeed(mp_world_size=2), ["mp_world_size", "2"]),
        (deepspeed(stage=3), ["stage 3", "optim_states.pt"]),
        (deepspeed(num_experts=[8]), ["experts"]),
    ],
)
def test_one_rank_is_refused_whatever_the_options(content, names):
    path = save(content)
    for options in ({}, {"key": "."}, {"from_": "none", "drop": ("*embed*",)}):
        with refusal(OneRankError, *names):
            opened(path, **options)


@pytest.mark.parametrize(
    "content",
    [
        megatron(tensor_model_parallel_size=1, pipeline_model_parallel_size=1, data_parallel_size=8, world_size=8),
        megatron(tensor_model_parallel_size=2, padded_vocab_size=8),
        megatron(LLAMA, tensor_model_parallel_size=2, pipeline_model_parallel_size=2, vocab_size=8, num_layers=1),
        deepspeed(dp_world_size=8),
        {"state_dict": LLAMA, "ds_config": {"zero_optimization": {"stage": 3}}, "ds_version": "0.15.4"},
    ],
)
def test_a_whole_model_may_record_how_it_was_trained(content):
    assert len(opened(save(content)).tensors) == 2


def test_where_no_tensor_can_tell_the_files_own_word_holds():
    path = save(megatron(LLAMA, tensor_model_parallel_size=2))
    with refusal(OneRankError, "--ignore-key tensor_model_parallel_size"):
        opened(path)
    assert len(opened(path, ignore_key=("tensor_model_parallel_size",)).tensors) == 2


@pytest.mark.parametrize(
    ("name", "sources"),
    [
        ("in/mp_rank_0{}/model_weights.ckpt", ["in", "in/mp_rank_00"]),
        ("in/mp_rank_0{}_model_states.pt", ["in"]),
        ("in/layer_0{}-model_00-model_states.pt", ["in"]),
    ],
)
def test_ranks_that_only_their_names_give_away(name, sources):
    paths = [save(LLAMA, name.format(rank)) for rank in range(2)]
    for source in (*sources, *paths):
        with refusal(OneRankError, "pipeline" if "layer" in name else "mp_rank"):
            opened(source)


def test_steps_of_one_rank_are_not_ranks():
    paths = [save(LLAMA, f"in/step{step}_mp_rank_00.pt") for step in range(2)]
    assert opened(paths[0]).tensors.keys() == LLAMA.keys()

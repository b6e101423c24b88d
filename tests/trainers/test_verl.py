"""The folders in which verl saves a model that Megatron trained."""

import shutil
from pathlib import Path

import pytest
import torch

import streamconv
from tests.support.megatron_runs import train
from tests.support.numpy_models import bare_tokenizer
from tests.support.outputs import assert_logits
from tests.support.plain import document, write

ACTOR = Path("run/global_step_5/actor")


def save(inner, **overridden):
    """Returns the logits. The config is in `reference`, and not yet in verl's folder."""
    expected = train(run="megatron", tokenizer_type="HuggingFaceTokenizer", **overridden)
    streamconv.convert("megatron", "reference")
    torch.save({}, "megatron/iter_0000500/common.pt")
    for folder in (inner, "optimizer", "extra") if inner else (inner,):
        shutil.copytree("megatron/iter_0000500", ACTOR / folder / "dist_ckpt")
    write(ACTOR / "transformer_config.json", {"num_layers": 4} | overridden)
    write("run/latest_checkpointed_iteration.txt", "5")
    return expected


@pytest.mark.parametrize("inner", ["", "model"])
@pytest.mark.parametrize("depth", range(5))
def test_any_folder_above_the_weights_leads_to_them_and_to_their_config(inner, depth):
    expected = save(inner)
    write(ACTOR / inner / "huggingface/config.json", document("reference/config.json"))
    bare_tokenizer(ACTOR / inner / "huggingface/tokenizer.json", expected.shape[1])
    streamconv.convert(Path(*(ACTOR / inner / "dist_ckpt").parts[: depth + 1]), "out")
    assert_logits(expected)
    assert Path("out/tokenizer.json").exists()


@pytest.mark.parametrize("overridden", [{}, {"rotary_interleaved": True, "layernorm_zero_centered_gamma": True}])
def test_without_its_config_only_that_is_needed(overridden):
    expected = save("model", **overridden)
    streamconv.convert("run", "out", config="reference/config.json")
    assert_logits(expected)


@pytest.mark.parametrize("inner", ["", "model"])
def test_weights_that_verl_exported_come_first(inner):
    expected = save(inner)
    (ACTOR / inner / "dist_ckpt/.metadata").write_bytes(b"of the optimizer")
    shutil.copytree("reference", ACTOR / inner / "huggingface", ignore=shutil.ignore_patterns("streamconv.json"))
    streamconv.convert("run", "out")
    assert_logits(expected)

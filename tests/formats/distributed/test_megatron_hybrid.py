"""Megatron's HybridModel, whose layers are halves of GPTModel's."""

from pathlib import Path

import pytest

import streamconv
from streamconv.errors import SourceError
from tests.support import megatron
from tests.support.megatron_files import chunks_of, save_chunks, stored_name, write_chunk
from tests.support.megatron_runs import train
from tests.support.models import VOCAB, random, under
from tests.support.outputs import assert_logits, assert_same_bits, tensors
from tests.support.plain import document, refusal

MODULES = {"*": "self_attention.linear_proj", "G": "self_attention.out_proj", "-": "mlp.linear_fc2", "M": "mixer"}


def save(state):
    """A torch_dist checkpoint that records no arguments."""
    Path("hybrid").mkdir()
    chunks = [chunk for name, tensor in state.items() for chunk in chunks_of(name, name, tensor, 1, 0)]
    save_chunks(Path("hybrid"), chunks, {}, write_chunk)
    return state


def in_halves(args, state):
    halves = {name.replace("final_layernorm", "final_norm"): state[name] for name in state if ".layers." not in name}
    for layer in range(args.num_layers):
        for name, tensor in under(f"decoder.layers.{layer}.", state).items():
            halves[f"decoder.layers.{2 * layer + ('mlp' in name)}.{stored_name(args, layer, name, False)}"] = tensor
    return halves


def of_pattern(pattern, prefix=""):
    main, *multi_token = pattern.split("/")
    stacks = {"decoder": main} | {f"mtp.layers.{m}.mtp_model_layer": each for m, each in enumerate(multi_token)}
    names = [f"{stack}.layers.{n}.{MODULES[x]}" for stack, letters in stacks.items() for n, x in enumerate(letters)]
    names += ["decoder.final_norm", "embedding.word_embeddings"]
    return {f"{prefix}{name}.weight": random(2, 2) for name in names}


def listed():
    return {name.removesuffix(".weight") for name in streamconv.inspect("hybrid").source.tensors}


@pytest.mark.parametrize(("member", "prefix"), [("llama", ""), ("qwen3_moe", "language_model.")])
def test_logits_with_only_a_config(member, prefix):
    train(member=member)
    streamconv.convert("run", "reference")
    args = megatron.arguments(member)
    state = megatron.random_state(args)
    save({prefix + name: tensor for name, tensor in in_halves(args, state).items()})
    answers = {"rotary_interleaved": False, "layernorm_zero_centered_gamma": False}
    streamconv.convert("hybrid", "out", config=document("reference/config.json"), set=answers)
    assert_logits(megatron.forward(args, state)[:, :VOCAB])


def test_from_none_keeps_the_stored_names():
    state = save(of_pattern("*-G-/*-"))
    streamconv.convert("hybrid", "out", from_="none")
    assert_same_bits(tensors(), state)


def test_only_the_language_model_is_renamed():
    save(of_pattern("G-/*-", "language_model.") | {"vision_model.decoder.layers.1.mlp.linear_fc2.weight": random(2, 2)})
    names = [f"decoder.layers.0.{MODULES[letter]}" for letter in "G-"]
    names += [f"mtp.layers.0.transformer_layer.{MODULES[letter]}" for letter in "*-"]
    names += ["decoder.final_layernorm", "embedding.word_embeddings"]
    assert listed() == {"vision_model.decoder.layers.1.mlp.linear_fc2", *(f"language_model.{name}" for name in names)}


@pytest.mark.parametrize("pattern", ["-*-*", "**--", "*--*", "*-*", "*-M-", "MM"])
def test_layers_that_are_not_pairs_are_refused(pattern):
    save(of_pattern(pattern))
    with refusal(SourceError, "HybridModel"):
        streamconv.convert("hybrid", "out")


@pytest.mark.parametrize("pattern", ["-*", "*", "*-*-"])
def test_a_multi_token_layer_that_is_not_one_pair_keeps_its_names(pattern):
    save(of_pattern(f"*-/{pattern}"))
    expected = {f"mtp.layers.0.mtp_model_layer.layers.{n}.{MODULES[letter]}" for n, letter in enumerate(pattern)}
    assert {name for name in listed() if name.startswith("mtp.")} == expected

"""What release 0.1.0 stored stays readable: streamconv.json version 1, and the layout file in it."""

import re

import torch
from safetensors.torch import save_file

import streamconv
from tests.support.models import HEADS, LinearGpt2, nanogpt_state
from tests.support.outputs import assert_logits, assert_same_bits, tensors
from tests.support.plain import document, refused, write
from tests.support.sources import hf_folder


def test_a_renamed_folder():
    save_file({"enc.0.kernel": torch.eye(2, 3)}, write("in/model.safetensors", b""))
    rules = {"enc.{i}.kernel": {"name": "encoder.{i}.weight", "transpose": True}}
    write("in/streamconv.json", {"version": 1, "layout": {"tensors": rules}, "config": {}})
    streamconv.convert("in", "out")
    assert_same_bits(tensors(), {"encoder.0.weight": torch.eye(3, 2)})


def test_a_layouts_folder_is_read_by_the_layout_that_it_records():
    """Today's nanogpt layout would ask for the activation. The recorded one fixes it."""
    model = LinearGpt2(gelu="none")
    state = {name: tensor.clone() for name, tensor in nanogpt_state(model).items()}
    save_file(state, write("in/model.safetensors", b""))
    names = {re.sub(r"\.\d\.", ".{i}.", name) for name in state}
    rules = {name: {"name": name, "transpose": bool(re.search(r"\.c_\w+\.weight", name))} for name in names}
    keys = {"n_head": "heads", "activation_function": {"default": "gelu"}}
    layout = {"architecture": "gpt2", "drop": ["*.attn.bias"], "config": keys, "tensors": rules}
    write("in/streamconv.json", {"version": 1, "layout": layout, "config": {"tie_word_embeddings": True}})
    write("in/config.json", {"heads": HEADS})
    streamconv.convert("in", "out")
    assert_logits(model())


def test_a_folder_verifies_while_the_layout_that_it_records_means_the_same():
    source = hf_folder("llama", rms_norm_eps=1e-5)
    streamconv.convert(source, "out", to="meta")
    manifest = document("out/streamconv.json")
    manifest["layout"]["drop"] = ["*rope.freqs"]
    write("out/streamconv.json", manifest)
    streamconv.verify(source, "out", to="meta")
    del manifest["layout"]["tensors"]["layers.{i}.attention.wq.weight"]["interleave"]
    write("out/streamconv.json", manifest)
    with refused("streamconv.json: differs", streamconv.VerificationError):
        streamconv.verify(source, "out", to="meta")

"""What earlier releases stored stays readable: streamconv.json version 1, its layout, and enclosed configs."""

import json
import re
import zipfile

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.errors import VerificationError
from tests.support.models import HEADS, LinearGpt2, meta_logits, meta_state, nanogpt_state
from tests.support.outputs import assert_logits, assert_same_bits, logits, tensors
from tests.support.plain import document, refusal, write
from tests.support.sources import PARAMS, hf_folder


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
    with refusal(VerificationError, "streamconv.json", "layout"):
        streamconv.verify(source, "out", to="meta")


def save_enclosing(path, state, configs):
    """One file as 0.2.0 wrote it, with its configs in the metadata or as members of the zip."""
    entries = {f"streamconv/{name}": json.dumps(config) for name, config in configs.items()}
    if path.endswith(".safetensors"):
        save_file(state, path, entries | {"format": "pt"})
        return
    torch.save(state, path)
    with zipfile.ZipFile(path, "a") as archive:
        root = archive.namelist()[0].partition("/")[0]
        for name, text in entries.items():
            archive.writestr(f"{root}/{name}", text)


@pytest.mark.parametrize("path", ["x.safetensors", "x.pt"])
def test_one_file_that_encloses_a_librarys_configs(path):
    source = hf_folder("qwen2")
    generation = {"eos_token_id": [2, 7]}
    save_enclosing(
        path, tensors(source), {"config.json": document("hf/config.json"), "generation_config.json": generation}
    )
    streamconv.convert(path, "out")
    assert_logits(logits(source))
    assert document("out/generation_config.json") == generation


@pytest.mark.parametrize("path", ["x.safetensors", "x.pt"])
def test_one_file_that_encloses_a_layout_with_the_keys_of_the_second_release(path):
    names = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
    in_a_layer = {"attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    in_a_layer |= {f"attention.w{kind}": f"self_attn.{kind}_proj" for kind in "qkvo"}
    in_a_layer |= {f"feed_forward.w{n}": f"mlp.{kind}_proj" for n, kind in enumerate(("gate", "down", "up"), 1)}
    names |= {f"layers.{{i}}.{old}": f"model.layers.{{i}}.{new}" for old, new in in_a_layer.items()}
    rules = {
        f"{old}.weight": {"name": f"{new}.weight", "interleave": old.endswith(("wq", "wk"))}
        for old, new in names.items()
    }
    keys = {"hidden_size": "dim", "num_hidden_layers": "n_layers", "num_attention_heads": "n_heads"}
    keys |= {"num_key_value_heads": "n_kv_heads", "max_position_embeddings": {"also": ["max_seq_len"]}}
    keys |= {"rms_norm_eps": {"key": "norm_eps", "default": 1e-5}, "rope_theta": {"key": "rope_theta", "default": 1e4}}
    layout = {
        "architecture": "llama",
        "config_file": "params.json",
        "unsupported": ["sliding_window"],
        "saved": {"file": "consolidated.00.pth", "beside": True},
        "dialects": [{"name": "Mistral", "has": ["head_dim"], "lacks": ["multiple_of"], "ask": ["rope_theta"]}],
        "config": keys,
        "tensors": rules,
    }
    manifest = {"version": 1, "layout": layout, "config": {"max_position_embeddings": 16, "eos_token_id": 2}}
    params = {key: value for key, value in PARAMS.items() if key != "vocab_size"} | {"rope_theta": 500.0}
    save_enclosing(path, state := meta_state(), {"streamconv.json": manifest, "params.json": params})
    streamconv.convert(path, "out")
    assert_logits(meta_logits(state, theta=500))
    assert document("out/config.json")["eos_token_id"] == 2


def test_a_folder_from_before_its_layout_gained_a_key_still_verifies():
    streamconv.convert(source := hf_folder("qwen3"), "out", to="megatron")
    manifest, arguments = document("out/streamconv.json"), document("out/args.json")
    del manifest["layout"]["config"]["max_window_layers"], arguments["max_window_layers"]
    write("out/streamconv.json", manifest)
    write("out/args.json", arguments)
    streamconv.verify(source, "out", to="megatron")
    write("out/args.json", arguments | {"rope_theta": 7.0})
    with refusal(VerificationError, "args.json", "rope_theta"):
        streamconv.verify(source, "out", to="megatron")


def swap_two_keys(manifest):
    rules = manifest["layout"]["config"]
    rules["rms_norm_eps"], rules["rope_theta"] = rules["rope_theta"], rules["rms_norm_eps"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda manifest: manifest["config"].update(rope_scaling={"rope_type": "linear", "factor": 4.0}),
        lambda manifest: manifest["layout"].update(architecture="mistral"),
        swap_two_keys,
    ],
)
def test_a_folder_that_would_read_back_as_another_model_does_not_verify(edit):
    source = hf_folder("llama", rms_norm_eps=1e-5)
    streamconv.convert(source, "out", to="meta")
    manifest = document("out/streamconv.json")
    edit(manifest)
    write("out/streamconv.json", manifest)
    with refusal(VerificationError, "streamconv.json", "config"):
        streamconv.verify(source, "out", to="meta")

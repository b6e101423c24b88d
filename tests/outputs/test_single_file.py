"""DST's suffix asks for one file: what its trainer finds in it, and what streamconv reads back."""

import os
import shutil
import struct
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import streamconv
from streamconv.errors import ConfigError, DestinationError, VerificationError
from tests.support.models import HEADS, LAYERS, POSITIONS, TOKENS, VOCAB, WIDTH, LinearGpt2, meta_logits, nanogpt_state
from tests.support.numpy_models import bare_tokenizer
from tests.support.outputs import assert_same_bits
from tests.support.plain import contents, document, noted, refusal, slots, write
from tests.support.sources import hf_folder, hf_model, llmc_gpt2


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_nanogpt_finds_its_model_its_arguments_and_an_optimizer():
    source = hf_model("gpt2", activation_function="gelu")
    source.save_pretrained("hf")
    streamconv.convert("hf", "out/ckpt.pt", to="nanogpt")
    assert os.listdir("out") == ["ckpt.pt"]
    saved = torch.load("out/ckpt.pt", weights_only=True, mmap=True)
    sizes = {"block_size": POSITIONS, "vocab_size": VOCAB, "n_layer": LAYERS, "n_head": HEADS, "n_embd": WIDTH}
    assert saved["model_args"] == sizes | {"dropout": 0.1, "bias": True}
    assert (saved["iter_num"], saved["best_val_loss"]) == (0, 1e9)
    model = LinearGpt2(gelu="none")
    names = zip(model.state_dict(), nanogpt_state(model), strict=True)
    model.load_state_dict({ours: saved["model"][theirs] for ours, theirs in names})
    close(model(), source(TOKENS).logits[0])

    groups = [{"params": [p for p in model.parameters() if p.dim() == axes]} for axes in (2, 1)]
    optimizer = torch.optim.AdamW(groups)
    optimizer.load_state_dict(saved["optimizer"])
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0]


def test_meta_finds_a_bare_state_dict_with_params_and_the_tokenizer_beside_it():
    source = hf_model("llama", rms_norm_eps=1e-5, tie_word_embeddings=True)
    source.save_pretrained("hf")
    bare_tokenizer("hf/tokenizer.json")
    planned = streamconv.plan("hf", "out/consolidated.00.pth", to="meta")
    streamconv.convert("hf", "out/consolidated.00.pth", to="meta")
    assert sorted(os.listdir("out")) == sorted(planned.names)
    assert {"params.json", "tokenizer.json"} < set(planned.names)
    state = torch.load("out/consolidated.00.pth", weights_only=True, mmap=True)
    assert state["output.weight"].data_ptr() == state["tok_embeddings.weight"].data_ptr()
    close(meta_logits(state, theta=document("out/params.json")["rope_theta"]), source(TOKENS).logits[0])

    write("out/params.json", document("out/params.json") | {"rope_theta": 5.0})
    with refusal(ConfigError, "params.json", "rope_theta", "5.0"):
        streamconv.plan("out")
    with refusal(VerificationError, "rope_theta"):
        streamconv.verify("hf", "out/consolidated.00.pth", to="meta")
    assert streamconv.plan("out", config="out/params.json").config["rope_theta"].value == 5


@pytest.mark.parametrize("architecture", ["llama", "gemma"])
def test_a_state_dict_loads_strictly_into_its_class(architecture):
    hf_folder(architecture, tie_word_embeddings=True, head_dim=8)
    streamconv.convert("hf", "out.pt")
    model = hf_model(architecture, tie_word_embeddings=True, head_dim=8)
    model.load_state_dict(torch.load("out.pt", weights_only=True))
    assert torch.equal(model.lm_head.weight, load_file("hf/model.safetensors")["model.embed_tokens.weight"])


@pytest.mark.parametrize(
    ("architecture", "config", "to", "name"),
    [
        ("gemma", {"head_dim": 8}, "hf", "x.SafeTensors"),
        ("gemma", {"head_dim": 8}, "hf", "X.PTH"),
        ("gpt2", {}, "gpt2-linear", "x.safetensors"),
        ("gpt2", {}, "build-nanogpt", "model_00000.pt"),
        ("gpt2", {"tie_word_embeddings": False}, "llms-from-scratch", "model.pth"),
        ("gpt2", {"activation_function": "gelu"}, "nanogpt", "ckpt.pt"),
        ("llama", {"rope_theta": 777.0, "tie_word_embeddings": True}, "litgpt", "lit_model.pth"),
        ("llama", {"tie_word_embeddings": True}, "torchtune", "model.pt"),
        ("mixtral", {"sliding_window": 5, "num_local_experts": 2}, "mistral", "consolidated.safetensors"),
    ],
)
def test_it_is_read_back_with_no_options_whatever_else_is_in_its_folder(architecture, config, to, name):
    hf_folder(architecture, **config)
    write("hf/generation_config.json", {"temperature": 0.25, "do_sample": True})
    write("out/config.json", {"model_type": architecture, "n_head": 3, "num_attention_heads": 3})
    streamconv.convert("hf", f"out/{name}", to=to)
    streamconv.verify("hf", f"out/{name}", to=to)
    Path("moved").mkdir()
    shutil.copy(f"out/{name}", "moved")
    assert streamconv.diff("hf", f"out/{name}").same
    assert streamconv.diff("hf", "moved").same
    streamconv.convert(f"out/{name}", "back")
    assert document("back/generation_config.json")["temperature"] == 0.25
    assert b"streamconv/" not in Path("back/model.safetensors").read_bytes()


def test_extra_tensors_that_a_folder_may_keep_are_read_back_too():
    hf_folder("gemma", head_dim=8)
    save_file(load_file("hf/model.safetensors") | {"model.tokens_seen": torch.tensor(5)}, "hf/model.safetensors")
    streamconv.convert("hf", "x.pt")
    streamconv.convert("x.pt", "back")
    assert_same_bits(load_file("back/model.safetensors"), load_file("hf/model.safetensors"))


def test_under_transformers_name_the_config_beside_it_must_agree():
    hf_folder("llama")
    write("out/config.json", document("hf/config.json") | {"rms_norm_eps": 0.5})
    result = streamconv.convert("hf", "out/model.safetensors")
    assert noted(result.plan.notes, "output", "config.json", "loader")
    with refusal(ConfigError, "rms_norm_eps", "1e-06", "0.5"):
        streamconv.plan("out")
    shutil.copy("hf/config.json", "out")
    assert streamconv.diff("hf", "out").same


def test_what_one_file_cannot_hold_is_named():
    hf_folder("llama")
    bare_tokenizer("hf/tokenizer.json")
    write("hf/README.md", "A model")
    save_file(load_file("hf/model.safetensors"), "hf/model.safetensors", {"format": "pt", "author": "me"})
    notes = streamconv.convert("hf", "out/x.pt").plan.notes
    assert noted(notes, "files", "README.md")
    assert noted(notes, "tokenizer", "tokenizer.json", "--tokenizer")
    assert noted(notes, "output", "author")
    assert os.listdir("out") == ["x.pt"]
    streamconv.convert("hf", "asked/x.pt", tokenizer="hf")
    assert "tokenizer.json" in os.listdir("asked")


def test_a_quantizers_and_a_processors_own_configs_come_back():
    hf_folder("gemma", head_dim=8)
    state, name = load_file("hf/model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    packed = {name: state[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(2.0)}
    save_file(state | packed, "hf/model.safetensors")
    write("hf/hf_quant_config.json", {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}})
    write("hf/preprocessor_config.json", {"size": 3})
    streamconv.convert("hf", "x.pt")
    streamconv.convert("x.pt", "back")
    for config in ("hf_quant_config.json", "preprocessor_config.json"):
        assert document(f"back/{config}") == document(f"hf/{config}")
    streamconv.convert("x.pt", "wide", dtype="fp32")
    assert torch.equal(load_file("wide/model.safetensors")[name], packed[name].float() * 2)


def test_credentials_are_not_enclosed():
    hf_folder("llama")
    write("hf/config.json", document("hf/config.json") | {"api_key": "sesame"})
    streamconv.convert("hf", "x.pt")
    assert b"sesame" not in Path("x.pt").read_bytes()


def test_a_folder_stays_a_folder_and_says_what_the_trainer_opens():
    hf_folder("llama")
    assert noted(streamconv.convert("hf", "out", to="meta").plan.notes, "output", "out/consolidated.00.pth")
    assert "model.safetensors" in os.listdir("out")
    assert noted(streamconv.plan("hf", "x.safetensors", to="meta").notes, "output", "consolidated.00.pth")


def test_a_trailing_slash_names_a_folder_which_a_file_never_replaces():
    save_file({"w": torch.randn(3)}, "in.safetensors")
    streamconv.convert("in.safetensors", "x.pt/")
    before = contents("x.pt")
    streamconv.verify("in.safetensors", "x.pt")
    with refusal(DestinationError, "folder", "x.pt/"):
        streamconv.convert("in.safetensors", "x.pt", overwrite=True)
    assert contents("x.pt") == before
    streamconv.convert("in.safetensors", "pytorch_model.bin")
    assert_same_bits(torch.load("pytorch_model.bin"), load_file("in.safetensors"))


@pytest.mark.parametrize(
    ("name", "options", "names"),
    [
        ("x.pt", {"to": "llmc"}, ["x.pt", "llmc-gpt2"]),
        ("x.safetensors", {"max_shard_size": "10KB"}, ["--max-shard-size"]),
        ("model.bin/x.pt", {}, ["model.bin:", "folder"]),
    ],
)
def test_refusals(name, options, names):
    llmc_gpt2()
    with refusal(DestinationError, *names):
        streamconv.convert("model.bin", name, **options)


def byte_level_tokenizer(path):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=40, special_tokens=["<é>", "<|endoftext|>"], show_progress=False)
    tokenizer.train_from_iterator(["the cat sat on the mat\n"], trainer)
    write(path, tokenizer.to_str())
    return tokenizer


def test_llmc_says_what_becomes_of_the_tokenizer_and_writes_it_when_asked():
    hf_folder("gpt2")
    tokenizer = byte_level_tokenizer("hf/tokenizer.json")
    notes = streamconv.convert("hf", "a/m.bin", to="llmc").plan.notes
    assert noted(notes, "tokenizer", "--tokenizer hf", "gpt2_tokenizer.bin")
    assert os.listdir("a") == ["m.bin"]
    streamconv.convert("hf", "b/m.bin", to="llmc", tokenizer="hf")
    streamconv.verify("hf", "b/m.bin", to="llmc", tokenizer="hf")
    count = tokenizer.get_vocab_size()
    texts = ["<é>".encode(), *(tokenizer.decode([n], skip_special_tokens=False).encode() for n in range(1, count))]
    body = b"".join(struct.pack("B", len(text)) + text for text in texts)
    assert Path("b/gpt2_tokenizer.bin").read_bytes() == slots(20240328, 2, count, 1) + body

    bare_tokenizer("other/tokenizer.json")
    with refusal(ConfigError, "byte-level BPE"):
        streamconv.convert("hf", "c/m.bin", to="llmc", tokenizer="other")

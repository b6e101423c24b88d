"""`sample`'s perplexity and text, against transformers', and what it refuses."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.inference.sampling import PARAGRAPH
from tests.support.adapters import write_adapter
from tests.support.outputs import tensors
from tests.support.plain import command, mentions, noted, refusal, write
from tests.support.sampling import letters_tokenizer
from tests.support.servers import FileServer
from tests.support.sources import hf_model

PROMPT = "A cat"


def folder(architecture="llama", **config):
    """A model with a tokenizer, and the text and the perplexity that transformers gives."""
    context = "n_positions" if architecture == "gpt2" else "max_position_embeddings"
    model = hf_model(architecture, **{context: 400} | config).requires_grad_(False)
    model.save_pretrained("hf")
    write("hf/tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    tokenizer = letters_tokenizer("hf/tokenizer.json")

    def perplexity(text=PARAGRAPH):
        ids = torch.tensor([tokenizer.encode(text).ids[: model.config.max_position_embeddings]])
        return pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-4)

    def continuation(prompt=PROMPT, count=40):
        ids = torch.tensor([tokenizer.encode(prompt).ids])
        return tokenizer.decode(model.generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :].tolist())

    return perplexity, continuation


@pytest.mark.parametrize(
    ("architecture", "config"),
    [("gpt2", {}), ("mistral", {"sliding_window": 4}), ("mixtral", {}), ("olmo2", {"pad_token_id": 0})],
)
def test_the_text_and_the_perplexity_are_transformers(architecture, config):
    perplexity, continuation = folder(architecture, **config)
    pieces = []
    result = streamconv.sample("hf", PROMPT, show=pieces.append)
    assert (result.perplexity, result.continuation) == (perplexity(), continuation())
    assert ("".join(pieces), len(pieces) > 10) == (PROMPT + result.continuation, True)
    assert bool(noted(result.notes, "sampling", "transformers")) == (architecture == "olmo2")
    assert streamconv.sample("hf", "", tokens=3).continuation == continuation("", 3)


def test_the_command_needs_no_torch_and_keeps_its_json_keys():
    perplexity, continuation = folder()
    without_torch = "import sys; sys.modules.update(torch=None, transformers=None); import streamconv.__main__"
    arguments = [sys.executable, "-c", without_torch, "sample", "hf", "--prompt", PROMPT, "--tokens", "5"]
    result = json.loads(subprocess.check_output([*arguments, "--json"]))
    expected = {"prompt": PROMPT, "continuation": continuation(count=5), "perplexity": perplexity(), "device": "cpu"}
    assert {key: result[key] for key in expected} == expected
    printed = subprocess.check_output(arguments, text=True)
    assert printed.startswith(PROMPT)
    assert mentions(printed.partition("\n\n")[2], "perplexity", f"{result['perplexity']:,.1f}", "cpu")
    assert command("sample", "hf", "--tokens", "1", "-q").stdout == ""


def test_writing_stops_at_any_of_the_generation_configs_ends():
    _, continuation = folder()
    whole = continuation()
    end = next(at for at, letter in enumerate(whole) if at > 3 and letter not in whole[:at])
    stop = letters_tokenizer("t.json").token_to_id(whole[end])
    write("hf/generation_config.json", {"eos_token_id": [2, stop]})
    assert streamconv.sample("hf", PROMPT).continuation == whole[: end + 1]
    # An adapter's generation config takes the place of the base's. This adapter adds nothing to the weights.
    height, width = tensors("hf")["model.layers.0.mlp.up_proj.weight"].shape
    factors = {"lora_A.weight": torch.ones(8, width), "lora_B.weight": torch.zeros(height, 8)}
    write_adapter({f"model.layers.0.mlp.up_proj.{name}": factor for name, factor in factors.items()})
    write("adapter/generation_config.json", {"eos_token_id": 2})
    assert streamconv.sample("hf", PROMPT, lora="adapter").continuation == whole


def test_a_large_model_writes_fewer_tokens_by_default(monkeypatch):
    _, continuation = folder()
    weights = sum(tensor.numel() for tensor in tensors("hf").values())
    monkeypatch.setattr("streamconv.inference.numpy_backend._WEIGHTS_TO_WRITE", 3 * weights)
    result = streamconv.sample("hf", PROMPT)
    assert result.continuation == continuation(count=3)
    assert noted(result.notes, "sampling", "3 tokens")


@pytest.mark.parametrize("architecture", ["llama", "olmo2"])
def test_a_text_of_ones_own_as_any_editor_saves_it(architecture):
    perplexity, _ = folder(architecture, max_position_embeddings=64, pad_token_id=0)
    text = "One line,\nand another.\n"
    write("text.txt", b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert streamconv.sample("hf", text="text.txt", tokens=0).perplexity == perplexity(text)
    result = streamconv.sample("hf", "long " * 50, text=write("text.txt", text * 5000), tokens=100)
    assert result.perplexity == perplexity(text * 5000)
    assert noted(result.notes, "sampling", "64 tokens")
    assert len(result.continuation) <= 32
    for content, cause in [(text.encode("utf-16"), "UTF-8"), (b"", 2)]:
        write("text.txt", content)
        with refusal(streamconv.SourceError, "text.txt", cause):
            streamconv.sample("hf", text="text.txt")


def test_the_budget_is_kept_or_refused_and_changes_no_result():
    perplexity, continuation = folder(hidden_size=480, intermediate_size=8192, num_hidden_layers=1)
    error = json.loads(command("sample", "hf", "--max-memory", "40MiB", "--json").stdout)["error"]
    least = re.search(r"--max-memory (\d+MiB)", " ".join([*error["arguments"], error["advice"]]))[1]
    result = json.loads(
        command("sample", "hf", "--max-memory", least, "--prompt", PROMPT, "--tokens=4", "--json").stdout
    )
    assert result["peak_rss"] <= int(least.removesuffix("MiB")) << 20
    assert result["continuation"] == continuation(count=4)
    assert result["perplexity"] == pytest.approx(perplexity().expected, rel=1e-2)


def test_what_it_lacks_is_named():
    hf_model("llama").save_pretrained("hf")
    with refusal(streamconv.ConfigError, "--tokenizer"):
        streamconv.sample("hf")
    letters_tokenizer("elsewhere/tokenizer.json")
    assert streamconv.sample("hf", tokenizer="elsewhere").continuation
    with refusal(streamconv.ConfigError, "100%", "--prompt"):
        streamconv.sample("hf", "Привет", tokenizer="elsewhere")
    assert noted(streamconv.sample("hf", "Hi, мир", tokenizer="elsewhere", tokens=1).notes, "sampling", "prompt")
    write("broken/tokenizer.json", {"model": {"type": "WordLevel", "vocab": {"a": 0}}, "decoder": {"type": "Novel"}})
    with refusal(streamconv.ConfigError, "broken", "tokenizers"):
        streamconv.sample("hf", tokenizer="broken")
    with refusal(streamconv.UsageError, "--tokens", 4096):
        streamconv.sample("hf", tokens=-1)
    with refusal(streamconv.UsageError, "dtype"):
        streamconv.sample("hf", dtype="bf16")
    state = tensors("hf")
    save_file(state | {"model.norm.weight": state["model.norm.weight"] * torch.nan}, "hf/model.safetensors")
    with refusal(streamconv.DataError, "NaN"):
        streamconv.sample("hf", tokenizer="elsewhere")
    state["extra.weight"] = state.pop("model.norm.weight")
    save_file(state, "hf/model.safetensors")
    with refusal(streamconv.MismatchError, "model.norm.weight", "extra.weight"):
        streamconv.sample("hf", tokenizer="elsewhere")


def test_another_architecture_may_be_any_source():
    perplexity, _ = folder("olmo2", pad_token_id=0)
    torch.save({"model": tensors("hf"), "step": 5}, "saved.pt")
    assert streamconv.sample("saved.pt", config="hf/config.json", tokenizer="hf", tokens=1).perplexity == perplexity()
    with refusal(streamconv.ConfigError, "saved.pt", "--tokenizer"):
        streamconv.sample("saved.pt", config="hf/config.json")


def test_another_architecture_needs_transformers_and_the_memory(monkeypatch):
    import psutil

    folder("olmo2", pad_token_id=0)
    with refusal(streamconv.ResourceError, "--max-memory", "transformers"):
        streamconv.sample("hf", max_memory="128MiB")
    with refusal(streamconv.LayoutError, "olmo2", "--diagnose"):
        streamconv.sample("hf", diagnose=True)
    memory = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=1000))
    with refusal(streamconv.ResourceError, "RAM"):
        streamconv.sample("hf")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with refusal(streamconv.ResourceError, "olmo2", "[torch]"):
        streamconv.sample("hf")


@pytest.mark.parametrize("free", [1 << 30, 0])
def test_a_remote_model_is_downloaded_once_if_the_disk_has_room(free, monkeypatch):
    perplexity, continuation = folder()
    monkeypatch.setattr("streamconv.storage.local_copy._free_on_disk", lambda: free)
    with FileServer("hf") as server:
        result = streamconv.sample(f"{server.url}/", PROMPT, tokens=3)
    assert (result.perplexity, result.continuation) == (perplexity(), continuation(count=3))
    assert (server.bytes_sent < 1.3 * os.path.getsize("hf/model.safetensors")) == bool(free)


@pytest.mark.parametrize(("scale", "is_worse"), [(100.0, True), (0.0, False)])
def test_a_perplexity_worse_than_uniform_guessing_has_a_note(scale, is_worse):
    folder()
    weights = tensors("hf")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * scale}, "hf/model.safetensors")
    assert bool(noted(streamconv.sample("hf", tokens=0).notes, "sampling", "uniform")) == is_worse

"""What users type as SRC and DST: addresses copied from a browser, and names of files that cannot be written."""

import os

import pytest
from huggingface_hub import constants

import streamconv
from streamconv.storage.locations import as_hub_url
from tests.support.numpy_models import bare_tokenizer, random_adapter, random_llama, random_llmc
from tests.support.plain import contents, refusal
from tests.support.servers import DownloadHub, hub_environment


@pytest.mark.parametrize(
    ("pasted", "meant"),
    [
        ("https://huggingface.co/owner/name-1.5B", "owner/name-1.5B"),
        ("https://huggingface.co/owner/name/?library=transformers#usage", "owner/name"),
        ("hf.co/owner/name.git", "owner/name"),
        ("https://www.huggingface.co/owner/name/tree/main/", "owner/name@main"),
        ("https://hf.co/owner/name/tree/refs%2Fpr%2F7/my%20folder", "owner/name@refs%2Fpr%2F7/my folder"),
        ("https://huggingface.co/owner/name/blob/v1/sub/config.json", "owner/name@v1/sub/config.json"),
        ("https://huggingface.co/owner/name/resolve/main/a.gguf?download=true", "owner/name@main/a.gguf"),
        ("https://huggingface.co/datasets/owner/name/commit/abc", "datasets/owner/name@abc"),
    ],
)
def test_a_pasted_address(pasted, meant):
    assert as_hub_url(pasted) == f"hf://{meant}"


def test_other_addresses_and_local_folders_stay():
    os.makedirs("hf.co/owner/name")
    others = ["hf.co/owner/name", "https://example.co/owner/name", "https://huggingface.co.example.org/owner/name"]
    others += ["https://huggingface.co/gpt2/resolve/main/model.safetensors", "models/huggingface.co/owner/name"]
    assert list(map(as_hub_url, others)) == others


def test_every_option_that_reads_takes_a_pasted_address(monkeypatch):
    os.rename(random_llama("served/base") / "model.safetensors", "served/weights.safetensors")
    bare_tokenizer("served/words/tokenizer.json")
    random_adapter(["model.layers.0.self_attn.q_proj"], "served/adapter")

    def convert(at, destination):
        options = {"config": f"{at}/base/config.json", "tokenizer": f"{at}/words/", "lora": f"{at}/adapter"}
        streamconv.convert(f"{at}/weights.safetensors", destination, **options)
        return contents(destination)

    with DownloadHub("served") as hub:
        for name, value in hub_environment(hub).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        address = "https://huggingface.co/owner/name/tree/main"
        assert as_hub_url(address).startswith("hf://")  # or the requests would leave this machine
        assert convert(address, "out") == convert("served", "expected")


@pytest.mark.parametrize(
    "name", ["x.onnx", "x.h5", "x.NPZ", "x.mlmodel", "x.engine", "x.bin", "x.tar.gz", "x.ggfu", "x.safetensor"]
)
def test_a_file_that_cannot_be_written_does_not_become_a_folder(name):
    random_llmc()
    for verb in (streamconv.plan, streamconv.convert):
        with refusal(streamconv.DestinationError, f"{name}{os.sep}"):
            verb("model.bin", name)
    assert streamconv.convert("model.bin", f"{name}{os.sep}").plan.is_folder
    assert streamconv.convert("model.bin", name, overwrite=True).plan.is_folder
    assert streamconv.verify("model.bin", name).plan.is_folder


@pytest.mark.parametrize("name", ["Llama-3.2-1B", "qwen2.5", "model.v2", "out.hf", "onnx", "run.final"])
def test_a_folders_name_may_have_dots(name):
    assert streamconv.plan(random_llmc(), name).is_folder

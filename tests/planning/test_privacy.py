"""Credentials never reach the output. Paths reach a local one, and never the hub."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import streamconv
from tests.support.plain import document, refused, write

TOKEN = "hf_" + "SECRET0a" * 4
PUBLIC = {
    "model_type": "mine",
    "base_model_name_or_path": "example-org/base-7b",
    "_name_or_path": "example-org/tuned",
    "vision_tower": "/data/towers/clip",
    "url": "https://example.org/data/x?revision=2",
    "id2label": {"0": "/person/artist", "1": "password: x"},
    "label2id": {"password": 1, "secret": 0},
    "image_token": "<img>",
    "extra": [{"token": "<s>", "id": 1}],
    "use_auth_token": True,
    "argv": ["--use_auth_token", "--lr", "3"],
    "tags": '{"cookie": 3, "token": 513}',
    "base": "hf://gpt2@main",
    "chat_template": "{% set token = 'a' %}",
}


def folder(config=PUBLIC, metadata=None):
    write("in/config.json", config)
    save_file({"w": np.ones(2, np.float32)}, "in/model.safetensors", metadata)
    return "in"


def everything_written():
    return b"".join(path.read_bytes() for path in Path("out").rglob("*") if path.is_file())


def test_what_is_no_secret_stays():
    assert streamconv.convert(folder(), "out").plan.notes == []
    assert document("out/config.json") == PUBLIC | {"torch_dtype": "float32", "dtype": "float32"}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("token", "SECRET"),
        ("HF_TOKEN", "SECRET"),
        ("wandbApiKey", "SECRET"),
        ("aws_secret_access_key", "SECRET"),
        ("hub_token", {"value": "SECRET"}),
        ("access_tokens", ["SECRET"]),
        ("header", "Authorization: Basic SECRET"),
        ("wandb", {"key": "SECRET"}),
        ("variables", [{"name": "WANDB_API_KEY", "value": "SECRET"}]),
        ("held", json.dumps({"credentials": {"key": "SECRET"}})),
        ("db", {"password": "SECRET"}),
        ("loggers", [{"name": "x", "api_key": "SECRET"}]),
        ("note", TOKEN),
        ("notes", ["fine", f"log in with {TOKEN} first"]),
        ("argv", ["--hub_token", "SECRET", "--lr", "1"]),
        ("command", "python train.py --token SECRET"),
        ("env", "HF_TOKEN=SECRET python train.py"),
        ("arguments", json.dumps({"lr": 1, "api_key": "SECRET"})),
        ("data", "https://bucket.example.org/x?X-Amz-Credential=SECRET&X-Amz-Signature=SECRET"),
        ("repo", "https://ann:SECRET@example.org/x"),
        ("_name_or_path", "/home/SECRET/run"),
    ],
)
def test_each_credential_is_removed_and_named(key, value):
    folder(PUBLIC | {key: value}, {key: value} if isinstance(value, str) else None)
    write("in/adapter_config.json", {key: value})
    write("in/tokenizer_config.json", {key: value, "name_or_path": "/home/SECRET"})
    notes = streamconv.convert("in", "out").plan.notes
    assert b"SECRET" not in everything_written()
    assert "SECRET" not in str(notes)
    for name in ["config.json", "adapter_config.json", "tokenizer_config.json", *["metadata"] * isinstance(value, str)]:
        assert any(note.startswith(f"Removed from {name}") and key in note for note in notes)


@pytest.mark.parametrize(
    "line",
    [
        "api_key: SECRET",
        "password:    SECRET and SECRET",
        "api_key   = SECRET",
        'passphrase: "SECRET SECRET"',
        "authorization: Basic SECRET",
        "private_key: |\n    SECRET\n    SECRET",
        "key: |\n    -----BEGIN PRIVATE KEY-----\n    SECRET\n    -----END PRIVATE KEY-----",
    ],
)
def test_a_text_config_keeps_all_but_its_secret(line):
    before, after = "lr: 1  # low\nwandb:\n  ", "\n  eos_token: end\ntoken: null\nsecrets:\n  count: 2\n"
    write(f"{folder()}/train.yaml", before + line + after)
    assert "train.yaml, as private: a value on line" in streamconv.convert("in", "out").plan.notes[0]
    written = Path("out/train.yaml").read_text()
    assert (written.startswith(before), written.endswith(after), "SECRET" in written) == (True, True, False)


@pytest.mark.parametrize("name", ["TrainingArgs.json", "anything.json", "args.txt", "launch.sh", "prod.env"])
def test_a_token_is_copied_from_no_small_text_file(name):
    write(f"{folder()}/{name}", json.dumps({"x": TOKEN}))
    assert name in str(streamconv.convert("in", "out").plan.notes)
    assert b"SECRET" not in everything_written()


def test_a_vocabulary_is_no_config():
    words = write(f"{folder()}/normalizer.json", {"secret": "hidden", "token": "sign"})
    streamconv.convert("in", "out")
    assert Path("out/normalizer.json").read_bytes() == words.read_bytes()


def test_an_upload_is_refused_until_each_path_is_cleared_as_it_says():
    folder(PUBLIC | {"nested": {"files": ["a", "C:\\Users\\ann"]}}, {"saved.from": "/big/ann/run", "note": "kept"})
    write("in/adapter_config.json", {"base_model_name_or_path": "/home/ann/base"})
    with refused("would publish") as caught:
        streamconv.plan("in", push_to_hub="me/model")
    keys = re.findall(r"--set '(.*)=null'", str(caught.value))
    assert len(keys) == 4
    streamconv.plan("in", push_to_hub="me/model", set=dict.fromkeys(keys))
    streamconv.convert("in", "out", set=dict.fromkeys(keys))
    assert not re.search(rb"ann|/data/towers", everything_written())
    assert safe_open("out/model.safetensors", "np").metadata() == {"note": "kept", "format": "pt"}

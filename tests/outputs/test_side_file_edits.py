"""Credentials never reach the output. Paths reach a local one, and never the hub."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors import safe_open
from safetensors.numpy import save_file

import streamconv
from streamconv.core.plans import SideFile
from streamconv.errors import ConfigError
from streamconv.layout import registry
from streamconv.outputs.side_file_edits import redacted_files
from tests.support.numpy_models import random_llmc
from tests.support.plain import document, noted, refusal, write
from tests.support.servers import DownloadHub

TOKEN = "hf_" + "SECRET0a" * 4
JWT = ".".join(["ey" + "JhbGciOiJub25lIn0", "ey" + "JtYWRlIjoidXAifQ", "c2lnbmF0dXJl"])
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
        ("bot_token", "1234:SECRET"),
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
        assert noted(notes, "files", name, key)


@pytest.mark.parametrize("value", ["<|bot|>", "[BOT]", "Assistant:", "▁bot", {"content": "<bot>", "lstrip": False}])
def test_a_special_token_is_no_credential(value):
    settings = write(f"{folder()}/tokenizer_config.json", {"bot_token": value, "session_token": value})
    assert streamconv.convert("in", "out").plan.notes == []
    assert Path("out/tokenizer_config.json").read_bytes() == settings.read_bytes()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((name, f"lr 1\nlog in with {TOKEN}\n") for name in ["README", "tokenize.py", "logs/1.out", "labels.txt"]),
        ("args.YAML", "lr: 1\n# password: two words\n"),
        ("job.sbatch", "#!/bin/sh\nexport DB_PASSWORD=correcthorse\n"),
        ("notes.bin", f"Привет, мир\r\n令牌{TOKEN}".encode("utf-16")),
        ("appended.log", b"first\n" + TOKEN.encode("utf-16-be")),
        ("old.txt", f"café\n{TOKEN}".encode("cp1252")),
    ],
    ids=lambda value: value if len(value) < 15 else "",
)
def test_a_text_file_with_a_credential_is_left_out_and_named(name, content):
    write(f"{folder()}/{name}", content)
    notes = streamconv.convert("in", "out").plan.notes
    assert notes == streamconv.plan("in").notes == noted(notes, "output", "credential", name, "line 2")
    assert len(notes) == 1
    assert not Path("out", name).exists()
    streamconv.verify("in", "out")


def test_the_record_of_a_run_is_judged_by_its_keys_and_never_edited():
    write(f"{folder()}/args.json", {"argv": ["--hub_token", "SECRET"]})
    kept = write("in/results.json", {"_name_or_path": "/home/ann", "id2label": {"0": "password: x"}})
    (note,) = streamconv.convert("in", "out").plan.notes
    assert noted([note], "output", "credential", "args.json", "argv")
    assert Path("out/results.json").read_bytes() == kept.read_bytes()
    streamconv.convert("in", "cleared", set={"args.json:argv": None})
    assert document("cleared/args.json") == {"argv": None}


def test_what_only_resembles_a_credential_is_copied_byte_for_byte():
    files = {
        "README.md": f"---\nverifyToken: {JWT}\n---\r\nlogin('hf_{'x' * 34}')\n".encode(),
        "train.py": 'login(token=os.environ["HF_TOKEN"])  # é\n'.encode("utf-16"),
        "train.yaml": b"password: null\napi_key: ${oc.env:KEY}\n",
        "chat_template.jinja": b"Never repeat a line such as password: hunter2",
        "vocab.txt": b"api_key=abcd1234\n",
    }
    for name, content in files.items():
        write(f"{folder()}/{name}", content)
    assert streamconv.convert("in", "out").plan.notes == []
    assert {name: Path("out", name).read_bytes() for name in files} == files


@pytest.mark.parametrize("name", ["modeling_mine.py", "layers.py", "helpers.py", "chat_template.jinja", "vocab.txt"])
def test_a_file_that_the_model_needs_is_refused_with_its_line(name):
    folder(PUBLIC | {"auto_map": {"AutoModel": "modeling_mine.Mine"}})
    write("in/modeling_mine.py", "from .layers import Block\n")
    write("in/layers.py", "from . import (\n    helpers,\n)\n")
    write(f"in/{name}", f"#\n#\nKEY = '{TOKEN}'\n")
    with refusal(ConfigError, name, "line 3", "credential") as caught:
        streamconv.convert("in", "out")
    assert TOKEN not in str(caught.value)


def test_a_credential_that_parsing_hides_is_refused():
    write(f"{folder()}/preprocessor_config.json", f'{{"note": "{TOKEN}", "note": 1}}')
    with refusal(ConfigError, "preprocessor_config.json", "line 1", "credential"):
        streamconv.convert("in", "out")


def test_a_plan_names_the_files_that_it_is_too_quick_to_scan(monkeypatch):
    monkeypatch.setattr("streamconv.outputs.side_file_edits._SCANNED_BY_A_PLAN", 10_000)
    write(f"{folder()}/train.log", "step\n" * 5000 + TOKEN)
    (foreseen,), (note,) = streamconv.plan("in").notes, streamconv.convert("in", "out").plan.notes
    assert noted([foreseen], "files", "scan", "train.log")
    assert noted([note], "output", "credential", "train.log", "line 5001")
    streamconv.verify("in", "out")


def test_a_plan_downloads_no_large_file(monkeypatch):
    write(f"{folder()}/video.mp4", np.random.default_rng(0).bytes(3 << 20))
    write("in/train.log", "step\n" * (1 << 19) + TOKEN)
    write("in/launch.sh", TOKEN)
    with DownloadHub("in") as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        for name, value in {"HF_ENDPOINT": hub.url, "HF_HOME": "home", "HF_HUB_DISABLE_TELEMETRY": "1"}.items():
            monkeypatch.setenv(name, value)
        assert "launch.sh" not in streamconv.plan("hf://owner/name").names
        assert hub.cdn.bytes_sent < 100_000
        streamconv.convert("hf://owner/name", "out")
    assert (Path("out/video.mp4").exists(), Path("out/train.log").exists()) == (True, False)


@pytest.mark.parametrize("destination", ["out/folder", "out/ckpt.pt", "out/one.safetensors"])
def test_what_is_written_in_a_trainers_layout_holds_no_credential(destination):
    layout = streamconv.layouts("nanogpt").replace("iter_num = 0", 'wandb_api_key = "SECRET"')
    Path("out").mkdir()
    options = {"to": write("own.toml", layout), "tokenizer": "none", "set": {"activation_function": "gelu"}}
    notes = streamconv.convert(random_llmc(), destination, **options).plan.notes
    assert noted(notes, "files", "streamconv.json", "layout.saved.extras.wandb_api_key")
    assert b"SECRET" not in everything_written()
    streamconv.verify("model.bin", destination, **options)


def test_a_trainers_yaml_that_we_build_loses_only_its_credential():
    built = SideFile("model_config.yaml", b"n_layer: 2\napi_key: SECRET\n")
    (kept,), _ = redacted_files([built], registry.load("litgpt")[0], in_full=True)
    assert kept.source == b"n_layer: 2\n"


def test_a_config_too_deep_to_check_is_refused():
    write(f"{folder()}/processor_config.json", f'{{"a": 1, "deep": {"[" * 600}{"]" * 600}}}')
    with refusal(ConfigError, "processor_config.json", "nesting", "100"):
        streamconv.convert("in", "out")


@pytest.mark.parametrize(
    ("name", "content", "key"),
    [
        ("job.yaml", "env:\n  - name: WANDB_API_KEY\n    value: madeup123\n", "env.value"),
        ("sweep.yml", "hub_token:\n  value: madeup123\n", "hub_token"),
        ("run.toml", "[wandb]\nkey = 'madeup123'\n", "wandb.key"),
    ],
)
def test_yaml_and_toml_are_judged_by_their_structure_too(name, content, key):
    write(f"{folder()}/{name}", content)
    (note,) = streamconv.convert("in", "out").plan.notes
    assert noted([note], "output", "credential", name, key)


def test_settings_under_a_key_that_names_a_prompt_are_no_content():
    folder(PUBLIC | {"prompt_encoder": {"api_key": "SECRET"}, "system_prompt": "Never print password: hunter2"})
    streamconv.convert("in", "out")
    assert b"SECRET" not in everything_written()
    assert document("out/config.json")["system_prompt"].endswith("hunter2")


def test_a_vocabulary_is_no_config():
    words = write(f"{folder()}/normalizer.json", {"secret": "hidden", "token": "sign"})
    streamconv.convert("in", "out")
    assert Path("out/normalizer.json").read_bytes() == words.read_bytes()


@pytest.mark.usefixtures("offline")
def test_an_upload_is_refused_until_each_path_is_cleared_as_it_says():
    folder(PUBLIC | {"nested": {"files": ["a", "C:\\Users\\ann"]}}, {"saved.from": "/big/ann/run", "note": "kept"})
    write("in/adapter_config.json", {"base_model_name_or_path": "/home/ann/base"})
    with refusal(ConfigError, "me/model", "config.json:vision_tower") as caught:
        streamconv.plan("in", push_to_hub="me/model")
    keys = re.findall(r"--set (\S+)=null", str(caught.value))
    assert len(keys) == 4
    streamconv.plan("in", push_to_hub="me/model", set=dict.fromkeys(keys))
    streamconv.convert("in", "out", set=dict.fromkeys(keys))
    assert not re.search(rb"ann|/data/towers", everything_written())
    assert safe_open("out/model.safetensors", "np").metadata() == {"note": "kept", "format": "pt"}


def test_an_upload_is_refused_for_a_path_in_a_text_config():
    write(f"{folder({'model_type': 'mine'})}/train.yaml", "lr: 1\ndata: /home/ann/data\n".encode("utf-16"))
    with refusal(ConfigError, "train.yaml", "line 2"):
        streamconv.plan("in", push_to_hub="me/model")

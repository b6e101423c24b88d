"""Credentials and home folders are found in pickles and TensorBoard's logs, and not imagined in weights."""

import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest

import streamconv
from tests.support.plain import noted, refusal, write
from tests.support.publishing import weights

HUB_TOKEN, WANDB_KEY = "hf_" + "Zq3" * 11 + "k", "3f9a1c07" * 5
NOISE = random.Random(0).randbytes(20_000)
EVENTS = "runs/first/events.out.tfevents.1"


def folder_with(name, content):
    weights("in/model.safetensors")
    write("in/config.json", {"architectures": ["Custom"]})
    write(f"in/{name}", content)


def events(**arguments):
    """Trainer logs its arguments as JSON, between binary records."""
    return NOISE + json.dumps(arguments, indent=2).encode() + NOISE


def assert_left_out(name):
    assert noted(streamconv.convert("in", "out").plan.notes, "output", name, "credential")
    assert not Path("out", name).exists()


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("secret", [{"anything": HUB_TOKEN}, {"wandb_api_key": WANDB_KEY}])
def test_a_pickle_with_a_credential_is_left_out(secret, protocol):
    folder_with("hparams.pkl", pickle.dumps(secret | {"seen": list(range(5000))}, protocol))
    assert_left_out("hparams.pkl")


def test_tensorboards_record_of_a_credential_is_left_out():
    folder_with(EVENTS, events(lr=1e-3, wandb_api_key=WANDB_KEY))
    assert_left_out(EVENTS)


@pytest.mark.parametrize("name", ["DB_PASS", "MYSQL_PWD"])
def test_short_names_of_a_password_count(name):
    folder_with("launch.sh", f"export {name}=k8Gd02mQz\n")
    assert_left_out("launch.sh")


def test_files_without_a_credential_are_copied():
    values = np.random.default_rng(0).standard_normal(1 << 17, np.float32)
    files = {EVENTS: events(hub_token="<HUB_TOKEN>"), "notes.yaml": b"forward_pass: fused2x\npwd: runs\n"}
    for scale in (1e-4, 1e-3, 0.02, 1):  # as bfloat16, whose upper bytes are printable
        files[f"table{scale}.dat"] = (values * np.float32(scale)).view(np.uint16)[1::2].tobytes()
    for name, content in files.items():
        folder_with(name, content)
    streamconv.convert("in", "out")
    assert {name: Path("out", name).read_bytes() for name in files} == files


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.log", "Saving to /home/ann/run\n"),
        ("eval.py", r'DATA = "C:\\Users\\ann\\data"'),
        (EVENTS, events(output_dir="/Users/ann/run")),
    ],
    ids=["log", "script", "events"],
)
def test_a_home_folder_is_not_uploaded(name, content):
    folder_with(name, content)
    write("in/other.log", "Read /data/c4 and https://example.org/home/paper\n")
    with refusal(streamconv.ConfigError, name) as caught:
        streamconv.plan("in", push_to_hub="tester/model")
    assert caught.value.arguments == ["--ignore-file", name]
    names = streamconv.plan("in", push_to_hub="tester/model", ignore_file=[name]).names
    assert "other.log" in names
    assert name not in names

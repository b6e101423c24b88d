"""No command prints a credential or a terminal's control code, and --json is strict. Every credential is made up."""

import json
import re
import sys
from contextlib import suppress

import numpy as np
import pytest
from safetensors.numpy import save_file

import streamconv
from streamconv.cli.commands import _run
from tests.support.plain import document, write

TOKEN = "hf_" + "MADEUP0a" * 4
URL = "ftp://ann:" + "MADEUP@example.invalid/x?anything=MADEUP"
CONFIG = {
    "model_type": "mine",
    "wandb_api_key": "MADEUP",
    "logger": {"wandb": {"key": "MADEUP"}, "argv": ["--hub_token", "MADEUP"]},
    "db": "postgres://ann:" + "MADEUP@host/db",
    "note": "x" * 150 + f" {TOKEN}",
    "title": "\x1b]0;x\x07 \udc80",
    "limits": [float("nan"), float("inf")],
}


@pytest.fixture
def printed(monkeypatch, capsys):
    """Runs a command with and without --json, and checks both. Returns the text, and the JSON."""
    for name in ("gc.set_threshold", "atexit.register"):
        monkeypatch.setattr(name, lambda _: None)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    write("in/config.json", CONFIG)
    save_file({f"\x1b[2J{TOKEN}": np.ones(2, np.float32)}, "in/model.safetensors", {"api_key": "MADEUP"})

    def once(*arguments):
        monkeypatch.setattr(sys, "argv", ["streamconv", *arguments])
        with suppress(SystemExit):
            _run()
        out, err = capsys.readouterr()
        assert not re.search("MADEUP|[\x00-\x08\x0b-\x1f\x7f-\x9f]", out + err)
        return out, err

    def run(*arguments):
        data = json.loads(once(*arguments, "--json")[0], parse_constant=pytest.fail)
        json.dumps(data, ensure_ascii=False).encode()  # which a lone surrogate fails
        return "".join(once(*arguments)), data

    return run


@pytest.mark.parametrize("arguments", ["inspect in -v", "plan in -v", "convert in out -v --overwrite"])
def test_a_summary_shows_the_key_without_its_value(printed, arguments):
    text, data = printed(*arguments.split(), "--set", "logger.wandb.key=MADEUP2")
    assert 'wandb_api_key = "<removed>"' in text
    assert data["config"]["wandb_api_key"]["value"] == "<removed>"
    assert data["config"]["limits"]["value"] == [None, None]


@pytest.mark.parametrize("arguments", ["inspect in", "plan in", "diff in in"])
def test_a_short_summary_shows_no_credential(printed, arguments):
    assert printed(*arguments.split(), "--set", "logger.wandb.key=MADEUP2")[0]


def test_verify_names_the_key_that_differs(printed):
    streamconv.convert("in", "out")
    write("out/config.json", document("out/config.json") | {"logger": CONFIG["logger"]})
    assert printed("verify", "in", "out")[1]["error"]["details"][0].startswith("logger")


@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect", URL],
        ["plan", "in", "--workers", URL],
        ["plan", "in", "--dtype", URL],
        ["plan", "in", "--from", URL],
        ["plan", "in", "--drop", "ann:MADEUP@host"],
        ["plan", "in", "--set", "api_key MADEUP"],
        ["plan", "in", "out", URL, "\x1b[2J"],
        ["plan", "in", "--\x1b[2J"],
        ["plan", "in\udc80"],
        ["diff", "in", "in", "--b-key", TOKEN],
        ["sample", "in", "--tokens", TOKEN],
        ["layouts", URL],
    ],
)
def test_an_error_repeats_no_credential_of_the_command(printed, arguments):
    text, data = printed(*arguments)
    assert "error" in text.lower()
    assert data["error"]["cause"]


def test_a_layout_is_printed_whole_but_for_credentials(printed):
    layout = streamconv.layouts("meta") + f"#\t{'long ' * 300}"
    write("own.toml", f"{layout}\x9b from {URL}\n")
    assert printed("layouts", "own.toml")[0].startswith(layout)
    for name in streamconv.layouts():
        assert printed("layouts", name) == (streamconv.layouts(name),) * 2


def test_an_exception_shows_no_credential():
    error = streamconv.SourceError(URL, f"{URL} failed", "Try again.", [TOKEN])
    assert "MADEUP" not in f"{error} {error!r}"

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from tests.support.numpy_models import bare_tokenizer
from tests.support.plain import command, mentions, refusal
from tests.support.sources import fused, llmc_gpt2


def test_the_plan_is_the_truth():
    source = llmc_gpt2().read_bytes()
    plan = json.loads(command("plan", "model.bin", "out", "--json", "--max-shard-size", "0.1mb").stdout)
    assert os.listdir() == ["model.bin"]
    result = json.loads(command("convert", "model.bin", "out", "--json", "--max-shard-size", "0.1mb").stdout)
    assert result["peak_rss"] <= plan["projected_peak_rss"] <= 128 << 20
    assert {shard["name"]: shard["size"] for shard in plan["shards"]} == {
        p.name: p.stat().st_size for p in Path("out").glob("*.safetensors")
    }
    assert plan["disk_needed"] == sum(path.stat().st_size for path in Path("out").iterdir())
    for tensor in plan["tensors"]:
        (part,), written = tensor["sources"], Path("out", tensor["file"]).read_bytes()
        assert written[tensor["offset"] :][:4] == source[part["offset"] :][:4]
        assert (part["transform"] == "transpose") == bool(re.search(r"\.c_\w+\.weight", tensor["name"]))


def test_what_each_command_prints():
    llmc_gpt2()
    planned = command("plan", "model.bin", "--verbose").stdout
    for part in (
        "n_head = 6 +header slot 5",
        r"end of wte: \d+ padding rows, from \d+ to \d+",
        "transpose: qkvw.0 at model.bin",
        "projected peak at most",
        "needed, .* free",
    ):
        assert re.search(part, planned)
    assert "qkvw.{0-1}: float32 [144, 48]" in command("inspect", "model.bin").stdout
    converted = command("convert", "model.bin", "out")
    assert re.search(r"in [\d.]+ s, .*B/s, peak RSS \d+ MiB", converted.stdout)
    assert converted.stderr == ""
    assert mentions(command("verify", "model.bin", "out").stdout.splitlines()[0], "Verified", "out", "model.bin")
    assert json.loads(command("verify", "model.bin", "out", "--json").stdout)["tensors"] == 28
    assert json.loads(command("inspect", "out", "--json").stdout)["layout"] == "hf-gpt2"
    assert command("convert", "model.bin", "quiet", "--quiet").stdout == ""
    assert "gpt2-linear" in command("layouts").stdout
    assert command("layouts", "meta").stdout == streamconv.layouts("meta")


def test_inspect_describes_what_convert_would_refuse():
    done = command("inspect", fused(config="d_model: 48"))
    assert done.returncode == 0
    assert re.search(r"(?s)llama-fused.*Obstacle.*num_attention_heads", done.stdout)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar():
    import fcntl
    import pty
    import struct
    import termios

    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    subprocess.run([sys.executable, "-m", "streamconv", "convert", llmc_gpt2(), "out"], stderr=theirs, check=True)
    assert re.search(r"%\|.*/\d+k \[00:00<.*B/s", os.read(ours, 10_000).decode())


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["gone.bin", "out"], 1, "gone.bin"),
        (["model.bin"], 2, "DST"),
        (["model.bin", "out", "--dtype", "int8"], 2, "bfloat16"),
        (["model.bin", "out", "--max-shard-size", "lots"], 2, "--max-shard-size"),
        (["model.bin", "out", "--workers", "0"], 2, "--workers"),
        (["model.bin", "out", "--set", "n_head"], 2, "KEY=VALUE"),
        (["model.bin", "out", "--to", "nano"], 1, "nanogpt"),
        (["model.bin", "out", "--to", "meta"], 1, "llama"),
    ],
)
def test_exit_statuses(arguments, status, cause):
    llmc_gpt2()
    done = command("convert", *arguments)
    assert (done.returncode, done.stdout, os.listdir()) == (status, "", ["model.bin"])
    assert mentions(done.stderr, cause)


def test_too_little_memory_names_a_minimum_that_works():
    refused = command("convert", llmc_gpt2(), "out", "--max-memory", "10MiB")
    minimum = re.findall(r"--max-memory (\d+)MiB", refused.stderr)[-1]
    result = json.loads(command("convert", "model.bin", "out", "--json", "--max-memory", f"{minimum}MiB").stdout)
    assert result["peak_rss"] <= int(minimum) << 20


@pytest.mark.slow
def test_the_default_budget_grows_only_for_bookkeeping():
    one = torch.ones(1).numpy()
    from safetensors.numpy import save_file as save_arrays

    long_name = "\U0001f600" + "x" * 1000  # that one character makes each take four bytes
    save_arrays({f"{long_name}.{n}": one for n in range(18_000)}, "many.safetensors")
    result = json.loads(command("convert", "many.safetensors", "out", "--json").stdout)
    assert result["max_memory"] > 128 << 20
    assert result["peak_rss"] <= result["projected_peak_rss"] <= result["max_memory"]


def test_names_cannot_drive_the_terminal():
    save_file({"\x1b[2J\x9b\r\nx": torch.tensor([1e9])}, "w.safetensors")
    for arguments in (["inspect"], ["plan", "-v"], ["plan", "--json"], ["convert", "out", "--dtype", "fp16"]):
        done = command(arguments[0], "w.safetensors", *arguments[1:])
        assert "[2J" in done.stdout + done.stderr
        assert not re.search("[\x1b\x9b\r]|\nx", done.stdout + done.stderr)


def test_the_python_verbs_never_print(capfd):
    bare_tokenizer(fused() / "tokenizer.json")
    streamconv.inspect("checkpoint"), streamconv.plan("checkpoint"), streamconv.convert("checkpoint", "out")
    streamconv.verify("checkpoint", "out"), streamconv.sample("out", "a cat")
    assert capfd.readouterr() == ("", "")
    with refusal(streamconv.UsageError, "dtpye", "dtype"):
        streamconv.plan("checkpoint", dtpye="bf16")


@pytest.mark.parametrize(
    ("arguments", "status", "kind"),
    [(["gone.bin", "out"], 1, "SourceError"), (["a", "b", "--dtype", "x"], 2, "UsageError"), (["a"], 2, "UsageError")],
)
def test_with_json_an_error_is_json_too(arguments, status, kind):
    done = command("convert", *arguments, "--json")
    error = json.loads(done.stdout)["error"]
    assert (done.returncode, error["kind"]) == (status, kind)
    assert mentions(done.stderr, error["cause"])


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("arguments", ["convert model.bin out", "layouts", "--help", "plan gone.bin --json"])
@pytest.mark.parametrize(("redirection", "fails"), [(">&-", False), (">/dev/full", True), (">&- 2>&-", False)])
def test_a_closed_or_full_standard_output(arguments, redirection, fails):
    llmc_gpt2()
    line = f"'{sys.executable}' -m streamconv {arguments} {redirection}"
    done = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert done.returncode == (1 if fails or "gone" in arguments else 0)
    assert not re.search("Traceback|Exception", done.stderr)
    assert os.path.isdir("out") == ("convert" in arguments)


@pytest.mark.parametrize("arguments", [["plan"], ["plan", "--json"], ["inspect"]])
def test_planning_does_not_wait_for_numpy(arguments):
    done = command(*arguments, llmc_gpt2(), env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert (done.returncode, "msgspec" in done.stderr, "numpy" in done.stderr) == (0, True, False)

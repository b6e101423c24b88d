"""Failures at every step, interruptions and power cuts, each followed by the same command."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

import streamconv
from streamconv.engine import file_writer, sink
from streamconv.errors import DestinationError
from tests.support.numpy_models import random_llmc
from tests.support.plain import contents, raised, write
from tests.support.publishing import failing_at, stop_at

pytestmark = pytest.mark.lengthy


def model_in(path):
    """What a loader would take from it: nothing without a config, or without weights that it can find."""
    found = contents(path) if os.path.exists(path) else {}
    loadable = "config.json" in found and not found.keys().isdisjoint(
        ["model.safetensors", "model.safetensors.index.json"]
    )
    return found if loadable or os.path.isfile(path) else None


@pytest.mark.parametrize("for_good", [False, True])
@pytest.mark.parametrize(
    ("to", "start"),
    [
        ("hf", "absent"),
        pytest.param("hf", "empty", marks=pytest.mark.slow),
        pytest.param("hf", "old", marks=pytest.mark.slow),
        ("llmc", "absent"),
        ("llmc", "old"),
    ],
)
def test_a_failure_at_every_write_flush_and_rename(to, start, for_good):
    options = {"to": to, "max_shard_size": "150KB", "overwrite": start == "old", "workers": 1}
    streamconv.convert(random_llmc(seed=1), "old", to=to, dtype="bf16")
    streamconv.convert(random_llmc(), "new", **options)
    allowed = [None, contents("new"), *([contents("old")] if start == "old" else [])]
    for number in itertools.count():
        os.mkdir(f"run{number}")
        out = f"run{number}/out"
        if start != "absent":
            os.mkdir(out) if start == "empty" else (shutil.copytree if to == "hf" else shutil.copy)("old", out)
        with failing_at(number, for_good) as failed:
            try:
                streamconv.convert("model.bin", out, **options)
                finished = True
            except DestinationError:
                finished = False
        assert model_in(out) in allowed
        if not finished:
            streamconv.convert("model.bin", out, **options)
            assert os.listdir(f"run{number}") == ["out"]
        assert contents(out) == contents("new")
        if not failed:
            break
    assert number > 15


@pytest.mark.parametrize("to", ["hf", "llmc"])
def test_ctrl_c_resumes_inside_a_file_with_other_tiles(tiny_tiles, to):
    streamconv.convert(random_llmc(), "expected", to=to)
    with raised(KeyboardInterrupt, ".out.streamconv-partial"):
        streamconv.convert("model.bin", "out", to=to, progress=stop_at(0.6))
    assert not os.path.exists("out")
    tiny_tiles(7000, 5000)
    result = streamconv.convert("model.bin", "out", to=to, workers=2)
    assert result.bytes_resumed > result.bytes_written > 0
    assert contents() == contents("expected")


def test_a_power_cut_loses_only_what_was_not_flushed(tiny_tiles, monkeypatch):
    tiny_tiles(2000, 2000)
    streamconv.convert(random_llmc(), "expected")
    monkeypatch.setattr(file_writer, "FLUSH_EVERY", 30_000)
    on_disk = {}

    def flush(_):
        (staged,) = Path().glob(".out*/*/files/model.safetensors")
        on_disk[staged] = staged.read_bytes()

    monkeypatch.setattr(sink.Sink, "flush", flush)
    with pytest.raises(SystemExit):
        streamconv.convert("model.bin", "out", progress=stop_at(0.7, SystemExit))
    for path, content in on_disk.items():
        write(path, content)
    result = streamconv.convert("model.bin", "out")
    assert result.bytes_resumed > 0.7 * os.path.getsize("out/model.safetensors") - 32_000
    assert contents() == contents("expected")


@pytest.mark.parametrize("change", ["source", "options"])
def test_a_change_starts_afresh(tiny_tiles, change):
    tiny_tiles(7000, 5000)
    with pytest.raises(KeyboardInterrupt):
        streamconv.convert(random_llmc(), "out", progress=stop_at(0.6))
    options = {"dtype": "bf16"} if change == "options" else {}
    streamconv.convert(random_llmc(seed=1) if change == "source" else "model.bin", "expected", **options)
    assert streamconv.convert("model.bin", "out", **options).bytes_resumed == 0
    assert contents() == contents("expected")
    assert sorted(os.listdir()) == ["expected", "model.bin", "out"]


SIGNAL_AT_A_FLUSH = """
import itertools, os, signal, sys
from streamconv.cli import main

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
number, sent, flush, counter = int(sys.argv.pop(1)), int(sys.argv.pop(1)), os.fsync, itertools.count()
os.fsync = lambda descriptor: os.kill(os.getpid(), sent) if next(counter) == number else flush(descriptor)
main()
"""


@pytest.mark.parametrize(("seed", "sent"), [*((seed, signal.SIGKILL) for seed in range(4)), (4, signal.SIGINT)])
def test_real_signals_at_seeded_moments(seed, sent):
    streamconv.convert(random_llmc(layers=4), "expected", max_shard_size="60KB")
    arguments = ["convert", "model.bin", "out", "--max-shard-size", "60KB"]
    script = [sys.executable, "-c", SIGNAL_AT_A_FLUSH, str(Random(seed).randint(6, 36)), str(int(sent))]
    stopped = subprocess.run([*script, *arguments], capture_output=True, text=True)
    assert stopped.returncode == (130 if sent == signal.SIGINT else -sent)
    assert (".out.streamconv-partial" in stopped.stderr) == (sent == signal.SIGINT)
    streamconv.convert("model.bin", "out", max_shard_size="60KB")
    assert contents() == contents("expected")

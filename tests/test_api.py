"""The Python names: their types, and what they make of wrong arguments."""

import subprocess
import sys
from pathlib import Path

import pytest

import streamconv
from tests.support.plain import refused, write

PROGRAM = """
import streamconv

result: streamconv.Conversion = streamconv.convert("a", "b", dtype="bf16", config={"n_head": 2}, drop=["x"])
streamconv.plan("a", dtpye="bf16")
streamconv.verify("a", "b", workers="two")
result.plan.budget.peek
"""


@pytest.mark.slow
def test_mypy_knows_the_keywords_and_the_results(monkeypatch):
    monkeypatch.setenv("MYPYPATH", str(Path(streamconv.__file__).parents[1]))
    write("mypy.ini", "[mypy]\nfollow_imports = skip\n[mypy-streamconv.*,msgspec.*]\nfollow_imports = silent")
    done = subprocess.run([sys.executable, "-m", "mypy", write("program.py", PROGRAM)], capture_output=True, text=True)
    assert [line.split(":")[1] for line in done.stdout.splitlines() if "error:" in line] == ["5", "6", "7"]


def test_every_exported_name_exists():
    assert all(getattr(streamconv, name).__name__ == name for name in streamconv.__all__)


@pytest.mark.parametrize("source", [None, 3, b"model.bin", {"w": 1}, "a\0b"])
def test_a_source_of_the_wrong_type(source):
    with refused("source: .*no path", streamconv.UsageError):
        streamconv.convert(source, "out")


def test_a_config_that_json_cannot_hold():
    with refused("config: .*not JSON serializable", streamconv.UsageError):
        streamconv.plan("model.bin", config={"a": object()})

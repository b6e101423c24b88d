"""The budget holds where Python or numpy takes more memory than usual, as under Wine or with conda's numpy."""

import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import streamconv
from streamconv.memory import costs, process
from streamconv.options import Options
from streamconv.planning.budget import for_baseline
from streamconv.support.text import MiB
from tests.support.heavy_python import HEAVY_PYTHON, at_the_minimum, command, python

pytestmark = pytest.mark.lengthy

USUAL = ""
HEAVY_NUMPY = """
import sys

def weigh_down(event, arguments):
    if event == "import" and arguments[0].startswith("numpy.") and not ballast:
        ballast.append(b"x" * (20 << 20))

ballast = []
sys.addaudithook(weigh_down)
"""
heavy = pytest.mark.parametrize("start", [HEAVY_PYTHON, HEAVY_NUMPY], ids=["python", "numpy"])


def weights(side=4000):
    save_file({"w": np.random.default_rng(0).random((side, side), np.float32)}, "w.safetensors")
    return "w.safetensors"


@heavy
def test_the_workers_get_less_and_write_the_same(start):
    weights()
    for verb in ("convert", "verify", "diff"):
        result = command(start, verb, "w.safetensors", "out", "--max-memory", "104MiB")
        assert result["peak_rss"] <= result["projected_peak_rss"] <= 104 * MiB
    command(USUAL, "convert", "w.safetensors", "usual")
    assert Path("out/model.safetensors").read_bytes() == Path("usual/model.safetensors").read_bytes()


@pytest.mark.parametrize("start", [USUAL, HEAVY_PYTHON, HEAVY_NUMPY], ids=["usual", "python", "numpy"])
def test_the_named_minimum_works(start):
    weights(2000)
    for verb in ("convert", "verify", "diff"):
        at_the_minimum(start, verb, "w.safetensors", "out")


def test_a_refusal_before_numpy_is_imported_names_the_same_minimum_as_one_after():
    before = at_the_minimum(HEAVY_NUMPY, "convert", weights(1000), "a")
    assert abs(at_the_minimum(HEAVY_NUMPY, "convert", "w.safetensors", "b", refused="56MiB") - before) <= 1


def test_the_named_minimum_works_without_bytecode(monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", os.path.abspath("empty"))
    at_the_minimum(USUAL, "convert", weights(2000), "out")


def test_the_named_minimum_works_for_a_diff_of_two_dtypes():
    command(USUAL, "convert", weights(2000), "out", "--dtype", "fp16")
    at_the_minimum(USUAL, "diff", "w.safetensors", "out")


def test_plan_counts_the_interpreter_without_importing_numpy():
    forbidding = f"{HEAVY_PYTHON}\nimport sys; sys.modules['numpy'] = None"
    result = command(forbidding, "plan", weights(10), "--max-memory", "96MiB", "--workers", "8")
    assert (
        result["workers"]
        < command(USUAL, "plan", "w.safetensors", "--max-memory", "96MiB", "--workers", "8")["workers"]
    )


def test_a_program_that_calls_the_api_pays_for_its_own_memory():
    script = "import streamconv; print(streamconv.convert('w.safetensors', 'out', max_memory='64MiB').plan.budget.tile)"
    weights(10)
    assert python(f"{HEAVY_PYTHON}\n{script}") == python(script.replace("'out'", "'usual'"))


@pytest.mark.parametrize("measured", range(costs.INTERPRETER - MiB, costs.INTERPRETER + 2 * MiB, MiB // 3))
def test_the_margin_covers_a_next_run_that_measures_more(measured, monkeypatch):
    monkeypatch.setattr(process._measured, "interpreter", measured)
    named = process.baseline(with_jitter=True)
    monkeypatch.setattr(process._measured, "interpreter", measured + costs.INTERPRETER_JITTER)
    assert measured <= process.baseline().planning <= named.planning


def test_the_budget_for_ray_nodes_does_not_depend_on_this_process(monkeypatch):
    monkeypatch.setattr(process._measured, "numpy", 0)
    usual = streamconv.plan(weights(10)).budget
    monkeypatch.setattr(process._measured, "interpreter", 70 * MiB)
    measured = streamconv.plan("w.safetensors").budget
    assert measured.tile < usual.tile
    assert for_baseline(measured, Options(), process.USUAL) == usual

"""A row of the table declares its transform's option, for Python and for the command line."""

import subprocess
import sys

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file

import streamconv
from streamconv.core.ops.elementwise import Affine
from streamconv.core.tensors import Computed, copy_of
from streamconv.errors import UsageError
from streamconv.transforms.table import TransformOption
from tests.support.numpy_models import arrays, random_llama
from tests.support.plain import refusal
from tests.support.trial_ops import with_transform

NORM = "model.norm.weight"
WITH_TWO_ROWS = """
from streamconv.transforms.table import TRANSFORMS, Transform, TransformOption
TRANSFORMS.append(Transform("trial:run", (TransformOption("scale_norm", "Scale it.", "X", float),)))
TRANSFORMS.append(Transform("trial:run", (TransformOption("a_flag", "A flag."),)))
import sys, types
def run(model, context):
    print(context.options.for_transforms, file=sys.stderr)
    return model
sys.modules["streamconv.transforms.trial"] = types.SimpleNamespace(run=run)
from streamconv.cli import main
main()
"""


def scale_norm(model, context):
    old = model.tensors[NORM]
    new = copy_of(NORM, Computed(old.shape, Affine(old, context.options.for_transforms["scale_norm"]), old.dtype))
    return replace(model, tensors=model.tensors | {NORM: new})


@pytest.fixture
def norm(monkeypatch):
    with_transform(monkeypatch, scale_norm, options=(TransformOption("scale_norm", "Scale it.", "X", float),))
    return arrays(random_llama())[NORM]


@pytest.mark.parametrize(("given", "factor"), [(None, 1), (3, 3), ("0.5", 0.5), (0, 0)])
def test_it_runs_only_if_its_option_is_given(norm, given, factor):
    streamconv.convert("hf", "out", scale_norm=given)
    np.testing.assert_array_equal(load_file("out/model.safetensors")[NORM], norm * np.float32(factor))
    assert streamconv.diff("hf", "out", scale_norm=given).same
    assert streamconv.diff("hf", "out").same == (factor == 1)


def test_a_value_that_its_row_cannot_parse_is_bad_usage(norm):
    with refusal(UsageError, "--scale-norm", "twice"):
        streamconv.plan("hf", scale_norm="twice")


def test_sample_takes_no_option_that_is_only_for_files():
    with refusal(UsageError, "dtype", "option"):
        streamconv.sample("hf", dtype="bf16")


@pytest.mark.parametrize(
    ("flags", "seen"),
    [([], ""), (["--scale-norm", "2"], "{'scale_norm': 2.0}"), (["--a-flag"], "{'a_flag': True}")],
)
def test_the_command_line_has_its_flag(flags, seen):
    random_llama()
    done = subprocess.run([sys.executable, "-c", WITH_TWO_ROWS, "plan", "hf", *flags], capture_output=True, text=True)
    assert (done.returncode, done.stderr.strip()) == (0, seen)


@pytest.mark.parametrize("given", [{"dtype": False}, {"lora": False}, {"lora": b"adapter"}])
def test_only_a_flag_is_turned_off_by_false(given):
    with refusal(UsageError, *(f"--{name}" for name in given)):
        streamconv.plan("hf", **given)

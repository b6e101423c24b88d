"""`diff` reads each side as the model that it is, and its figures are numpy's."""

import os
import shutil

import numpy as np
import pytest

import streamconv
from tests.support.numpy_models import arrays, edit_model, llmc_as_hf, random_llama, random_llmc

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def weights():
    shutil.copytree(random_llama("a"), "b")
    return arrays("a")


def test_two_layouts_and_prefixes_of_one_model_are_the_same():
    streamconv.convert(random_llmc(), "b")
    os.remove("b/model.safetensors.index.json")
    edit_model("b", {name.removeprefix("transformer."): array for name, array in llmc_as_hf().items()})
    assert streamconv.diff("model.bin", "b").same


def test_one_changed_row_is_found_and_measured(weights):
    changed = weights[UP].copy()
    changed[5] *= 1.5
    found = streamconv.diff("a", edit_model("b", weights | {UP: changed}))
    assert (found.same, [name for name, each in found.tensors.items() if not each.same]) == (False, [UP])
    gaps, figures = np.abs(changed.astype(np.float64) - weights[UP]), found.tensors[UP]
    assert (figures.differing, figures.largest, figures.at) == (48, gaps.max(), (5, gaps[5].argmax()))
    assert figures.relative == pytest.approx(np.linalg.norm(gaps) / np.linalg.norm(weights[UP]), rel=1e-6)


def test_a_rounded_side_is_the_same_only_if_the_other_is_cast_too(weights):
    edit_model("b", {name: array.astype(np.float16) for name, array in weights.items()})
    found = streamconv.diff("a", "b")
    assert (found.same, found.rounded) == (False, ("B", "float16"))
    assert streamconv.diff("a", "b", dtype="fp16").same


def test_a_side_that_lacks_a_tensor_is_still_compared(weights):
    found = streamconv.diff("a", edit_model("b", {name: array for name, array in weights.items() if name != UP}))
    assert (found.same, found.only_in_a, found.only_in_b) == (False, [UP], [])
    assert (found.a.faults, UP in found.b.faults[0]) == ([], True)


@pytest.mark.parametrize(
    ("values", "same"), [({"rope_theta": 5e5}, False), ({"rope_theta": 1e4}, True), ({"use_cache": False}, True)]
)
def test_a_config_value_counts_only_if_it_changes_the_outputs(weights, values, same):
    found = streamconv.diff("a", edit_model("b", **values))
    assert (found.same, {key for key, each in found.config.items() if each.matters}) == (
        same,
        set() if same else {*values},
    )

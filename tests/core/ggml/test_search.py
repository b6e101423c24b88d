"""The K types' search, against the error of ggml's own."""

import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors import deserialize

from streamconv.core.ggml.search import _moments
from streamconv.core.ggml.table import BLOCK_TYPES
from streamconv.core.ggml.types import Q4_K, Q5_K, Q6_K
from tests.support.ggml_blocks import corner_cases, distributions, encoded, ggml_bytes, package_values, rms_error

pytestmark = pytest.mark.parametrize("dtype", [Q4_K, Q5_K, Q6_K], ids=lambda dtype: dtype.name)


def to_ggml(values, dtype):
    return rms_error(values, encoded(values, dtype), dtype) / rms_error(values, ggml_bytes(values, dtype), dtype)


def test_the_error_is_at_most_one_percent_above_that_of_ggml(dtype):
    ratios = {name: to_ggml(values, dtype) for name, values in distributions().items()}
    assert {name: ratio for name, ratio in ratios.items() if not ratio <= 1.01} == {}


@pytest.mark.slow
@pytest.mark.parametrize("repo_id", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_on_every_real_matrix_the_error_is_under_that_of_ggml(dtype, repo_id, hub):
    for name, tensor in deserialize(Path(hub(repo_id), "model.safetensors").read_bytes()):
        if len(tensor["shape"]) == 2:
            is_bfloat = tensor["dtype"] == "BF16"
            words = np.frombuffer(tensor["data"], "u2" if is_bfloat else "u4").reshape(tensor["shape"])
            words = (words.T if ".c_" in name else words)[:256].astype("u4", order="C") << 16 * is_bfloat
            assert to_ggml(words.view("f4"), dtype) <= 1, name


def test_normal_values_have_the_error_of_their_bits(dtype):
    values = distributions()["normal"]
    assert rms_error(values, encoded(values, dtype), dtype) / 0.02 < {Q4_K: 0.0712, Q5_K: 0.0358, Q6_K: 0.0173}[dtype]


def test_no_value_of_a_corner_case_is_far_off(dtype):
    values = corner_cases()
    errors = np.abs(package_values(encoded(values, dtype), dtype).reshape(values.shape) - values).max(axis=1)
    top = BLOCK_TYPES[dtype].top
    assert (errors <= np.abs(values).max(axis=1) * 2 / top + top * 2.0**-25).all()
    assert not errors[:2].any()  # the rows of zeros


def test_the_bytes_are_the_same_on_every_machine(dtype):
    values = (np.arange(1 << 15, dtype=np.uint64) ** 3 % 65521).astype(np.float32) * 2.0**-20 - 0.03125
    assert zlib.crc32(encoded(values, dtype)) == {Q4_K: 0x694B9B88, Q5_K: 0x33AEF1DB, Q6_K: 0x17946783}[dtype]


def test_sums_that_wrap_around_are_recovered_for_every_position(dtype):
    grids, is_centred = BLOCK_TYPES[dtype].grids, dtype == Q6_K
    # A group of equal positions has the sum that is farthest from the estimate.
    positions = np.tile(np.arange(-grids.span * is_centred, grids.span + 2), (16 if is_centred else 32, 1))
    codes = (positions + np.reshape(grids.starts, (-1, 1, 1))) // np.reshape(grids.steps, (-1, 1, 1))
    squares, products, *_ = _moments(positions.astype(np.int16), grids, centred=is_centred)
    assert (squares == (codes * codes).sum(axis=1)).all()
    assert (products == (codes * positions).sum(axis=1)).all()

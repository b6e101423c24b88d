"""Quantizing to ggml's blocks and dequantizing from them, through the engine."""

import tracemalloc

import numpy as np
import pytest
from msgspec.structs import replace

from streamconv.core.dtypes import BF16, F16
from streamconv.core.ggml.table import BLOCK_TYPES
from streamconv.core.ggml.types import DEQUANTIZED, MXFP4, Q2_K, Q3_K, Q4_K, Q5_1, Q8_0
from streamconv.core.ops.blocks import dequantized, quantized
from streamconv.core.ops.elementwise import Affine
from streamconv.core.tensors import Computed, Part, Recipe, copy_of, dense
from streamconv.core.views import Pair, whole
from streamconv.engine.tiles import Patch, slices
from streamconv.engine.worker import Worker
from streamconv.errors import DataError
from tests.support.ggml_blocks import corner_cases, distributions, encoded, package_values, random_blocks, to_bfloat
from tests.support.plain import raised
from tests.support.trial_ops import budget, normal, stored, written

pytestmark = pytest.mark.filterwarnings("error")
ENCODED = pytest.mark.parametrize(
    "dtype", [each for each in DEQUANTIZED if each not in (Q2_K, Q3_K, MXFP4)], ids=lambda dtype: dtype.name
)
DECODED = pytest.mark.parametrize("dtype", DEQUANTIZED, ids=lambda dtype: dtype.name)
LARGE = {"tile": 1 << 23, "window": 1 << 22}


def matrix(values, name="w", dtype=None):
    return copy_of(name, stored(name, values, dtype))


def stack(experts):
    shape, parts = (len(experts), *experts[0].shape), []
    for number, values in enumerate(experts):
        tensor = stored(f"file{number}", values[None])
        pair = Pair(whole(shape).slice(0, number, number + 1), whole(tensor.shape))
        parts.append(Part(f"expert{number}", tensor, pair))
    return Recipe("stack", tensor.dtype, shape, tuple(parts))


def in_blocks(data, dtype):
    return dense(stored("blocks", data).where, 0, dtype, data.shape[:-1])


@ENCODED
def test_bytes_do_not_depend_on_tiles_or_workers(dtype):
    values = np.concatenate([corner_cases()[::8], *distributions(2).values()])[:-2].reshape(-1, 256)
    values = np.tile(values.clip(-6e4, 6e4), (1, 2))
    recipe, expected = quantized(matrix(values), dtype), encoded(values, dtype)
    assert (recipe.name, recipe.dtype, recipe.shape) == ("w", dtype, dtype.stored_shape(values.shape))
    for sizes in ({"tile": 300, "window": 1024, "workers": 1}, {"tile": 5001, "window": 7000}, LARGE):
        assert written(recipe, **sizes) == expected


@ENCODED
def test_bytes_do_not_depend_on_the_dtype_of_equal_values(dtype):
    bfloats, values = to_bfloat(np.round(normal(1100, 256) * 1024) / 1024)
    expected = b"".join(encoded(part, dtype) for part in np.split(values, 11))
    assert written(quantized(matrix(bfloats, dtype=BF16), dtype), **LARGE) == expected
    for wide in (np.float16, np.float32, np.float64):
        assert written(quantized(matrix(values.astype(wide)), dtype), **LARGE) == expected


@pytest.mark.parametrize("dtype", [Q8_0, Q4_K], ids=lambda dtype: dtype.name)
def test_the_input_may_be_transposed_stacked_computed_or_cast(dtype):
    values = normal(256, 40)
    doubled = copy_of("w", Computed(values.shape, Affine(matrix(values), scale=2)))
    assert written(quantized(doubled.transposed(), dtype), window=5000) == encoded(2 * values.T.copy(), dtype)
    cast = replace(matrix(values), dtype=F16).transposed()
    assert written(quantized(cast, dtype), window=5000) == encoded(values.T.astype("f2", "C").astype("f4"), dtype)
    experts = normal(5, 3, 512)
    assert written(quantized(stack(experts), dtype), window=9000, tile=9000) == encoded(experts, dtype)


@ENCODED
@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (np.nan, "nan"),
        (-np.nan, "nan"),
        (np.inf, "inf"),
        (-np.inf, "-inf"),
        (2.0**30, "1.07374e+09"),
        (-(2.0**127), "-1.70141e+38"),
    ],
)
def test_a_value_that_no_scale_can_hold_is_refused_by_its_source(dtype, value, shown):
    experts = normal(3, 4, 512)
    experts[1, 2, 300] = value
    with raised(DataError, "file1", "expert1", shown):
        written(quantized(stack(experts), dtype), **LARGE)
    with raised(DataError, "w:", shown):
        written(quantized(matrix(to_bfloat(experts)[0], dtype=BF16), dtype), **LARGE)


@DECODED
def test_any_box_is_dequantized(dtype):
    data = random_blocks(dtype, 2, 150, 1024 // dtype.block)
    tensor = dequantized(in_blocks(data, dtype))
    expected = package_values(data.tobytes(), dtype).reshape(2, 150, 1024)
    assert written(tensor, **LARGE) == expected.tobytes()
    worker = Worker(budget(**LARGE), plain=False)
    for box in [((0, 2), (0, 150), (1, 1023)), ((1, 2), (7, 8), (255, 257)), ((0, 2), (3, 9), (256, 512))]:
        assert worker.fill(Patch(copy_of("w", tensor), box)).tobytes() == expected[slices(box)].tobytes()


def test_dequantized_values_are_rounded_transposed_and_quantized_again():
    data = np.frombuffer(encoded(normal(32, 512), Q4_K), np.uint8).reshape(32, 2, -1)
    recipe, values = copy_of("w", dequantized(in_blocks(data, Q4_K))), package_values(data, Q4_K).reshape(32, 512)
    assert written(replace(recipe, dtype=F16)) == values.astype(np.float16).tobytes()
    assert written(quantized(recipe.transposed(), Q8_0), window=5000) == encoded(values.T.copy(), Q8_0)


def test_a_row_may_be_longer_than_a_piece():
    values = normal(1, 600 * 1024)
    data = written(quantized(matrix(values), Q4_K), **LARGE)
    tensor = dequantized(in_blocks(np.frombuffer(data, np.uint8).reshape(1, -1, Q4_K.size), Q4_K))
    assert written(tensor, tile=10**6 + 4) == package_values(encoded(values, Q4_K), Q4_K).tobytes()


@pytest.mark.parametrize("scale", [np.nan, -np.inf])
@pytest.mark.parametrize(
    ("dtype", "field"), [*((each, "d") for each in DEQUANTIZED if each != MXFP4), (Q5_1, "m"), (Q4_K, "dmin")]
)
def test_a_stored_scale_that_is_not_finite_is_refused(dtype, field, scale):
    data = random_blocks(dtype, 3, 2)
    data.view(BLOCK_TYPES[dtype].layout)[field][2, 1] = scale
    with raised(DataError, "blocks", dtype.code, "scale", "NaN"):
        written(copy_of("w", dequantized(in_blocks(data, dtype))))


def test_an_exponent_that_stands_for_nan_is_refused():
    data = random_blocks(MXFP4, 3, 2)
    data.view(BLOCK_TYPES[MXFP4].layout)["e"][2, 1] = 255
    with raised(DataError, "MXFP4"):
        written(copy_of("w", dequantized(in_blocks(data, MXFP4))))


def allocated(recipe, box=None):
    """The most memory that filling a box takes beside its input, once the engine's own buffers exist."""
    box, op = box or tuple((0, size) for size in recipe.shape), recipe.parts[0].tensor.op
    worker = Worker(budget(**LARGE), plain=False)
    worker.fill(Patch(recipe, box))
    tracemalloc.start()
    try:
        worker.fill(Patch(recipe, box))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    (need,) = op.needs(box, recipe.dtype)
    return peak - min(LARGE["window"], np.prod([stop - start for start, stop in need.box]) * need.dtype.size)


@ENCODED
@pytest.mark.parametrize("few", [[0, 1], [1, -1]], ids=["least is zero", "opposite peaks"])
@pytest.mark.parametrize("source", [np.float16, np.float32])
def test_quantizing_stays_within_its_scratch(dtype, few, source):
    recipe = quantized(matrix(np.resize(np.array(few, source), (1024, 1024))), dtype)
    assert allocated(recipe) <= recipe.parts[0].tensor.op.scratch()


@DECODED
def test_dequantizing_stays_within_its_scratch(dtype):
    tensor = dequantized(in_blocks(random_blocks(dtype, 512, 1024 // dtype.block), dtype))
    assert allocated(replace(copy_of("w", tensor), dtype=BF16), ((0, 512), (1, 1024))) <= tensor.op.scratch()

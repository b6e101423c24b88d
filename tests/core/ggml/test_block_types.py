"""The encoders and decoders, against the gguf package and ggml's own library."""

import gguf
import numpy as np
import pytest

from streamconv.core.ggml.block_type import halves
from streamconv.core.ggml.table import BLOCK_TYPES
from streamconv.core.ggml.types import DEQUANTIZED, NUMBERS, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0
from tests.support.ggml_blocks import (
    corner_cases,
    distributions,
    encoded,
    ggml_bytes,
    ggml_values,
    package_values,
    random_blocks,
    to_bfloat,
)

SIMPLE = pytest.mark.parametrize("dtype", [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1], ids=lambda dtype: dtype.name)


def test_each_dequantized_type_has_a_layout_of_its_size():
    sizes = {dtype: block_type.layout.itemsize for dtype, block_type in BLOCK_TYPES.items()}
    assert sizes == {dtype: dtype.size for dtype in DEQUANTIZED}


@pytest.mark.parametrize("oracle", [package_values, ggml_values])
@pytest.mark.parametrize("count", [1, 700])
@pytest.mark.parametrize("dtype", DEQUANTIZED, ids=lambda dtype: dtype.name)
def test_any_block_decodes_to_the_bits_that_ggml_gives(dtype, count, oracle):
    data, values = random_blocks(dtype, count), np.empty((count, dtype.block), np.float32)
    BLOCK_TYPES[dtype].decode(data.reshape(-1).view(BLOCK_TYPES[dtype].layout), values)
    assert values.tobytes() == oracle(data.tobytes(), dtype).tobytes()


@SIMPLE
def test_simple_types_have_the_bytes_of_the_gguf_package(dtype):
    values = np.concatenate([matrix for name, matrix in distributions(16).items() if name != "large"]) + 0
    assert encoded(values, dtype) == gguf.quantize(values, gguf.GGMLQuantizationType(NUMBERS[dtype])).tobytes()


@SIMPLE
def test_simple_types_have_the_bytes_of_ggml_in_corner_cases_too(dtype):
    values = np.concatenate([corner_cases(), *distributions(16).values()])
    assert encoded(values, dtype) == ggml_bytes(values, dtype)
    bfloats, values = to_bfloat(values)
    assert encoded(bfloats, dtype) == ggml_bytes(values, dtype)


def test_scales_round_as_numpy_rounds_them():
    ties = np.arange(-5000, 5000, dtype=np.float32) * 2.0**-25
    scales = np.concatenate([ties, np.nextafter(ties, np.float32(1)), np.nextafter(ties, np.float32(-1))])
    assert halves(scales).tobytes() == scales.astype(np.float16).tobytes()

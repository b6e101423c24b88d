"""Rounding to FP8, bit for bit against torch."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from streamconv.core.casts import narrow, non_finite
from streamconv.core.dtypes import F8_E4M3, F32
from streamconv.core.tensors import Computed, copy_of
from streamconv.errors import DataError
from tests.support.plain import raised
from tests.support.trial_ops import Mean, normal, quantized, stored, written


def torch_codes(values, name):
    return torch.from_numpy(values).to(getattr(torch, name)).view(torch.uint8).numpy()


@pytest.mark.parametrize("low_bits", [0, 1, 0x8000, 0xFFFF])
def test_every_exponent_and_every_tie(low_bits):
    dtype, values = F8_E4M3, (np.arange(1 << 16, dtype=np.uint32) << 16 | low_bits).view(np.float32)
    ours = narrow(values, dtype)
    # Some versions of torch saturate in this type. We always mark an overflow, so that it can be refused.
    too_large = np.abs(values) > 464
    np.testing.assert_array_equal(ours[~too_large], torch_codes(values, dtype.name)[~too_large])
    assert non_finite(ours[too_large], dtype).all()


@pytest.mark.parametrize("tile", [300, 10**5])
def test_an_fp8_quantizer(tile):
    values = normal(50, 90)
    scales = (np.abs(values).max(axis=1, keepdims=True) / 448).astype(np.float16)
    expected = torch_codes((values / scales.astype(np.float32)).clip(-448, 448), "float8_e4m3fn")
    codes = copy_of("w", quantized(stored("w", values), F8_E4M3, 448)[0])
    assert written(codes, tile=tile) == expected.tobytes()
    assert written(codes.transposed(), tile=tile) == expected.T.tobytes()
    widened = torch.from_numpy(expected).view(torch.float8_e4m3fn).float().numpy()
    assert written(replace(codes, dtype=F32), tile=tile) == widened.tobytes()


@pytest.mark.parametrize("source", [np.float32, np.float16])
@pytest.mark.parametrize("computed", [False, True])
def test_a_recipe_may_be_cast_to_fp8_unless_it_overflows(source, computed):
    def cast(values):
        tensor = stored("w", values)
        tensor = Computed(tensor.shape, Mean((tensor,))) if computed else tensor
        return written(replace(copy_of("w", tensor), dtype=F8_E4M3))

    values = normal(20, 30).astype(source)
    assert cast(values) == torch_codes(values, "float8_e4m3fn").tobytes()
    values[7, 7] = 500
    with raised(DataError, 500):
        cast(values)

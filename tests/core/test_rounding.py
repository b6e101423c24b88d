"""Every cast against exact arithmetic, with each set of instructions that numkong has for this processor.

It has passed on x86-64, and on Arm under QEMU.
"""

from itertools import permutations

import numkong
import numpy as np
import pytest

from streamconv.core.casts import Overflow, bits, cast, narrow, non_finite
from streamconv.core.dtypes import BF16, BY_NAME, F8_E4M3, F16, F32
from streamconv.engine.transfer import transfer

E5M2 = BY_NAME["float8_e5m2"]
# Mantissa bits, exponent bias, and the first code that is not finite.
FORMATS = {F32: (23, 127, 0x7F800000), BF16: (7, 127, 0x7F80), F16: (10, 15, 0x7C00), F8_E4M3: (3, 7, 0x7F)}
FORMATS[E5M2] = (2, 15, 0x7C)
CASTS = [(source, target) for source, target in permutations(FORMATS, 2) if target != E5M2]
AVAILABLE = [name for name, present in numkong.get_capabilities().items() if present]


@pytest.fixture(params=AVAILABLE)
def instructions(request):
    """numkong lists them from the oldest to the newest. Those after this one are turned off."""
    newer = AVAILABLE[AVAILABLE.index(request.param) + 1 :]
    for name in newer:
        numkong.disable_capability(name)
    yield
    for name in newer:
        numkong.enable_capability(name)


def hard_codes(dtype):
    """Every code of a narrow type; of float32, each tie of a narrower one and its neighbours."""
    if dtype != F32:
        return np.arange(1 << dtype.bits, dtype=bits(dtype))
    lows = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xEFFF, 0xF000, 0xFFFF], np.uint32)
    return (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | lows).ravel()


def exact(codes, dtype):
    width, bias, beyond = FORMATS[dtype]
    signs, magnitudes = np.divmod(codes.astype(np.int64), 1 << dtype.bits - 1)
    exponents, mantissas = np.divmod(magnitudes, 1 << width)
    values = (mantissas + (exponents > 0) * 2.0**width) * 2.0 ** (np.maximum(exponents, 1) - bias - width)
    values[magnitudes >= beyond] = np.nan
    values[magnitudes == beyond] = np.nan if dtype == F8_E4M3 else np.inf
    return np.copysign(values, 0.5 - signs)


def nearest(values, dtype):
    width, bias, beyond = FORMATS[dtype]
    spacing = 2.0 ** (np.maximum(np.frexp(values)[1] - 1, 1 - bias) - width)
    rounded = np.rint(values / spacing) * spacing
    too_large = np.abs(rounded) > exact(np.array([beyond - 1]), dtype)
    return np.where(too_large, np.nan if dtype == F8_E4M3 else np.copysign(np.inf, values), rounded)


@pytest.mark.parametrize(("source", "target"), CASTS, ids=lambda dtype: dtype.code)
def test_every_value_is_rounded_to_nearest_even(source, target, instructions):
    codes = hard_codes(source)
    values = exact(codes, source)
    expected = nearest(values, target)
    fits = np.isfinite(expected)
    for chosen in (fits, ...):  # any value that does not fit leads to a second pass
        out = np.empty(codes[chosen].shape, bits(target))
        cast(out, target, codes[chosen], source, checked=chosen is fits)
        np.testing.assert_array_equal(exact(out, target), expected[chosen])
        assert (np.signbit(exact(out, target)) == np.signbit(values[chosen]))[fits[chosen]].all()


@pytest.mark.parametrize(("source", "target"), CASTS, ids=lambda dtype: dtype.code)
def test_a_lone_value_that_does_not_fit_is_noticed(source, target):
    codes = hard_codes(source)
    values = exact(codes, source)
    lost = ~np.isfinite(nearest(values, target))
    edges = np.flatnonzero(lost & ~(np.roll(lost, 1) & np.roll(lost, -1)))
    assert len(edges) >= 2
    for at in edges:
        row, out = np.zeros(100, codes.dtype), np.empty(100, bits(target))
        row[77] = codes[at]
        if np.isfinite(values[at]):
            with pytest.raises(Overflow):
                cast(out, target, row, source)
        else:
            cast(out, target, row, source)
            assert np.flatnonzero(non_finite(out, target)).tolist() == [77]


def test_nans_have_the_bits_that_stored_outputs_have(instructions):
    """Otherwise `verify` would fail on an output of an earlier release."""
    nans = np.tile(np.array([0x7FC00000, 0xFFC00000, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32), 8).view(np.float32)
    assert set(narrow(nans, BF16).tolist()) == {0x7FC0}
    assert narrow(nans, F16)[:4].tolist() == [0x7E00, 0xFE00, 0x7FFF, 0xFFFF]
    assert narrow(nans, F8_E4M3)[:4].tolist() == [0x7F, 0xFF, 0x7F, 0xFF]


@pytest.mark.parametrize("seed", range(60))
def test_any_strides_on_either_side(seed):
    random = np.random.default_rng(seed)
    source, target = (list(FORMATS)[number] for number in random.integers(4, size=2))
    shape = (random.integers(1, 3), *random.permutation([random.choice([1, 17, 128, 300]), random.integers(1, 2200)]))

    def view(dtype):
        order, steps = random.permutation(3), random.choice([1, 1, 1, 2], 3)
        whole = np.zeros([shape[axis] * steps[axis] for axis in order], bits(dtype)).transpose(np.argsort(order))
        return whole, whole[tuple(slice(None, None, step) for step in steps)]

    (_, values), (whole, out) = view(source), view(target)
    values[...] = narrow(random.uniform(1, 9, shape).astype(np.float32), source)
    transfer(out, target, values, source)
    np.testing.assert_array_equal(exact(out, target), nearest(exact(values, source), target))
    assert np.count_nonzero(whole) == out.size

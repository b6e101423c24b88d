"""What a plan assumes about values is tested on every element, wherever tiles and blocks are cut."""

import numpy as np
import pytest

from streamconv.core.dtypes import BF16, F16, F32, F64
from streamconv.core.plans import Budget
from streamconv.core.tensors import Check, copy_of, dense
from streamconv.engine import checks
from streamconv.engine.pool import Engine
from streamconv.errors import DataError
from streamconv.storage.local import LocalFile
from tests.support.plain import raised, write

SHAPE = (30, 40)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(checks, "BLOCK", 70)


def stored(name, values, dtype):
    write(name, values.tobytes())
    return copy_of(name, dense(LocalFile(name), 0, dtype, SHAPE))


def check(relation, tensor, other=None):
    budget = Budget(limit=0, peak=0, workers=2, tile=3200, window=1000, mmap=True)
    with Engine(budget, spool_path=None) as engine:
        checks.run_checks(engine, [Check(relation, tensor, other, "is wrong", "Fix it.")])


def wrong_at(at):
    return raised(DataError, f"[{at[0]}, {at[1]}]", "is wrong")


@pytest.mark.parametrize("at", [(0, 0), (17, 31), (29, 39)])
@pytest.mark.parametrize(
    ("ours", "theirs"), [((np.float64, F64),) * 2, ((np.float16, F16), (np.float32, F32))], ids=["same", "widened"]
)
def test_one_unequal_element_is_named(at, ours, theirs):
    values = np.random.default_rng(0).standard_normal(SHAPE).astype(ours[0])
    other = stored("b", values.astype(theirs[0]), theirs[1])
    check("equal", stored("a", values, ours[1]), other)
    values[at] = np.nextafter(values[at], ours[0](9))
    with wrong_at(at):
        check("equal", stored("a", values, ours[1]), other)


def test_zeros_may_have_either_sign():
    values = np.zeros(SHAPE, np.float32)
    values[::2] = -0.0
    check("zero", stored("a", values, F32))
    values[9, 5] = 1e-45
    with wrong_at((9, 5)):
        check("zero", stored("a", values, F32))


@pytest.mark.parametrize("step", [-1, 2])
def test_a_rounding_is_the_bfloat16_just_below_or_just_above(step):
    chance = np.random.default_rng(0)
    exact = chance.standard_normal(SHAPE, np.float32)
    below = (exact.view(np.uint32) >> 16).astype(np.int64)
    rounded = below + chance.integers(0, 2, SHAPE)
    exact[0, 0] = np.nan  # which may have been rounded to anything
    master = stored("b", exact, F32)
    check("rounded", stored("a", rounded.astype(np.uint16), BF16), master)
    with pytest.raises(DataError):
        check("equal", stored("a", rounded.astype(np.uint16), BF16), master)
    rounded[21, 3] = below[21, 3] + step
    with wrong_at((21, 3)):
        check("rounded", stored("a", rounded.astype(np.uint16), BF16), master)


def test_a_float32_is_its_own_rounding():
    exact = np.ones(SHAPE, np.float32)
    master = stored("b", exact, F32)
    exact[4, 4] = np.nextafter(np.float32(1), np.float32(2))
    with wrong_at((4, 4)):
        check("rounded", stored("a", exact, F32), master)

"""The three ways to assemble shards, against numpy."""

from random import Random

import numpy as np
import pytest

from streamconv.core.dtypes import F16, F32
from streamconv.core.tensors import dense
from streamconv.errors import SourceError
from streamconv.formats.distributed.shards import (
    ElementRun,
    ErrorContext,
    PlacedShard,
    gather_runs,
    join_along,
    place_boxes,
)
from streamconv.storage.local import LocalFile
from tests.support.plain import refusal, write

CONTEXT = ErrorContext("in", "w", "Save it again.")
NUMBERS = np.arange(200, dtype=np.float32)


@pytest.fixture
def file():
    return LocalFile(str(write("numbers", NUMBERS.tobytes())))


def values(tensor):
    result = np.full(tensor.shape, np.nan)
    for chunk in tensor.chunks:
        strides = [4 * stride for stride in chunk.strides]
        result[tuple(slice(*span) for span in chunk.box)] = np.ndarray(
            chunk.shape, "f4", NUMBERS, chunk.offset, strides
        )
    return result


def test_ragged_shards_join_on_one_axis_and_then_on_another(file):
    top = join_along(
        CONTEXT, 1, [dense(file, 0, F32, (2, 3)), dense(file, 0, F32, (2, 0)), dense(file, 40, F32, (2, 1))]
    )
    joined = join_along(CONTEXT, 0, [dense(file, 80, F32, (1, 4)), top])
    assert values(joined).tolist() == [[20, 21, 22, 23], [0, 1, 2, 10], [3, 4, 5, 11]]


@pytest.mark.parametrize(
    ("dtype", "shape", "names"),
    [(F32, (2, 4), ["w", "overlap"]), (F32, (6,), ["w", "[6]"]), (F16, (2, 3), ["float16"])],
)
def test_shards_that_disagree_do_not_join(file, dtype, shape, names):
    with refusal(SourceError, *names):
        join_along(CONTEXT, 0, [dense(file, 0, F32, (2, 3)), dense(file, 0, dtype, shape)])


def test_runs_need_not_end_with_a_row(file):
    runs = [ElementRun(file, 400, 7), ElementRun(file, 0, 0), ElementRun(file, 8, 17)]
    expected = np.concatenate([NUMBERS[100:107], NUMBERS[2:19]]).reshape(2, 3, 4)
    assert np.array_equal(values(gather_runs(CONTEXT, F32, (2, 3, 4), runs)), expected)
    with refusal(SourceError, "w", "24", "25"):
        gather_runs(CONTEXT, F32, (5, 5), runs)
    with refusal(SourceError, "w", "numbers"):
        gather_runs(CONTEXT, F32, (2,), [ElementRun(file, 796, 2)])


def test_boxes_are_accepted_exactly_when_they_cover_each_element_once(file):
    rng, accepted = Random(0), 0
    for _ in range(3000):
        placed, counts = [], np.zeros((4, 4), int)
        for _ in range(rng.randint(0, 3)):
            (top, bottom), (left, right) = (
                sorted(rng.sample([0, 1, 2, 3][: rng.choice([3, 3, 3, 4])], 2)) for _ in "yx"
            )
            placed.append(PlacedShard((top, left), dense(file, 0, F32, (bottom - top, right - left))))
            counts[top:bottom, left:right] += 1
        if (counts[:2, :2] == 1).all() and counts.sum() == 4:
            accepted += 1
            assert not np.isnan(values(place_boxes(CONTEXT, F32, (2, 2), placed))).any()
        else:
            with refusal(SourceError, "w", "overlap"):
                place_boxes(CONTEXT, F32, (2, 2), placed)
    assert accepted > 50

"""Views against a numpy shadow: an array of element numbers that undergoes the same operations."""

from itertools import product
from math import prod
from random import Random

import numpy as np
import pytest

from streamconv.core.views import Pair, clip, compose, flat_boxes, position, row_major, whole
from streamconv.engine.tiles import boxes, slices


def numbered(shape):
    return np.arange(prod(shape)).reshape(shape)


def elements(view, shape):
    at, strides = view.within([0] * len(shape), row_major(shape))
    return np.ndarray(view.shape, np.int64, np.arange(prod(shape), dtype=np.int64), 8 * at, [8 * s for s in strides])


def mapping(pairs, target, source):
    ends = ((elements(pair.target, target).ravel(), elements(pair.source, source).ravel()) for pair in pairs)
    return sorted(link for targets, sources in ends for link in zip(targets.tolist(), sources.tolist(), strict=True))


def random_range(rng, size):
    start = rng.randrange(size)
    return start, rng.randint(start + 1, size)


def scramble(rng, view, shadow, slicing=True):
    for _ in range(rng.randint(0, 5)):
        axis, operation = rng.randrange(shadow.ndim), rng.choice(["unflatten", "permute", "slice"][: 2 + slicing])
        size = shadow.shape[axis]
        if operation == "slice":
            start, stop = random_range(rng, size)
            view, shadow = view.slice(axis, start, stop), shadow.take(range(start, stop), axis)
        elif operation == "unflatten":
            outer = rng.choice([n for n in range(1, size + 1) if size % n == 0])
            view = view.unflatten(axis, outer, size // outer)
            shadow = shadow.reshape(*shadow.shape[:axis], outer, -1, *shadow.shape[axis + 1 :])
        else:
            order = rng.sample(range(shadow.ndim), shadow.ndim)
            view, shadow = view.permute(*order), shadow.transpose(order)
    return view, shadow


def random_shape(rng):
    return tuple(rng.choice([1, 4, 6, 12, 24, 30]) for _ in range(rng.randint(1, 2)))


@pytest.mark.parametrize("seed", range(4))
def test_views_and_clipping_match_numpy(seed):
    rng = Random(seed)
    for _ in range(200):
        shape = random_shape(rng)
        view, shadow = scramble(rng, whole(shape), numbered(shape))
        assert np.array_equal(elements(view, shape), shadow)
        box = tuple(random_range(rng, size) for size in shape)
        inside = set(numbered(shape)[slices(box)].ravel())
        expected = [(n, element) for n, element in enumerate(shadow.ravel()) if element in inside]
        assert mapping(clip(Pair(whole(view.shape), view), box), view.shape, shape) == expected


@pytest.mark.parametrize("seed", range(4))
def test_flattening_a_pair_keeps_its_mapping_and_undoes_unflattening(seed):
    rng = Random(seed)
    for _ in range(200):
        shape = random_shape(rng)
        view, _ = scramble(rng, whole(shape), numbered(shape))
        pair = Pair(whole((prod(view.shape),)).unflatten(0, *view.shape), view)
        assert mapping([pair.flattened()], (pair.size,), shape) == mapping([pair], (pair.size,), shape)
        plain = Pair(whole(shape), whole(shape))
        assert plain.unflatten(0, 1, shape[0], 1).flattened() == plain


@pytest.mark.parametrize("seed", range(4))
def test_composing_equals_going_through_the_middle(seed):
    rng = Random(seed)
    for _ in range(300):
        shape = random_shape(rng)
        outer, wanted = scramble(rng, whole(shape), numbered(shape))
        start, stop = rng.choice([(0, shape[0]), random_range(rng, shape[0])])
        inner, held = scramble(rng, whole(shape).slice(0, start, stop), numbered(shape)[start:stop], slicing=False)
        homes = {element: n for n, element in enumerate(held.ravel())}
        expected = [(n, homes[element]) for n, element in enumerate(wanted.ravel()) if element in homes]
        pairs = compose(Pair(whole(outer.shape), outer), Pair(inner, whole(inner.shape)))
        assert mapping(pairs, outer.shape, inner.shape) == expected


def test_boxes_cover_their_elements_in_order():
    rng = Random(0)
    for _ in range(300):
        shape = tuple(rng.choice(sizes) for sizes in [[1, 3, 700], [1, 7], [5]][: rng.randint(1, 3)])
        limit, (start, stop) = rng.choice([2, 250, 2000, 80000]), random_range(rng, prod(shape))
        shadow = numbered(shape)
        cut = [shadow[slices(box)].ravel() for box in boxes(shape, limit)]
        assert max(map(len, cut)) <= limit
        assert np.array_equal(np.concatenate(cut), np.arange(prod(shape)))
        run = [shadow[slices(box)].ravel() for box in flat_boxes(shape, start, stop)]
        assert np.array_equal(np.concatenate(run), np.arange(start, stop))


@pytest.mark.parametrize(
    ("start", "stop", "pieces"),
    [(3, 6, [((0, 3), (1, 2))]), (0, 6, [((0, 3), (0, 2))]), (1, 5, [((1, 3), (0, 1)), ((0, 2), (1, 2))])],
)
def test_the_worked_example_of_following_a_pair(start, stop, pieces):
    transposed = Pair(whole((6,)).unflatten(0, 2, 3), whole((3, 2)).permute(1, 0))
    outer = Pair(whole((stop - start,)), whole((6,)).slice(0, start, stop))
    assert [piece.source.box for piece in compose(outer, transposed)] == pieces


@pytest.mark.parametrize("box", [(), ((3, 8),), ((1, 3), (0, 1), (4, 7))])
def test_a_position_counts_a_boxs_elements_in_row_major_order(box):
    expected = list(map(list, product(*(range(*span) for span in box))))
    assert [position(box, index) for index in range(len(expected))] == expected


@pytest.mark.parametrize("seed", range(4))
def test_composing_through_a_part_with_holes_keeps_only_what_the_part_has(seed):
    rng = Random(seed)
    for _ in range(300):
        middle = random_shape(rng)
        some, _ = scramble(rng, whole(middle), numbered(middle))
        others, _ = scramble(rng, whole(middle), numbered(middle))
        inner, outer = Pair(some, whole(some.shape)), Pair(whole(others.shape), others)
        through = dict(mapping([inner], middle, some.shape))
        expected = [(target, through[at]) for target, at in mapping([outer], others.shape, middle) if at in through]
        assert mapping(compose(outer, inner), others.shape, some.shape) == expected

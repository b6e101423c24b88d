"""Cut tensors into tiles, and find what a tile touches. Cuts fall between rows, so no source row is read twice."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from math import prod
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from streamconv.core.tensors import Recipe
from streamconv.core.views import Box, Shape, box_shape

BLOCK = 1 << 17  # elements at a time: few enough to stay in the cache, many enough to spend the time outside the GIL
MOST_PATCHES = 256  # in a tile, or tiny tensors would take more memory to list than to hold
_ROUND_ROWS = 128  # a multiple of the usual head sizes and scale blocks, which are cheapest left whole


class Patch(NamedTuple):
    """A box of a tensor whose elements are consecutive."""

    recipe: Recipe
    box: Box

    @property
    def shape(self) -> Shape:
        return box_shape(self.box)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.recipe.dtype.size


class Tile(NamedTuple):
    """The patches that fill an output file from `offset` to `end`: one worker's job."""

    offset: int
    end: int
    patches: list[Patch]


def boxes(shape: Shape, limit: int) -> Iterator[Box]:
    """Cut a shape into row-major boxes of at most `limit` elements, in order and of about equal size."""
    if prod(shape) == 0:
        return
    if prod(shape) <= limit:
        yield tuple((0, size) for size in shape)
        return
    axis = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= limit)
    most = limit // prod(shape[axis + 1 :])
    unit = min(_ROUND_ROWS, 1 << max(most.bit_length() - 2, 0))  # at most half of them
    cuts = divide_up(shape[axis], most - most % unit)
    step = divide_up(shape[axis], cuts * unit) * unit
    inner = tuple((0, size) for size in shape[axis + 1 :])
    for outer in product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (*((at, at + 1) for at in outer), (start, min(start + step, shape[axis])), *inner)


def divide_up(total: int, part: int) -> int:
    """Divide, rounding up."""
    return -(-total // part)


def slices(box: Box) -> tuple[slice, ...]:
    """Return the box as slices, for indexing an array."""
    return tuple(slice(start, stop) for start, stop in box)


def tiles(recipes: Iterable[Recipe], offset: int, size: int) -> Iterator[Tile]:
    """Yield tiles of at most `size` bytes, for tensors that lie end to end from `offset`."""
    patches: list[Patch] = []
    end = offset
    for recipe in recipes:
        for box in boxes(recipe.shape, max(1, size // recipe.dtype.unpacked_size)):  # which bounds what it reads
            patch = Patch(recipe, box)
            if end + patch.nbytes - offset > size or len(patches) == MOST_PATCHES:
                yield Tile(offset, end, patches)
                offset, patches = end, []
            patches.append(patch)
            end += patch.nbytes
    if patches:
        yield Tile(offset, end, patches)


_FEW = 16  # up to this many, trying each is quicker
_T = TypeVar("_T")


class Overlaps(Generic[_T]):
    """Finds which of many chunks or parts a box touches. It caches the last list's boxes for the next tile."""

    def __init__(self, box_of: Callable[[_T], Box]) -> None:
        self._box_of = box_of
        self._items: Sequence[_T] = ()
        self._boxes = np.empty((0, 0, 2), np.int64)

    def candidates(self, items: Sequence[_T], box: Box) -> Sequence[_T]:
        """The items whose boxes meet this one, in order, and perhaps a few more."""
        if len(items) <= _FEW or not box:
            return items
        if items is not self._items:
            self._items = items
            self._boxes = np.fromiter(map(self._box_of, items), np.dtype((np.int64, (len(box), 2))), len(items))
        starts, stops = np.array(box).T
        meets = ((self._boxes[:, :, 0] < stops) & (self._boxes[:, :, 1] > starts)).all(axis=1)
        return [items[number] for number in np.flatnonzero(meets).tolist()]


def even_cuts(length: int, most: int, multiple: int = 1) -> list[slice]:
    """Return the fewest slices of at most `most` that cover `length`, all of about equal size.

    Each starts at a `multiple`, of which `most` must be one too.
    """
    count = divide_up(length, most)
    step = divide_up(length, count * multiple) * multiple
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]

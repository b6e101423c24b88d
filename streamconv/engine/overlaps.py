"""Which of a tensor's thousands of chunks, or of a stack's thousands of parts, a tile touches."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np

from streamconv.core.views import Box

_FEW = 16  # up to this many, trying each is quicker
_T = TypeVar("_T")


class Overlaps(Generic[_T]):
    """Keeps the boxes of the last items that it was shown, since a tensor's tiles come one after another."""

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

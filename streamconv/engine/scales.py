"""Block-scaled 8-bit floats. A block has only 256 possible values, so each block gets a table of its results."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streamconv.core.dtypes import DType
from streamconv.core.views import Box, Pair, View, clip
from streamconv.engine.casts import BLOCK, Caster, Scaling, bits, every_value
from streamconv.engine.windows import Array

_MOST_TABLES = BLOCK // 256


class Grid(NamedTuple):
    """The scales of the blocks in `box`."""

    factors: Array
    box: Box
    block: tuple[int, int]

    def pieces(self, pair: Pair, source: DType, target: DType, caster: Caster) -> Iterator[tuple[Pair, Scaling]]:
        """The pair cut between rows of blocks, each piece with its tables."""
        (height, width), (first_row, first_column) = self.block, (start for start, _ in self.box)
        rows, columns = blocks_of(pair.source, self.block)
        for row in range(*rows):
            for start in range(*columns, _MOST_TABLES):
                stop = min(start + _MOST_TABLES, columns[1])
                factors = self.factors[row - first_row, start - first_column : stop - first_column]
                tables = np.empty(256 * len(factors), bits(target))
                with np.errstate(all="ignore"):
                    products = np.outer(factors, every_value(source)).ravel()
                    caster.narrow(tables, target, products)
                for piece in clip(pair, ((row * height, (row + 1) * height), (start * width, stop * width))):
                    starts = (_columns(piece.source) // width - start) * 256
                    yield piece, Scaling(tables, np.broadcast_to(starts, piece.source.shape))


def blocks_of(view: View, block: tuple[int, int]) -> Box:
    return tuple((start // side, (stop - 1) // side + 1) for (start, stop), side in zip(view.box, block, strict=True))


def _columns(view: View) -> Array:
    """Each element's column in its matrix, in a shape that broadcasts to the view's."""
    columns = np.full((1,) * len(view.axes), view.start[1])
    for n, (base, step, size) in enumerate(view.axes):
        if base == 1:
            columns = columns + step * np.arange(size).reshape([-1 if m == n else 1 for m in range(len(view.axes))])
    return columns

"""Which ranges of its source files a patch will read, so that remote ones can be fetched ahead."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from streamconv.core.files import Extent
from streamconv.core.tensors import Chunk, Part, Recipe, Stored, Tensor, inputs_of
from streamconv.core.views import Box, clip
from streamconv.engine.tiles import Overlaps, Patch, Tile
from streamconv.storage.read_ahead import read_ahead


class Reads:
    """Lists the remote byte ranges that filling a box will read. An instance belongs to one thread."""

    def __init__(self) -> None:
        self._parts = Overlaps[Part](lambda part: part.pair.target.box)
        self._chunks = Overlaps[Chunk](lambda chunk: chunk.box)

    def of(self, recipe: Recipe | None, box: Box | None = None) -> Iterator[Extent]:
        """What filling this box reads, or else the whole tensor."""
        if recipe is None or not recipe.nbytes:
            return
        if box is None:
            box = _all_of(recipe)
        for part in self._parts.candidates(recipe.parts, box):
            for swapped in clip(part.pair.swapped(), box):
                yield from self._of_input(part.tensor, swapped.target.box)

    def _of_input(self, tensor: Tensor | Recipe, box: Box) -> Iterator[Extent]:
        if isinstance(tensor, Recipe):
            yield from self.of(tensor, box)
        elif isinstance(tensor, Stored):
            for chunk in self._chunks.candidates(tensor.chunks, box):
                if chunk.file.remote:
                    yield from _of_chunk(chunk, box, tensor.dtype.size)
        else:
            needs = tensor.op.needs(box, tensor.dtype)
            for need in needs:
                yield from self._of_input(need.tensor, need.box)
            for other in tensor.op.inputs():  # such as LoRA's factors, which the op reads by itself
                if not any(_is_made_of(other, need.tensor) for need in needs):
                    yield from self._of_input(other, _all_of(other))


def _is_made_of(tensor: Tensor | Recipe, source: Tensor | Recipe) -> bool:
    return tensor is source or any(_is_made_of(each, source) for each in inputs_of(tensor))


def _all_of(tensor: Tensor | Recipe) -> Box:
    return tuple((0, size) for size in tensor.shape)


def _of_chunk(chunk: Chunk, box: Box, element: int) -> Iterator[Extent]:
    """The stretch from its first element in the box to its last, if it has any there."""
    first = last = 0
    for (start, stop), origin, size, stride in zip(box, chunk.origin, chunk.shape, chunk.strides, strict=True):
        low, high = max(start - origin, 0), min(stop - origin, size)
        if low >= high:
            return
        first, last = first + low * stride, last + (high - 1) * stride
    yield Extent(chunk.file, chunk.offset + first * element, (last - first + 1) * element)


class _Placed(NamedTuple):
    tile: int  # its offset
    offset: int
    patch: Patch


def tiles_read_ahead(tiles: Iterable[Tile], room: int) -> Iterator[list[Tile]]:
    """Yield the tiles in batches whose remote sources fit `room`. A tile is split where a batch ends."""

    def patches() -> Iterator[_Placed]:
        for tile in tiles:
            offset = tile.offset
            for patch in tile.patches:
                yield _Placed(tile.offset, offset, patch)
                offset += patch.nbytes

    reads = Reads()
    for batch in read_ahead(patches(), lambda placed: reads.of(*placed.patch), room):
        groups = (list(group) for _, group in groupby(batch, lambda placed: placed.tile))
        yield [
            Tile(group[0].offset, group[-1].offset + group[-1].patch.nbytes, [placed.patch for placed in group])
            for group in groups
        ]

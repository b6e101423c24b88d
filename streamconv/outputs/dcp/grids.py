"""Cut a tensor into chunks. torch reads a whole chunk for any part of it, so chunks follow the ranks' shares."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice, product
from math import prod
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.reshape import parts_by_slice
from streamconv.core.tensors import Part, Recipe
from streamconv.core.views import Pair, Shape, View, clip
from streamconv.support.text import MiB

_HALVINGS = 3  # of an axis along which ranks divide a matrix, since tensor parallelism stays within a node's 8 GPUs
_MOST_OF_A_KIND = 4096  # in all layers. Where experts are many, ranks divide those, and not each one's matrices
_CHUNKS_OF_A_SMALL_MODEL = 1024  # each takes as long to write as 300 kB do
_LEAST_OF_A_SMALL_MODEL, _LEAST_OF_A_LARGE_MODEL = 16 << 10, 2 * MiB
_MOST_IN_A_SMALL_FILE, _MOST = 4 << 10, 32 * MiB


class ChunkSizes(NamedTuple):
    """The bytes under which no chunk is cut for the sake of ranks, and over which every chunk is cut."""

    least: int
    most: int

    @staticmethod
    def of_model(size: int, room: int) -> "ChunkSizes":
        """Return those for a model of this size, whose files have `room` for a chunk."""
        least = min(size // _CHUNKS_OF_A_SMALL_MODEL, _LEAST_OF_A_LARGE_MODEL)
        return ChunkSizes(max(least, _LEAST_OF_A_SMALL_MODEL), max(min(room, _MOST), _MOST_IN_A_SMALL_FILE))


class Division(NamedTuple):
    """How ranks hold a tensor."""

    stack: int = 0  # its leading axes, which are layers, experts, or gate and up. A chunk has one slice
    alike: int = 1  # how many such slices the model has, in all its layers and experts
    has_halves: bool = False  # a slice is a gate's rows and then up's, which are loaded apart
    axes: tuple[int, ...] = (0,)  # of a slice, along which ranks divide it


class ChunkGrid(Struct, frozen=True, eq=False):
    """A tensor and the shape of its chunks, of which the last on an axis may be shorter."""

    tensor: Recipe
    chunk: Shape
    stack: int

    def boxes(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[Shape, Shape]]:
        """Yield the origin and the shape of these chunks, counted in row-major order."""
        axes = list(zip(self.tensor.shape, self.chunk, strict=True))
        origins = product(*(range(0, length, step) for length, step in axes))
        shapes = product(*([min(step, length - at) for at in range(0, length, step)] for length, step in axes))
        return islice(zip(origins, shapes, strict=True), start, stop)

    def recipe(self, origin: Shape, shape: Shape) -> Recipe:
        """Return the recipe for one chunk."""
        box = tuple((at, at + length) for at, length in zip(origin, shape, strict=True))
        parts = tuple(
            Part(part.name, part.tensor, Pair(_from(origin, piece.source), piece.target))
            for part in _parts_by_slice(self)[origin[: self.stack]]
            for piece in clip(part.pair.swapped(), box)
        )
        return replace(self.tensor, shape=shape, parts=parts, zeros=prod(shape) - sum(part.pair.size for part in parts))


@lru_cache(1)  # a tensor's chunks follow one another
def _parts_by_slice(grid: ChunkGrid) -> dict[Shape, list[Part]]:
    return parts_by_slice(grid.tensor, grid.stack)


def _from(origin: Shape, view: View) -> View:
    return View(tuple(at - first for at, first in zip(view.start, origin, strict=True)), view.axes)


def cut(tensor: Recipe, division: Division, sizes: ChunkSizes) -> ChunkGrid:
    """Return the tensor with the chunks that suit its ranks."""
    return ChunkGrid(tensor, _chunk_shape(tensor.shape, tensor.dtype.size, division, sizes), division.stack)


@lru_cache(1024)
def _chunk_shape(shape: Shape, element: int, division: Division, sizes: ChunkSizes) -> Shape:
    """Halve a slice along each divided axis in turn, and then its rows, while chunks are few and large enough.

    Take Llama 70B's down projection in Megatron, which is 80 layers of 8192 x 28672 in bfloat16, divided by columns.
    A layer's 470 MB are halved three times by columns, and twice by rows. That gives 2,560 chunks of 2048 x 3584.
    """
    lengths = [max(length, 1) for length in shape[division.stack :]]
    count = division.alike

    def halve(axis: int) -> None:
        nonlocal count
        lengths[axis], count = -(-lengths[axis] // 2), 2 * count

    if division.has_halves:
        halve(0)
    for axis in (*(axis for axis in division.axes for _ in range(_HALVINGS)), *[0] * _MOST_OF_A_KIND.bit_length()):
        is_worth_it = 2 * count <= _MOST_OF_A_KIND and prod(lengths) * element >= 2 * sizes.least
        if is_worth_it and axis < len(lengths) and lengths[axis] > 1:
            halve(axis)
    while prod(lengths) * element > sizes.most:
        halve(next(axis for axis, length in enumerate(lengths) if length > 1))
    return (1,) * division.stack + tuple(lengths)

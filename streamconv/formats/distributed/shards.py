"""The three ways to assemble a tensor from shards. Each checks that the shards cover the tensor exactly once."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise, product
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from streamconv.core.dtypes import DType
from streamconv.core.files import File
from streamconv.core.tensors import Chunk, Stored
from streamconv.core.views import Box, Shape, box_shape, flat_boxes, row_major
from streamconv.errors import SourceError
from streamconv.support import limits

_MOST_CUT_AXES = 4  # a box has two corners to the power of this


class ErrorContext(NamedTuple):
    """The checkpoint and tensor to name in an error about shards, and the advice to give."""

    where: object
    name: str
    advice: str

    def refusal(self, cause: str) -> SourceError:
        return SourceError(self.where, cause, self.advice)


class ElementRun(NamedTuple):
    """A run of elements that are consecutive both in a file and in the flattened tensor."""

    file: File
    offset: int  # in bytes
    elements: int


class PlacedShard(NamedTuple):
    """A shard, with the position of its first element in the whole tensor."""

    origin: Shape
    shard: Stored


def join_along(context: ErrorContext, axis: int, shards: Sequence[Stored]) -> Stored:
    """Concatenate the shards along an axis. Their sizes must agree on every other axis."""
    first = shards[0]
    placed, length = [], 0
    for shard in shards:
        if not axis < len(shard.shape) == len(first.shape):
            raise context.refusal(
                f"a shard of {context.name} has shape {list(shard.shape)}, "
                f"and cannot be joined to the others on dimension {axis}"
            )
        origin = tuple(length if at == axis else 0 for at in range(len(first.shape)))
        placed.append(PlacedShard(origin, shard))
        length += shard.shape[axis]
    shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
    return place_boxes(context, first.dtype, shape, placed)


def gather_runs(context: ErrorContext, dtype: DType, shape: Shape, runs: Sequence[ElementRun]) -> Stored:
    """Return the tensor whose elements, in row-major order, are those of the runs. A run may end inside a row."""
    held = sum(run.elements for run in runs)
    if held != prod(shape):
        raise context.refusal(
            f"the shards of {context.name} have {held:,} parameters in total, but its shape needs {prod(shape):,}"
        )
    strides, chunks = row_major(shape), []
    cuts = _boxes_of_runs(shape, tuple(run.elements for run in runs))
    for (file, offset, elements), boxes in zip(runs, cuts, strict=True):
        if not 0 <= offset <= offset + elements * dtype.size <= file.size:
            raise context.refusal(f"a shard of {context.name} extends past the end of {file}")
        for origin, sizes in boxes:
            chunks.append(Chunk(file, offset, shape=sizes, strides=strides, origin=origin))
            offset += prod(sizes) * dtype.size
    return Stored(dtype, shape, tuple(chunks))


def count_chunks(shape: Shape, lengths: Shape) -> int:
    """Return the number of chunks that `gather_runs` makes from runs of these lengths."""
    return sum(map(len, _boxes_of_runs(shape, lengths)))


@lru_cache(16)
def _boxes_of_runs(shape: Shape, lengths: Shape) -> list[list[tuple[Shape, Shape]]]:
    """For each run, the origin and the shape of its boxes. Every layer is cut alike, so their chunks share these."""
    edges = pairwise([0, *accumulate(lengths)])
    cuts = (flat_boxes(shape, start, stop) for start, stop in edges)
    return [[(tuple(first for first, _ in box), box_shape(box)) for box in boxes] for boxes in cuts]


def place_boxes(context: ErrorContext, dtype: DType, shape: Shape, placed: Sequence[PlacedShard]) -> Stored:
    """Return the tensor that has each shard at its origin, or refuse shards that overlap or leave a gap."""
    limits.enforce_shape(context.where, context.name, shape)
    chunks = []
    for origin, shard in placed:
        if shard.dtype != dtype:
            raise context.refusal(f"a shard of {context.name} is {shard.dtype.name}, not {dtype.name}")
        if not len(origin) == len(shard.shape) == len(shape):
            raise context.refusal(f"a shard of {context.name} has the impossible shape {list(shard.shape)}")
        for chunk in shard.chunks:
            moved = tuple(outer + inner for outer, inner in zip(origin, chunk.origin, strict=True))
            chunks.append(chunk if moved == chunk.origin else replace(chunk, origin=moved))
    _require_cover(context, shape, [chunk.box for chunk in chunks if all(chunk.shape)])
    return Stored(dtype, shape, tuple(chunks))


def _require_cover(context: ErrorContext, shape: Shape, boxes: list[Box]) -> None:
    """Refuse unless the boxes fill the tensor exactly once, in time that is linear in their number.

    Give each corner of a box a sign: +1, negated for each axis on which it is the box's far end. Boxes fill a tensor
    exactly once if and only if their corners add up to the tensor's own. For a tensor of 4 x 6:

        rows 0:4, columns 0:2    +(0,0) -(0,2) -(4,0) +(4,2)
        rows 0:1, columns 2:6    +(0,2) -(0,6) -(1,2) +(1,6)
        rows 1:4, columns 2:6    +(1,2) -(1,6) -(4,2) +(4,6)
        their sum                +(0,0) -(0,6) -(4,0) +(4,6), the corners of the whole

    Had the last box been rows 0:3, the sizes would still add up to 24, but (1,2), (3,2) and others would be left over.
    """
    whole = tuple((0, size) for size in shape)
    # An axis that every box spans tells nothing, and would double the corners.
    cut = [axis for axis in range(len(shape)) if any(box[axis] != whole[axis] for box in boxes)]
    limits.enforce(
        context.where, f"the number of dimensions on which {context.name} is sharded", len(cut), _MOST_CUT_AXES
    )
    left_over: Counter[Shape] = Counter()
    for box in boxes:
        left_over.update(_signed_corners(box, cut))
    if all(shape):
        left_over.subtract(_signed_corners(whole, cut))
    if any(left_over.values()):
        raise context.refusal(f"the shards of {context.name} overlap, or do not cover the whole tensor")


def _signed_corners(box: Box, axes: list[int]) -> dict[Shape, int]:
    corners = {}
    for ends in product((0, 1), repeat=len(axes)):
        corner = tuple(box[axis][end] for axis, end in zip(axes, ends, strict=True))
        corners[corner] = (-1) ** sum(ends)
    return corners

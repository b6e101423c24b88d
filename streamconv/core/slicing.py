"""Parts of a tensor, as tensors of their own. No data moves: a stored tensor's chunks are cut."""

from itertools import product
from math import prod
from operator import mul

from streamconv.core.ops.structural import Slice
from streamconv.core.tensors import Chunk, Computed, Stored, Tensor, dense
from streamconv.core.views import Shape, row_major


def rows_of(tensor: Stored, start: int, stop: int) -> Stored:
    """`tensor[start:stop]`."""
    chunks = []
    for chunk in tensor.chunks:
        top, bottom = chunk.box[0]
        first, end = max(top, start), min(bottom, stop)
        if first < end:
            offset = chunk.offset + (first - top) * chunk.strides[0] * tensor.dtype.size
            shape, origin = (end - first, *chunk.shape[1:]), (first - start, *chunk.origin[1:])
            chunks.append(Chunk(chunk.file, offset, shape=shape, strides=chunk.strides, origin=origin))
    return Stored(tensor.dtype, (stop - start, *tensor.shape[1:]), tuple(chunks))


def reshaped(tensor: Stored, shape: Shape) -> Stored | None:
    """The same elements in another shape. None if they must move for that, as they are not one row-major run."""
    assert prod(shape) == prod(tensor.shape)
    if shape == tensor.shape:
        return tensor
    if len(tensor.chunks) != 1:
        return None
    chunk = tensor.chunks[0]
    axes = zip(chunk.shape, chunk.strides, row_major(chunk.shape), strict=True)
    if any(size > 1 and stride != plain for size, stride, plain in axes):
        return None
    return dense(chunk.file, chunk.offset, tensor.dtype, shape)


def unstacked(tensor: Tensor, axes: int) -> dict[Shape, Tensor]:
    """`tensor[index]` for every index into its first `axes` axes.

    Each slice keeps only its own chunks, so the engine never searches those of 100 layers of 128 experts for one tile.
    """
    shape = tensor.shape[axes:]
    indices = product(*map(range, tensor.shape[:axes]))
    if isinstance(tensor, Computed):
        return {index: Computed(shape, Slice(tensor, index), tensor.dtype) for index in indices}
    chunks: dict[Shape, list[Chunk]] = {index: [] for index in indices}
    for chunk in tensor.chunks:
        own_shape, strides, origin = chunk.shape[axes:], chunk.strides[axes:], chunk.origin[axes:]
        for steps in product(*map(range, chunk.shape[:axes])):
            offset = chunk.offset + sum(map(mul, steps, chunk.strides)) * tensor.dtype.size
            index = tuple(first + step for first, step in zip(chunk.origin, steps, strict=False))
            chunks[index].append(Chunk(chunk.file, offset, shape=own_shape, strides=strides, origin=origin))
    return {index: Stored(tensor.dtype, shape, tuple(own)) for index, own in chunks.items()}

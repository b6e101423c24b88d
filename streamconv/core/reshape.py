"""Slice, stack and reshape recipes and tensors. No data moves: only a recipe's pairs or a tensor's chunks change."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise, product
from math import prod
from operator import add, mul

from msgspec.structs import replace

from streamconv.core.compact import shared
from streamconv.core.ops.structural import Assemble, Slice
from streamconv.core.tensors import Chunk, Computed, Part, Recipe, Stored, Tensor, dense
from streamconv.core.views import Pair, Shape, View, compose, identity, row_major, whole


def viewed(recipe: Recipe, view: View) -> Recipe:
    """Return a recipe for the elements that the view selects, in the view's shape."""
    if view == whole(recipe.shape):
        return recipe
    return _assembled(recipe, view.shape, [(Pair(whole(view.shape), view), recipe)])


def rows(recipe: Recipe, start: int, stop: int) -> Recipe:
    """Return the recipe for `recipe[start:stop]`."""
    return viewed(recipe, whole(recipe.shape).slice(0, start, stop))


def member(stack: Recipe, index: int) -> Recipe:
    """Return the recipe for `stack[index]`."""
    return viewed(stack, whole(stack.shape[1:]).inside((index,)))


def parts_by_slice(stack: Recipe, axes: int) -> dict[Shape, list[Part]]:
    """Return the parts that touch each index into the first `axes` axes, so that no expert searches all the others'."""
    by_slice: dict[Shape, list[Part]] = defaultdict(list)
    for part in stack.parts:
        for place in product(*(range(*span) for span in part.pair.target.box[:axes])):
            by_slice[place].append(part)
    return by_slice


def stacked(members: list[Recipe]) -> Recipe:
    """Return a recipe that stacks these equal-shaped recipes along a new first axis."""
    view = whole(members[0].shape)
    pieces = [(Pair(view.inside((index,)), view), each) for index, each in enumerate(members)]
    return _assembled(members[0], (len(members), *view.shape), pieces)


def joined(pieces: list[Recipe], axis: int) -> Recipe:
    """Return a recipe that concatenates these recipes along an axis."""
    first, ends = pieces[0], list(accumulate(piece.shape[axis] for piece in pieces))
    shape = (*first.shape[:axis], ends[-1], *first.shape[axis + 1 :])
    places = (whole(shape).slice(axis, start, stop) for start, stop in pairwise([0, *ends]))
    links = [(Pair(place, whole(piece.shape)), piece) for place, piece in zip(places, pieces, strict=True)]
    return _assembled(first, shape, links)


def with_axes_swapped(recipe: Recipe, one: int, other: int) -> Recipe:
    """Return the recipe for `recipe.swapaxes(one, other)`."""
    return viewed(recipe, _swapped(whole(recipe.shape), one, other))


def interleaved(recipe: Recipe, axis: int, groups: int) -> Recipe:
    """Return the recipe with the two halves of each of `groups` runs along an axis interleaved: aabb becomes abab."""
    view, half = whole(recipe.shape), recipe.shape[axis] // groups // 2
    halves = _swapped(view.unflatten(axis, groups, 2, half), axis + 1, axis + 2)
    return _assembled(recipe, recipe.shape, [(Pair(view.unflatten(axis, groups, half, 2), halves), recipe)])


def _swapped(view: View, one: int, other: int) -> View:
    return view.permute(*({one: other, other: one}.get(axis, axis) for axis in range(len(view.axes))))


def each_transposed(stack: Recipe) -> Recipe:
    """Return the recipe for a stack of matrices with each one transposed."""
    return stacked([member(stack, index).transposed() for index in range(stack.shape[0])])


def flattened(recipe: Recipe) -> Recipe:
    """Return the recipe as a matrix, with all axes but the first joined."""
    if len(recipe.shape) == 2:
        return recipe
    shape = (recipe.shape[0], prod(recipe.shape[1:]))
    return _assembled(recipe, shape, [(_flattening(recipe.shape), recipe)])


def unflattened(matrix: Recipe, shape: Shape) -> Recipe:
    """Return a matrix that `flattened` made in its original shape."""
    if matrix.shape == shape:
        return matrix
    return _assembled(matrix, shape, [(_flattening(shape).swapped(), matrix)])


def with_rows(recipe: Recipe, runs: Mapping[int, Recipe]) -> Recipe:
    """Return the recipe with each run of rows written at its row. Runs may not overlap, but may lengthen it."""
    length = max(recipe.shape[0], *(start + run.shape[0] for start, run in runs.items()))
    shape = (length, *recipe.shape[1:])
    pieces, done = [], 0
    for start in [*sorted(runs), length]:
        if done < start:
            kept = whole(shape).slice(0, done, start)
            pieces.append((Pair(kept, kept), recipe))
        if start in runs:
            done = start + runs[start].shape[0]
            pieces.append((Pair(whole(shape).slice(0, start, done), whole(runs[start].shape)), runs[start]))
    return _assembled(recipe, shape, pieces)


def as_tensor(recipe: Recipe) -> Tensor:
    """Return a tensor that stands for the recipe, for a step that takes stored tensors. `inlined` undoes this."""
    if (tensor := recipe.copied) and tensor.dtype == recipe.dtype:
        return tensor
    return Computed(recipe.shape, Assemble(recipe), recipe.dtype)


def inlined(recipe: Recipe, originals: Mapping[str, Recipe]) -> Recipe:
    """Return a recipe of such tensors as one of what their `originals` are made of, under those sources' names."""
    pieces = [(part.pair, originals[part.name]) for part in recipe.parts]
    if len(pieces) == 1 and pieces[0][0] == identity(pieces[0][1].shape):
        original = pieces[0][1]
        return original if original.name == recipe.name else replace(original, name=recipe.name)
    return _assembled(recipe, recipe.shape, pieces)


def _flattening(shape: Shape) -> Pair:
    return Pair(whole((shape[0], prod(shape[1:]))).unflatten(1, *shape[1:]), whole(shape))


def _assembled(like: Recipe, shape: Shape, pieces: Iterable[tuple[Pair, Recipe]]) -> Recipe:
    """A recipe with the name and the dtype of `like`. Each pair says where in it some of another recipe lies."""
    parts = tuple(
        Part(part.name, part.tensor, pair)
        for link, recipe in pieces
        for part in recipe.parts
        for pair in compose(link, part.pair)
    )
    return replace(like, shape=shape, parts=parts, zeros=prod(shape) - sum(part.pair.size for part in parts))


def rows_of(tensor: Stored, start: int, stop: int) -> Stored:
    """Return `tensor[start:stop]` as a stored tensor."""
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
    """Return the same elements in another shape, or None unless they are stored as one row-major run."""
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
    """Return `tensor[index]` for every index into its first `axes` axes.

    Each slice keeps only its own chunks, so the engine never searches those of 100 layers of 128 experts for one tile.
    """
    shape = shared(tensor.shape[axes:])
    indices = product(*map(range, tensor.shape[:axes]))
    if isinstance(tensor, Computed):
        return {index: Computed(shape, Slice(tensor, index), tensor.dtype) for index in indices}
    chunks: dict[Shape, list[Chunk]] = {index: [] for index in indices}
    for chunk in tensor.chunks:
        own = shared(chunk.shape[axes:]), shared(chunk.strides[axes:]), shared(chunk.origin[axes:])
        if prod(chunk.shape[:axes]) == 1:  # as most are
            chunks[chunk.origin[:axes]].append(Chunk(chunk.file, chunk.offset, *own))
            continue
        for steps in product(*map(range, chunk.shape[:axes])):
            offset = chunk.offset + sum(map(mul, steps, chunk.strides)) * tensor.dtype.size
            chunks[tuple(map(add, chunk.origin, steps))].append(Chunk(chunk.file, offset, *own))

    def slice_of(own: list[Chunk]) -> Stored:
        if len(own) == 1 and own[0].strides == row_major(shape):
            return dense(own[0].file, own[0].offset, tensor.dtype, shape)
        return Stored(tensor.dtype, shape, tuple(own))

    return {index: slice_of(own) for index, own in chunks.items()}

"""Recipes made from recipes, by rearranging their elements. No data moves: only the pairs change."""

from collections.abc import Iterable, Mapping
from math import prod

from msgspec.structs import replace

from streamconv.core.tensors import Part, Recipe
from streamconv.core.views import Pair, Shape, View, compose, whole


def viewed(recipe: Recipe, view: View) -> Recipe:
    """The elements that the view looks at, as a tensor of the view's shape."""
    if view == whole(recipe.shape):
        return recipe
    return _assembled(recipe, view.shape, [(Pair(whole(view.shape), view), recipe)])


def rows(recipe: Recipe, start: int, stop: int) -> Recipe:
    """`recipe[start:stop]`."""
    return viewed(recipe, whole(recipe.shape).slice(0, start, stop))


def member(stack: Recipe, index: int) -> Recipe:
    """`stack[index]`."""
    return viewed(stack, whole(stack.shape[1:]).inside((index,)))


def stacked(members: list[Recipe]) -> Recipe:
    view = whole(members[0].shape)
    pieces = [(Pair(view.inside((index,)), view), each) for index, each in enumerate(members)]
    return _assembled(members[0], (len(members), *view.shape), pieces)


def flattened(recipe: Recipe) -> Recipe:
    """As a matrix, with all axes but the first joined."""
    if len(recipe.shape) == 2:
        return recipe
    shape = (recipe.shape[0], prod(recipe.shape[1:]))
    return _assembled(recipe, shape, [(_flattening(recipe.shape), recipe)])


def unflattened(matrix: Recipe, shape: Shape) -> Recipe:
    """The inverse of `flattened`."""
    if matrix.shape == shape:
        return matrix
    return _assembled(matrix, shape, [(_flattening(shape).swapped(), matrix)])


def with_rows(recipe: Recipe, runs: Mapping[int, Recipe]) -> Recipe:
    """The recipe with each run of rows put in at its row. Runs do not overlap, and those at the end may lengthen it."""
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

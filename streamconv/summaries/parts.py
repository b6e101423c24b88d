"""Where each part of a planned tensor comes from, and what is done to it, for -v and --json."""

from math import prod
from typing import Any

from streamconv.core.plans import is_transposed
from streamconv.core.tensors import Computed, Part, Recipe, Stored, Tensor
from streamconv.core.views import Axis, Pair, View, clip


def part_of(recipe: Recipe, part: Part) -> dict[str, Any]:
    """Where a part starts in its source, and what is done to it."""
    tensor, pair = part.tensor, part.pair
    chunks = tensor.chunks if isinstance(tensor, Stored) else ()
    file, offset = _start(tensor, pair)
    steps = []
    if isinstance(tensor, Computed):
        steps.append(tensor.op.verb)
    if len(chunks) > 1:
        steps.append(f"join {len(chunks)} chunks")
    if pair.size < prod(tensor.shape):
        steps.append("slice")
    if is_transposed(part):
        steps.append("transpose")
    elif _axis_order(pair.target) != _axis_order(pair.source):
        steps.append("permute")
    if tensor.dtype != recipe.dtype:
        steps.append(f"cast from {tensor.dtype.name}")
    return {"name": part.name, "file": file, "offset": offset, "transform": ", ".join(steps) or "copy"}


def _start(tensor: Tensor | Recipe, pair: Pair) -> tuple[str | None, int | None]:
    """The file and the offset of the first element that is read."""
    if isinstance(tensor, Recipe):
        box = pair.source.box
        pieces = ((part.tensor, piece.swapped()) for part in tensor.parts for piece in clip(part.pair.swapped(), box))
        return next((_start(*found) for found in pieces), (None, None))
    if isinstance(tensor, Computed):
        first = next(iter(tensor.op.needs(pair.source.box, tensor.dtype)), None)
        if first is None:  # a constant
            return None, None
        corner = View(tuple(start for start, _ in first.box), axes=(Axis(base=0, step=1, size=1),))
        return _start(first.tensor, Pair(corner, corner))
    for chunk in tensor.chunks:
        for inside in clip(pair, chunk.box):
            elements, _ = inside.source.within(chunk.origin, chunk.strides)
            return str(chunk.file), chunk.offset + elements * tensor.dtype.size
    return None, None


def _axis_order(view: View) -> list[int]:
    """The view's axes, from the slowest in its tensor to the fastest."""
    long = [n for n, axis in enumerate(view.axes) if axis.size > 1]
    return sorted(long, key=lambda n: (view.axes[n].base, -view.axes[n].step))

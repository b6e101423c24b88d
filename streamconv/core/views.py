"""Views of tensors, and pairs of equal-shaped views: this part of the target is that part of the source.

A view holds no data and no name. Interleaved RoPE, for 2 heads of size 4 and a width of 3, is

    Pair(target=whole((8, 3)).unflatten(0, 2, 2, 2),
         source=whole((8, 3)).unflatten(0, 2, 2, 2).permute(0, 2, 1, 3))

and `swapped` gives the way back.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from math import prod
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]  # a start and a stop on each axis


_SIZE = attrgetter("size")


class Axis(NamedTuple):
    """A view's axis walks `size` places along the tensor's axis `base`, `step` at a time."""

    base: int
    step: int
    size: int


class View(Struct, frozen=True, gc=False):
    """Some elements of a tensor, in some order: the index of the first, and the axes that lead on from it."""

    start: Shape
    axes: tuple[Axis, ...]

    @property
    def shape(self) -> Shape:
        return tuple(map(_SIZE, self.axes))

    @property
    def box(self) -> Box:
        """The smallest box of the tensor that holds the view."""
        last = list(self.start)
        for base, step, size in self.axes:
            last[base] += step * (size - 1)
        return tuple((start, end + 1) for start, end in zip(self.start, last, strict=True))

    def slice(self, axis: int, start: int, stop: int) -> View:
        base, step, _ = self.axes[axis]
        origin = (*self.start[:base], self.start[base] + start * step, *self.start[base + 1 :])
        return View(origin, (*self.axes[:axis], Axis(base, step, stop - start), *self.axes[axis + 1 :]))

    def unflatten(self, axis: int, *sizes: int) -> View:
        base, step, size = self.axes[axis]
        assert prod(sizes) == size
        digits = (Axis(base, step * prod(sizes[n + 1 :]), digit) for n, digit in enumerate(sizes))
        return View(self.start, (*self.axes[:axis], *digits, *self.axes[axis + 1 :]))

    def permute(self, *order: int) -> View:
        return View(self.start, tuple(self.axes[axis] for axis in order))

    def transposed(self) -> View:
        """The same elements of a matrix, or of a stack of them, as a view of its transpose."""
        last = len(self.start) - 1
        bases = {last: last - 1, last - 1: last}
        axes = tuple(axis._replace(base=bases.get(axis.base, axis.base)) for axis in self.axes)
        return View((*self.start[:-2], self.start[-1], self.start[-2]), axes)

    def inside(self, index: Shape) -> View:
        """The same view of a tensor that is `stack[index]`, as a view of the stack."""
        return View((*index, *self.start), _behind(len(index), self.axes))

    def within(self, origin: Sequence[int], strides: Sequence[int]) -> tuple[int, Shape]:
        """The view's offset and strides inside a strided block that starts at `origin` in the tensor."""
        offset = sum((at - first) * stride for at, first, stride in zip(self.start, origin, strides, strict=True))
        return offset, tuple(step * strides[base] for base, step, _ in self.axes)


@lru_cache(1024)  # so that the experts of a stack share them
def _behind(leading: int, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    return tuple(axis._replace(base=axis.base + leading) for axis in axes)


class Pair(Struct, frozen=True, gc=False):
    """Two views of one shape: each element of the target is the same element of the source."""

    target: View
    source: View

    @property
    def size(self) -> int:
        return prod(self.target.shape)

    def swapped(self) -> Pair:
        return Pair(self.source, self.target)

    def slice(self, axis: int, start: int, stop: int) -> Pair:
        return Pair(self.target.slice(axis, start, stop), self.source.slice(axis, start, stop))

    def unflatten(self, axis: int, *sizes: int) -> Pair:
        return Pair(self.target.unflatten(axis, *sizes), self.source.unflatten(axis, *sizes))

    def flattened(self) -> Pair:
        """The same pair, with each two neighbouring axes joined that on both sides walk as one."""
        both = list[tuple[Axis, Axis]]()
        for ours, theirs in zip(self.target.axes, self.source.axes, strict=True):
            if both and (first := _as_one(both[-1][0], ours)) and (second := _as_one(both[-1][1], theirs)):
                both[-1] = first, second
            else:
                both.append((ours, theirs))
        target, source = (tuple(axes[side] for axes in both) for side in (0, 1))
        return Pair(View(self.target.start, target), View(self.source.start, source))


def _as_one(outer: Axis, inner: Axis) -> Axis | None:
    if outer.base != inner.base:
        return None
    if inner.size == 1:
        return outer if outer.size > 1 else inner
    is_one = outer.size == 1 or outer.step == inner.step * inner.size
    return inner._replace(size=outer.size * inner.size) if is_one else None


def whole(shape: Shape) -> View:
    """Return the view of all of a tensor of this shape, in row-major order."""
    return View((0,) * len(shape), tuple(Axis(base, 1, size) for base, size in enumerate(shape)))


@lru_cache(1024)
def identity(shape: Shape) -> Pair:
    """Return the pair that maps each element of a tensor of this shape to itself."""
    return Pair(whole(shape), whole(shape))


@lru_cache(1024)
def row_major(shape: Shape) -> Shape:
    """Return the strides, in elements, of a contiguous tensor of this shape."""
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def box_shape(box: Box) -> Shape:
    """Return the box's length on each axis."""
    return tuple(stop - start for start, stop in box)


def from_corner(box: Box, inner: Box) -> Box:
    """Convert `inner` from the tensor's coordinates to coordinates relative to the box."""
    return tuple((start - at, stop - at) for (at, _), (start, stop) in zip(box, inner, strict=True))


def in_tensor(box: Box, inner: Box) -> Box:
    """Convert `inner` from coordinates relative to the box to the tensor's coordinates."""
    return tuple((at + start, at + stop) for (at, _), (start, stop) in zip(box, inner, strict=True))


def position(box: Box, index: int) -> list[int]:
    """Return the index in its tensor of a box's `index`-th element in row-major order."""
    strides = row_major(box_shape(box))
    return [start + index // stride % (stop - start) for (start, stop), stride in zip(box, strides, strict=True)]


def covering_blocks(box: Box, block: Shape) -> Box:
    """Return which blocks of a grid the box touches, as a box of that grid."""
    return tuple((start // side, (stop - 1) // side + 1) for (start, stop), side in zip(box, block, strict=True))


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yield, in order, the boxes that hold elements start..stop of a row-major tensor."""
    flat = Pair(whole(shape), whole((prod(shape),)).unflatten(0, *shape))
    return (piece.target.box for piece in clip(flat, ((start, stop),)))


def clip(pair: Pair, box: Box) -> Iterator[Pair]:
    """Yield the pieces of `pair` whose source lies in `box`. Swap the pair to clip its target."""
    spans = list(zip(pair.source.box, box, strict=True))
    if not pair.size or any(max(first, low) >= min(end, high) for (first, end), (low, high) in spans):
        return
    for base, ((first, end), (low, high)) in enumerate(spans):
        if first < low or end > high:
            axis = _coarsest(pair.source, [n for n, axis in enumerate(pair.source.axes) if axis.base == base])
            _, step, size = pair.source.axes[axis]
            run = end - first - step * (size - 1)
            # Runs start..stop lie wholly inside; only their two neighbours can lie partly inside.
            start = min(size, max(0, -((first - low) // step)))
            stop = min(size, max(0, (high - first - run) // step + 1))
            neighbour = int(run > 1)  # a run of one element is inside or outside
            cuts = sorted({max(0, start - neighbour), start, stop, min(size, stop + neighbour)})
            for cut, next_cut in pairwise(cuts):
                yield from clip(pair.slice(axis, cut, next_cut), box)
            return
    yield pair


def compose(outer: Pair, inner: Pair) -> Iterator[Pair]:
    """Join target-from-middle with middle-from-source."""
    box = inner.target.box
    follow = _follow if inner.size == prod(box_shape(box)) else _follow_with_holes
    for piece in clip(outer, box):
        yield from follow(piece, inner)


def _follow_with_holes(pair: Pair, inner: Pair) -> Iterator[Pair]:
    """The same as `_follow`, where `inner` skips some of the middle, as it does to fill every other column.

    Its axes are lengthened, and a finest one is added, until they skip nothing. `pair` is followed into the grid that
    those axes span, and what lies outside their true lengths is cut off.
    """
    axes = [*inner.target.axes, *(Axis(base, 1, 1) for base in range(len(inner.target.start)))]
    full = list(axes)
    for base in range(len(inner.target.start)):
        moving = sorted(
            (n for n, axis in enumerate(axes) if axis.base == base and axis.size > 1), key=lambda n: axes[n].step
        )
        for finer, coarser in pairwise([len(inner.target.axes) + base, *moving]):
            size, uneven = divmod(axes[coarser].step, axes[finer].step)
            if uneven:
                for index in range(axes[coarser].size):
                    yield from compose(pair, inner.slice(coarser, index, index + 1))
                return
            full[finer] = axes[finer]._replace(size=size)
    grid = View(inner.target.start, tuple(full))
    shape = tuple(map(_SIZE, axes))
    source = View(inner.source.start, (*inner.source.axes, *[Axis(0, 1, 1)] * len(inner.target.start)))
    for in_grid in _follow(pair, Pair(grid, whole(grid.shape))):
        yield from compose(in_grid, Pair(whole(shape), source))


def _follow(pair: Pair, inner: Pair) -> Iterator[Pair]:
    """`pair` with its source side taken on through `inner`, which has no holes, in as many pieces as that needs.

    Each axis of `inner.target` is a digit of an index into the middle. An axis of `pair` that moves one digit, and
    never makes it carry, moves evenly in the source too. So cut `pair` until no digit carries.

    Say that the middle has 6 elements, and is the transpose of a source of 3 x 2. Then middle[3a + b] is source[b, a]:
    the digits are a, of step 3 and size 2, and b, of step 1 and size 3.

        middle[3:6]   a is 1, and b goes 0, 1, 2. Nothing carries, and the result is source[0:3, 1].
        middle[0:6]   b would reach 5. It wraps every 3 steps, which divides 6, so the axis is unflattened to 2 x 3.
                      Now one axis moves a and the other b, and the result is still one piece.
        middle[1:5]   b would go from 1 to 4, and 3 does not divide 4, so the axis is halved. middle[1:3] is
                      source[1:3, 0], and middle[3:5] is source[0:2, 1].
    """
    middle, digits, source = pair.source, inner.target.axes, inner.source
    # For each axis of `pair`: the digit that it moves, and by how much at each step.
    homes = [_digit_moved_by(axis, inner.target) for axis in middle.axes]
    strides = [axis.step // digits[home].step for axis, home in zip(middle.axes, homes, strict=True)]
    for n, (base, step, size) in enumerate(digits):
        first = (middle.start[base] - inner.target.start[base]) // step % size
        walkers = [axis for axis, home in enumerate(homes) if home == n]
        last = first + sum(strides[axis] * (middle.shape[axis] - 1) for axis in walkers)
        if last >= size:
            axis = _coarsest(middle, walkers)
            for piece in _cut(pair, axis, strides[axis], size):
                yield from _follow(piece, inner)
            return
        source = source.slice(n, first, size)
    axes = (
        Axis(source.axes[home].base, source.axes[home].step * stride, size)
        for home, stride, size in zip(homes, strides, middle.shape, strict=True)
    )
    yield Pair(pair.target, View(source.start, tuple(axes)))


def _digit_moved_by(axis: Axis, digits: View) -> int:
    dividing = [n for n, digit in enumerate(digits.axes) if digit.base == axis.base and axis.step % digit.step == 0]
    return _coarsest(digits, dividing)


def _cut(pair: Pair, axis: int, stride: int, digit_size: int) -> list[Pair]:
    """Shorten an axis that makes a digit carry: into whole periods of the digit if it has them, or else in half."""
    length = pair.source.axes[axis].size
    period, uneven = divmod(digit_size, stride)
    if not uneven and 1 < period < length and length % period == 0:
        return [pair.unflatten(axis, length // period, period)]
    return [pair.slice(axis, 0, length // 2), pair.slice(axis, length // 2, length)]


def _coarsest(view: View, axes: list[int]) -> int:
    """Of these axes, the one with the longest step. An axis of size 1 takes no step, so it comes last."""
    return max(axes, key=lambda axis: (view.axes[axis].size > 1, view.axes[axis].step))

"""The pairs of views that a rule stands for. Reading and writing use the same pairs, and so does every layer."""

from collections.abc import Mapping
from functools import cached_property
from math import prod

from streamconv.core.config import Config
from streamconv.core.views import Pair, Shape, whole
from streamconv.mapping.rules import PIECE, Layout, Piece, Rule


class Geometry:
    """One rule at one model's sizes."""

    def __init__(self, layout: Layout, rule: Rule, config: Config) -> None:
        self.layout, self.rule, self.config = layout, rule, config
        self.axis = layout.weight(rule.pieces[0]).output_axis
        counts = layout.architecture.counts
        self.stack = tuple(len(rule.pieces) if index == PIECE else config[counts[index]] for index in rule.stack)

    @cached_property
    def shape(self) -> Shape:
        """Of the stored tensor, without padding."""
        return self.stack + self._slice_shape(1)

    @cached_property
    def padded_shape(self) -> Shape:
        return self.stack + self._slice_shape(self.rule.pad)

    def padding(self, stored: Shape) -> int | None:
        """How many elements of a stored tensor are padding; None if its shape is wrong."""
        exact = self.shape
        axis = len(exact) - 1 - self.axis if self.rule.transpose else len(self.stack) + self.axis
        if stored == exact:
            return 0
        may_be_padded = self.rule.pad > 1 and len(stored) == len(exact) and stored[axis] > exact[axis]
        if may_be_padded and stored == (*exact[:axis], stored[axis], *exact[axis + 1 :]):
            return prod(stored) - prod(exact)
        return None

    def place_of(self, indices: Mapping[str, int], piece: int) -> Shape:
        """Where in the stack the slice lies that holds this piece, by its number, of this layer or expert."""
        return tuple([piece if index == PIECE else indices[index] for index in self.rule.stack])

    @cached_property
    def pairs(self) -> list[tuple[Piece, Pair]]:
        """From the stored tensor, or its slice if it is a stack, as source, to each piece's Hugging Face tensor."""
        if PIECE in self.rule.stack:
            return [pair for piece in self.rule.pieces for pair in self._side_by_side((piece,))]
        return self._side_by_side(self.rule.pieces)

    def _side_by_side(self, pieces: tuple[Piece, ...]) -> list[tuple[Piece, Pair]]:
        rule, axis, pairs = self.rule, self.axis, []
        stored = whole(self._slice_shape(1))
        if rule.transpose:
            stored = stored.permute(1, 0)
        if isinstance(rule.groups, str) and rule.groups not in self.config:  # it follows from the number of heads
            self.config.require(self.layout.architecture.head_count)
        groups = self.config[rule.groups] if isinstance(rule.groups, str) else rule.groups
        lengths = [self._length(piece) for piece in pieces]
        if any(length % groups for length in lengths):
            raise self.layout.error(rule, f"cannot cut lengths of {lengths} into {groups} groups")
        stored, start = stored.unflatten(axis, groups, sum(lengths) // groups), 0
        for piece, length in zip(pieces, lengths, strict=True):
            share = length // groups
            hub = whole(self._hub_shape(piece)).slice(axis, piece.part * length, (piece.part + 1) * length)
            pair = Pair(hub.unflatten(axis, groups, share), stored.slice(axis + 1, start, start + share))
            pairs.append((piece, self._interleaved(pair) if piece.interleave else pair))
            start += share
        return pairs

    def _hub_shape(self, piece: Piece) -> Shape:
        return self.layout.weight(piece).shape(self.config)

    def _slice_shape(self, multiple: int) -> Shape:
        """The stored shape without the axes of the stack."""
        pieces = self.rule.joined_pieces
        shape, total = list(self._hub_shape(pieces[0])), sum(map(self._length, pieces))
        shape[self.axis] = total + -total % multiple
        return tuple(reversed(shape) if self.rule.transpose else shape)

    def _length(self, piece: Piece) -> int:
        length = self._hub_shape(piece)[self.axis]
        if length % piece.parts:
            raise self.layout.error(self.rule, f"cannot cut the {length} features of {piece.name} into {piece.parts}")
        return length // piece.parts

    def _interleaved(self, pair: Pair) -> Pair:
        """Hugging Face rotates features j and j + size/2 of a head together; the stored tensor, 2j and 2j + 1."""
        self.config.require(self.layout.architecture.head_count)
        axis, size = self.axis + 1, self.config["head_dim"]
        heads, rest = divmod(pair.target.shape[axis], size)
        if rest:
            raise self.layout.error(self.rule, f"interleaves features that are not whole heads of size {size}")
        stored = pair.source.unflatten(axis, heads, size // 2, 2)
        order = list(range(len(stored.axes)))
        order[axis + 1], order[axis + 2] = axis + 2, axis + 1
        return Pair(pair.target.unflatten(axis, heads, 2, size // 2), stored.permute(*order))


def geometries(layout: Layout, config: Config) -> dict[str, Geometry]:
    return {rule.stored.text: Geometry(layout, rule, config) for rule in layout.rules if rule.pieces}

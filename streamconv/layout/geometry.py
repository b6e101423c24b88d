"""The shapes of a rule's tensors: its pairs of views at a model's sizes, and those sizes from the stored shapes.

Reading and writing use the same pairs, and so does every layer.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import accumulate, groupby

from streamconv.architectures.base import UNIT
from streamconv.core.config import Config
from streamconv.core.views import Pair, Shape, View, whole
from streamconv.layout.schema import PIECE, Layout, RulePiece, TensorRule


class Geometry:
    """The stored shape and the pairs of views of one rule, at one model's sizes."""

    def __init__(self, layout: Layout, rule: TensorRule, config: Config) -> None:
        self.layout, self.rule, self.config = layout, rule, config
        self.axis = layout.weight(rule.pieces[0]).output_axis
        counts = layout.architecture.counts
        self.stack = tuple(len(rule.pieces) if index == PIECE else config[counts[index]] for index in rule.stack)

    @cached_property
    def shape(self) -> Shape:
        """The stored tensor's shape, without padding."""
        return self.stack + self._slice_shape(1)

    @cached_property
    def padded_shape(self) -> Shape:
        return self.stack + self._slice_shape(self.rule.pad)

    def padding(self, stored: Shape) -> int | None:
        """How many rows of a stored tensor are padding; None if its shape is wrong."""
        exact = self.shape
        axis = len(exact) - 1 - self.axis if self.rule.transpose else len(self.stack) + self.axis
        if stored == exact:
            return 0
        may_be_padded = self.rule.pad > 1 and len(stored) == len(exact) and stored[axis] > exact[axis]
        if may_be_padded and stored == (*exact[:axis], stored[axis], *exact[axis + 1 :]):
            return stored[axis] - exact[axis]
        return None

    def place_of(self, indices: Mapping[str, int], piece: int) -> Shape:
        """Return the index in the stack of the slice that has this piece (by its number) of this layer or expert."""
        return tuple([piece if index == PIECE else indices[index] for index in self.rule.stack])

    @cached_property
    def pairs(self) -> list[tuple[int, RulePiece, Pair]]:
        """From the stored tensor, or its slice if it is a stack, as source, to each piece, with that piece's number."""
        stored, numbered = whole(self._slice_shape(1)), list(enumerate(self.rule.pieces))
        if self.rule.transpose:
            stored = stored.permute(1, 0)
        slices = [[each] for each in numbered] if PIECE in self.rule.stack else [numbered]
        return [pair for pieces in slices for pair in self._side_by_side(stored, pieces)]

    def _side_by_side(self, stored: View, pieces: list[tuple[int, RulePiece]]) -> Iterator[tuple[int, RulePiece, Pair]]:
        """Each of the rule's groups has a share of every tensor that the rule names.

        A fused tensor has groups of its own, so its share is some of those, and each has a share of every weight.
        """
        axis, groups = self.axis, self._count(self.rule.groups)
        stored, start = stored.unflatten(axis, groups, self._share(stored.shape[axis], groups)), 0
        for fusion, run in groupby(pieces, key=lambda each: each[1].fusion):
            members = list(run)
            own_groups = self._count(self.layout.architecture.fused[fusion].groups) if fusion else groups
            inner = self._share(own_groups, groups)
            shares = [self._share(self._length(piece), own_groups) for _, piece in members]
            stop = start + inner * sum(shares)
            tensor = stored.slice(axis + 1, start, stop).unflatten(axis + 1, inner, sum(shares))
            for (number, piece), share, end in zip(members, shares, accumulate(shares), strict=True):
                length = share * own_groups
                hub = whole(self._hub_shape(piece)).slice(axis, piece.part * length, (piece.part + 1) * length)
                pair = Pair(hub.unflatten(axis, groups, inner, share), tensor.slice(axis + 2, end - share, end))
                for each in self._interleaved(pair) if piece.interleave else [pair]:
                    yield number, piece, each
            start = stop

    def _count(self, groups: int | str) -> int:
        if isinstance(groups, int):
            return groups
        if groups not in self.config:  # it may follow from the number of heads
            self.config.require(self.layout.architecture.head_count)
        return int(self.config[groups])

    def _share(self, length: int, groups: int) -> int:
        if length % groups:
            raise self.layout.error(self.rule, f"cannot split a dimension of size {length} into {groups} equal groups")
        return length // groups

    def _hub_shape(self, piece: RulePiece) -> Shape:
        return self.layout.weight(piece).shape(self.config)

    def _slice_shape(self, multiple: int) -> Shape:
        """The stored shape without the axes of the stack."""
        pieces = self.rule.joined_pieces
        shape, total = list(self._hub_shape(pieces[0])), sum(map(self._length, pieces))
        shape[self.axis] = total + -total % multiple
        return tuple(reversed(shape) if self.rule.transpose else shape)

    def _length(self, piece: RulePiece) -> int:
        length = self._hub_shape(piece)[self.axis]
        if length % piece.parts:
            raise self.layout.error(
                self.rule, f"cannot split the {length} features of {piece.name} into {piece.parts} equal parts"
            )
        return length // piece.parts

    def _interleaved(self, pair: Pair) -> list[Pair]:
        """Of a head's n rotated features, Hugging Face pairs j and j + n/2; the stored tensor, 2j and 2j + 1."""
        architecture = self.layout.architecture
        self.config.require(architecture.head_count)
        axis, size, rotated = self.axis + 2, self.config["head_dim"], architecture.rotary_size(self.config)
        heads, rest = divmod(pair.target.shape[axis], size)
        if rest:
            raise self.layout.error(
                self.rule, f"has `interleave`, but the number of features is not a multiple of the head size, {size}"
            )
        pair, axis = pair.unflatten(axis, heads, size), axis + 1
        leading = pair.slice(axis, 0, rotated)
        stored = leading.source.unflatten(axis, rotated // 2, 2)
        order = list(range(len(stored.axes)))
        order[axis], order[axis + 1] = axis + 1, axis
        paired = Pair(leading.target.unflatten(axis, 2, rotated // 2), stored.permute(*order))
        return [paired, pair.slice(axis, rotated, size)] if rotated < size else [paired]


def geometries(layout: Layout, config: Config) -> dict[str, Geometry]:
    """Return the geometry of each rule that has pieces, by the rule's stored name."""
    return {rule.stored.text: Geometry(layout, rule, config) for rule in layout.rules if rule.pieces}


Terms = tuple[tuple[float, str], ...]  # a sum of multiples of dimensions
Equations = Counter[tuple[Terms, int]]  # each sum and its total, with how many axes say so


def measure(layout: Layout, shapes: Counter[tuple[TensorRule, Shape]], known: Mapping[str, int]) -> dict[str, int]:
    """Infer a model's dimensions by a vote of its tensors' shapes, so that one wrong tensor is outvoted."""
    equations: Equations = Counter()
    for (rule, shape), count in shapes.items():
        axes = stored_terms(layout, rule)
        if len(axes) == len(shape):
            for equation in zip(axes, shape, strict=True):
                equations[equation] += count
    sizes = _solve(equations, {UNIT: 1, **known})
    return {dimension: size for dimension, size in sizes.items() if dimension != UNIT}


def stored_terms(layout: Layout, rule: TensorRule) -> list[Terms]:
    """Return the length of each axis of the rule's stored tensor, as a sum of multiples of dimensions."""
    pieces = rule.joined_pieces
    weights = [layout.weight(piece) for piece in pieces]
    axes: list[Terms] = [(term,) for term in weights[0].terms]
    joined = [weight.terms[weight.output_axis] for weight in weights]
    axes[weights[0].output_axis] = tuple(
        (times / piece.parts, dimension) for (times, dimension), piece in zip(joined, pieces, strict=True)
    )
    counts = layout.architecture.counts
    stack: list[Terms] = [() if index == PIECE else ((1, counts[index]),) for index in rule.stack]
    return stack + (axes[::-1] if rule.transpose else axes)


def _solve(equations: Equations, sizes: dict[str, int]) -> dict[str, int]:
    """Fix the dimension with the most votes, and repeat. Of its two likeliest sizes, keep the better fit.

    Take two layers of a fused Llama, where one output projection is damaged:

        width = 48                     said by 12 axes
        queries = 48                   by the sound output projection
        queries = 7                    by the damaged one
        queries + keys + keys = 80     by both qkv matrices

    Only an equation with one unknown votes, so width = 48 comes first. Queries then has two sizes with a vote each,
    and both are tried. 48 gives keys = 16, and qkv fits. 7 gives keys = 36.5, rounded to 36, and qkv does not. So 48
    wins, and the tensor with the 7 is reported.
    """
    votes: Counter[tuple[str, int]] = Counter()
    for (terms, total), count in equations.items():
        unknown = {dimension for _, dimension in terms if dimension not in sizes}
        if len(unknown) == 1:
            rest = total - _sum(terms, sizes)
            size = round(rest / sum(times for times, dimension in terms if dimension in unknown))
            if size > 0:
                votes[unknown.pop(), size] += count
    if not votes:
        return sizes
    ranked = [vote for vote, _ in votes.most_common()]
    winner = ranked[0][0]
    likeliest = [size for dimension, size in ranked if dimension == winner][:2]
    solutions = (_solve(equations, sizes | {winner: size}) for size in likeliest)
    return max(solutions, key=lambda solution: _satisfied(equations, solution))


def _satisfied(equations: Equations, sizes: Mapping[str, int]) -> int:
    return sum(count for (terms, total), count in equations.items() if abs(_sum(terms, sizes) - total) < 0.01)


def _sum(terms: Terms, sizes: Mapping[str, int]) -> float:
    return sum(times * sizes.get(dimension, 0) for times, dimension in terms)

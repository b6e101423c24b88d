"""A model's dimensions, from the shapes of its tensors."""

from collections import Counter
from collections.abc import Mapping

from streamconv.core.views import Shape
from streamconv.mapping.rules import PIECE, Layout, Rule

Terms = tuple[tuple[float, str], ...]  # a sum of multiples of dimensions
Equations = Counter[tuple[Terms, int]]  # each sum and its total, with how many axes say so


def measure(layout: Layout, shapes: Counter[tuple[Rule, Shape]], known: Mapping[str, int]) -> dict[str, int]:
    """The dimensions by a vote of the tensors, so that one of the wrong shape is the one to be blamed."""
    equations: Equations = Counter()
    for (rule, shape), count in shapes.items():
        axes = stored_terms(layout, rule)
        if len(axes) == len(shape):
            for equation in zip(axes, shape, strict=True):
                equations[equation] += count
    return _solve(equations, dict(known))


def stored_terms(layout: Layout, rule: Rule) -> list[Terms]:
    """The length of each axis of the rule's stored tensor."""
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
    """Fix the dimension with the most votes, and go on. Of its two likeliest sizes, keep the better fit.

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

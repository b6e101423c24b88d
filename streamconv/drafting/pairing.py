"""Pair a checkpoint's kinds of tensor with an architecture's weights, by their shapes, names and order.

A beam search takes the weights in turn. Each is stored alone, fused with its neighbours, or not at all. Shapes are
constraints, since every dimension must have one size. Names and order only rank the pairings that the shapes allow.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from heapq import nlargest
from itertools import product
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from streamconv.architectures import ARCHITECTURES
from streamconv.architectures.base import HEAD, UNIT, Architecture, Role, WeightSpec
from streamconv.core.names import LAYER, Template
from streamconv.drafting.kinds import TensorKind
from streamconv.drafting.words import agreement_of_names, distance_of_modules, in_named_order, weight_of
from streamconv.layout import registry
from streamconv.layout.geometry import Terms, stored_terms
from streamconv.layout.schema import PIECE, RulePiece, TensorRule

_BEAM, _MOST_MISSING = 80, 2
_MOST_KINDS = 100  # the largest architecture has about 45
_THIRDS: tuple[Role, ...] = ("query", "key", "value")  # of a weight that Hugging Face has fused
_FUSIONS: tuple[tuple[Role, ...], ...] = (
    ("query", "output_gate", "key", "value"),
    ("query", "key"),
    ("key", "value"),
    ("gate", "up"),
)
# What each of these costs a pairing, against a gain of 1 for each meaning that a stored name shares with its weight's.
_MISSING, _LEFT_OVER = 8.0, 4.0
_OTHER_ORIENTATION = 0.7  # a matrix is (in, out) and the others are (out, in), or the reverse
_UNUSUAL_SIZE = 0.3
_ZERO_BIAS, _UNUSED_PART, _FUSED = 0.2, 0.05, 0.1
_OUT_OF_ORDER = 0.02  # for two tensors of one shape; a tenth of it for others

_Equation = tuple[Terms, int]


class Pairing(NamedTuple):
    """The rules that make one architecture of a checkpoint's tensors, and what they leave unexplained."""

    architecture: Architecture
    rules: list[TensorRule]  # in the order of the architecture's weights
    sizes: Mapping[str, int]  # of the dimensions
    zero_biases: list[RulePiece]  # that the architecture has and the checkpoint lacks
    missing: list[str]  # the other such weights
    left_over: list[TensorKind]
    score: float


class _Option(NamedTuple):
    """A rule by which one kind of tensor may hold some weights, if the dimensions turn out to allow it."""

    kind: int  # its place among the kinds
    place: int  # that of its first weight among the architecture's
    rule: TensorRule
    equations: tuple[_Equation, ...]
    score: float


class _State(NamedTuple):
    score: float = 0.0
    chosen: tuple[_Option, ...] = ()
    covered: frozenset[RulePiece] = frozenset()
    skipped: tuple[RulePiece, ...] = ()
    missing: tuple[RulePiece, ...] = ()
    sizes: Mapping[str, int] = {}
    unsolved: tuple[_Equation, ...] = ()
    conditions: Mapping[str, object] = {}  # for each key that weights depend on, its layers or whether it is on


def best_pairing(groupings: Iterable[list[TensorKind]], preferred: str | None) -> Pairing | None:
    """Return the likeliest pairing with any architecture, or None if the tensors are not arranged in layers.

    It has `missing` weights only if every pairing has, and then serves to explain that.
    """
    searches = [
        _Search(architecture, kinds, width, is_in_out)
        for kinds in groupings
        if len(kinds) <= _MOST_KINDS and (width := _width(kinds))
        for architecture, is_in_out in product(ARCHITECTURES.values(), (False, True))
    ]
    for most_missing in (0, _MOST_MISSING):
        if pairings := [pairing for search in searches for pairing in search.pairings(most_missing)]:
            return max(pairings, key=lambda each: round(each.score, 6) + (each.architecture.name == preferred))
    return None


def _width(kinds: list[TensorKind]) -> int | None:
    """Return the hidden state's width, which is the size that the most kinds have on some axis."""
    sizes = Counter(size for kind in kinds for size in set(kind.shape[-2:]))
    return sizes.most_common(1)[0][0] if sizes else None


class _Search:
    """The search for one architecture, where most matrices are stored as (in, out), or else as (out, in)."""

    def __init__(self, architecture: Architecture, kinds: list[TensorKind], width: int, is_in_out: bool) -> None:
        self.architecture, self.kinds, self.is_in_out = architecture, kinds, is_in_out
        self.layers = frozenset[int]().union(*(kind.layers for kind in kinds))
        self.known = {UNIT: 1, architecture.width_key: width}
        ending = (HEAD, "model.norm.weight")  # which a family's tables list before a member's own weights
        self.pieces = [
            RulePiece(Template(name), part, parts)
            for name, weight in sorted(architecture.weights.items(), key=lambda each: each[0] in ending)
            if not architecture.is_of_mtp(weight)
            for parts in [3 if weight.role == "qkv" else 1]
            for part in range(parts)
        ]

    def pairings(self, most_missing: int) -> list[Pairing]:
        states = [_State(sizes=self.known)]
        for piece in sorted(self.pieces, key=self._turn):
            options = [option for rule in self._rules if piece in rule.pieces for option in self._options(rule)]
            by_structure: dict[object, list[_State]] = {}  # each keeps a beam, so that none crowds out another
            for state in (each for earlier in states for each in self._next(earlier, piece, options)):
                if len(state.missing) <= most_missing:
                    by_structure.setdefault(frozenset(state.conditions.items()), []).append(state)
            states = [state for each in by_structure.values() for state in nlargest(_BEAM, each, attrgetter("score"))]
            if not states:
                break
        return [self._finished(state) for state in states if self._is_of_this_architecture(state)]

    def _is_of_this_architecture(self, state: _State) -> bool:
        """Return whether its shapes give every size, and whether it has experts if the architecture has them."""
        indices = {index for option in state.chosen for index in option.rule.pieces[0].name.indices}
        return indices >= self.architecture.counts.keys() and bool(state.missing or not state.unsolved)

    def _turn(self, piece: RulePiece) -> tuple[bool, ...]:
        """Weights that a model may lack come last, so that they take no tensor that another weight needs."""
        weight = self._weight(piece)
        return piece.name.text.endswith("bias"), bool(weight.unless), bool(weight.when), bool(weight.only_in)

    def _weight(self, piece: RulePiece) -> WeightSpec:
        return self.architecture.weights[piece.name.text]

    @cached_property
    def _rules(self) -> list[TensorRule]:
        """A rule without a stored name for each weight, and for each set of weights that are often fused."""
        modules: dict[tuple[str, ...], dict[Role | None, RulePiece]] = {}
        for piece in self.pieces:
            role = _THIRDS[piece.part] if piece.parts > 1 else self._weight(piece).role
            modules.setdefault(tuple(piece.name.text.rsplit(".", 2)[::2]), {})[role] = piece
        groups: dict[tuple[RulePiece, ...], int | str] = {(piece,): 1 for piece in self.pieces}
        for by_role, roles in product(modules.values(), _FUSIONS):
            groups[tuple(by_role[role] for role in roles if role in by_role)] = 1
        for fusion in self.architecture.fused.values():
            groups.setdefault(tuple(RulePiece(Template(name)) for name in fusion.weights), fusion.groups)
        return [TensorRule(Template(""), pieces, groups=count) for pieces, count in groups.items() if pieces]

    def _options(self, unnamed: TensorRule) -> Iterator[_Option]:
        """Yield the rule for each kind of tensor that has the right axes and the model's width."""
        architecture, first = self.architecture, unnamed.pieces[0]
        weight, layout = self._weight(first), registry.hf_layout(architecture)
        for number, kind in enumerate(self.kinds):
            named = {*kind.stored.indices, *[LAYER] * kind.is_stacked}
            if not named <= set(first.name.indices) or bool(kind.layers) != (LAYER in first.name.indices):
                continue
            stack = [index for index in first.name.indices if index not in named]
            if len(kind.shape) == len(stack) + len(weight.axes) + 1:
                stack.append(PIECE)
            if len(kind.shape) != len(stack) + len(weight.axes):
                continue
            pieces = in_named_order(architecture, kind.stored, unnamed.pieces) or unnamed.pieces
            for transpose in (False, True) if len(weight.axes) == 2 else (False,):
                rule = replace(
                    unnamed, stored=kind.stored, pieces=tuple(pieces), transpose=transpose, stack=tuple(stack)
                )
                if (stored := self._as_stored(rule, kind)) is None:
                    continue
                axes = zip(stored_terms(layout, stored), kind.shape, strict=True)
                equations = tuple((terms, size) for terms, size in axes if terms)
                is_unusual = self._is_oriented_otherwise(rule)
                if _solved(self.known, equations) and not (is_unusual and kind.shape[-1] == kind.shape[-2]):
                    cost = _OTHER_ORIENTATION * is_unusual + _FUSED * (len(pieces) > 1)
                    rule = replace(rule, stack=(LAYER,) * kind.is_stacked + rule.stack)
                    yield _Option(
                        number, self.pieces.index(first), rule, equations, agreement_of_names(architecture, rule) - cost
                    )

    def _as_stored(self, rule: TensorRule, kind: TensorKind) -> TensorRule | None:
        """Return the rule as a layout would have it, or None if its axis of pieces does not fit this kind.

        A weight's parts in order are that weight. An axis of length one, as in [1, positions, width], has one piece.
        """
        first = rule.pieces[0]
        count = kind.shape[-1 - len(self._weight(first).axes)] if PIECE in rule.stack else 1
        if count == 1 and rule.pieces == tuple(replace(first, part=part) for part in range(first.parts)):
            rule = replace(rule, pieces=(replace(first, parts=1),))
        are_alike = len({self._weight(piece).axes for piece in rule.pieces}) == 1 and rule.groups == 1
        return rule if PIECE not in rule.stack or (are_alike and len(rule.pieces) == count) else None

    def _is_oriented_otherwise(self, rule: TensorRule) -> bool:
        name, weight = rule.pieces[0].name, self._weight(rule.pieces[0])
        if len(weight.axes) != 2:
            return False
        if name.text == HEAD:  # it is often tied, and so shaped like the embedding
            return rule.transpose and not self.is_in_out
        if LAYER not in name.indices:
            return rule.transpose
        return (rule.transpose != (weight.output_axis == 1)) != self.is_in_out

    def _next(self, state: _State, piece: RulePiece, options: Sequence[_Option]) -> Iterator[_State]:
        """Yield the state with this weight paired in each possible way, and with it left out."""
        if piece in state.covered:
            yield state
            return
        taken, fusions = {option.kind for option in state.chosen}, [set(option.rule.pieces) for option in state.chosen]
        for option in options:
            if option.kind in taken or not state.covered.isdisjoint(option.rule.pieces):
                continue
            if piece.name.text.endswith(".bias") and set(map(weight_of, option.rule.pieces)) not in fusions:
                continue  # biases are fused as their weights are
            conditions = self._conditions(state, piece, self.kinds[option.kind].layers or self.layers)
            solution = _solved(state.sizes, state.unsolved + option.equations)
            if conditions is not None and solution and self._are_possible(solution[0]):
                yield state._replace(
                    score=state.score + option.score - self._cost_beside(state, option),
                    chosen=(*state.chosen, option),
                    covered=state.covered.union(option.rule.pieces),
                    sizes=solution[0],
                    unsolved=solution[1],
                    conditions=conditions,
                )
        state = state._replace(covered=state.covered | {piece})
        if (conditions := self._conditions(state, piece, frozenset())) is None:
            yield state._replace(score=state.score - _MISSING, missing=(*state.missing, piece))
        else:
            score = state.score - _skipping(piece)
            yield state._replace(score=score, skipped=(*state.skipped, piece), conditions=conditions)

    def _conditions(self, state: _State, piece: RulePiece, layers: frozenset[int]) -> Mapping[str, object] | None:
        """Return the conditions once exactly these layers have the weight, or None if no config could say so."""
        weight, name = self._weight(piece), piece.name.text
        if name == HEAD or (name.endswith("bias") and not layers):  # the embedding, or zeros, take its place
            return state.conditions
        may_be_empty = next((each for _, each in weight.terms if each in self.architecture.may_be_zero), None)
        implied: dict[str | None, object] = {weight.when or may_be_empty: bool(layers), weight.unless: not layers}
        if layers or not (weight.when or may_be_empty):
            implied |= {weight.only_in: layers, weight.not_in: self.layers - layers}
        stated = {key: value for key, value in implied.items() if key}
        is_in_all_or_none = layers == self.layers or (stated and not layers)
        if not (is_in_all_or_none or weight.only_in or weight.not_in):
            return None
        agrees = all(state.conditions.get(key, value) == value for key, value in stated.items())
        return {**state.conditions, **stated} if agrees else None

    def _are_possible(self, sizes: Mapping[str, int]) -> bool:
        """Return whether each key head can serve a whole number of query heads."""
        queries, keys = sizes.get(self.architecture.query_width), sizes.get(self.architecture.kv_width)
        return not (queries and keys and "head_dim" in self.architecture.fields and queries % keys)

    def _cost_beside(self, state: _State, option: _Option) -> float:
        """Return what speaks against an option, given those before it: their order, and a bias in another module."""
        cost, shape, weight = 0.0, sorted(self.kinds[option.kind].shape), weight_of(option.rule.pieces[0])
        for earlier in state.chosen:
            if (earlier.kind > option.kind) != (earlier.place > option.place):
                cost += _OUT_OF_ORDER if sorted(self.kinds[earlier.kind].shape) == shape else _OUT_OF_ORDER / 10
            if weight in earlier.rule.pieces:
                cost += distance_of_modules(earlier.rule.stored, option.rule.stored)
        return cost

    def _finished(self, state: _State) -> Pairing:
        architecture, sizes = self.architecture, state.sizes
        paired = {piece for option in state.chosen for piece in option.rule.pieces}
        switched_on = {None, *(self._weight(piece).when for piece in paired)}
        zero_biases = [
            piece
            for piece in state.skipped
            if piece.name.text.endswith("bias") and self._weight(piece).when in switched_on
        ]
        taken = {option.kind for option in state.chosen}
        left_over = [kind for number, kind in enumerate(self.kinds) if number not in taken]
        unused = sum(not piece.name.text.endswith("bias") for piece in state.skipped)
        unusual = int(sizes.get(architecture.query_width) != sizes[architecture.width_key])
        unusual += sizes.get(architecture.context_key, 0) > sizes.get("vocab_size", 0)
        cost = _LEFT_OVER * len(left_over) + _ZERO_BIAS * len(zero_biases) + _UNUSED_PART * unused
        cost += _UNUSUAL_SIZE * unusual
        if sizes.get(architecture.context_key, 0) == sizes.get("vocab_size"):  # the head may pass for the positions
            cost += _LEFT_OVER
        chosen = sorted(state.chosen, key=attrgetter("place"))
        return Pairing(
            architecture=architecture,
            rules=[self._as_stored(option.rule, self.kinds[option.kind]) or option.rule for option in chosen],
            sizes=sizes,
            zero_biases=zero_biases,
            missing=list(dict.fromkeys(piece.name.text for piece in state.missing)),
            left_over=left_over,
            score=state.score + sum(map(_skipping, state.skipped)) - cost,
        )


def _skipping(piece: RulePiece) -> float:
    """Return what leaving this weight out costs while searching, so that it never looks cheaper than pairing it."""
    return _ZERO_BIAS if piece.name.text.endswith("bias") else _LEFT_OVER


def _solved(
    known: Mapping[str, int], equations: Sequence[_Equation]
) -> tuple[Mapping[str, int], tuple[_Equation, ...]] | None:
    """Return the sizes that the equations give, and the equations that are still open; or None if they contradict."""
    unsolved = []
    for terms, total in equations:
        unknown = {dimension for _, dimension in terms if dimension not in known}
        rest = total - sum(times * known.get(dimension, 0) for times, dimension in terms)
        if len(unknown) > 1:
            unsolved.append((terms, total))
        elif unknown:
            size = round(rest / sum(times for times, dimension in terms if dimension in unknown))
            return _solved({**known, unknown.pop(): size}, equations) if size > 0 else None
        elif abs(rest) > 0.01:
            return None
    return known, tuple(unsolved)

"""A layout, and the pairs of views that one of its rules stands for. Reading and writing use the same pairs."""

from __future__ import annotations

from collections.abc import Iterator
from fnmatch import fnmatchcase
from fractions import Fraction
from math import prod
from typing import Any, NamedTuple

from msgspec import UNSET, Struct

from streamconv.architectures.base import Architecture, Config
from streamconv.errors import LayoutError
from streamconv.views import Pair, Shape, whole

LAYER = "{i}"


class Piece(Struct, frozen=True):
    """A Hugging Face tensor, or the `part`-th of its `parts` equal shares of output features."""

    name: str
    part: int = 0
    parts: int = 1
    interleave: bool = False

    @property
    def span(self) -> tuple[Fraction, Fraction]:
        return Fraction(self.part, self.parts), Fraction(self.part + 1, self.parts)


class Rule(Struct, frozen=True):
    """A stored tensor: its pieces joined along the output features, then padded, then transposed."""

    stored: str
    pieces: tuple[Piece, ...]
    groups: int | str = 1
    pad: int = 1
    transpose: bool = False
    optional: bool | str = False
    tied_to: str | None = None

    def gives(self, name: str) -> bool:
        return any(piece.name == name for piece in self.pieces)


class Setting(Struct, frozen=True, forbid_unknown_fields=True):
    """How a layout's config spells one of Hugging Face's keys."""

    key: str | None = None
    also: tuple[str, ...] = ()  # read but never written
    default: Any = UNSET  # with a key, what its absence from a config means; without, the layout's fixed value
    when_true: dict[str, Any] | None = None  # the key is a flag that stands for this value
    optional: bool = False  # written only when known


class Layout(Struct, frozen=True):
    name: str
    text: str
    table: dict[str, Any]  # the text, parsed
    description: str
    architecture: Architecture | None
    rules: tuple[Rule, ...]
    config: dict[str, Setting]
    config_file: str
    format: str
    optional_prefix: str
    drop: tuple[str, ...]
    zeros: tuple[str, ...]
    unsupported: tuple[str, ...]

    @property
    def model(self) -> Architecture:
        assert self.architecture is not None
        return self.architecture

    @property
    def is_hf(self) -> bool:
        """Whether every rule maps a name to itself."""
        same = (rule == Rule(rule.stored, (Piece(rule.stored),), optional=rule.optional) for rule in self.rules)
        return self.architecture is not None and self.format == "safetensors" and all(same)

    def error(self, rule: Rule, cause: str, advice: str = "Mend the rule.") -> LayoutError:
        return LayoutError(self.name, f'the rule for "{rule.stored}" {cause}', advice)


def matching(name: str, patterns: tuple[str, ...]) -> str | None:
    return next((pattern for pattern in patterns if fnmatchcase(name, pattern.replace(LAYER, "[0-9]*"))), None)


class Link(NamedTuple):
    name: str  # of the Hugging Face tensor
    pair: Pair  # from the stored tensor, as source, to that one


class Placement(NamedTuple):
    """A rule at one layer of one model."""

    layout: Layout
    rule: Rule
    layer: int | None

    def named(self, pattern: str) -> str:
        return pattern.replace(LAYER, str(self.layer))

    @property
    def stored(self) -> str:
        return self.named(self.rule.stored)

    @property
    def axis(self) -> int:
        return self.layout.model.slots[self.rule.pieces[0].name].output_axis

    def shape(self, config: Config, *, padded: bool) -> Shape:
        slots = self.layout.model.slots
        shape = list(slots[self.rule.pieces[0].name].shape(config))
        total = sum(self._length(piece, config) for piece in self.rule.pieces)
        shape[self.axis] = total + (-total % self.rule.pad if padded else 0)
        return tuple(reversed(shape) if self.rule.transpose else shape)

    def padding(self, config: Config, stored: Shape) -> int | None:
        """How many elements of a stored tensor are padding; None if its shape is wrong."""
        exact = self.shape(config, padded=False)
        axis = len(exact) - 1 - self.axis if self.rule.transpose else self.axis
        if self.rule.pad > 1 and len(stored) == len(exact) and stored[axis] > exact[axis]:
            return prod(stored) - prod(exact) if stored == (*exact[:axis], stored[axis], *exact[axis + 1 :]) else None
        return 0 if stored == exact else None

    def links(self, config: Config) -> Iterator[Link]:
        rule, axis = self.rule, self.axis
        stored = whole(self.shape(config, padded=False))
        if rule.transpose:
            stored = stored.permute(1, 0)
        groups = config[rule.groups] if isinstance(rule.groups, str) else rule.groups
        lengths = [self._length(piece, config) for piece in rule.pieces]
        if any(length % groups for length in lengths):
            raise self.layout.error(rule, f"cannot cut lengths of {lengths} into {groups} groups")
        stored, start = stored.unflatten(axis, groups, sum(lengths) // groups), 0
        for piece, length in zip(rule.pieces, lengths, strict=True):
            share = length // groups
            hub = whole(self.layout.model.slots[piece.name].shape(config))
            hub = hub.slice(axis, piece.part * length, (piece.part + 1) * length).unflatten(axis, groups, share)
            pair = Pair(hub, stored.slice(axis + 1, start, start + share))
            yield Link(self.named(piece.name), self._interleaved(pair, config) if piece.interleave else pair)
            start += share

    def _length(self, piece: Piece, config: Config) -> int:
        length = self.layout.model.slots[piece.name].shape(config)[self.axis]
        if length % piece.parts:
            raise self.layout.error(self.rule, f"cannot cut the {length} features of {piece.name} into {piece.parts}")
        return length // piece.parts

    def _interleaved(self, pair: Pair, config: Config) -> Pair:
        """Hugging Face rotates features j and j + size/2 of a head together; the stored tensor, 2j and 2j + 1."""
        config.require(self.layout.model.head_count)
        axis, size = self.axis + 1, config["head_dim"]
        heads, rest = divmod(pair.target.shape[axis], size)
        if rest:
            raise self.layout.error(self.rule, f"interleaves features that are not whole heads of size {size}")
        stored = pair.source.unflatten(axis, heads, size // 2, 2)
        order = list(range(len(stored.axes)))
        order[axis + 1], order[axis + 2] = axis + 2, axis + 1
        return Pair(pair.target.unflatten(axis, heads, 2, size // 2), stored.permute(*order))


def placements(layout: Layout, rule: Rule, layers: int) -> list[Placement]:
    return [Placement(layout, rule, layer) for layer in (range(layers) if LAYER in rule.stored else [None])]


class Claims:
    """Which shares of which Hugging Face tensors are spoken for. Rules that claim the same share are alternatives."""

    def __init__(self) -> None:
        self.spans: dict[str, list[tuple[Fraction, Fraction]]] = {}

    def take(self, placement: Placement) -> bool:
        wanted = [(placement.named(piece.name), piece) for piece in placement.rule.pieces]
        for name, piece in wanted:
            if any(piece.span[0] < stop and start < piece.span[1] for start, stop in self.spans.get(name, ())):
                return False
        for name, piece in wanted:
            self.spans.setdefault(name, []).append(piece.span if piece.parts > 1 else _WHOLE)
        return True

    def cover(self, name: str) -> bool:
        spans = self.spans.get(name, [])
        return spans == [_WHOLE] or sum(stop - start for start, stop in spans) == 1


_WHOLE = (Fraction(0), Fraction(1))

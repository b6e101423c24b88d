"""A layout and its rules."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from msgspec import UNSET, Struct

from streamconv.architectures.base import Architecture
from streamconv.errors import LayoutError

LAYER = "{i}"


class Piece(Struct, frozen=True):
    """A Hugging Face tensor, or the `part`-th of its `parts` equal shares of output features."""

    name: str
    part: int = 0
    parts: int = 1
    interleave: bool = False

    def overlaps(self, other: Piece) -> bool:
        starts_before_its_end = self.part * other.parts < (other.part + 1) * self.parts
        return (
            self.name == other.name
            and starts_before_its_end
            and other.part * self.parts < (self.part + 1) * other.parts
        )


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


class Placement(NamedTuple):
    """A rule at one layer."""

    rule: Rule
    layer: int | None
    stored: str

    def named(self, pattern: str) -> str:
        return pattern.replace(LAYER, str(self.layer))


def placements(rule: Rule, layers: int) -> list[Placement]:
    numbers = range(layers) if LAYER in rule.stored else [None]
    return [Placement(rule, layer, rule.stored.replace(LAYER, str(layer))) for layer in numbers]


class Claims:
    """Which shares of which Hugging Face tensors are spoken for. Rules that claim the same share are alternatives."""

    def __init__(self) -> None:
        self.pieces: dict[str, list[Piece]] = {}

    def take(self, placement: Placement) -> bool:
        wanted = [(placement.named(piece.name), piece) for piece in placement.rule.pieces]
        for name, piece in wanted:
            if name in self.pieces and any(map(piece.overlaps, self.pieces[name])):
                return False
        for name, piece in wanted:
            self.pieces.setdefault(name, []).append(piece)
        return True

    def cover(self, name: str) -> bool:
        return abs(sum([1 / piece.parts for piece in self.pieces.get(name, ())]) - 1) < 1e-9

"""A layout and its rules."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import UNSET, Struct
from msgspec.structs import replace

from streamconv.architectures import members
from streamconv.architectures.tables import Architecture, Weight
from streamconv.core.file_names import CONFIG
from streamconv.core.names import Template
from streamconv.errors import LayoutError

FOLDER = "safetensors"  # the `format` of a layout that is written as a folder


class Piece(Struct, frozen=True):
    """A Hugging Face tensor, or the `part`-th of its `parts` equal shares of output features."""

    name: Template
    part: int = 0
    parts: int = 1
    interleave: bool = False

    def overlaps(self, other: Piece) -> bool:
        starts_before_its_end = self.part * other.parts < (other.part + 1) * self.parts
        ends_after_its_start = other.part * self.parts < (self.part + 1) * other.parts
        return self.name == other.name and starts_before_its_end and ends_after_its_start


class Rule(Struct, frozen=True):
    """A stored tensor: its pieces joined along the output features, then padded, then transposed."""

    stored: Template
    pieces: tuple[Piece, ...]
    groups: int | str = 1
    pad: int = 1
    transpose: bool = False
    optional: bool | str = False
    tied_to: Template | None = None

    def gives(self, name: str) -> bool:
        return any(piece.name.text == name for piece in self.pieces)


class KeyRule(Struct, frozen=True, forbid_unknown_fields=True):
    """How a layout's config spells one of Hugging Face's keys."""

    key: str | None = None
    also: tuple[str, ...] = ()  # read but never written
    default: Any = UNSET  # with a key, what its absence from a config means; without, the layout's fixed value
    when_true: dict[str, Any] | None = None  # the key is a flag that stands for this table
    entries: dict[str, tuple[str, ...]] = {}  # for entries of that table, the keys that give them another value
    optional: bool = False  # written only when known


class Dialect(Struct, frozen=True, forbid_unknown_fields=True):
    """One of the code bases that share a layout's names and disagree on a default, known by its config's keys."""

    name: str
    has: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()
    saved: bool = False  # it has those keys in the checkpoint itself
    defaults: dict[str, Any] = {}
    ask: tuple[str, ...] = ()  # the keys that get no default


class RuleFile(Struct, frozen=True, kw_only=True, eq=False, dict=True):
    """What every layout file has, whether or not it names an architecture."""

    name: str
    text: str
    table: dict[str, Any]  # the text, parsed
    description: str
    all_rules: tuple[Rule, ...]
    drop: tuple[Template, ...]

    def error(self, rule: Rule, cause: str, advice: str = "Mend the rule.") -> LayoutError:
        return LayoutError(self.name, f'the rule for "{rule.stored}" {cause}', advice)


class Renaming(RuleFile, frozen=True, kw_only=True):
    """A layout file that names no architecture. It renames, transposes and drops."""


class Layout(RuleFile, frozen=True, kw_only=True):
    """How one code base names and arranges an architecture."""

    architecture: Architecture
    keys: dict[str, KeyRule]
    dialects: tuple[Dialect, ...]
    config_file: str
    format: str
    optional_prefix: str
    zeros: tuple[Template, ...]
    unsupported: tuple[str, ...]
    ignore: tuple[str, ...]

    @cached_property
    def rules(self) -> list[Rule]:
        """Those for this member of the family."""
        weights = self.architecture.weights
        return [rule for rule in self.all_rules if all(piece.name.text in weights for piece in rule.pieces)]

    @cached_property
    def is_hf(self) -> bool:
        """Whether it is Hugging Face's own: every rule maps a name to itself, and it has no config of its own."""
        same = (rule == Rule(rule.stored, (Piece(rule.stored),), optional=rule.optional) for rule in self.rules)
        implied = self.architecture.bare_values
        plain = (
            rule.key in (None, key) and rule.default in (UNSET, implied.get(key, UNSET))
            for key, rule in self.keys.items()
        )
        return self.format == FOLDER and self.config_file == CONFIG and all(same) and all(plain)

    def weight(self, piece: Piece) -> Weight:
        return self.architecture.weights[piece.name.text]

    def for_member(self, member: Architecture) -> Layout | None:
        """The same rules for a member of its family. None for another, or one that lacks a value which they fix."""
        fixed = {key for key, rule in self.keys.items() if rule.default not in (UNSET, None)}
        if member not in members(self.architecture) or not fixed <= {*member.fields, *member.derived}:
            return None
        return self if member is self.architecture else replace(self, architecture=member)


class Placement(NamedTuple):
    """A rule at one layer, or at one value of each of its indices."""

    rule: Rule
    indices: Mapping[str, int]

    @property
    def stored(self) -> str:
        return self.rule.stored.format(self.indices)

    def named(self, template: Template) -> str:
        return template.format(self.indices)


def placements(rule: Rule, counts: Mapping[str, int]) -> list[Placement]:
    return [Placement(rule, indices) for indices in rule.stored.each(counts)]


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

"""The types that a layout file is parsed into, and the bookkeeping of which rule supplies which weight."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple

from msgspec import UNSET, Struct
from msgspec.structs import replace

from streamconv.architectures import members, relatives_fields
from streamconv.architectures.base import Architecture, FusedTensor, WeightSpec
from streamconv.core.file_names import CONFIG
from streamconv.core.names import LAYER, MTP, Template, every_index
from streamconv.errors import LayoutError

FOLDER = "safetensors"  # the `format` of a layout that is written as a folder
GUESS = "GUESS:"  # begins a comment on something that a drafted layout assumes
PIECE = "piece"  # in a rule's `stack`: an axis with one of its pieces at each index


class RulePiece(Struct, frozen=True):
    """A Hugging Face tensor, or the `part`-th of its `parts` equal shares of output features."""

    name: Template
    part: int = 0
    parts: int = 1
    interleave: bool | str = False  # or the config flag that decides
    fusion: str | None = None  # the fused tensor that the layout file names, of which this is one weight

    def overlaps(self, other: RulePiece) -> bool:
        starts_before_its_end = self.part * other.parts < (other.part + 1) * self.parts
        ends_after_its_start = other.part * self.parts < (self.part + 1) * other.parts
        return self.name == other.name and starts_before_its_end and ends_after_its_start


class TensorRule(Struct, frozen=True):
    """How one stored tensor is made: its pieces joined along the output features, padded, transposed and stacked."""

    stored: Template
    pieces: tuple[RulePiece, ...]
    groups: int | str = 1
    pad: int = 1
    transpose: bool = False
    optional: bool | str = False
    tied_to: Template | None = None
    stack: tuple[str, ...] = ()  # the index that each of its leading axes stands for
    # Whether it holds a norm's weight minus one, or the config flag that decides. None if it is as Hugging Face has it.
    minus_one: bool | str | None = None
    # Without an architecture, nothing else says along which axis pieces are joined, or in what ratio. () means equally.
    axis: int = 0
    sizes: tuple[int, ...] = ()

    @property
    def stacked_indices(self) -> list[str]:
        return [index for index in self.stack if index != PIECE]

    @property
    def is_repeated(self) -> bool:
        """Whether it applies to every layer, by an index in its name or by a stack."""
        return bool(self.stored.indices or self.stacked_indices)

    @property
    def joined_pieces(self) -> tuple[RulePiece, ...]:
        """The pieces that are concatenated in one slice of the stored tensor."""
        return self.pieces[:1] if PIECE in self.stack else self.pieces

    def gives(self, name: str) -> bool:
        return any(piece.name.text == name for piece in self.pieces)

    def in_terms_of(self, architecture: Architecture) -> TensorRule:
        """Return the rule with the architecture's own names, and with each fused tensor's weights in its place."""
        pieces, stack, transpose = [], self.stack, self.transpose
        for piece in self.pieces:
            name = architecture.own_name(piece.name.text)
            fusion = architecture.fused.get(name)
            if fusion is None:
                pieces.append(replace(piece, name=Template(name)))
                continue
            for weight in fusion.weights:
                is_rotated = architecture.weights[weight].role == "query"
                pieces.append(
                    replace(piece, name=Template(weight), interleave=is_rotated and piece.interleave, fusion=name)
                )
            stack, transpose = self.stack + stacked_in(name, fusion), self.transpose != fusion.transpose
        return replace(self, pieces=tuple(pieces), stack=stack, transpose=transpose)


class TableForm(Struct, frozen=True, forbid_unknown_fields=True):
    """One kind of table that a layout's key may hold."""

    entries: dict[str, str]  # Hugging Face's name for each, and the layout's
    implies: dict[str, Any] = {}  # Hugging Face's other entries


class Preset(Struct, frozen=True, forbid_unknown_fields=True):
    """A key that names one of the trainer's own sizes of model, and what each of them has."""

    key: str
    values: dict[str, Any]  # by patterns of those names


class KeyRule(Struct, frozen=True, forbid_unknown_fields=True):
    """How a layout's config spells one of Hugging Face's keys."""

    key: str | None = None
    also: tuple[str, ...] = ()  # read but never written
    default: Any = UNSET  # with a key, what its absence from a config means; without, the layout's fixed value
    when_true: dict[str, Any] | None = None  # the key is a flag that stands for this table
    entries: dict[str, tuple[str, ...]] = {}  # for entries of that table, the keys that give them another value
    optional: bool = False  # written only when known
    within: str | None = None  # the table that holds `key`
    ask: str | None = None  # the value has no default, and this is what the user is told of it
    start: dict[str, Any] | None = None  # the table that --set KEY.ENTRY changes, where no config gives one
    kinds: tuple[str, ...] = ()  # the types of RoPE scaling that its code has, if those are not just that of `start`
    from_tokenizer: bool = False  # where no config gives the vocabulary's size, a given tokenizer does
    written: tuple[str, ...] = ()  # written too but never read, even if one has Hugging Face's name
    none: Any = UNSET  # a value other than null that means no value
    forms: tuple[TableForm, ...] = ()  # the tables that the key may hold
    leading: bool = False  # the key counts the first layers, where Hugging Face's lists them
    preset: Preset | None = None  # it takes precedence over the key


class Requirement(Struct, frozen=True, forbid_unknown_fields=True):
    """What one of a layout's own keys must be, for its code to compute the architecture."""

    value: Any = UNSET
    default: Any = UNSET  # what its code assumes, where that is another value
    if_has: tuple[str, ...] = ()  # Hugging Face's weights, with which it must be `then` instead
    then: Any = UNSET
    also: tuple[Any, ...] = ()  # other values that will do
    never: tuple[str, ...] = ()  # patterns of values that will not

    def present_in(self, architecture: Architecture, weights: Collection[str]) -> list[str]:
        """Return those of `if_has` that are among these weights of the architecture."""
        return [name for name in self.if_has if architecture.own_name(name) in weights]


class Mask(Struct, frozen=True, forbid_unknown_fields=True):
    """A causal mask that a trainer keeps among its weights, and that a strict load therefore wants."""

    ones: Literal["seen", "hidden"]
    axes: Literal[2, 3, 4] = 2  # all but the last two have a length of one
    optional: bool = False  # only some versions of the code keep it, so it is not written


class Marks(Struct, frozen=True, forbid_unknown_fields=True):
    """The config keys and files that tell this layout from another one with the same tensor names."""

    has: tuple[str, ...] = ()  # keys of its config
    lacks: tuple[str, ...] = ()
    saved: bool = False  # it has those keys in the checkpoint itself
    file: str | None = None  # in its folder
    no_file: str | None = None
    doubt: str = "it is not saved as that code base saves"  # the message for a source that lacks these marks


class SaveFormat(Struct, frozen=True, forbid_unknown_fields=True):
    """How a layout's trainer saves a model, and so what a file must contain for that trainer to load it."""

    file: str | None = None  # the weights' usual name
    weights: str | None = None  # the key that holds them in a PyTorch file; with none, they are all of it
    config: str | None = None  # the key that holds the config there
    dataset: str | None = None  # the key of the table whose `dataset` leads to a meta.pkl, as in nanoGPT
    extras: dict[str, Any] = {}  # further entries that its loader asks for
    adamw: dict[str, Any] | None = None  # the settings of an optimizer that it cannot resume without
    beside: bool = False  # the config file and the tokenizer are in the same folder as the weights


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
    all_rules: tuple[TensorRule, ...]
    drop: tuple[Template, ...]

    def has_rule(self, stored: str) -> bool:
        """A trainer is known by a name of its own, and not by its layout's, so that a user's copy counts too."""
        return any(rule.stored.text == stored for rule in self.all_rules)

    def error(self, rule: TensorRule, cause: str, advice: str = "Fix the rule.") -> LayoutError:
        return LayoutError(self.name, f'the rule for "{rule.stored}" {cause}', advice)


class Renaming(RuleFile, frozen=True, kw_only=True):
    """A layout file that names no architecture. It renames, transposes, splits, joins and drops."""

    @cached_property
    def rules_by_tensor(self) -> list[list[TensorRule]]:
        """Each rule alone, except that the rules for the parts of one tensor are together, in order of their parts."""
        groups: dict[object, list[TensorRule]] = {}
        for rule in self.all_rules:
            groups.setdefault(rule.pieces[0].name if rule.pieces[0].parts > 1 else rule, []).append(rule)
        return [sorted(rules, key=lambda rule: rule.pieces[0].part) for rules in groups.values()]


class Layout(RuleFile, frozen=True, kw_only=True):
    """How one code base names and arranges an architecture."""

    architecture: Architecture
    keys: dict[str, KeyRule]
    requires: dict[str, Requirement]
    dialects: tuple[Dialect, ...]
    config_file: str
    ignores_config_json: bool  # a config.json in the same folder as `config_file` is another model's
    format: str
    optional_prefix: str
    zeros: tuple[Template, ...]
    masks: dict[str, Mask]  # these names are in `drop` too
    unsupported: tuple[str, ...]
    ignore: tuple[str, ...]
    known_by: Marks | None
    saved: SaveFormat
    flipped: frozenset[str] = frozenset()  # those of its `flags` that do not have their usual value in this source

    @cached_property
    def flags(self) -> set[str]:
        """The config keys on which its rules depend."""
        pieces = (piece for rule in self.all_rules for piece in rule.pieces)
        switches = [*(piece.interleave for piece in pieces), *(rule.minus_one for rule in self.all_rules)]
        return {switch for switch in switches if isinstance(switch, str)}

    def is_usually_on(self, flag: str) -> bool:
        """Return a flag's value where no config gives it. It is true for norms that Hugging Face stores minus one."""
        rules = (rule.in_terms_of(self.architecture) for rule in self.all_rules if rule.minus_one == flag)
        weights = (self.architecture.weights.get(piece.name.text) for rule in rules for piece in rule.pieces)
        return any(weight and weight.minus_one for weight in weights)

    @cached_property
    def raised(self) -> set[str]:
        """Those of its `flags` that are true."""
        return {flag for flag in self.flags if self.is_usually_on(flag) != (flag in self.flipped)}

    def shift(self, rule: TensorRule) -> int:
        """Return what must be added to the rule's stored tensor to give Hugging Face's: 1, 0 or -1."""
        return 0 if rule.minus_one is None else int(rule.minus_one) - self.weight(rule.pieces[0]).minus_one

    @property
    def has_norms_minus_one(self) -> bool:
        return any(self.shift(rule) + self.weight(rule.pieces[0]).minus_one for rule in self.rules if rule.pieces)

    @cached_property
    def optional_groups(self) -> set[str]:
        """The config keys that say whether some of its tensors are there."""
        return {rule.optional for rule in self.rules if isinstance(rule.optional, str)}

    @property
    def switches(self) -> set[str]:
        """The layout's own config keys that have no counterpart in Hugging Face's config."""
        return {*self.flags, *self.requires, *self.optional_groups}

    @cached_property
    def own_keys(self) -> set[str]:
        """Every config key that it gives a meaning to. One in a table is there as `table.key`."""
        keys = set(self.switches)
        for rule in self.keys.values():
            keys.update(filter(None, (f"{rule.within}.{rule.key}" if rule.within else rule.key, *rule.also)))
            keys.update(rule.written)
        return keys

    @cached_property
    def rules(self) -> list[TensorRule]:
        """The rules that apply to this member of the family, in its unfused weights, and with their flags decided.

        Those for multi-token prediction layers come first, so that they are the ones that such a layer is written by.
        """
        rules = sorted(map(self._settled, self.all_rules), key=lambda rule: MTP not in rule.stored.indices)
        return list(filter(self._applies, rules))

    def _applies(self, rule: TensorRule) -> bool:
        return all(piece.name.text in self.architecture.weights for piece in rule.pieces)

    def _settled(self, rule: TensorRule) -> TensorRule:
        rule = rule.in_terms_of(self.architecture)
        pieces = tuple(replace(piece, interleave=self._is_on(piece.interleave)) for piece in rule.pieces)
        return replace(rule, pieces=pieces, minus_one=None if rule.minus_one is None else self._is_on(rule.minus_one))

    def _is_on(self, switch: bool | str) -> bool:
        return switch is True or switch in self.raised

    @cached_property
    def is_hf(self) -> bool:
        """Whether it is Hugging Face's own: it has only Hugging Face's rules, and no config of its own."""
        if self.format != FOLDER or self.config_file != CONFIG or self.flags or self.requires:
            return False
        saved = set(saved_rules(self.architecture))
        alternatives = in_memory_rules(self.architecture)  # which may only follow the others, so that none is written
        on_disk = [rule for n, rule in enumerate(self.all_rules) if n < len(saved) or rule not in alternatives]
        applying = (rule for rule in on_disk if self._applies(rule.in_terms_of(self.architecture)))
        same = (replace(rule, optional=False) in saved for rule in applying)
        implied = self.architecture.bare_values
        plain = (
            rule.key in (None, key) and rule.default in (UNSET, implied.get(key, UNSET))
            for key, rule in self.keys.items()
        )
        return all(same) and all(plain)

    def weight(self, piece: RulePiece) -> WeightSpec:
        return self.architecture.weights[piece.name.text]

    def for_member(self, member: Architecture) -> Layout | None:
        """Return this layout for another member of its family, or None if its code cannot build that architecture."""
        keys = {member.own_name(key): rule for key, rule in self.keys.items()}
        fixed = {key for key, rule in keys.items() if rule.default not in (UNSET, member.implied.get(key))}
        lacked = fixed - {*member.fields, *member.derived}
        # A default for the experts is nothing to a dense model.
        if member not in members(self.architecture) or lacked & relatives_fields(member).keys():
            return None
        # One key turns on all four biases of attention, so it cannot give the three that Qwen2 has.
        switched = (name for name, weight in self.architecture.weights.items() if weight.when in keys)
        if any(name in member.weights and member.weights[name].when is None for name in switched):
            return None
        return self if member is self.architecture else replace(self, architecture=member, keys=keys)


def stacked_in(name: str, fusion: FusedTensor) -> tuple[str, ...]:
    """Return the indices that the leading axes of the fused tensor with this name stand for."""
    return tuple(index for index in Template(fusion.weights[0]).indices if index not in Template(name).indices)


def saved_rules(architecture: Architecture) -> list[TensorRule]:
    """Return a rule for each tensor that Hugging Face saves."""
    rules = [TensorRule(name, (RulePiece(name),)) for name in map(Template, architecture.saved_names)]
    if architecture.mtp_prefix:
        rules += under_prefix(rules, architecture.mtp_prefix, "model.layers.{i}.")
    return rules


def in_memory_rules(architecture: Architecture) -> list[TensorRule]:
    """Return the rules for the tensors that transformers has in memory under other names than it saves."""
    rules = []
    for name, fusion in architecture.in_memory.items():
        pieces = tuple(RulePiece(Template(architecture.own_name(each))) for each in fusion.weights)
        rules.append(TensorRule(Template(name), pieces, stack=stacked_in(name, fusion)))
    if architecture.mtp_prefix:
        rules += under_prefix(rules, architecture.mtp_prefix, "model.layers.{i}.")
    return rules


def under_prefix(rules: Iterable[TensorRule], prefix: str, like: str) -> list[TensorRule]:
    """Return the rules whose stored names begin with `like`, with `prefix` in its place.

    If that drops the layer's index from the name, the layers are a stack.
    """
    is_a_stack = LAYER in Template(like).indices and not Template(prefix).indices

    def moved(name: Template) -> Template:
        return Template(prefix + name.text.removeprefix(like)) if name.text.startswith(like) else name

    return [
        replace(
            rule,
            stored=moved(rule.stored),
            tied_to=rule.tied_to and moved(rule.tied_to),
            stack=(LAYER, *rule.stack) if is_a_stack else rule.stack,
        )
        for rule in rules
        if rule.stored.text.startswith(like) and not (is_a_stack and rule.tied_to)
    ]


class Placement(NamedTuple):
    """A rule at one layer, or at one value of each index in its stored name."""

    rule: TensorRule
    indices: Mapping[str, int]

    @property
    def stored(self) -> str:
        return self.rule.stored.format(self.indices)

    def named(self, template: Template) -> str:
        return template.format(self.indices)

    def slots(self, counts: Mapping[str, int]) -> list[Mapping[str, int]]:
        """Return the indices of each layer or expert in the stored tensor, which are several if it is a stack."""
        return list(self.each_slot(counts))

    def each_slot(self, counts: Mapping[str, int]) -> Iterable[Mapping[str, int]]:
        """The same, one at a time, for a caller that may stop at the first."""
        indices = self.indices
        if MTP in indices:
            indices = {**indices, LAYER: counts[LAYER] + indices[MTP]}
        if not self.rule.stack:
            return [indices]
        return ({**indices, **stacked} for stacked in every_index(self.rule.stacked_indices, counts))


def placements(rule: TensorRule, counts: Mapping[str, int]) -> Iterator[Placement]:
    """Yield the rule once for each layer, or for each combination of the indices in its stored name."""
    every_layer = {**counts, LAYER: counts[LAYER] + counts[MTP]}
    return (Placement(rule, indices) for indices in rule.stored.each(every_layer))


class Claims:
    """Tracks which parts of a model's weights a rule already supplies. Rules for the same part are alternatives."""

    def __init__(self, weights: Collection[str], counts: Mapping[str, int]) -> None:
        self.weights, self.counts = weights, counts
        self.pieces: dict[str, tuple[RulePiece, ...]] = {}
        self._alone: dict[int, tuple[RulePiece]] = {}  # by each piece's id: one tuple for all its layers and experts

    def take(self, placement: Placement) -> bool:
        """Claim the placement's pieces and return True, unless the model lacks one or another rule has claimed one."""
        wanted = []
        for indices in placement.each_slot(self.counts):
            for piece in placement.rule.pieces:
                name = piece.name.format(indices)
                if name not in self.weights or any(map(piece.overlaps, self.pieces.get(name, ()))):
                    return False
                wanted.append((name, piece))
        for name, piece in wanted:
            name = sys.intern(name)
            self.pieces[name] = self.pieces.get(name, ()) + self._alone.setdefault(id(piece), (piece,))
        return True

    def cover(self, name: str) -> bool:
        """Return whether all of this weight has been claimed."""
        return abs(sum([1 / piece.parts for piece in self.pieces.get(name, ())]) - 1) < 1e-9

"""The mistakes that pass every check of names and shapes, each as the change to a layout or a config that fixes it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from streamconv.architectures.base import Architecture, Role
from streamconv.core.config import Basis, Config
from streamconv.core.names import Template
from streamconv.layout.geometry import Geometry
from streamconv.layout.schema import Layout, RulePiece, TensorRule
from streamconv.support.text import as_typed

PAIRING = "RoPE's pairs"  # a topic
_HEAD_SIZES = (64, 128, 32, 96, 80, 256, 48, 16, 192, 160)  # the commonest first
_MOST_HEAD_COUNTS = 10
_SWAPS: dict[str, tuple[Role, Role]] = {
    "gate and up swapped": ("gate", "up"),
    "a layer's two norms swapped": ("attention_norm", "mlp_norm"),
}
_QKV: tuple[Role, ...] = ("query", "key", "value")
_UNDER_ROPE: tuple[Role, ...] = ("query", "key", "query_norm", "key_norm")
_NORMS: tuple[Role, ...] = ("attention_norm", "mlp_norm", "final_norm", "query_norm", "key_norm")


class CandidateFix(Struct, frozen=True, eq=False):
    """One change to try: an edit of the layout's rules, or values for --set. Fixes of one topic exclude each other."""

    topic: str
    description: str
    settings: dict[str, Any] = {}  # for --set
    edit: Callable[[TensorRule], TensorRule] | None = None  # which every rule goes through
    is_grave: bool = True  # the mistake can leave a model no better than an untrained one
    covers: frozenset[str] = frozenset()  # other topics, whose changes it includes

    def excludes(self, other: "CandidateFix") -> bool:
        return self.topic == other.topic or other.topic in self.covers or self.topic in other.covers


def edited(rule: TensorRule, changes: Iterable[CandidateFix]) -> TensorRule:
    """Return a rule after these fixes' edits."""
    for change in changes:
        if change.edit:
            rule = change.edit(rule)
    return rule


def settings_of(changes: Iterable[CandidateFix]) -> dict[str, Any]:
    """Return the values for --set that these fixes need."""
    return {key: value for change in changes for key, value in change.settings.items()}


def changes_for(layout: Layout, used: list[TensorRule], config: Config, *, with_fine: bool) -> list[CandidateFix]:
    """Return the fixes to try, in the order in which they apply, and within a topic the likeliest first.

    `used` are the layout's rules that the source has tensors for. `with_fine` adds the changes that only a float32
    reference can tell apart.
    """
    roles = _Roles(layout.architecture, used)
    edits = [
        *_swaps(roles),
        *_qkv_orders(roles),
        *_groupings(roles),
        *_pairing(roles),
        *_norms(roles),
        *_transposes(layout, used, config),
    ]
    changes = [change for change in edits if change.edit and any(change.edit(rule) != rule for rule in used)]
    for flag in sorted(layout.flags):
        changes.append(_setting(flag, flag not in layout.raised, is_grave=True))
    return [*changes, *_head_counts(layout, config), *_values(layout, config, with_fine=with_fine)]


def _setting(key: str, value: Any, *, is_grave: bool) -> CandidateFix:
    shown = f"{value['rope_type']} by {as_typed(value['factor'])}" if isinstance(value, dict) else as_typed(value)
    return CandidateFix(key, f"{key} = {shown}", {key: value}, is_grave=is_grave)


class _Roles(NamedTuple):
    """Finds the pieces of rules by the role that the architecture gives their weights."""

    architecture: Architecture
    used: list[TensorRule]

    def of(self, name: str) -> Role | None:
        weight = self.architecture.weights.get(self.architecture.own_name(name))
        return weight.role if weight else None

    def has(self, piece: RulePiece, *roles: Role) -> bool:
        return self.of(piece.name.text) in roles

    def is_whole_qkv(self, rule: TensorRule) -> bool:
        return len(rule.pieces) == 1 and self.has(rule.pieces[0], "qkv") and rule.pieces[0].parts == 1

    def in_thirds(self, rule: TensorRule) -> tuple[RulePiece, ...]:
        """Return the rule's pieces, with a whole fused qkv spelled as its three parts."""
        if self.is_whole_qkv(rule):
            return tuple(replace(rule.pieces[0], part=third, parts=3) for third in range(3))
        return rule.pieces

    def exchanged(self, new_roles: Mapping[Role, Role], rule: TensorRule) -> TensorRule:
        """Return the rule with these roles' pieces renamed. Whether a weight is interleaved goes with its name."""
        interleaved = {piece.name.text: piece.interleave for each in self.used for piece in each.pieces}
        pieces = []
        for piece in rule.pieces:
            role = self.of(piece.name.text)
            if role is not None and role in new_roles:
                name = self._sibling(piece.name.text, new_roles[role])
                piece = replace(piece, name=Template(name), interleave=interleaved.get(name, False))
            pieces.append(piece)
        return replace(rule, pieces=tuple(pieces))

    def _sibling(self, name: str, role: Role) -> str:
        """Return the weight with this role in the same parent module: mlp.up_proj.bias for mlp.gate_proj.bias."""
        place = name.rsplit(".", 2)[::2]
        names = (*self.architecture.weights, *self.architecture.synonyms)
        return next((other for other in names if other.rsplit(".", 2)[::2] == place and self.of(other) == role), name)


def _swaps(roles: _Roles) -> Iterator[CandidateFix]:
    for description, (one, other) in _SWAPS.items():
        yield CandidateFix(description, description, edit=partial(roles.exchanged, {one: other, other: one}))


def _qkv_orders(roles: _Roles) -> Iterator[CandidateFix]:
    def edit(order: tuple[int, ...], rule: TensorRule) -> TensorRule:
        pieces = roles.in_thirds(rule)
        if pieces and all(roles.has(piece, "qkv") and piece.parts == 3 for piece in pieces):
            return replace(rule, pieces=tuple(replace(piece, part=order[piece.part]) for piece in pieces))
        return roles.exchanged({_QKV[old]: _QKV[new] for old, new in enumerate(order)}, rule)

    for order in list(permutations(range(3)))[1:]:
        first, second, third = ("qkv"[role] for role in order)
        yield CandidateFix(
            "order", f"{first}, {second} and {third} where q, k and v were taken", edit=partial(edit, order)
        )


def _groupings(roles: _Roles) -> Iterator[CandidateFix]:
    architecture = roles.architecture

    def joins(rule: TensorRule, *wanted: Role) -> bool:
        return len(rule.pieces) > 1 and any(roles.has(piece, *wanted) for piece in rule.pieces)

    def qkv_in(groups: int | str, rule: TensorRule) -> TensorRule:
        if not roles.is_whole_qkv(rule) and not joins(rule, "value", "qkv"):
            return rule
        return replace(rule, pieces=rule.pieces if groups == 1 else roles.in_thirds(rule), groups=groups)

    def alternated(rule: TensorRule) -> TensorRule:
        if not joins(rule, "up"):
            return rule
        weight = architecture.weights[architecture.own_name(rule.pieces[0].name.text)]
        return replace(rule, groups=weight.terms[weight.output_axis][1] if rule.groups == 1 else 1)

    yield CandidateFix("qkv", "q, k and v one after another, and not grouped by head", edit=partial(qkv_in, 1))
    yield CandidateFix("qkv", "q, k and v grouped by head", edit=partial(qkv_in, architecture.kv_head_count))
    alternate = any(rule.groups != 1 for rule in roles.used if joins(rule, "up"))
    description = "gate and up one after the other" if alternate else "gate and up in alternate rows"
    yield CandidateFix("gate and up", description, edit=alternated)


def _pairing(roles: _Roles) -> Iterator[CandidateFix]:
    def edit(interleave: bool, rule: TensorRule) -> TensorRule:
        pieces = (
            replace(each, interleave=interleave) if roles.has(each, *_UNDER_ROPE) else each for each in rule.pieces
        )
        return replace(rule, pieces=tuple(pieces))

    if not any(isinstance(piece.interleave, str) for rule in roles.used for piece in rule.pieces):  # or a flag decides
        yield CandidateFix(PAIRING, "RoPE's pairs adjacent (interleaved)", edit=partial(edit, True))
        yield CandidateFix(PAIRING, "RoPE's pairs half a head apart (not interleaved)", edit=partial(edit, False))


def _norms(roles: _Roles) -> Iterator[CandidateFix]:
    def edit(minus_one: bool, rule: TensorRule) -> TensorRule:
        is_norm = any(roles.has(piece, *_NORMS) and piece.name.text.endswith(".weight") for piece in rule.pieces)
        return replace(rule, minus_one=minus_one) if is_norm else rule

    if not any(isinstance(rule.minus_one, str) for rule in roles.used):
        yield CandidateFix("norms", "norms stored minus one", edit=partial(edit, True))
        yield CandidateFix("norms", "norms stored as they are, and not minus one", edit=partial(edit, False))


def _transposes(layout: Layout, used: list[TensorRule], config: Config) -> Iterator[CandidateFix]:
    def edit(names: set[Template], rule: TensorRule) -> TensorRule:
        return replace(rule, transpose=not rule.transpose) if rule.stored in names else rule

    in_use, square = {rule.stored for rule in used}, []
    for rule in layout.rules:
        if rule.pieces and rule.stored in in_use:
            shape = Geometry(layout, rule, config).padded_shape[len(rule.stack) :]
            if len(shape) == 2 and shape[0] == shape[1]:
                square.append(rule.stored)
    for stored in square:
        yield CandidateFix(stored.text, f"{stored} transposed", edit=partial(edit, {stored}))
    if len(square) > 1:
        topics = frozenset(stored.text for stored in square)
        yield CandidateFix("matrices", "every square matrix transposed", edit=partial(edit, set(square)), covers=topics)


def _head_counts(layout: Layout, config: Config) -> Iterator[CandidateFix]:
    architecture = layout.architecture
    key, queries, keys = architecture.head_count, config[architecture.query_width], config[architecture.kv_width]
    sizes = [size for size in range(4, min(keys, 512) + 1) if queries % size == 0 and keys % size == 0]
    sizes.sort(key=lambda size: _HEAD_SIZES.index(size) - len(_HEAD_SIZES) if size in _HEAD_SIZES else abs(size - 64))
    for size in sizes[:_MOST_HEAD_COUNTS]:
        if queries // size == config[key]:
            continue
        dependent = {architecture.kv_head_count: keys // size, "head_dim": size}
        stated = {name: value for name, value in dependent.items() if config.basis(name) not in (None, Basis.DERIVED)}
        yield CandidateFix(key, f"{key} = {queries // size}", {key: queries // size} | stated)


def _values(layout: Layout, config: Config, *, with_fine: bool) -> Iterator[CandidateFix]:
    fields = layout.architecture.fields
    for key in sorted(fields, key=lambda key: not fields[key].alternatives):  # the keys with only fine ones come last
        values = fields[key].alternatives + (fields[key].fine_alternatives if with_fine else ())
        yield from (_setting(key, value, is_grave=False) for value in values if value != config[key])

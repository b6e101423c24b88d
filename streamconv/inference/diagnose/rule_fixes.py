"""The likely mistakes in a layout's rules, which are found by the roles of their weights."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import permutations
from typing import NamedTuple, get_args

from msgspec.structs import replace

from streamconv.architectures import delta_net
from streamconv.architectures.base import Architecture, Role, WeightSpec
from streamconv.core.config import Config
from streamconv.core.names import Template
from streamconv.inference.diagnose.candidates import CandidateFix, Edit, edited
from streamconv.layout.geometry import Geometry
from streamconv.layout.schema import Layout, RulePiece, TensorRule

PAIRING = "RoPE interleaving"  # a topic
_SWAPS: dict[str, tuple[Role, Role]] = {
    "a layer's two norms swapped": ("attention_norm", "mlp_norm"),
    "the norms after attention and before the MLP swapped": ("attention_output_norm", "mlp_norm"),
    "the norms before and after attention swapped": ("attention_norm", "attention_output_norm"),
    "the norms before and after the MLP swapped": ("mlp_norm", "mlp_output_norm"),
    "the norms after attention and after the MLP swapped": ("attention_output_norm", "mlp_output_norm"),
    "the query and its gate swapped": ("query", "output_gate"),
    "beta and alpha swapped": ("beta", "alpha"),
    "the delta net's q and k swapped": ("delta_query", "delta_key"),
    "the delta net's v and z swapped": ("delta_value", "delta_gate"),
    "the convolutions of q and k swapped": ("query_kernel", "key_kernel"),
}
# Weights that a fused tensor may hold whole or by head: the role of one of them, and the key that counts the heads.
_GROUPINGS: dict[str, tuple[Role, str]] = {
    "the query and its gate": ("output_gate", "num_attention_heads"),
    "the delta net's projections": ("delta_value", delta_net.KEY_HEADS),
    "beta and alpha": ("alpha", delta_net.KEY_HEADS),
    "the convolutions": ("key_kernel", delta_net.KEY_HEADS),
}
_QKV: tuple[Role, ...] = ("query", "key", "value")
_UNDER_ROPE: tuple[Role, ...] = ("query", "key", "query_norm", "key_norm")
# Trainers differ on a delta net's norm even where they agree on the others.
_NORMS: dict[str, tuple[Role, ...]] = {
    "norms": tuple(role for role in get_args(Role) if role.endswith("_norm") and role != "delta_norm"),
    "the delta net's norms": ("delta_norm",),
}


def rule_fixes(layout: Layout, used: list[TensorRule], config: Config) -> list[CandidateFix]:
    """Return the edits to try, in the order in which they apply, and within a topic the likeliest first.

    `used` are the layout's rules that the source has tensors for. Each edit changes those in a way of its own.
    """
    roles = _Roles(layout.architecture, [_spelled_out(layout.architecture, rule) for rule in used])
    edits = [
        *_gates_and_ups(roles, config),
        *_swaps(roles),
        *_qkv_orders(roles),
        *_groupings(roles),
        *_query_gates(roles),
        *_pairing(roles),
        *_norms(roles, layout),
        *_transposes(layout, used, config),
    ]
    changes, outcomes = [], {tuple(used)}
    for change in edits:
        change = replace(change, edit=partial(_edited_weights, layout.architecture, change))
        if (outcome := tuple(edited(rule, [change]) for rule in used)) not in outcomes:
            outcomes.add(outcome)
            changes.append(change)
    return changes


def _spelled_out(architecture: Architecture, rule: TensorRule) -> TensorRule:
    """Return a rule for one of Hugging Face's fused tensors as the concatenation of its weights, which have roles."""
    fusion = architecture.fused.get(rule.pieces[0].name.text) if len(rule.pieces) == 1 else None
    return replace(_with_weights(architecture, rule), groups=fusion.groups) if fusion else rule


def _with_weights(architecture: Architecture, rule: TensorRule) -> TensorRule:
    """Return the rule with each fused tensor's weights in its place, and without that tensor's own groups."""
    rule = rule.in_terms_of(architecture)
    return replace(rule, pieces=tuple(replace(piece, fusion=None) for piece in rule.pieces))


def _edited_weights(architecture: Architecture, change: CandidateFix, rule: TensorRule) -> TensorRule:
    """Edit the rule in terms of its weights. One that the edit leaves alone keeps its spelling."""
    spelled = _spelled_out(architecture, rule)
    return rule if (result := edited(spelled, [change])) == spelled else result


class _Roles(NamedTuple):
    """Finds the pieces of rules by the role that the architecture gives their weights."""

    architecture: Architecture
    used: list[TensorRule]

    def weight(self, name: str) -> WeightSpec | None:
        """Return the weight with this name, or the first in the fused tensor with this name."""
        fusion = self.architecture.fused.get(name)
        return self.architecture.weights.get(fusion.weights[0] if fusion else self.architecture.own_name(name))

    def of(self, name: str) -> Role | None:
        weight = self.weight(name)
        return weight.role if weight else None

    def has(self, piece: RulePiece, *roles: Role) -> bool:
        return self.of(piece.name.text) in roles

    def joins(self, rule: TensorRule, *roles: Role) -> bool:
        """Return whether the rule concatenates a weight of one of these roles with another."""
        return len(rule.joined_pieces) > 1 and any(self.has(piece, *roles) for piece in rule.pieces)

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
            if role and role in new_roles and (name := self._sibling(piece.name.text, new_roles[role])):
                piece = replace(piece, name=Template(name), interleave=interleaved.get(name, False))
            pieces.append(piece)
        return replace(rule, pieces=tuple(pieces))

    def _sibling(self, name: str, role: Role) -> str | None:
        """Return the weight with this role in the same parent module: mlp.up_proj.bias for mlp.gate_proj.bias."""
        place = name.rsplit(".", 2)[::2]
        names = (*self.architecture.weights, *self.architecture.synonyms)
        return next((other for other in names if other.rsplit(".", 2)[::2] == place and self.of(other) == role), None)


def _gates_and_ups(roles: _Roles, config: Config) -> Iterator[CandidateFix]:
    """For all MLPs, and for each kind alone: a trainer has other code for its experts than for its dense layers."""

    def modules_of(rule: TensorRule) -> list[str]:
        return [piece.name.text.rsplit(".", 2)[0] for piece in rule.pieces if roles.has(piece, "gate", "up")]

    def alternating(alternates: bool, rule: TensorRule) -> TensorRule:
        if not roles.joins(rule, "up") or (weight := roles.weight(rule.pieces[0].name.text)) is None:
            return rule
        width = weight.terms[weight.output_axis][1]
        rows = width if width in roles.architecture.fields else config[width]
        return replace(rule, groups=rows if alternates else 1)

    def only_in(module: str, edit: Edit, rule: TensorRule) -> TensorRule:
        return edit(rule) if module in modules_of(rule) else rule

    modules = dict.fromkeys(module for rule in roles.used for module in modules_of(rule))
    for topic, description, edit in (
        ("the order of gate and up", "gate and up swapped", partial(roles.exchanged, {"gate": "up", "up": "gate"})),
        ("the rows of gate and up", "gate and up in alternate rows", partial(alternating, True)),
        ("the rows of gate and up", "gate and up one after the other", partial(alternating, False)),
    ):
        yield CandidateFix(topic, description, edit=edit, covers=frozenset(f"{topic} in {each}" for each in modules))
        for module in modules:
            yield CandidateFix(
                f"{topic} in {module}", f"{description} in {module}", edit=partial(only_in, module, edit)
            )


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
            "the order of q, k and v",
            f"{first}, {second} and {third} in place of q, k and v",
            edit=partial(edit, order),
        )


def _groupings(roles: _Roles) -> Iterator[CandidateFix]:
    def qkv_in(groups: int | str, rule: TensorRule) -> TensorRule:
        if not roles.is_whole_qkv(rule) and not roles.joins(rule, "value", "qkv"):
            return rule
        return replace(rule, pieces=rule.pieces if groups == 1 else roles.in_thirds(rule), groups=groups)

    def others_in(role: Role, groups: int | str, rule: TensorRule) -> TensorRule:
        return replace(rule, groups=groups) if roles.joins(rule, role) and not roles.joins(rule, "value") else rule

    edits = [("q, k and v", qkv_in, roles.architecture.kv_head_count)]
    edits += [(weights, partial(others_in, role), heads) for weights, (role, heads) in _GROUPINGS.items()]
    for weights, edit, heads in edits:
        topic = f"the grouping of {weights}"
        yield CandidateFix(topic, f"{weights} one after another, and not grouped by head", edit=partial(edit, 1))
        yield CandidateFix(topic, f"{weights} grouped by head", edit=partial(edit, heads))


def _query_gates(roles: _Roles) -> Iterator[CandidateFix]:
    """In a qkv, the queries' gates may follow them, as Megatron has it, or alternate with them, as in q_proj."""
    architecture, topic = roles.architecture, "the gates in qkv"
    fused_names = {fusion.weights: name for name, fusion in architecture.fused.items()}

    def apart(rule: TensorRule) -> TensorRule:
        is_fused = any(piece.name.text in architecture.fused and roles.has(piece, "query") for piece in rule.pieces)
        return _with_weights(architecture, rule) if is_fused else rule

    def together(rule: TensorRule) -> TensorRule:
        name = fused_names.get(tuple(piece.name.text for piece in rule.pieces[:2]))
        if name is None or not roles.joins(rule, "value"):
            return rule
        return replace(rule, pieces=(replace(rule.pieces[0], name=Template(name)), *rule.pieces[2:]))

    yield CandidateFix(topic, "all of a group's queries before their gates", edit=apart)
    yield CandidateFix(topic, "each head's query next to its gate", edit=together)


def _pairing(roles: _Roles) -> Iterator[CandidateFix]:
    def edit(interleave: bool, rule: TensorRule) -> TensorRule:
        pieces = (
            replace(each, interleave=interleave) if roles.has(each, *_UNDER_ROPE) else each for each in rule.pieces
        )
        return replace(rule, pieces=tuple(pieces))

    if not any(isinstance(piece.interleave, str) for rule in roles.used for piece in rule.pieces):  # or a flag decides
        yield CandidateFix(PAIRING, "interleaved RoPE (adjacent features paired)", edit=partial(edit, True))
        yield CandidateFix(PAIRING, "RoPE not interleaved (as in rotate_half)", edit=partial(edit, False))


def _norms(roles: _Roles, layout: Layout) -> Iterator[CandidateFix]:
    def norm_of(kinds: tuple[Role, ...], rule: TensorRule) -> WeightSpec | None:
        names = (piece.name.text for piece in rule.pieces if roles.has(piece, *kinds))
        return next((roles.weight(name) for name in names if name.endswith(".weight")), None)

    def edit(kinds: tuple[Role, ...], minus_one: bool, rule: TensorRule) -> TensorRule:
        if (norm := norm_of(kinds, rule)) is None:
            return rule
        stated = rule.minus_one in layout.raised if isinstance(rule.minus_one, str) else rule.minus_one
        return (
            rule if minus_one == (norm.minus_one if stated is None else stated) else replace(rule, minus_one=minus_one)
        )

    flagged = [rule for rule in roles.used if isinstance(rule.minus_one, str)]
    for norms, kinds in _NORMS.items():
        if flagged and all(norm_of(kinds, rule) for rule in flagged):  # the flag changes just these
            continue
        topic = f"the offset of {norms}"
        yield CandidateFix(topic, f"{norms} stored minus one (applied as 1 + weight)", edit=partial(edit, kinds, True))
        yield CandidateFix(topic, f"{norms} stored as they are, and not minus one", edit=partial(edit, kinds, False))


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
        yield CandidateFix(f"the orientation of {stored}", f"{stored} transposed", edit=partial(edit, {stored}))
    if len(square) > 1:
        topics = frozenset(f"the orientation of {stored}" for stored in square)
        yield CandidateFix("matrices", "every square matrix transposed", edit=partial(edit, set(square)), covers=topics)

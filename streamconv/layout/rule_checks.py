"""Check a layout's rules against its architecture, with errors that name the rule at fault."""

from collections.abc import Iterable
from itertools import combinations

from streamconv.architectures import members
from streamconv.architectures.base import HEAD, Architecture, Count, Field
from streamconv.core.names import LAYER, MTP
from streamconv.layout.schema import PIECE, Layout, TensorRule
from streamconv.support.text import suggestion


def check_rules(layout: Layout) -> None:
    """Raise if a rule can describe no member of the layout's family."""
    family = members(layout.architecture)
    fields = family_fields(layout.architecture)
    for rule in layout.all_rules:
        _check_indices(layout, rule, family)
        if rule.tied_to is not None:
            _check_copy(layout, rule)
        elif owner := owner_of(rule, family):
            _check_pieces(layout, rule.in_terms_of(owner), owner, fields)
        else:
            _refuse_its_names(layout, rule, family)


def family_fields(architecture: Architecture) -> dict[str, Field]:
    """Return the config keys of the architecture and of all that extend it."""
    return {key: field for member in members(architecture) for key, field in member.fields.items()}


def owner_of(rule: TensorRule, family: Iterable[Architecture]) -> Architecture | None:
    """Return the first member that has all of the tensors that the rule names."""
    for member in family:
        names = (member.own_name(piece.name.text) for piece in rule.pieces)
        if all(name in member.weights or name in member.fused for name in names):
            return member
    return None


def _refuse_its_names(layout: Layout, rule: TensorRule, family: list[Architecture]) -> None:
    known = list(dict.fromkeys(name for member in family for name in (*member.fused, *member.weights)))
    for name in (piece.name.text for piece in rule.pieces if piece.name.text not in known):
        advice = (
            suggestion(name, known)
            + "In a rule, the checkpoint's name goes on the left and the Hugging Face name on the right."
        )
        raise layout.error(
            rule, f"maps to {name}, but the {layout.architecture.name} architecture has no such tensor", advice
        )
    raise layout.error(rule, "joins tensors that cannot be concatenated along their output dimension")


def _check_indices(layout: Layout, rule: TensorRule, family: list[Architecture]) -> None:
    known = {index: None for member in family for index in member.counts}
    indices = [*rule.stored.indices, *rule.stacked_indices]
    if rule.tied_to is None and layout.architecture.mtp_count:
        indices = [*(LAYER if index == MTP else index for index in rule.stored.indices), *rule.stacked_indices]
    own, others = sorted(indices), [rule.tied_to] if rule.tied_to else [piece.name for piece in rule.pieces]
    has_repeats = len(set(own)) < len(own) or rule.stack.count(PIECE) > 1
    if not known.keys() >= set(own) or has_repeats or any(sorted(other.indices) != own for other in others):
        allowed = " and ".join(f"{{{index}}}" for index in known)
        cause = f"may use only the placeholders {allowed}, and each must appear once on both sides or not at all"
        advice = (
            'If an index is an axis of the stored tensor, list it in `stack`, as in stack = ["i"]. If your layers are '
            "numbered from 1, write {i+1} on the left and {i} on the right."
        )
        raise layout.error(rule, cause, advice)


def _check_copy(layout: Layout, rule: TensorRule) -> None:
    if rule.transpose or rule.pad != 1 or rule.groups != 1 or rule.stack:
        raise layout.error(rule, "is a copy (`tied_to`), so it cannot have `transpose`, `pad`, `groups` or `stack`")
    if rule.minus_one:
        advice = f'Put `minus_one` on the rule for "{rule.tied_to}".'
        raise layout.error(rule, "is a copy (`tied_to`), so it cannot have `minus_one`", advice)
    originals = [other.stored.text for other in layout.all_rules if other.pieces]
    if str(rule.tied_to) not in originals:
        advice = suggestion(str(rule.tied_to), originals)
        raise layout.error(rule, f"is tied to {rule.tied_to}, but no rule maps that tensor", advice)


def _check_pieces(layout: Layout, rule: TensorRule, owner: Architecture, fields: dict[str, Field]) -> None:
    names = [piece.name.text for piece in rule.pieces]
    weights = [owner.weights[name] for name in names]
    inputs = {(w.output_axis, w.when, *w.axes[: w.output_axis], *w.axes[w.output_axis + 1 :]) for w in weights}
    if len(inputs) != 1 or (len(names) > 1 and HEAD in names):
        raise layout.error(rule, "joins tensors that cannot be concatenated along their output dimension")
    if any(piece.fusion and (piece.parts > 1 or PIECE in rule.stack) for piece in rule.pieces):
        advice = f"List the separate weights instead: {', '.join(names)}."
        raise layout.error(rule, "splits or stacks a tensor that is fused in Hugging Face's layout", advice)
    sizes = {(weight.axes, piece.parts) for weight, piece in zip(weights, rule.pieces, strict=True)}
    if PIECE in rule.stack and (len(sizes) > 1 or rule.groups != 1):
        raise layout.error(
            rule, "stacks its pieces, so they must all have the same shape, and the rule cannot have `groups`"
        )
    if any(one.overlaps(other) for one, other in combinations(rule.pieces, 2)):
        raise layout.error(rule, "lists the same piece twice")
    if rule.transpose and len(weights[0].axes) != 2:
        raise layout.error(rule, "has `transpose`, but the tensor is not a matrix")
    is_a_norm = len(weights[0].axes) == 1 and all(name.endswith(".weight") for name in names)
    if rule.minus_one and not is_a_norm:
        raise layout.error(rule, "has `minus_one`, which applies only to a norm's weight")
    if rule.optional and not all(name.endswith("bias") or name == HEAD for name in names):
        raise layout.error(
            rule, "has `optional`, but only a bias (filled with zeros) or the output head (tied) can be optional"
        )
    if "head_dim" not in fields and any(piece.interleave for piece in rule.pieces):
        if "rope_interleave" in fields:
            advice = "Remove `interleave`, and set rope_interleave under [config]."
            raise layout.error(
                rule, f"has `interleave`, but {owner.name} sets the RoPE pairing with a config key", advice
            )
        raise layout.error(rule, f"has `interleave`, but {owner.name} does not use RoPE")
    counts = [key for key, field in fields.items() if field.type is Count]
    if isinstance(rule.groups, str) and rule.groups not in counts:
        raise layout.error(
            rule,
            f"has groups = {rule.groups}, which is not one of the config's counts",
            suggestion(rule.groups, counts),
        )

"""The mistakes that pass every check of names and shapes, each as the change to a layout or a config that mends it."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import permutations
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.config import Basis, Config
from streamconv.core.names import Template
from streamconv.mapping import finding
from streamconv.mapping.geometry import Geometry
from streamconv.mapping.rules import Layout, Piece, Rule
from streamconv.support.text import as_typed

PAIRING = "RoPE's pairs"  # a topic
_ACTIVATIONS = {
    "gpt2": ("gelu_new", "gelu", "quick_gelu", "relu", "relu2", "silu"),
    "llama": ("silu", "gelu_new", "gelu", "relu", "relu2"),
}
_COMMON_THETAS, _OTHER_THETAS = (1e4, 1e5, 5e5, 1e6), (1e3, 2e4, 2.5e4, 3e4, 5e4, 2e5, 2.5e5, 2e6, 5e6, 1e7, 5e7, 1e8)
_EPSILONS = (1e-5, 1e-6, 1e-4, 1e-7, 1e-8, 1e-12)
_HEAD_SIZES = (64, 128, 32, 96, 80, 256, 48, 16, 192, 160)  # the commonest first
_MOST_HEAD_COUNTS = 10
_SWAPS = {
    "gate and up swapped": [(".gate_proj.", ".up_proj."), (".w1.", ".w3.")],
    "a layer's two norms swapped": [(".input_layernorm.", ".post_attention_layernorm."), (".ln_1.", ".ln_2.")],
}
_ROTATED = (".q_proj.", ".k_proj.", ".q_norm.", ".k_norm.")
_NORMS = ("norm.weight", ".ln_1.weight", ".ln_2.weight", ".ln_f.weight")
_FUSED_QKV, _SEPARATE_QKV = ".c_attn.", (".q_proj.", ".k_proj.", ".v_proj.")


class Change(Struct, frozen=True, eq=False):
    topic: str
    description: str
    settings: dict[str, Any] = {}  # for --set
    edit: Callable[[Rule], Rule] | None = None  # which every rule goes through
    is_grave: bool = True  # the mistake can leave a model no better than an untrained one
    covers: frozenset[str] = frozenset()  # other topics, whose changes it includes

    def excludes(self, other: "Change") -> bool:
        return self.topic == other.topic or other.topic in self.covers or self.topic in other.covers


def edited(rule: Rule, changes: Iterable[Change]) -> Rule:
    for change in changes:
        if change.edit:
            rule = change.edit(rule)
    return rule


def settings_of(changes: Iterable[Change]) -> dict[str, Any]:
    return {key: value for change in changes for key, value in change.settings.items()}


def changes_for(layout: Layout, used: list[Rule], config: Config, *, with_fine: bool) -> list[Change]:
    """In the order in which they apply, and within a topic the likeliest first.

    `used` are the layout's rules that the source has tensors for. Only an exact reference can judge the fine changes.
    """
    edits = [
        *_swaps(used),
        *_qkv_orders(used),
        *_groupings(layout, used),
        *_pairing(used),
        *_norms(used),
        *_transposes(layout, used, config),
    ]
    changes = [change for change in edits if change.edit and any(change.edit(rule) != rule for rule in used)]
    for flag in sorted(layout.flags):
        changes.append(_setting(flag, flag not in layout.raised, is_grave=True))
    return [*changes, *_head_counts(layout, config), *_values(layout, config, with_fine=with_fine)]


def _setting(key: str, value: Any, *, is_grave: bool) -> Change:
    shown = f"{value['rope_type']} by {as_typed(value['factor'])}" if isinstance(value, dict) else as_typed(value)
    return Change(key, f"{key} = {shown}", {key: value}, is_grave=is_grave)


def _names_any(piece: Piece, words: tuple[str, ...]) -> bool:
    return any(word in piece.name.text for word in words)


def _renamed(used: list[Rule], words: dict[str, str], rule: Rule) -> Rule:
    """The rule with these words of its pieces' names exchanged. Whether a weight is interleaved goes with its name."""
    interleaved = {piece.name.text: piece.interleave for each in used for piece in each.pieces}
    pieces = []
    for piece in rule.pieces:
        if old := next((word for word in words if word in piece.name.text), None):
            name = piece.name.text.replace(old, words[old])
            piece = replace(piece, name=Template(name), interleave=interleaved.get(name, False))
        pieces.append(piece)
    return replace(rule, pieces=tuple(pieces))


def _swaps(used: list[Rule]) -> Iterator[Change]:
    for description, pairs in _SWAPS.items():
        words = dict(pairs) | {other: one for one, other in pairs}
        yield Change(description, description, edit=partial(_renamed, used, words))


def _in_thirds(rule: Rule) -> tuple[Piece, ...]:
    """Its pieces, with GPT-2's whole qkv spelled as its three parts."""
    if len(rule.pieces) == 1 and _FUSED_QKV in rule.pieces[0].name.text and rule.pieces[0].parts == 1:
        return tuple(replace(rule.pieces[0], part=third, parts=3) for third in range(3))
    return rule.pieces


def _qkv_orders(used: list[Rule]) -> Iterator[Change]:
    def edit(order: tuple[int, ...], rule: Rule) -> Rule:
        pieces = _in_thirds(rule)
        if pieces and all(_FUSED_QKV in piece.name.text and piece.parts == 3 for piece in pieces):
            return replace(rule, pieces=tuple(replace(piece, part=order[piece.part]) for piece in pieces))
        return _renamed(used, {_SEPARATE_QKV[old]: _SEPARATE_QKV[new] for old, new in enumerate(order)}, rule)

    for order in list(permutations(range(3)))[1:]:
        first, second, third = ("qkv"[role] for role in order)
        yield Change("order", f"{first}, {second} and {third} where q, k and v were taken", edit=partial(edit, order))


def _groupings(layout: Layout, used: list[Rule]) -> Iterator[Change]:
    def is_qkv(rule: Rule) -> bool:
        if len(rule.pieces) == 1:
            return _FUSED_QKV in rule.pieces[0].name.text and rule.pieces[0].parts == 1
        return any(_names_any(piece, (".v_proj.", _FUSED_QKV)) for piece in rule.pieces)

    def is_gate_and_up(rule: Rule) -> bool:
        return len(rule.pieces) > 1 and any(_names_any(piece, (".up_proj.", ".w3.")) for piece in rule.pieces)

    def qkv_in(groups: int | str, rule: Rule) -> Rule:
        if not is_qkv(rule):
            return rule
        return replace(rule, pieces=rule.pieces if groups == 1 else _in_thirds(rule), groups=groups)

    def alternated(rule: Rule) -> Rule:
        if not is_gate_and_up(rule):
            return rule
        has_own_width = ".experts." in rule.pieces[0].name.text and "moe_intermediate_size" in fields
        rows = "moe_intermediate_size" if has_own_width else "intermediate_size"
        return replace(rule, groups=rows if rule.groups == 1 else 1)

    fields = layout.architecture.fields
    heads = "num_key_value_heads" if "num_key_value_heads" in fields else layout.architecture.head_count
    yield Change("qkv", "q, k and v one after another, and not grouped by head", edit=partial(qkv_in, 1))
    yield Change("qkv", "q, k and v grouped by head", edit=partial(qkv_in, heads))
    alternate = any(rule.groups != 1 for rule in used if is_gate_and_up(rule))
    description = "gate and up one after the other" if alternate else "gate and up in alternate rows"
    yield Change("gate and up", description, edit=alternated)


def _pairing(used: list[Rule]) -> Iterator[Change]:
    def edit(interleave: bool, rule: Rule) -> Rule:
        pieces = (replace(each, interleave=interleave) if _names_any(each, _ROTATED) else each for each in rule.pieces)
        return replace(rule, pieces=tuple(pieces))

    if not any(isinstance(piece.interleave, str) for rule in used for piece in rule.pieces):  # or a flag decides
        yield Change(PAIRING, "RoPE's pairs adjacent (interleaved)", edit=partial(edit, True))
        yield Change(PAIRING, "RoPE's pairs half a head apart (not interleaved)", edit=partial(edit, False))


def _norms(used: list[Rule]) -> Iterator[Change]:
    def edit(minus_one: bool, rule: Rule) -> Rule:
        is_norm = any(piece.name.text.endswith(_NORMS) for piece in rule.pieces)
        return replace(rule, minus_one=minus_one) if is_norm else rule

    if not any(isinstance(rule.minus_one, str) for rule in used):
        yield Change("norms", "norms stored minus one", edit=partial(edit, True))
        yield Change("norms", "norms stored as they are, and not minus one", edit=partial(edit, False))


def _transposes(layout: Layout, used: list[Rule], config: Config) -> Iterator[Change]:
    def edit(names: set[Template], rule: Rule) -> Rule:
        return replace(rule, transpose=not rule.transpose) if rule.stored in names else rule

    in_use, square = {rule.stored for rule in used}, []
    for rule in layout.rules:
        if rule.pieces and rule.stored in in_use:
            shape = Geometry(layout, rule, config).padded_shape[len(rule.stack) :]
            if len(shape) == 2 and shape[0] == shape[1]:
                square.append(rule.stored)
    for stored in square:
        yield Change(stored.text, f"{stored} transposed", edit=partial(edit, {stored}))
    if len(square) > 1:
        topics = frozenset(stored.text for stored in square)
        yield Change("matrices", "every square matrix transposed", edit=partial(edit, set(square)), covers=topics)


def _head_counts(layout: Layout, config: Config) -> Iterator[Change]:
    key = layout.architecture.head_count
    queries = config.get("query_width") or config["n_embd"]
    keys = config.get("key_value_width") or queries
    sizes = [size for size in range(4, min(keys, 512) + 1) if queries % size == 0 and keys % size == 0]
    sizes.sort(key=lambda size: _HEAD_SIZES.index(size) - len(_HEAD_SIZES) if size in _HEAD_SIZES else abs(size - 64))
    for size in sizes[:_MOST_HEAD_COUNTS]:
        if queries // size == config[key]:
            continue
        dependent = {"num_key_value_heads": keys // size, "head_dim": size}
        stated = {name: value for name, value in dependent.items() if config.basis(name) not in (None, Basis.DERIVED)}
        yield Change(key, f"{key} = {queries // size}", {key: queries // size} | stated)


def _values(layout: Layout, config: Config, *, with_fine: bool) -> Iterator[Change]:
    architecture = layout.architecture
    activations = _ACTIVATIONS[architecture.family]
    choices: dict[str, tuple[Any, ...]] = {
        "activation_function": activations,
        "hidden_act": activations,
        "rope_theta": _COMMON_THETAS + _OTHER_THETAS if with_fine else _COMMON_THETAS,
        "rope_scaling": (None,),
        "scale_attn_weights": (True, False),
        "scale_attn_by_inverse_layer_idx": (True, False),
        "norm_topk_prob": (True, False),
    }
    if with_fine:
        choices |= {"layer_norm_epsilon": _EPSILONS, "rms_norm_eps": _EPSILONS, "sliding_window": (None,)}
        of_llama_3_1 = finding.builtin("meta").keys["rope_scaling"].when_true or {}
        choices["rope_scaling"] += (of_llama_3_1, of_llama_3_1 | {"factor": 32.0})
        choices["num_experts_per_tok"] = tuple(range(1, 9))
    for key, values in choices.items():
        if key in architecture.fields:
            yield from (_setting(key, value, is_grave=False) for value in values if value != config[key])

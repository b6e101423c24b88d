"""What the words in a tensor's name say about which of an architecture's weights it is."""

import re
from collections.abc import Sequence
from functools import lru_cache
from operator import ne

from streamconv.architectures.base import Architecture, Role
from streamconv.core.names import PLACEHOLDERS, Template
from streamconv.layout.schema import RulePiece, TensorRule

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_TOKEN = re.compile(r"[A-Za-z]+|[0-9]+")
_BLOCKS_LETTER = re.compile(r"^[A-Za-z](?=\W?#.)")  # the `b` of `b.{i}.fc` is for block, and not for bias
_LETTERS = re.compile(r"(?:w|b|to)?([qkv]{1,3})(?:w|b|n|proj|norm)?")  # as in `wq` and `qkv`
# Each meaning, and the words that have it. A word that has none stands for itself, as `sinks` does.
_MEANINGS = {
    "attention": r".*att[ne].*|att(proj[wb]?)?|[mg][hqs]a|sa|mixer",
    "mlp": r"mlp.*|ff[nw]?|ffwd|feed(forward)?|moe|[a-z]*glu",
    "norm": r".*norm.*|ln[fwb]?|rms.*",
    "embedding": r"emb.*|w[tp]e|lookup",
    "token": r"tok.*|words?|wte|vocab",
    "position": r"pos|posi.*|posemb.*|wpe",
    "head": r"head|unemb.*|logits?|lm|lmhead|classifier|readout",
    "weight": r"w|weights?|kernel|g|gamma|gain|scale|alpha|(ln|lnf|fc|proj|qkv|attproj|fcproj)w",
    "bias": r"b|bias(es)?|beta|shift|offset|b[qkvo]|(ln|lnf|fc|proj|qkv|attproj|fcproj)b",
    "q": r"quer(y|ies)",
    "k": r"keys?",
    "v": r"val(ues?)?",
    "in": r"in|input|upw?|wi|wu|expand|c?fc[wb]?",
    "out": r"[wb]?o|out|output|downw?|wd|contract",
    "gate": r"gat(ew?|ed|ing)|wg|rout(er?|ing)",
    "expert": r"experts?",
    "before": r"pre|before|input",
    "after": r"post|after",
}
# What Hugging Face's names leave unsaid.
_OF_ROLES: dict[Role | None, tuple[str, ...]] = {
    "attention_norm": ("attention", "before"),
    "mlp_norm": ("mlp", "before"),
    "mlp_output_norm": ("mlp", "after"),
    "query": ("q",),
    "output_gate": ("gate",),
    "gate": ("gate",),
    "up": ("in",),
}
_OF_MODULES = {"attn.c_proj": "out", "mlp.c_proj": "out", "w2": "out", "lm_head": "out", "wte": "token"}
_EMPTY_WORDS = {"model", "transformer", "layers", "h", "self", "c"}  # which would only favour one architecture
_FOR_ITS_ORDER, _FOR_ITS_MODULE, _FOR_NO_BIAS = 0.5, 2.0, 5.0  # against 1 for each meaning that two names share


@lru_cache(4096)
def meanings(name: str) -> tuple[str, ...]:
    """Return the meanings of a name's words, in order: (attention, q, k, v, weight) for `attn.Wqkv.weight`."""
    found: list[str] = []
    name = _BLOCKS_LETTER.sub("", PLACEHOLDERS.sub("#", name))
    for word in map(str.lower, _WORD.findall(name)):
        letters = _LETTERS.fullmatch(word)
        known = [meaning for meaning, pattern in _MEANINGS.items() if re.fullmatch(pattern, word)]
        found += [*(letters[1] if letters else ""), *known] or [word]
    return tuple(dict.fromkeys(found))


def _meanings_of(architecture: Architecture, piece: RulePiece) -> set[str]:
    name, weight = piece.name.text, architecture.weights[piece.name.text]
    unsaid = [
        meaning for module, meaning in _OF_MODULES.items() if f".{name}".rpartition(".")[0].endswith(f".{module}")
    ]
    if weight.role == "qkv":
        unsaid += "qkv"[piece.part] if piece.parts > 1 else "qkv"
    return {*meanings(name), *_OF_ROLES.get(weight.role, ()), *unsaid} - _EMPTY_WORDS


def in_named_order(architecture: Architecture, stored: Template, pieces: Sequence[RulePiece]) -> list[RulePiece] | None:
    """Return a fused tensor's pieces in the order that its name gives, as `up_gate` does, or None if it gives none."""
    words, each = meanings(stored.text), [_meanings_of(architecture, piece) for piece in pieces]
    shared = set.intersection(*each)
    places = [max((words.index(word) for word in own - shared if word in words), default=-1) for own in each]
    if -1 in places or len(set(places)) < len(places):
        return None
    return [piece for _, piece in sorted(zip(places, pieces, strict=True), key=lambda placed: placed[0])]


def agreement_of_names(architecture: Architecture, rule: TensorRule) -> float:
    """Return how much a rule's stored name says that it holds these pieces, in this order."""
    theirs = set().union(*(_meanings_of(architecture, piece) for piece in rule.pieces))
    own = set(meanings(rule.stored.text))
    score = float(len(theirs & own))
    if rule.pieces[0].name.text.endswith("bias") and "bias" not in own and (own & {"weight", "norm"}) - theirs:
        score -= _FOR_NO_BIAS  # or an extra norm would pass for a projection's bias
    if len(rule.pieces) > 1 and in_named_order(architecture, rule.stored, rule.pieces) == list(rule.pieces):
        score += _FOR_ITS_ORDER
    return score


def distance_of_modules(weight: Template, bias: Template) -> float:
    """Return how much speaks against two names being one module's weight and bias: 0 for `fc.w` and `fc.b`."""
    pieces = [_TOKEN.findall(name.text) for name in (weight, bias)]
    is_one_module = len(pieces[0]) == len(pieces[1]) and sum(map(ne, *pieces)) == 1
    return 0.0 if is_one_module else _FOR_ITS_MODULE


def evidence_of_names(architecture: Architecture, rules: Sequence[TensorRule]) -> float:
    """Return how much the stored names speak for these rules. Where an edit lowers it, the names rule that edit out."""
    stored = {piece: rule.stored for rule in rules for piece in rule.pieces}
    score = sum(agreement_of_names(architecture, rule) for rule in rules)
    for rule in rules:
        if weight := stored.get(weight_of(rule.pieces[0])):
            score -= distance_of_modules(weight, rule.stored)
    return score


def weight_of(bias: RulePiece) -> RulePiece:
    """Return the piece that is the weight of this one's module. For a weight, that is a piece which nothing has."""
    module, _, leaf = bias.name.text.rpartition(".")
    return RulePiece(Template(f"{module}.weight" if leaf == "bias" else ""), bias.part, bias.parts)

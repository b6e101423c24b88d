"""What an adapter does to tensors that the base ties: they stay tied unless it gives them different values."""

import re
from typing import Any, NamedTuple

from msgspec.structs import replace

from streamconv.core.config import TIED
from streamconv.core.tensors import Check, Recipe
from streamconv.errors import ConfigError
from streamconv.model.lora.adapter import Adapter
from streamconv.model.lora.base import Base, is_in_a_layer
from streamconv.model.lora.edits import Edit
from streamconv.model.lora.settings import Settings
from streamconv.model.saved_configs import model_types_in

_TIE_KEYS = (TIED, "tie_embedding")
# These scale the decoder's output only while their head is tied, so untying it would change the model.
_SCALED_WHEN_TIED = {"t5", "mt5", "umt5", "longt5", "switch_transformers", "udop", "pop2piano"}
_EMBEDDING_OR_HEAD = re.compile(r"(embed_tokens|embeddings?|embed_in|wte|shared|lm_head)\.weight$")
_TRAINED_UNTIED = f"If the adapter was trained on the base with its head untied, give --set {TIED}=false"
_WITH_PEFT = "Load the adapter on its base with PEFT. PEFT's own merge would be wrong too."


class Settled(NamedTuple):
    edits: dict[str, Edit]  # with one for each member of a group that is touched
    checks: list[Check]
    parted: list[str]  # the tied names whose edit is no longer their original's


def settle(base: Base, edits: dict[str, Edit], settings: Settings, *, trained_untied: bool) -> Settled:
    """Pass on to tied tensors what PEFT's adapter shares between them."""
    settled = Settled(dict(edits), [], [])
    for original in dict.fromkeys(base.ties.values()):
        group = {name: edits.get(name, Edit()) for name in base.tied_with(original)}
        if edits.keys().isdisjoint(group):
            continue
        if not trained_untied:
            group = _with_replacements_shared(group, settings, settled.checks)
            group = _with_tokens_shared(group, original, settings)
            group = _with_products_shared(group, settings, settled.checks)
        settled.edits.update(group)
        settled.parted.extend(name for name, edit in group.items() if edit != group[original])
    return settled


def untied(base: Base, edits: dict[str, Edit], adapter: Adapter) -> tuple[dict[str, Any], list[str]]:
    """The config's keys that untie, and the names that then have to be stored."""
    where, config = adapter.checkpoint.place, _untied(base.config) | {TIED: False}
    still = base.placing.ties(config, if_open=True)
    for copy, original in still.items():
        if edits.get(copy, Edit()) != edits.get(original, Edit()):
            cause = f"gives {copy} other values than {original}, but {base.model_class} always ties the two"
            raise ConfigError(where, cause, _WITH_PEFT)
    if model_types_in(config) & _SCALED_WHEN_TIED and config.get("scale_decoder_outputs") is not False:
        cause = f"parts the head from the embedding, but an untied {base.model_class} scales its output otherwise"
        raise ConfigError(where, cause, _WITH_PEFT)
    changes = {key: value for key, value in config.items() if value != base.config.get(key)}
    return changes, [copy for copy in base.ties if copy not in still and base.slot(copy)]


def require_ties_known(base: Base, edits: dict[str, Edit], adapter: Adapter) -> None:
    """Refuse to change an embedding or a head that may be tied, where no class tells whether it is."""
    if base.placing.knows_class or base.config.get(TIED) is False:
        return
    tensors = base.model.tensors
    for name, edit in edits.items():
        shape = tensors[name].shape
        has_vocabulary = (
            shape[:1] == (base.vocabulary_size,) if base.vocabulary_size else _EMBEDDING_OR_HEAD.search(name)
        )
        if len(shape) != 2 or is_in_a_layer(name) or not has_vocabulary:
            continue
        others = [
            own for own, each in tensors.items() if each.shape == shape and own != name and not is_in_a_layer(own)
        ]
        if edit.own or edit.product:
            is_right = bool(others) and not base.config and not edit.shared
        else:
            is_right = all(other in edits for other in others)
        if not is_right:
            cause = f"changes {name}, and the base's class is unknown, so nothing tells what is tied to it"
            advice = f"If nothing is, give --set {TIED}=false" if base.config else "Give the base's config as --config."
            raise ConfigError(adapter.checkpoint.place, cause, advice)


def _with_replacements_shared(group: dict[str, Edit], settings: Settings, checks: list[Check]) -> dict[str, Edit]:
    """A resized matrix is saved once for each name; and so is a trained copy, under ensure_weight_tying."""
    saved = [recipe for edit in group.values() if (recipe := edit.own or edit.shared)]
    if settings.ensure_weight_tying and len(saved) > 1:
        group = {name: replace(edit, own=None) for name, edit in group.items()}
    else:
        saved = [edit.shared for edit in group.values() if edit.shared]
    if not saved:
        return group
    if any(copy.shape != saved[0].shape for copy in saved):
        raise ConfigError(saved[0].name, "has another shape than a tensor that the base ties to it", _TRAINED_UNTIED)
    checks += [_equal(copy, saved[0]) for copy in saved[1:]]
    return {name: replace(edit, shared=saved[0]) for name, edit in group.items()}


def _with_tokens_shared(group: dict[str, Edit], original: str, settings: Settings) -> dict[str, Edit]:
    """The embedding's trained rows serve all that is tied to it, unless the head was given other rows."""
    trained = [edit.tokens for edit in group.values() if edit.tokens]
    tokens = group[original].tokens
    if trained and isinstance(settings.trainable_token_indices, list):
        tokens = trained[0]
    if tokens is None or any(each.rows != tokens.rows for each in trained):
        return group
    return {name: replace(edit, tokens=tokens) for name, edit in group.items()}


def _with_products_shared(group: dict[str, Edit], settings: Settings, checks: list[Check]) -> dict[str, Edit]:
    """Under ensure_weight_tying, one pair of factors is stored for each name. DoRA's norms still part them."""
    products = [edit.product for edit in group.values() if edit.product]
    if not settings.ensure_weight_tying or settings.use_dora or len(products) < len(group):
        return group
    first = products[0]
    if any((each.rank, each.scale) != (first.rank, first.scale) for each in products):
        return group
    for each in products[1:]:
        checks += [_equal(copy, own) for copy, own in zip(each.of(None), first.of(None), strict=True)]
    return {name: replace(edit, product=first) for name, edit in group.items()}


def _equal(copy: Recipe, original: Recipe) -> Check:
    cause = f"differs from {original.name}, but the base ties the two"
    return Check("equal", copy, original, cause=cause, advice=_TRAINED_UNTIED)


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 reads the key from a model's text part, where its absence may mean true."""
    changed = {key: _untied(value) if isinstance(value, dict) else value for key, value in config.items()}
    if isinstance(config.get("text_config"), dict):
        changed["text_config"][TIED] = False
    return changed | {key: False for key in _TIE_KEYS if config.get(key)}

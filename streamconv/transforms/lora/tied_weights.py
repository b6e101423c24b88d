"""What an adapter does to tensors that the base ties: they stay tied unless it gives them different values."""

import re
from typing import Any, NamedTuple

from msgspec.structs import replace

from streamconv.architectures.base import HEAD
from streamconv.core.config import TIED, Basis
from streamconv.core.notes import Note
from streamconv.core.tensors import Check, Recipe
from streamconv.errors import ConfigError
from streamconv.hf.config import TEXT_CONFIG, HfConfig
from streamconv.hf.quirks import SCALES_DECODER, Quirk, quirks_of
from streamconv.model.adapter.open_adapter import Adapter
from streamconv.model.adapter.settings import AdapterSettings
from streamconv.transforms.lora.base import LoraBase, is_in_a_layer
from streamconv.transforms.lora.edits import TensorEdit

_TIE_KEYS = (TIED, "tie_embedding")
_EMBEDDING_OR_HEAD = re.compile(r"(embed_tokens|embeddings?|embed_in|wte|shared|lm_head)\.weight$")
_TRAINED_UNTIED = f"If the base model's head was untied when the adapter was trained, add --set {TIED}=false"
_AS_TRAINED = f"Add --set {TIED}=true or --set {TIED}=false, whichever the config had when the adapter was trained."
_WITH_PEFT = "No merged model would give the same outputs. Load the adapter on top of its base model with PEFT instead."


class SharedEdits(NamedTuple):
    """The edits, once tied tensors have theirs in common."""

    edits: dict[str, TensorEdit]  # with one for each member of a group that is touched
    checks: list[Check]
    diverged: list[str]  # the tied names whose edit is no longer their original's


class Untied(NamedTuple):
    """What untying the base does to the edits and to the config."""

    edits: dict[str, TensorEdit]
    changes: dict[str, Any]  # to the config
    apart: list[str]  # the names that were only ties, and now have to be stored
    notes: list[Note]


def share_between_ties(
    base: LoraBase, edits: dict[str, TensorEdit], settings: AdapterSettings, *, trained_untied: bool
) -> SharedEdits:
    """Pass on to tied tensors what PEFT's adapter shares between them."""
    settled = SharedEdits(dict(edits), [], [])
    for original in dict.fromkeys(base.ties.values()):
        group = {name: edits.get(name, TensorEdit()) for name in base.tied_with(original)}
        if edits.keys().isdisjoint(group):
            continue
        if not trained_untied:
            group = _shared(base, group, settings, settled.checks)
        if all(name.endswith(".bias") for name in group):
            # A head's bias has a second name outside its layer. That one computes nothing, but transformers 4 loads it.
            group = dict.fromkeys(group, group[max(group, key=len)])
        settled.edits.update(group)
        settled.diverged.extend(name for name, edit in group.items() if edit != group[original])
    return settled


def untied(base: LoraBase, edits: dict[str, TensorEdit], adapter: Adapter) -> Untied:
    """Untie what the adapter gives different values, or refuse if the class cannot have them apart."""
    where, config = adapter.checkpoint.place, _without_ties(base.config) | {TIED: False}
    still = base.binding.ties_under(config)
    for copy, original in still.items():
        if copy in base.ties and edits.get(copy, TensorEdit()) != edits.get(original, TensorEdit()):
            cause = (
                f"the adapter makes {copy} differ from {original}, but {base.binding.model_class} always ties the two"
            )
            raise ConfigError(where, cause, _WITH_PEFT)
    apart = [copy for copy in base.ties if copy not in still and base.slot(copy)]
    notes = [Note("adapter", f"Untied, so that the adapter can change them separately: {', '.join(apart)}")]
    if Quirk.SCALES_TIED_HEAD in base.config.quirks and config.get(SCALES_DECODER) is not False:
        slot = base.slot(HEAD)
        if Quirk.UNTIES_EXACTLY not in quirks_of(base.config.model_type) or slot is None:
            cause = (
                f"the adapter unties {HEAD} from the embedding, but {base.binding.model_class} scales its logits only "
                "when the two are tied, so merging would change the outputs"
            )
            raise ConfigError(where, cause, _WITH_PEFT)
        edits = edits | {HEAD: replace(edits.get(HEAD, TensorEdit()), factor=slot.shape[1] ** -0.5)}
        config[SCALES_DECODER] = False
        notes.append(
            Note(
                "adapter",
                f"{HEAD} is divided by sqrt(d_model), because T5 applies that scale itself only when its head is tied.",
            )
        )
    changes = {key: value for key, value in config.items() if value != base.config.get(key)}
    return Untied(edits, changes, apart, notes)


def require_ties_known(base: LoraBase, edits: dict[str, TensorEdit], adapter: Adapter) -> None:
    """Refuse to change an embedding or a head that may be tied, where nothing tells whether it is."""
    # The class of a language model alone goes by its own part of the config, which may contradict the whole.
    is_disputed = base.submodel and base.text_config.get(TIED) and TIED not in base.model.source.overrides
    if (is_disputed or base.model.config.basis(TIED) is Basis.DERIVED) and not base.ties:
        trained = [name for name, edit in edits.items() if edit.tokens]
        if trained and HEAD not in trained:
            cause = (
                f"the adapter trains rows of {trained[0]}, which also changes the output head if that is tied, and "
                "the base model's config does not settle whether it is"
            )
            raise ConfigError(adapter.checkpoint.place, cause, _AS_TRAINED)
    if base.binding.knows_class or base.config.get(TIED) is False:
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
            cause = (
                f"the adapter changes {name}, but the base model's class is unknown, so streamconv cannot tell which "
                "tensors are tied to it"
            )
            advice = (
                f"If no tensor is tied to it, add --set {TIED}=false"
                if base.config
                else "Pass the base model's config as --config."
            )
            raise ConfigError(adapter.checkpoint.place, cause, advice)


def _shared(
    base: LoraBase, group: dict[str, TensorEdit], settings: AdapterSettings, checks: list[Check]
) -> dict[str, TensorEdit]:
    """The group's edits, each with what it takes from the others. `checks` hears of what that assumes."""
    stored = [base.model.tensors[slot.stored] for slot in map(base.binding.slot, group) if slot and slot.stored]
    # The whole model's config may say that it ties, while its language model has a head of its own.
    text = base.text_config if base.text_path else HfConfig()
    is_apart = len(stored) == len(group) and text.get(TIED, text.omitted.get(TIED)) is False
    if is_apart and base.submodel:
        return group
    unsaved = [name for name, edit in group.items() if not (edit.own or edit.shared)]
    shared = group if is_apart and not unsaved else _with_replacements_shared(group, settings, checks)
    shared = _with_products_shared(shared, settings, checks)
    # PEFT goes by the outermost config, which in a pair of an encoder and a decoder never says that it ties.
    if not str(base.config.get("model_type")).endswith("encoder-decoder"):
        shared = _with_tokens_shared(shared, next(iter(group)), settings)
    # transformers 5 leaves untied, whatever the config says, tensors that are both stored and differ. Each then takes
    # trained rows into its own values, but a replacement is not the other's, and resizing may have tied them after all.
    has_shared_rows = any(shared[name].tokens is not edit.tokens for name, edit in group.items())
    for copy in (each for each in stored[1:] if each.shape == stored[0].shape):
        if any(shared[name].shared or shared[name].shape(copy.shape) != copy.shape for name in unsaved):
            checks.append(_equal(copy, stored[0]))
        elif has_shared_rows and not (is_apart or TIED in base.model.source.overrides):
            checks.append(_equal(copy, stored[0], _AS_TRAINED))
    return shared


def _with_replacements_shared(
    group: dict[str, TensorEdit], settings: AdapterSettings, checks: list[Check]
) -> dict[str, TensorEdit]:
    """A resized matrix is saved once for each name; and so is a trained copy, under ensure_weight_tying."""
    saved = [recipe for edit in group.values() if (recipe := edit.own or edit.shared)]
    if settings.ensure_weight_tying and len(saved) > 1:
        group = {name: replace(edit, own=None) for name, edit in group.items()}
    else:
        saved = [edit.shared for edit in group.values() if edit.shared]
    if not saved:
        return group
    if any(copy.shape != saved[0].shape for copy in saved):
        cause = "this tensor's shape differs from that of a tensor which the base model ties to it"
        raise ConfigError(saved[0].name, cause, _TRAINED_UNTIED)
    checks += [_equal(copy, saved[0]) for copy in saved[1:]]
    return {name: replace(edit, shared=saved[0]) for name, edit in group.items()}


def _with_tokens_shared(
    group: dict[str, TensorEdit], original: str, settings: AdapterSettings
) -> dict[str, TensorEdit]:
    """The embedding's trained rows serve all that is tied to it, unless the head was given other rows."""
    trained = [edit.tokens for edit in group.values() if edit.tokens]
    tokens = group[original].tokens
    if trained and isinstance(settings.trainable_token_indices, list):
        tokens = trained[0]
    if tokens is None or any(each.rows != tokens.rows for each in trained):
        return group
    return {name: replace(edit, tokens=tokens) for name, edit in group.items()}


def _with_products_shared(
    group: dict[str, TensorEdit], settings: AdapterSettings, checks: list[Check]
) -> dict[str, TensorEdit]:
    """Under ensure_weight_tying, one pair of factors is stored for each name. DoRA's norms still separate them."""
    products = [edit.product for edit in group.values() if edit.product]
    if not settings.ensure_weight_tying or settings.use_dora or len(products) < len(group):
        return group
    first = products[0]
    if any((each.rank, each.scale) != (first.rank, first.scale) for each in products):
        return group
    for each in products[1:]:
        checks += [_equal(copy, own) for copy, own in zip(each.of(None), first.of(None), strict=True)]
    return {name: replace(edit, product=first) for name, edit in group.items()}


def _equal(copy: Recipe, original: Recipe, advice: str = _TRAINED_UNTIED) -> Check:
    cause = f"differs from {original.name}, but the base model ties the two"
    return Check("equal", copy, original, cause=cause, advice=advice)


def _without_ties(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 reads the key from a model's text part, where its absence may mean true."""
    changed = {key: _without_ties(value) if isinstance(value, dict) else value for key, value in config.items()}
    if isinstance(config.get(TEXT_CONFIG), dict):
        changed[TEXT_CONFIG][TIED] = False
    return changed | {key: False for key in _TIE_KEYS if config.get(key)}

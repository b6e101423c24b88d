"""--text-only: a multimodal model's language model, as its own text class."""

import re

from msgspec.structs import replace

from streamconv.architectures.base import HEAD
from streamconv.core.config import TIED
from streamconv.core.names import IN_A_STACK
from streamconv.core.notes import Note
from streamconv.core.tensors import Recipe
from streamconv.errors import ReadOptionError
from streamconv.hf import catalogue
from streamconv.hf.config import TEXT_CONFIG, HfConfig
from streamconv.hf.quirks import LANGUAGE_MODEL
from streamconv.hf.text_config import flat_text_config, nested_text_config
from streamconv.model.language_model import TEXT_ONLY
from streamconv.model.model import Model
from streamconv.model.resolve_again import resolve_again, without_tensors
from streamconv.transforms.context import TransformContext

_HEADS = re.compile(r"(.+\.)?(?P<name>lm_head\.(weight|bias))")
_GENERATES = ("ForConditionalGeneration", "ForCausalLM", "LMHeadModel")
_LEAVE_IT = "Remove --text-only."


def text_only(model: Model, context: TransformContext) -> Model:
    """The language model alone, under its text class's names and with that class's config."""
    config, where = model.hf_config or HfConfig(), model.source.where
    is_causal = model.model_class in catalogue.index().roles["causal"].values()
    if towers := model.source.towers:
        return replace(model, changes=[*model.changes, f"only the language model, without {', '.join(towers)}"])
    if model.is_mapped or (is_causal and not config.submodels()):
        return model.with_notes(
            [Note("class", f"--text-only has no effect, because {model.model_class} is already a text-only model.")]
        )
    if model.unchecked:
        cause = f"streamconv cannot identify the language model's tensors, because {model.unchecked}"
        raise ReadOptionError(where, cause, _LEAVE_IT)
    if not model.model_class:
        cause = "no config names the model's class, so streamconv cannot identify the language model's tensors"
        raise ReadOptionError(where, cause, "Pass the multimodal model's folder as --config, or remove --text-only.")
    if model.source.quantized:
        raise model.source.quantized.refusal(where, TEXT_ONLY)
    text = _text_config(model, config)
    tensors = _text_tensors(model, text)
    # A stored head is its own unless both classes tie it, since transformers unties one that differs.
    both_tie = (text.omitted | text).get(TIED) is True and any(map(_HEADS.fullmatch, model.binding.ties))
    text |= {TIED: both_tie or HEAD not in tensors}
    kept = without_tensors(model, tensors, TEXT_ONLY)
    change = f"only the language model of {model.model_class}"
    kept = replace(kept, changes=[*model.changes, change])
    return resolve_again(kept, tensors, text, context.purpose, context.options.to, TEXT_ONLY)


def _text_config(model: Model, config: HfConfig) -> HfConfig:
    """The nested config, with its Auto class, and with what only the config around it states."""
    text, where = nested_text_config(config), model.source.where
    if text is None:
        cause = f"the config of this {model.model_class} has no {TEXT_CONFIG}, so there is no language model to extract"
        raise ReadOptionError(where, cause, _LEAVE_IT)
    role = "seq2seq" if text.default("is_encoder_decoder") is True or text.get("is_encoder_decoder") else "causal"
    text_class = catalogue.index().roles[role].get(text.model_type or "")
    if text_class is None:
        cause = f"transformers has no text generation class for this model's language model ({text.model_type})"
        raise ReadOptionError(where, cause, f"{_LEAVE_IT} The whole model also accepts text without images.")
    if not str(model.model_class).endswith((*_GENERATES, "Model")):
        cause = f"this is a {model.model_class}, and its head would be lost in a {text_class}"
        raise ReadOptionError(where, cause, _LEAVE_IT)
    return flat_text_config(config, text, text_class)


def _text_tensors(model: Model, text: HfConfig) -> dict[str, Recipe]:
    """Those of the language model and its head, under the names that the text class saves."""
    binding, target = model.binding, catalogue.Binding(text.model_class, text, {})
    names: dict[str, str] = {}
    for stored in model.tensors:
        loaded = binding.name_of(stored) or ""
        if head := _HEADS.fullmatch(loaded):
            names[stored] = head["name"]
        elif loaded in binding.names and (module := LANGUAGE_MODEL.match(loaded)):
            rest = loaded[module.end() :]
            own = target.name_of(rest) or rest  # validation refuses what the text class lacks
            saved = target.stored_name(own)
            names[stored] = own if saved is None or LANGUAGE_MODEL.match(saved) else saved
    in_a_layer = next(filter(None, map(IN_A_STACK.fullmatch, names)), None)
    if in_a_layer is None:
        cause = f"this {model.model_class} has no submodule that matches {text.model_class}"
        raise ReadOptionError(model.source.where, cause, _LEAVE_IT)
    # Experts have no names of their own in memory, so they follow the other tensors of their layers.
    old, new = _without_common_ending(in_a_layer[0], names[in_a_layer[0]])
    others = (stored for stored in model.tensors if stored not in names and stored.startswith(in_a_layer["stack"]))
    names |= {stored: new + stored.removeprefix(old) for stored in others}
    return {names[stored]: recipe for stored, recipe in model.tensors.items() if stored in names}


def _without_common_ending(one: str, other: str) -> tuple[str, str]:
    """The prefixes in which two names of one tensor differ."""
    ours, theirs = one.split("."), other.split(".")
    while ours and theirs and ours[-1] == theirs[-1]:
        del ours[-1], theirs[-1]
    return "".join(f"{step}." for step in ours), "".join(f"{step}." for step in theirs)

"""Which layout a source is in, and whether a Hugging Face folder needs that layout read at all."""

from streamconv.architectures import ARCHITECTURES
from streamconv.errors import LayoutError
from streamconv.mapping import parsing
from streamconv.mapping.matching import Match, detect, match
from streamconv.mapping.rules import LAYER, Layout
from streamconv.mapping.settings import read_settings
from streamconv.model.source import NO_LAYOUT, Source


def choose_layout(source: Source) -> Match | None:
    spec, implied, saved = source.options.from_, source.checkpoint.layout, source.configs.saved_layout
    if spec == NO_LAYOUT:
        return None
    shapes = {name: tensor.shape for name, tensor in source.tensors.items()}
    known = source.stated or ([parsing.builtin(implied)] if implied and not source.renaming else [])
    if known and spec != "hf":
        return max((match(layout, shapes) for layout in known), key=lambda found: len(found.found))
    if not known and saved and saved.architecture and (found := detect([saved], shapes)):
        return found
    layouts = known or [layout for layout in parsing.builtins() if layout.format != "llmc"]
    model_type = source.configs.model_type
    if model_type is None or model_type in ARCHITECTURES:
        return detect(layouts, shapes)

    # Gemma has Llama's names, and GPTBigCode has nanoGPT's. Only the config says that they compute otherwise.
    found = detect([layout for layout in layouts if _shows_own_names(layout, source)], shapes)
    if found and "model_type" in (source.hf_config or {}):
        cause = f"has the names of the {found.layout.name} layout, but its config.json describes a {model_type} model"
        advice = f"Give --from {found.layout.name} to convert it to {found.layout.model.model_class}, or --from none."
        raise LayoutError(source.where, cause, advice)
    return found  # a trainer's own config may call its model anything


def _shows_own_names(layout: Layout, source: Source) -> bool:
    """Whether the source has a tensor that this layout, but not Hugging Face, would call so."""
    hugging_face = layout.model.slots
    own = (rule.stored for rule in layout.rules if rule.stored not in hugging_face and LAYER in rule.stored)
    return any(name.replace(LAYER, "0") in source.tensors for name in own)


def passes_through(source: Source, found: Match | None) -> bool:
    if found is None:
        return True
    if not found.layout.is_hf or source.stated:
        return False
    if source.hf_config is not None:
        return not found.prefix or source.is_safetensors
    if source.options.set:
        return False
    config = read_settings(source.where, found.layout, source.configs.for_layout(found.layout), {})
    return found.layout.model.head_count not in config

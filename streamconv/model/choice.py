"""Which layout a source is in. The config picks the architecture, and the names pick only the layout."""

from msgspec.structs import replace

from streamconv.architectures import ARCHITECTURES
from streamconv.core.views import Shape
from streamconv.errors import LayoutError
from streamconv.formats.torch.state_dicts import unwrapped
from streamconv.mapping import finding
from streamconv.mapping.matching import Match, detect, match
from streamconv.mapping.rules import FOLDER, Layout
from streamconv.model import catalogue
from streamconv.model.source import Source


def choose_layout(source: Source) -> tuple[Source, Match | None]:
    """The layout, if there is one, and the source under the names that it matched: as stored, or without wrappers."""
    if source.keeps_names:
        return source, None
    found = _choose(source)
    plain = unwrapped(source.tensors)
    if len(set(plain.values())) < len(plain) or all(old == new for old, new in plain.items()):
        return source, found
    bare = replace(source, tensors={plain[name]: tensor for name, tensor in source.tensors.items()})
    found_bare = _choose(bare)
    if found_bare and (found is None or len(found_bare.found) > len(found.found)):
        return bare, found_bare
    return source, found


def _choose(source: Source) -> Match | None:
    shapes = {name: tensor.shape for name, tensor in source.tensors.items()}
    implied, manifest = source.checkpoint.layout, source.configs.manifest
    asks_for_hf = source.options.from_ == finding.HF
    if source.stated and not asks_for_hf:
        return max((match(layout, shapes) for layout in _made_for(source, source.stated)), key=lambda m: len(m.found))
    if implied and not source.renaming:
        found: Match | None = match(finding.builtin(implied), shapes)
    elif manifest and isinstance(manifest.layout, Layout):
        found = detect(_made_for(source, [manifest.layout]), shapes) or _detect_builtin(source, shapes)
    else:
        found = _detect_builtin(source, shapes)
    if not asks_for_hf or found is None or found.layout.is_hf:
        return found
    cause = f"is in the {found.layout.name} layout, and not in Hugging Face's"
    raise LayoutError(source.where, cause, "Leave out --from hf. It names the layout to read; --to hf is the default.")


def _made_for(source: Source, layouts: list[Layout]) -> list[Layout]:
    """The layouts for the architecture that the config names. Failing that, for each that they serve, in order."""
    named = ARCHITECTURES.get(source.configs.model_type or "")
    if named and (made := finding.serving(layouts, named)):
        return made
    return [
        made for architecture in ARCHITECTURES.values() for made in finding.serving(layouts, architecture)
    ] or layouts


def _detect_builtin(source: Source, shapes: dict[str, Shape]) -> Match | None:
    layouts = [layout for layout in finding.builtins() if layout.format == FOLDER]
    model_type = source.configs.model_type
    if model_type in ARCHITECTURES:
        return detect(_made_for(source, layouts), shapes)
    if model_type is None:
        return detect([layout for layout in layouts if layout.architecture.family == layout.architecture.name], shapes)
    if source.document and "auto_map" in source.document:
        return None

    # Gemma has Llama's names, and GPTBigCode has nanoGPT's. Only the config says that they compute otherwise.
    found = detect([layout for layout in layouts if _shows_own_names(layout, source)], shapes)
    if found and (source.document or catalogue.has_model_type(model_type)):
        name, model_class = found.layout.name, found.layout.architecture.model_class
        cause = f"has the names of the {name} layout, but its config describes a {model_type} model"
        advice = (
            f"Only if it computes exactly as {model_class} does, give --from {name}. --from none writes plain tensors."
        )
        raise LayoutError(source.where, cause, advice)
    return found  # a trainer's own config may call its model anything


def _shows_own_names(layout: Layout, source: Source) -> bool:
    """Whether the source has a layer's tensor that this layout, but not Hugging Face, would call so."""
    own = (rule.stored for rule in layout.rules if rule.stored.text not in layout.architecture.weights)
    return any(name.format(dict.fromkeys(name.indices, 0)) in source.tensors for name in own if name.indices)

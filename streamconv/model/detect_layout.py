"""Which layout a source is in, and which member of the layout's family it is.

A config that names the architecture picks it. With none the tensors do, and the trainer's settings break any tie.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from streamconv.architectures import ARCHITECTURES
from streamconv.core.checkpoint import ConfigSource
from streamconv.core.compact import is_identity
from streamconv.core.prefixes import plain_names
from streamconv.core.tensors import shapes_of
from streamconv.core.views import Shape
from streamconv.errors import ConfigError, LayoutError
from streamconv.hf import catalogue
from streamconv.layout import registry
from streamconv.layout.config.overrides import with_hf_keys
from streamconv.layout.config.read import ConfigInputs, flipped_flags, keys_in, lost_values
from streamconv.layout.matcher import Match, best, match, resembling
from streamconv.layout.schema import FOLDER, Layout
from streamconv.model.language_model import is_named_by_its_code, language_model_of, with_known_class
from streamconv.model.libraries import library_of
from streamconv.model.source import Source


class Detected(NamedTuple):
    """A source's layout, if it has one."""

    source: Source  # as it matched: perhaps without wrappers in its names, or only its language model
    match: Match | None


def detect_layout(source: Source) -> Detected:
    """The layout that --from, the format or streamconv.json names, or else the one that the tensors resemble most."""
    if source.keeps_names:
        return Detected(source, None)
    source = with_known_class(source)
    if (source.stated or not library_of(source)) and (text := language_model_of(source)) is not source:
        detected = _detect(text)
        if detected.match and detected.match.rules and not detected.match.layout.is_hf:
            return detected
    return _detect(source)


def _detect(source: Source) -> Detected:
    found = _choose(source)
    plain = plain_names(source.tensors, inner=True)
    if is_identity(plain):
        return Detected(source, found)
    bare = replace(source, tensors={plain[name]: tensor for name, tensor in source.tensors.items()})
    found_bare = _choose(bare)
    if found_bare and (found is None or len(found_bare.found) > len(found.found)):
        return Detected(bare, found_bare)
    return Detected(source, found)


def _choose(source: Source) -> Match | None:
    shapes = shapes_of(source.tensors)
    implied, manifest = source.checkpoint.layout, source.configs.manifest
    asks_for_hf = source.asked_layout == registry.HF
    if source.stated and not asks_for_hf:
        matches = [match(layout, shapes) for layout in _made_for(source, source.stated)]
        return _by_settings(source, best(matches, shapes))
    if implied and not source.renaming:
        found: Match | None = match(registry.builtin(implied), shapes)
    elif manifest and isinstance(manifest.layout, Layout):
        own = resembling(_made_for(source, [manifest.layout]), shapes)
        found = _by_settings(source, own) or _detect_builtin(source, shapes)
    else:
        found = _detect_builtin(source, shapes)
    if not asks_for_hf or found is None or found.layout.is_hf:
        return found
    cause = f"the checkpoint is in the {found.layout.name} layout, not in Hugging Face's"
    advice = "Remove --from hf. --from is the source's layout, and the output's layout is already --to hf by default."
    raise LayoutError(source.where, cause, advice)


def _made_for(source: Source, layouts: list[Layout]) -> list[Layout]:
    """The layouts for the architecture that the config names. Failing that, for each that they serve, in order."""
    named = ARCHITECTURES.get(source.configs.model_type or "")
    if named and (made := registry.serving(layouts, named)):
        return made
    return registry.for_every_member(layouts)


def _detect_builtin(source: Source, shapes: Mapping[str, Shape]) -> Match | None:
    model_type = source.configs.model_type
    if model_type not in (None, *ARCHITECTURES) and is_named_by_its_code(source):
        return None
    layouts = _made_for(source, [layout for layout in registry.builtins() if layout.format == FOLDER])
    if model_type in ARCHITECTURES:
        return _by_settings(source, resembling(layouts, shapes))
    if model_type is not None:
        # Gemma has Llama's names, and GPTBigCode has nanoGPT's. Only the config says that their outputs would differ.
        layouts = [layout for layout in layouts if _shows_own_names(layout, source)]
    found = _by_settings(source, resembling(layouts, shapes))
    if found is None:
        return None
    fit = model_type and source.hf_config and catalogue.fit(source.hf_config, shapes, library=True, quantized=False)
    if fit and not fit.fault_count:  # some classes are saved under a trainer's names
        return None
    if model_type and (source.hf_config or catalogue.has_model_type(model_type)):  # a trainer's may be any word
        raise _only_the_names_fit(source, found.layout, f"its config describes a {model_type} model")
    if found.layout.known_by and not _has_its_marks(source, found.layout, _settings(source, found.layout)):
        raise _only_the_names_fit(source, found.layout, found.layout.known_by.doubt)
    return found


def _only_the_names_fit(source: Source, layout: Layout, doubt: str) -> LayoutError:
    model_class = layout.architecture.model_class
    advice = f"Only if the model computes exactly what {model_class} computes, add --from {layout.name}."
    cause = f"the tensor names match the {layout.name} layout, but {doubt}"
    return LayoutError(source.where, cause, f"{advice} To write plain tensors without a config, add --from none.")


def _shows_own_names(layout: Layout, source: Source) -> bool:
    """Whether the source has a layer's tensor that this layout, but not Hugging Face, would call so."""
    if layout.is_hf:
        return False
    own = (rule for rule in layout.rules if rule.is_repeated and rule.stored.text not in layout.architecture.weights)
    return any(rule.stored.format(dict.fromkeys(rule.stored.indices, 0)) in source.tensors for rule in own)


def _by_settings(source: Source, matches: list[Match]) -> Match | None:
    """Of the matches that the tensors cannot tell apart, the first that suits the settings; with its flags read."""
    if not matches:
        return None
    if len(matches) == 1 and not matches[0].layout.flags:
        return matches[0]
    by_file = {found.layout.config_file: found.layout for found in matches}
    settings = {name: _settings(source, layout) for name, layout in by_file.items()}

    def suitability(found: Match) -> tuple[int, bool]:
        layout, sources = found.layout, settings[found.layout.config_file]
        marks = 0
        if layout.known_by:
            marks = 1 if _has_its_marks(source, layout, sources) else -1
        return marks, not _loses_a_value(source, layout, sources)

    chosen = max(matches, key=suitability)
    if flipped := flipped_flags(chosen.layout, settings[chosen.layout.config_file], source.overrides):
        return match(replace(chosen.layout, flipped=flipped), source.tensors)
    return chosen


def _loses_a_value(source: Source, layout: Layout, settings: Sequence[ConfigSource]) -> bool:
    """A trainer's key of the same name as Hugging Face's may mean something else, unless its layout declares it."""
    overrides = with_hf_keys(layout, source.overrides)
    keys = {*layout.keys, *overrides, *(keys_in(settings) if layout.is_hf else ())}
    try:
        return bool(lost_values(source.where, layout, ConfigInputs(settings, source.configs.saved, overrides), keys))
    except ConfigError:  # it is raised again if the model is read through the layout
        return False


def _settings(source: Source, layout: Layout) -> list[ConfigSource]:
    return source.configs.for_layout(layout)[0]


def _has_its_marks(source: Source, layout: Layout, settings: Sequence[ConfigSource]) -> bool:
    marks = layout.known_by
    assert marks is not None
    keys = keys_in(source.configs.saved if marks.saved else settings)
    folder = source.checkpoint.folder
    if (marks.file and not folder.has(marks.file)) or (marks.no_file and folder.has(marks.no_file)):
        return False
    return keys.issuperset(marks.has) and keys.isdisjoint(marks.lacks)

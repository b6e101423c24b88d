"""`resolve`: decide what model a source holds, and validate it."""

from collections.abc import Callable
from enum import Enum, auto

from msgspec.structs import replace

from streamconv.architectures import ARCHITECTURES
from streamconv.core.config import Config
from streamconv.core.notes import Note
from streamconv.core.report import Report, TensorStatus, marked
from streamconv.core.tensors import copy_of
from streamconv.errors import LayoutError, MismatchError, SourceError
from streamconv.layout import registry
from streamconv.layout.config.read import ConfigInputs
from streamconv.layout.config.unread_keys import known_to_compute
from streamconv.layout.matcher import Match
from streamconv.model.buffer_checks import buffer_checks
from streamconv.model.config_sources import base_model_type
from streamconv.model.detect_layout import Detected
from streamconv.model.from_layout import read_through_layout, states_head_count
from streamconv.model.language_model import TEXT_ONLY, is_named_by_its_code, text_config_of
from streamconv.model.libraries import enclosing_library, library_of, pipeline_library
from streamconv.model.model import WAIVED, Model
from streamconv.model.source import Source
from streamconv.model.trainers import is_megatrons
from streamconv.model.validate import validate
from streamconv.model.validate_unchecked import refuse_if_doubtful

_ALWAYS_CHECKED = (
    "--unchecked has no effect here, because a trainer's layout, --to, GGUF and `sample` all need every tensor to "
    "match the architecture."
)


class NoLayoutError(LayoutError):
    """A model must be of a known architecture for this, and it fits none."""


class Purpose(Enum):
    """What the model is wanted for, which decides whether it is read through its layout."""

    WRITE = auto()  # a Hugging Face folder, or the nearest thing to one
    REARRANGE = auto()  # another layout, or a forward pass. Only a known architecture can serve
    LOAD = auto()  # a live module, by the source's own names: the module validates them, and not the catalogue


def resolve(source: Source, purpose: Purpose, detect: Callable[[Source], Detected], to: str) -> Model:
    """The model of a source's own checkpoint. `detect` finds its layout, and `to` is the layout that --to names."""
    if not source.checkpoint.files:  # all the weights are in its components
        return replace(validate(source, None).accepted(), library=pipeline_library(source.checkpoint.place))
    if source.checkpoint.obstacle and not source.keeps_names:
        advice = (
            "Convert the original model that this file was made from. To write plain tensors without a config, add "
            "--from none."
        )
        raise SourceError(source.where, source.checkpoint.obstacle, advice)
    if source.checkpoint.incomplete and purpose is not Purpose.REARRANGE and not source.stated:
        source.require_readable()
        return _plain(source)
    matched, found = (source, None) if _is_left_to_the_catalogue(source, purpose) else detect(source)
    if found and (purpose is Purpose.REARRANGE or _needs_its_layout(matched, found, to)):
        return _with_buffer_checks(_mapped(matched, found, to))
    if purpose is not Purpose.LOAD:
        _refuse_if_megatrons(source)
    if purpose is Purpose.REARRANGE:
        raise _fits_no_layout(source)
    source.require_readable()
    library = library_of(source)
    if source.hf_config is None and library is None:
        return _plain(source)
    loaded_by = library or enclosing_library(source)
    result = validate(source, loaded_by, found, by_catalogue=purpose is not Purpose.LOAD)
    if source.keeps_names and (result.renamed or result.model.report.problems()):
        return _plain(source)
    if result.model.unchecked not in (None, WAIVED) and purpose is Purpose.WRITE and loaded_by is None:
        refuse_if_doubtful(result.model)
    return _with_buffer_checks(replace(result.accepted(), library=library))


def resolve_component(source: Source, folder: str) -> Model:
    """The model in a subfolder of a pipeline or of a sentence-transformers folder."""
    source.require_readable()
    library = library_of(source)
    if library is None:
        advice = "Download or save the whole folder again."
        raise SourceError(source.where, "this component's folder has no config file", advice)
    library = replace(library, weights=replace(library.weights, folder=folder))
    return replace(validate(source, library).accepted(), library=library)


def _mapped(source: Source, found: Match, to: str) -> Model:
    try:
        return read_through_layout(source, found, to)
    except MismatchError as error:
        if source.may_be_unchecked:
            error.advice += f" {_ALWAYS_CHECKED}"
        raise


def _is_left_to_the_catalogue(source: Source, purpose: Purpose) -> bool:
    """Whether it has Hugging Face's names and no use for a layout. Matching 100,000 names takes time and memory."""
    if purpose is Purpose.REARRANGE or source.stated or source.configs.manifest:
        return False
    architecture = source.hf_config.architecture if source.hf_config else None
    return bool(architecture and architecture.has_irregular_releases and architecture.embedding in source.tensors)


def _needs_its_layout(source: Source, found: Match, to: str) -> bool:
    """Whether it must be read through the layout. Hugging Face's names need that only for a config to be built."""
    if source.stated:
        return True
    if source.hf_config is not None:
        return not found.layout.is_hf and not is_named_by_its_code(source)
    if not found.layout.is_hf:
        return True
    if base_model_type(source.configs.saved) not in (None, found.layout.architecture.name):
        return False  # many classes have Llama's names
    return bool(source.overrides) or states_head_count(source, found.layout, to)


def _refuse_if_megatrons(source: Source) -> None:
    """No program loads Megatron's tensors as they are named, unless they are in a library's own folder."""
    if source.keeps_names or source.renaming or library_of(source) or not is_megatrons(source.checkpoint):
        return
    settings = known_to_compute(ConfigInputs(source.configs.saved, source.configs.saved, {}))
    named = f"its config describes a {source.hf_config.model_type} model" if source.hf_config else None
    cause = "this Megatron checkpoint does not match any supported architecture" + (f", and {named}" if named else "")
    cause += ". These settings are not supported:" if settings else ""
    advice = (
        f"From Megatron, streamconv converts {', '.join(_of_megatron())}. To write plain tensors without a config, "
        "add --from none."
    )
    raise NoLayoutError(source.where, cause, advice, [str(key) for key in settings])


def _of_megatron() -> list[str]:
    layouts = registry.load("megatron")
    assert isinstance(layouts, list)
    return list(dict.fromkeys(layout.architecture.name for layout in registry.for_every_member(layouts)))


def _fits_no_layout(source: Source) -> LayoutError:
    source.refuse_if_quantized()
    source.require_readable()
    model_type, known = source.configs.model_type, ", ".join(ARCHITECTURES)
    if text := text_config_of(source.hf_config):
        cause = (
            f"this is a multimodal {model_type} model, and layouts support only its language model ({text.model_type})"
        )
        advice = f"Add {TEXT_ONLY} to convert only the language model."
        return LayoutError(source.where, cause, advice, arguments=[TEXT_ONLY])
    if model_type and model_type not in ARCHITECTURES:
        cause = f"this is a {model_type} model, and layouts support only these architectures: {known}"
        advice = "Remove --to, or pass it a layout file that has no `architecture` key."
        return NoLayoutError(source.where, cause, advice)
    advice = (
        "Draft a layout with `streamconv layouts --draft SRC > mine.toml`, review it, and then add --from mine.toml"
    )
    return NoLayoutError(source.where, f"the tensor names do not match any built-in layout for {known}", advice)


def _with_buffer_checks(model: Model) -> Model:
    return replace(model, checks=[*model.checks, *buffer_checks(model)])


def _plain(source: Source) -> Model:
    notes = []
    if source.hf_config is not None:
        why = "because the tensors' stored names do not match the class that it names"
        notes.append(Note("config", f"{source.class_origin} is left out of the output, {why}."))
    elif any(config.binding for config in source.configs.saved):  # which names only the nearest architecture
        source = replace(source, configs=replace(source.configs, model_type=None))
    return Model(
        source=source,
        tensors={name: copy_of(name, tensor) for name, tensor in source.tensors.items()},
        config=Config(str(source.where)),
        files=source.configs.files,
        report=source.report.then(Report(marked(TensorStatus.MAPPED, source.tensors.keys()))),
        checks=source.checks(source.report),
        notes=notes,
    )

"""`resolve`: from a source's checkpoints to the one of four kinds of model that they hold. Every verb starts here."""

from enum import Enum, auto
from functools import partial
from typing import Any

from msgspec.structs import replace

from streamconv.architectures import ARCHITECTURES
from streamconv.core.config import Config
from streamconv.core.file_names import CONFIG
from streamconv.core.notes import Note
from streamconv.core.report import Fate, Report, fated
from streamconv.core.tensors import copy_of
from streamconv.errors import LayoutError, SourceError
from streamconv.mapping.matching import Match
from streamconv.mapping.rules import Layout
from streamconv.model.advice import for_mismatch
from streamconv.model.buffer_checks import buffer_checks
from streamconv.model.choice import choose_layout
from streamconv.model.doubts import require_no_doubt
from streamconv.model.held import Holding
from streamconv.model.holding import hold
from streamconv.model.kinds import JoinedWeights, LibraryFolder, Model, PlainTensors
from streamconv.model.known import known_model, states_head_count
from streamconv.model.libraries import Library, enclosing_library, library_of, pipeline_library
from streamconv.model.lora.merging import with_adapter
from streamconv.model.opening import Opened
from streamconv.model.saved_configs import base_model_type
from streamconv.model.source import Source, prepare, require_patterns_match
from streamconv.options import Options


class Purpose(Enum):
    WRITE = auto()  # a Hugging Face folder, or the nearest thing to one
    REARRANGE = auto()  # another layout, which only a known model can take
    LOAD = auto()  # a live module, by the source's own names: the module judges them, and not the catalogue


def resolve(
    opened: Opened, options: Options, purpose: Purpose, *, dequantize: bool, layout: Layout | None = None
) -> Model:
    """The model, with any adapter merged into it. A `layout` takes the place of the one that is named or detected."""
    if purpose is not Purpose.WRITE:
        opened.require_no_unmerged_adapter(options)
    base_with = partial(_resolve_base, opened, purpose=purpose, dequantize=dequantize, layout=layout)
    if opened.adapter is None:
        model = base_with(options)
    else:
        model = with_adapter(base_with, options, opened.adapter, converts_any_dtype=dequantize)
    return replace(model, checks=[*model.checks, *buffer_checks(model)])


def _resolve_base(
    opened: Opened, options: Options, *, purpose: Purpose, dequantize: bool, layout: Layout | None
) -> Model:
    adapter = opened.adapter
    drops = [own for own in options.drop if not (adapter and adapter.has_a_match_for(own))]
    require_patterns_match(opened.whole, drop=drops, keep=options.keep)
    source = _with_own_settings(prepare(opened.own, options, dequantize=dequantize), options, CONFIG)
    if layout:
        source = replace(source, stated=[layout], options=replace(source.options, from_=layout.name))
    if opened.own.files:
        model = _resolve_own(source, purpose)
    else:
        model = _library_folder(source, hold(source, None), pipeline_library(opened.own.place))
    if not isinstance(model, LibraryFolder) or purpose is not Purpose.WRITE:
        return _require_tensors(model)
    components = []
    for folder, checkpoint in opened.components.items():
        own_options = Options(drop=options.drop, keep=options.keep, from_=options.from_ if source.keeps_names else None)
        component = prepare(checkpoint, own_options, dequantize=dequantize, folder=folder)
        components.append(_component(_with_own_settings(component, options, folder + CONFIG), folder))
    return replace(model, components=components) if components else _require_tensors(model)


def _with_own_settings(source: Source, options: Options, name: str) -> Source:
    """The source, with what --set FILE:KEY gives for its class's config, so that the checks see that too."""
    if source.document is None:
        return source
    return replace(source, options=replace(source.options, set=source.options.set | options.set_in_files.get(name, {})))


def _resolve_own(source: Source, purpose: Purpose) -> Model:
    if source.checkpoint.incomplete and purpose is not Purpose.REARRANGE and not source.stated:
        source.require_readable()
        return _plain(source)
    matched, found = choose_layout(source)
    if found and (purpose is Purpose.REARRANGE or _needs_its_layout(matched, found)):
        return known_model(matched, found)
    if purpose is Purpose.REARRANGE:
        raise _fits_no_layout(source)
    source.require_readable()
    library = library_of(source)
    if source.document is None and library is None:
        return _plain(source)
    judged_as = library or enclosing_library(source)
    held = hold(source, judged_as, by_catalogue=purpose is not Purpose.LOAD)
    if source.keeps_names and (held.renamed or held.report.problems()):
        return _plain(source)
    if library:
        return _library_folder(source, held, library)
    if held.unchecked and purpose is Purpose.WRITE and judged_as is None:
        require_no_doubt(source, held)
    return JoinedWeights(**_fields(source, held))


def _needs_its_layout(source: Source, found: Match) -> bool:
    """Whether it must be read through the layout. Hugging Face's names need that only for a config to be built."""
    if source.stated:
        return True
    if source.document is not None:
        return not found.layout.is_hf and "auto_map" not in source.document
    if not found.layout.is_hf:
        return True
    if base_model_type(source.configs.saved) not in (None, found.layout.architecture.name):
        return False  # many classes have Llama's names
    return bool(source.options.set) or states_head_count(source, found.layout)


def _fits_no_layout(source: Source) -> LayoutError:
    source.refuse_if_quantized()
    source.require_readable()
    model_type, known = source.configs.model_type, ", ".join(ARCHITECTURES)
    if model_type and model_type not in ARCHITECTURES:
        cause = f"is a {model_type} model, and layouts describe only {known}"
        return LayoutError(source.where, cause, "Leave out --to, or give it a layout that only renames.")
    advice = "Give --from a layout that names an architecture; docs/layouts.md shows how to write one."
    return LayoutError(source.where, f"its tensors' names fit no layout of {known}", advice)


def _component(source: Source, folder: str) -> LibraryFolder:
    source.require_readable()
    library = library_of(source)
    if library is None:
        raise SourceError(source.where, "has no config of its library beside it", "Fetch or save the folder again.")
    library = replace(library, weights=replace(library.weights, folder=folder))
    return _library_folder(source, hold(source, library), library)


def _library_folder(source: Source, held: Holding, library: Library) -> LibraryFolder:
    return LibraryFolder(library=library, **_fields(source, held))


def _fields(source: Source, held: Holding) -> dict[str, Any]:
    """Those of `HeldWeights`, once the weights prove to be their class's."""
    report, model_class = source.report.then(held.report), held.model_class or "model"
    if report.problems():  # advice may read the catalogue
        advice = held.advice or for_mismatch(report, model_class, source.checkpoint, held.document)
        if held.advice and report.missing and source.checkpoint.if_missing:  # a frozen head looks like another class
            advice = f"{source.checkpoint.if_missing} If nothing was left out: {held.advice}"
        report.require_clean(source.where, f"is not the {model_class} that its config describes:", advice)
    return {
        "source": source,
        "tensors": held.tensors,
        "config": held.config,
        "report": report,
        "checks": source.checks(report) + held.checks,
        "notes": held.notes,
        "document": held.document,
        "model_class": held.model_class,
        "unchecked": held.unchecked,
        "layout": held.layout,
        "ties": held.ties,
    }


def _plain(source: Source) -> PlainTensors:
    notes: list[Note] = []
    if source.document is not None and source.configs.class_config:
        notes.append(
            Note("config", f"{source.configs.class_config.origin} is left out: as they stand, they are not its model.")
        )
    return PlainTensors(
        source=source,
        tensors={name: copy_of(name, tensor) for name, tensor in source.tensors.items()},
        config=Config(str(source.where)),
        report=source.report.then(Report(fated(Fate.MAPPED, source.tensors.keys()))),
        checks=source.checks(source.report),
        notes=notes,
    )


def _require_tensors(model: Model) -> Model:
    if not model.tensors:
        raise SourceError(model.source.where, "holds no tensors", "Name the weights' file or folder, or drop less.")
    return model

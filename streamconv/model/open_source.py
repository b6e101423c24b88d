"""Open a source: its own checkpoint, and those in the subfolders that a pipeline or its like lists."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.checksums import Checksums
from streamconv.core.file_names import (
    CONFIG,
    MODULES,
    PIPELINE,
    WEIGHTS_KEY,
    library_weights,
)
from streamconv.core.files import Place
from streamconv.core.pipeline_index import inner_path, listed_folders
from streamconv.core.sources import Sources
from streamconv.errors import ReadOptionError, SourceError
from streamconv.formats.detect import find_run, locate, open_place
from streamconv.formats.discovery.library import library_files
from streamconv.layout.registry import NO_LAYOUT
from streamconv.memory import costs, guard
from streamconv.model.adapter.open_adapter import Adapter, open_adapter
from streamconv.model.config_sources import in_its_folder
from streamconv.model.unread_weights import (
    has_a_merged_adapter,
    require_all_of_the_adapter,
    require_no_scales,
    require_no_unmerged_adapter,
)
from streamconv.options import Options
from streamconv.storage.documents import read_document
from streamconv.storage.local import is_same_place
from streamconv.support import limits
from streamconv.support.text import counted

_ROUTER = "router_config.json"  # of a sentence-transformers module that has a subfolder for each of its own


class OpenedSource(Struct, frozen=True, dict=True):
    """A source's checkpoints. Only a pipeline or a sentence-transformers folder has more than its own."""

    named: Place  # as the user gave it
    main: Checkpoint  # without tensors, where all the weights are in subfolders
    components: dict[str, Checkpoint]  # by folder, such as `unet/`
    adapter: Adapter | None = None
    averaged: list[OpenedSource] = []  # the run's older steps from the oldest, then the sources of --average
    options: Options | None = None  # of one of those: how it is to be read
    step: int | None = None  # that --average-last chose

    def require_no_unmerged_adapter(self, options: Options) -> None:
        """Refuse a folder that holds an adapter with its base, unless that adapter is merged or ignored."""
        require_no_unmerged_adapter(self.named, self.main, self.adapter.checkpoint if self.adapter else None, options)

    @cached_property
    def sources(self) -> Sources:
        """All that has been opened."""
        others = [each.sources for each in (*self.averaged, self.adapter) if each]
        return sum(others, Sources([self.whole]))

    @cached_property
    def whole(self) -> Checkpoint:
        """All of them as one, with the folder in front of each component's names."""
        if not self.components:
            return self.main
        models = {"": self.main} | self.components
        return replace(
            self.main,
            tensors={at + name: tensor for at, each in models.items() for name, tensor in each.tensors.items()},
            dropped={at + name: why for at, each in models.items() for name, why in each.dropped.items()},
            unreadable={at + name: why for at, each in models.items() for name, why in each.unreadable.items()},
            files=[file for each in models.values() for file in each.files],
            checksums=Checksums(*(each.checksums for each in models.values())),
            parsing_memory=max(each.parsing_memory for each in models.values()),
        )


def open_source(location: str, options: Options) -> OpenedSource:
    """Read the headers of a source, of those to average with it, and of the adapter that --lora names."""
    named, count = locate(location), options.for_transforms.get("average_last")
    *older, newest = _last_steps(named, count, options) if count else [options.step]
    alike = replace(options, for_transforms={})
    others = [(named, replace(alike, step=step)) for step in older]
    for place in map(locate, options.for_transforms.get("average", ())):
        others.append((place, _options_for(place, replace(alike, step=None))))
    is_anothers_key = any(own.key for _, own in others) and _describes_itself(named)
    own_options = replace(options, step=newest, key=None if is_anothers_key else options.key)
    opened = replace(_open(named, own_options), step=newest if count else None)
    averaged: list[OpenedSource] = []
    for place, own in others:
        guard.keep(costs.TENSOR_AT_LEAST * sum(each.sources.tensor_count for each in (opened, *averaged)))
        averaged.append(replace(_open(place, own), options=own, step=own.step))
    return replace(opened, averaged=averaged)


def _last_steps(run: Place, count: int, options: Options) -> list[int]:
    """The newest steps of a run that are complete, up to --step, from the oldest."""
    found = find_run(run)
    if found is None:
        advice = "Set SRC to the folder that contains the steps, or add each other checkpoint with --average."
        if options.lora is not None:
            advice = (
                "To average an adapter's steps, first convert the adapter's run folder alone with --average-last, and "
                "pass the result as --lora."
            )
        cause = "this is not a training run's folder, so there are no steps for --average-last"
        raise ReadOptionError(run, cause, advice)
    steps = sorted(number for number, step in found.steps.items() if not step.lacks)
    states = [f"step {number}: {state}" for number, state in found.states.items()]
    if options.step is not None and options.step not in steps:
        advice = "Set --step to one of the complete steps."
        raise ReadOptionError(run, f"this run has no complete step {options.step}:", advice, states)
    steps = [number for number in steps if options.step is None or number <= options.step]
    if len(steps) < count:
        cause = f"--average-last asks for {count} steps, but this run has only {counted(len(steps), 'complete step')}"
        cause += ":" if options.step is None else f" up to --step {options.step}:"
        more = "wait for the trainer to save more steps" if options.step is None else "a later --step"
        advice = f"Use a smaller --average-last, or {more}."
        raise ReadOptionError(run, cause, advice, states)
    return steps[-count:]


def _options_for(place: Place, options: Options) -> Options:
    """How to read a source of --average: as SRC is read, unless it says that itself."""
    if not _describes_itself(place):
        return options
    from_ = options.from_ if options.from_ == NO_LAYOUT else None
    masters = options.master_weights and find_run(place) is not None  # as a Trainer's checkpoint under DeepSpeed is
    return replace(options, from_=from_, config=None, config_values=None, key=None, master_weights=masters)


def _describes_itself(place: Place) -> bool:
    """Whether it is a library's folder or a GGUF file."""
    return place.name.endswith(".gguf") or (place.is_folder() and place.has(CONFIG) and bool(library_files(place)))


def _open(named: Place, options: Options) -> OpenedSource:
    if named.is_folder() and (named.has(PIPELINE) or (named.has(MODULES) and not library_files(named))):
        routes = [name for name in named.names() if (named / name).has(CONFIG)] if named.has(_ROUTER) else []
        components = _components(named, [*listed_folders(named), *routes])
        if components:
            return OpenedSource(named, _pipeline(named, options), components)
    adapter = None
    if options.lora is not None:  # --step is refused only where it cannot be the source's
        is_of_the_source = options.step is not None and find_run(named)
        adapter = open_adapter(options.lora, replace(options, step=None) if is_of_the_source else options)
    own = in_its_folder(open_place(_named_weights(named) or named, options))
    require_no_scales(own, options)
    if adapter:
        _require_fit_to_merge(own, adapter, options)
    trained = adapter.sentence_folder if adapter else None
    folder = trained or own.folder
    listed = listed_folders(folder) if trained or library_weights(own.place.name) else ()
    return OpenedSource(
        named, own, _components(folder, (path for path in listed if not options.ignores(path))), adapter
    )


def _require_fit_to_merge(own: Checkpoint, adapter: Adapter, options: Options) -> None:
    if is_same_place(adapter.checkpoint.folder, own.folder) and has_a_merged_adapter(own):
        cause = "torchtune has already merged this adapter into the weights in this folder"
        raise ReadOptionError(own.folder, cause, "Remove --lora, or set SRC to the original base model.")
    require_all_of_the_adapter(adapter.checkpoint, own, options)


def _named_weights(place: Place) -> Place | None:
    """The file that a folder's config.json tells transformers to load, whatever else lies there."""
    file = place.find(CONFIG) if place.is_folder() else None
    if file is None or WEIGHTS_KEY.encode() not in file.read(0, limits.CONFIG_BYTES):
        return None
    name = read_document(file).get(WEIGHTS_KEY)
    if not isinstance(name, str) or not name or inner_path(name) != name or "/" in name:
        return None
    return place / name if place.has(name) else None


def _components(folder: Place, paths: Iterable[str]) -> dict[str, Checkpoint]:
    """Those of the subfolders that hold weights for a library."""
    present = (path for path in paths if not folder.names() or (folder / path).is_folder())
    has_library = (path for path in present if folder.has(MODULES) or (folder / path).has(CONFIG))
    return {f"{path}/": open_place(folder / path, Options()) for path in has_library if library_files(folder / path)}


def _pipeline(folder: Place, options: Options) -> Checkpoint:
    unfit = {
        "--from": options.from_ not in (None, "none"),
        "--to": options.to != "hf",
        "--config": options.has_config,
        "--key": options.key is not None,
        "--step": options.step is not None,
        "--master-weights": options.master_weights,
        "--lora": options.lora is not None,
        "--tokenizer": options.tokenizer is not None,
    }
    if flags := [flag for flag, given in unfit.items() if given]:
        cause = f"this is a pipeline of several models, but {flags[0]} applies to a single model"
        raise SourceError(folder, cause, f"Remove {flags[0]}, or set SRC to the subfolder of one component.")
    return Checkpoint(place=folder, format="a pipeline", tensors={}, files=[])

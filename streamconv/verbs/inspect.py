"""`inspect`: what a source is, even where it could not be converted as it stands."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from math import prod

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.config import Value
from streamconv.core.names import covering
from streamconv.core.report import Report
from streamconv.core.result import Result
from streamconv.core.tensors import Stored, shown_shape
from streamconv.errors import ConfigError, LayoutError, MismatchError, SourceError, StreamconvError
from streamconv.formats.detect import locate
from streamconv.formats.discovery.run_table import RunError
from streamconv.formats.torch.state_dicts import SeveralWeightsError
from streamconv.layout.matcher import Match
from streamconv.layout.registry import NO_LAYOUT
from streamconv.model.detect_layout import detect_layout
from streamconv.model.libraries import Loader, library_of
from streamconv.model.open_source import open_source
from streamconv.model.source import Source
from streamconv.options import Options
from streamconv.planning.planner import make_plan, pipeline_for, shown_values
from streamconv.storage.documents import read_document
from streamconv.transforms.pipeline import Pipeline

_MOST_DETAILS = 60


class Amount(Struct, frozen=True):
    """How much a source stores in one dtype."""

    tensors: int = 0
    parameters: int = 0
    bytes: int = 0


class Inspection(Result, Struct, frozen=True, kw_only=True):
    """What `inspect` found."""

    source: Checkpoint
    kind: str | None = None  # of model; None where there is an obstacle
    layout: str = NO_LAYOUT
    architecture: str | None = None
    config: dict[str, Value] = {}
    report: Report | None = None
    refusal: StreamconvError | None = None  # the error that `convert` would raise with these options
    buffers: frozenset[str] = frozenset()  # what its layout knows to be no weights, even where a copy keeps them
    quantization: str | None = None  # the scheme, such as bitsandbytes
    adapter_base: str | None = None  # of a PEFT adapter: the model that it names, or "" if it names none

    @property
    def obstacle(self) -> str | None:
        """Why `convert` would refuse it with these options."""
        return None if self.refusal is None else "\n".join(self.refusal.lines(_MOST_DETAILS, "not shown"))

    @property
    def dtypes(self) -> dict[str, Amount]:
        """What it stores in each dtype, the most bytes first. A tied weight counts once, and what is dropped never."""
        report = self.report or Report()
        left_out = {*report.dropped, *report.tied, *self.buffers}
        amounts: dict[str, Amount] = {}
        for tensor in _once_each(tensor for name, tensor in self.source.tensors.items() if name not in left_out):
            so_far = amounts.get(tensor.dtype.name, Amount())
            amounts[tensor.dtype.name] = Amount(
                so_far.tensors + 1, so_far.parameters + prod(shown_shape(tensor)), so_far.bytes + tensor.nbytes
            )
        return dict(sorted(amounts.items(), key=lambda entry: -entry[1].bytes))


def _once_each(tensors: Iterable[Stored]) -> Iterator[Stored]:
    """Without those that are a second name for the same bytes."""
    seen = set()
    for tensor in tensors:
        first = next(iter(tensor.chunks), None)
        place = (id(first.file), first.offset, tensor.nbytes, first.strides) if first and tensor.nbytes else None
        if place is None or place not in seen:
            seen.add(place)
            yield tensor


def inspect(location: str, options: Options) -> Inspection:
    """Describe a source. A refusal is not raised, but becomes the result's `obstacle`."""
    try:
        opened = open_source(location, options)
    except SeveralWeightsError as error:
        if options.key is not None:
            raise
        return replace(inspect(location, replace(options, key=error.likeliest)), kind=None, refusal=error)
    except RunError as error:
        run = Checkpoint(place=locate(location), format=error.kind, tensors={}, files=[], steps=error.steps)
        return Inspection(source=run, refusal=error)
    pipeline = pipeline_for(opened, options, online=False)
    try:
        plan = make_plan(pipeline, None)
    except StreamconvError as error:
        return _refused(pipeline, error)
    found = _as_far_as_known(pipeline)
    config = plan.config or found.config
    return replace(found, kind=plan.kind, architecture=plan.architecture, config=config, report=plan.report)


def _refused(pipeline: Pipeline, error: StreamconvError) -> Inspection:
    """The nearest layout's architecture is not that of a model which it rules out. Only a class's config names that."""
    found = replace(_as_far_as_known(pipeline), refusal=error.with_traceback(None))
    if isinstance(error, MismatchError):
        found = replace(found, report=error.report)
    is_ruled_out = isinstance(error, MismatchError | ConfigError | LayoutError) and not error.arguments
    if found.architecture and (is_ruled_out or found.source.obstacle):
        config = pipeline.stored.hf_config
        return replace(found, architecture=pipeline.stored.configs.model_type if config else None)
    return found


def _as_far_as_known(pipeline: Pipeline) -> Inspection:
    """What the stages before `resolve` found, which is all that there is to show if the model is refused."""
    found = Inspection(source=pipeline.opened.whole)
    with suppress(StreamconvError):  # planning has met the same error, and reports it
        configs = pipeline.stored.configs
        shown = filter(None, [configs.given or configs.json, *configs.saved])
        config = shown_values({key: Value(v, each.origin) for each in shown for key, v in each.values.items()})
        found = replace(found, architecture=configs.model_type, config=config, report=pipeline.stored.report)
        found = replace(found, quantization=pipeline.stored.quantizer, adapter_base=_adapter_base(pipeline.stored))
        try:
            source, match = pipeline.detected
        except (SourceError, MismatchError):  # it cannot be dequantized, but its names may still show a layout
            source, match = detect_layout(pipeline.stored)
        found = replace(found, report=source.report)
        if match:
            found = replace(found, layout=match.layout.name, architecture=match.layout.architecture.name)
            found = replace(found, buffers=_buffers(match, source.tensors))
    return found


def _adapter_base(source: Source) -> str | None:
    library = library_of(source)
    if library is None or library.loader is not Loader.PEFT:
        return None
    settings = read_document((source.checkpoint.folder / library.config_file).open())
    return str(settings.get("base_model_name_or_path") or "")


def _buffers(match: Match, names: Iterable[str]) -> frozenset[str]:
    strays = (name for name in names if name not in match.found)
    return frozenset(name for name in strays if covering(match.layout.drop, name.removeprefix(match.prefix)))

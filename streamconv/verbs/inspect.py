"""`inspect`: what a source is, even where it could not be converted as it stands."""

from msgspec import Struct

from streamconv.architectures.base import Value
from streamconv.core.checkpoint import Checkpoint
from streamconv.core.report import Report
from streamconv.errors import StreamconvError
from streamconv.formats.detect import locate, open_checkpoint
from streamconv.formats.llmc.runs import RunError
from streamconv.model.choice import choose_layout
from streamconv.model.source import NO_LAYOUT, Source
from streamconv.options import Options
from streamconv.planning.target import make_target


class Inspection(Struct):
    source: Checkpoint
    layout: str = NO_LAYOUT
    architecture: str | None = None
    config: dict[str, Value] = {}
    report: Report | None = None
    obstacle: str | None = None  # why `convert` would refuse it with these options


def inspect_source(location: str, options: Options) -> Inspection:
    try:
        result = Inspection(open_checkpoint(location, options))
    except RunError as error:
        return Inspection(Checkpoint(locate(location), "llm.c run", {}, [], steps=error.steps), obstacle=str(error))
    try:
        _describe(result, Source(result.source, options, casting=False))
    except StreamconvError as error:
        result.obstacle = str(error)
    return result


def _describe(result: Inspection, source: Source) -> None:
    """Fill it in step by step, so that what is known before an obstacle stays."""
    result.report, result.architecture = source.report, source.configs.model_type
    for settings in filter(None, [source.configs.json, *source.checkpoint.configs]):
        result.config |= {key: Value(value, settings.origin) for key, value in settings.values.items()}
    if found := choose_layout(source):
        result.layout, result.architecture = found.layout.name, found.layout.model.name
    target = make_target(source, found, [])
    if target.model.architecture:
        result.config = target.model.config_values
    if target.layout:
        target.layout.model.hf_config(target.model.config)

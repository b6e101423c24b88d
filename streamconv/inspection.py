"""`inspect`: what a source is, even where it could not be converted as it stands."""

from msgspec import Struct

from streamconv.architectures.base import Value
from streamconv.errors import StreamconvError
from streamconv.options import Options
from streamconv.planning.source import NO_LAYOUT, Source
from streamconv.report import Report
from streamconv.tensors import Checkpoint


class Inspection(Struct):
    source: Checkpoint
    layout: str = NO_LAYOUT
    architecture: str | None = None
    config: dict[str, Value] = {}
    report: Report | None = None
    obstacle: str | None = None  # why `convert` would refuse it with these options


def inspect_checkpoint(checkpoint: Checkpoint, options: Options) -> Inspection:
    found = Inspection(checkpoint)
    try:
        source = Source(checkpoint, options, casting=False)
        found.report, found.architecture = source.report, source.configs.model_type
        if source.found:
            found.layout, found.architecture = source.found.layout.name, source.found.layout.model.name
        stated = [*checkpoint.settings, *filter(None, [source.configs.json])]
        found.config = {
            key: Value(value, settings.origin) for settings in stated for key, value in settings.values.items()
        }
        passes_through = source.passes_through
        model = source.as_stored() if passes_through else source.through_layout()
        if model.architecture:
            found.config = model.config_values
        if model.architecture and not passes_through:
            model.architecture.hf_config(model.config)
    except StreamconvError as error:
        found.obstacle = str(error)
    return found

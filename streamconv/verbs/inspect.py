"""`inspect`: what a source is, even where it could not be converted as it stands."""

from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.config import Value
from streamconv.core.report import Report
from streamconv.errors import MismatchError, StreamconvError
from streamconv.formats.detect import locate
from streamconv.formats.runs import RunError
from streamconv.formats.torch.state_dicts import SeveralWeightsError
from streamconv.mapping.finding import NO_LAYOUT
from streamconv.model.choice import choose_layout
from streamconv.model.opening import Opened, open_source
from streamconv.model.source import prepare
from streamconv.options import Options
from streamconv.planning.planner import make_plan


class Inspection(Struct, frozen=True, kw_only=True):
    source: Checkpoint
    kind: str | None = None  # of model; None where there is an obstacle
    layout: str = NO_LAYOUT
    architecture: str | None = None
    config: dict[str, Value] = {}
    report: Report | None = None
    obstacle: str | None = None  # why `convert` would refuse it with these options


def inspect(location: str, options: Options) -> Inspection:
    try:
        opened = open_source(location, options)
    except SeveralWeightsError as error:
        if options.key is not None:
            raise
        return replace(inspect(location, replace(options, key=error.likeliest)), kind=None, obstacle=str(error))
    except RunError as error:
        run = Checkpoint(place=locate(location), format=error.kind, tensors={}, files=[], steps=error.steps)
        return Inspection(source=run, obstacle=str(error))
    found = _as_far_as_known(opened, options)
    try:
        plan = make_plan(opened, options, None, online=False)
    except MismatchError as error:
        return replace(found, report=error.report, obstacle=str(error))
    except StreamconvError as error:
        return replace(found, obstacle=str(error))
    config = plan.config or found.config
    return replace(found, kind=plan.kind, architecture=plan.architecture, config=config, report=plan.report)


def _as_far_as_known(opened: Opened, options: Options) -> Inspection:
    """What the configs and the names say, which is all that there is to show if the model is refused."""
    found = Inspection(source=opened.whole)
    with suppress(StreamconvError):  # planning meets the same error, and reports it
        source = prepare(opened.own, options, dequantize=False)
        configs = filter(None, [source.configs.given or source.configs.json, *source.configs.saved])
        config = {key: Value(value, each.origin) for each in configs for key, value in each.values.items()}
        found = replace(found, architecture=source.configs.model_type, config=config, report=source.report)
        _, match = choose_layout(source)
        if match:
            found = replace(found, layout=match.layout.name, architecture=match.layout.architecture.name)
    return found

"""The verbs. Each imports what it needs when called, so that `--help` and `plan` start at once."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING, Any, overload

from streamconv.errors import DestinationError, LayoutError, os_errors

if TYPE_CHECKING:
    import torch

    from streamconv.core.checkpoint import Checkpoint
    from streamconv.core.plans import Plan
    from streamconv.options import Options
    from streamconv.support.progress import Progress
    from streamconv.verbs.convert import Conversion
    from streamconv.verbs.inspect import Inspection
    from streamconv.verbs.load_into import LoadReport
    from streamconv.verbs.sample import Sample
    from streamconv.verbs.verify import Verification

StrPath = str | os.PathLike[str]
DEFAULT_PROMPT = "The history of the city begins"
_UNREACHABLE = "Check the path and its permissions."


def inspect(source: StrPath, **options: Any) -> Inspection:
    """What the source is: its format, layout, config and tensors."""
    from streamconv.options import parse_options
    from streamconv.verbs.inspect import inspect_source

    return inspect_source(os.fspath(source), parse_options(options))


def plan(source: StrPath, destination: StrPath | None = None, **options: Any) -> Plan:
    """What `convert` would do. It reads headers only, writes nothing, and fetches no tokenizer."""
    from msgspec.structs import replace

    from streamconv.planning.planner import make_plan
    from streamconv.publishing.destination import Destination

    checkpoint, parsed = _open(source, options)
    planned = make_plan(checkpoint, parsed, online=False)
    target = Destination("." if destination is None else os.fspath(destination), is_folder=planned.is_folder)
    with os_errors(DestinationError, target, _UNREACHABLE):
        planned = replace(planned, disk_free=target.free_space())
        if destination is None:
            return planned
        target.refuse_if_source(planned)
        try:
            target.require_room(overwrite=parsed.overwrite)
            planned.notes.extend(target.losses(planned))
        except DestinationError as refusal:
            planned.notes.append(f"convert would refuse: {refusal.where} {refusal.cause}. {refusal.advice}")
    return replace(planned, destination=str(target))


def convert(source: StrPath, destination: StrPath, *, progress: Progress | None = None, **options: Any) -> Conversion:
    """Write the destination whole or not at all. After an interruption, the same call goes on."""
    started = time.perf_counter()
    from msgspec.structs import replace

    from streamconv.planning.planner import make_plan
    from streamconv.publishing.destination import Destination
    from streamconv.publishing.upload import Upload
    from streamconv.support.progress import Meter, peak_rss
    from streamconv.verbs.convert import Conversion, execute

    checkpoint, parsed = _open(source, options)
    upload = Upload(parsed.push_to_hub, public=parsed.public) if parsed.push_to_hub else None
    planned = replace(make_plan(checkpoint, parsed, online=True), destination=os.fspath(destination))
    target = Destination(os.fspath(destination), is_folder=planned.is_folder)
    meter = Meter(sum(file.size for file in planned.files), progress)
    resumed = execute(planned, target, parsed, meter)
    result = Conversion(planned, time.perf_counter() - started, meter.total - resumed, resumed, peak_rss())
    if upload:
        files = (
            {name: target.path / name for name in planned.names}
            if planned.is_folder
            else {target.path.name: target.path}
        )
        result.url = upload.send(files, target, planned.notes)
    return result


def verify(source: StrPath, destination: StrPath, *, progress: Progress | None = None, **options: Any) -> Verification:
    """Compare every element of the destination with what the source gives, or raise `VerificationError`."""
    started = time.perf_counter()
    from msgspec.structs import replace

    from streamconv.planning.planner import make_plan
    from streamconv.support.progress import Meter, peak_rss
    from streamconv.verbs.verify import Verification, verify_destination

    planned = replace(
        make_plan(*_open(source, options), online=False, verifying=True), destination=os.fspath(destination)
    )
    meter = Meter(sum(file.size - len(file.header) for file in planned.files), progress)
    values, notes = verify_destination(planned, os.fspath(destination), meter)
    return Verification(planned, time.perf_counter() - started, peak_rss(), values, notes)


def load_into(
    module: torch.nn.Module, source: StrPath, layout: StrPath | None = None, *, strict: bool = True, **options: Any
) -> LoadReport:
    """Stream the source into the module, whose names follow `layout`. On a mismatch the module is untouched."""
    from streamconv.verbs.load_into import load

    checkpoint, parsed = _open(source, options)
    return load(module, checkpoint, None if layout is None else os.fspath(layout), parsed, strict=strict)


def sample(folder: StrPath, prompt: str = DEFAULT_PROMPT) -> Sample:
    """Continue the prompt with a converted model, and measure its perplexity on a fixed paragraph."""
    from streamconv.verbs.sample import sample_from

    return sample_from(os.fspath(folder), prompt)


@overload
def layouts() -> dict[str, str]: ...
@overload
def layouts(name: StrPath) -> str: ...
def layouts(name: StrPath | None = None) -> dict[str, str] | str:
    """Each built-in layout's name and description, or one layout's TOML text."""
    from streamconv.mapping import parsing

    if name is None:
        return {layout.name: layout.description for layout in parsing.builtins()}
    found = parsing.load(os.fspath(name))
    if len(found) > 1:
        names = " or ".join(layout.name for layout in found)
        raise LayoutError(name, "stands for one layout for each architecture", f"Name {names}.")
    return found[0].text


def _open(source: StrPath, options: dict[str, Any]) -> tuple[Checkpoint, Options]:
    from streamconv.formats.detect import open_checkpoint
    from streamconv.options import parse_options

    parsed = parse_options(options)
    return open_checkpoint(os.fspath(source), parsed), parsed

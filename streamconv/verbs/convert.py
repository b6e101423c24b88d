"""Carry out a plan: stage its files, resuming where an earlier run stopped, and publish them."""

import os
import time
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.plans import Plan, WeightsFile
from streamconv.engine.checks import run_checks
from streamconv.engine.pool import Engine
from streamconv.errors import ConfigError, DataError, DestinationError, SourceChangedError, StreamconvError, os_errors
from streamconv.options import Options
from streamconv.publishing.destination import Destination
from streamconv.publishing.journal import Journal, write_durably
from streamconv.publishing.staging import Staging
from streamconv.publishing.upload import Upload
from streamconv.support.progress import Meter, Progress, peak_rss


class Conversion(Struct):
    plan: Plan
    seconds: float
    bytes_written: int
    bytes_resumed: int  # which an earlier run had written
    peak_rss: int  # of the whole process, since it started
    url: str | None = None  # on the hub


def convert(
    planned: Plan, destination: str, options: Options, upload: Upload | None, progress: Progress | None, started: float
) -> Conversion:
    """Write the plan's files to the destination, and upload them. `started` is a `time.perf_counter()`."""
    planned = replace(planned, destination=destination)
    target = Destination(destination, is_folder=planned.is_folder)
    meter = Meter(sum(file.size for file in planned.files), progress)
    resumed, notes = _write(planned, target, options, meter)
    seconds, peak, url = time.perf_counter() - started, peak_rss(), None
    if upload:
        files = {target.path.name: target.path}
        if planned.is_folder:
            files = {name: target.path / name for name in planned.names}
        url, more = upload.commit(files, target)
        notes += more
    return Conversion(planned.with_notes(notes), seconds, meter.total - resumed, resumed, peak, url)


def execute(plan: Plan, destination: Destination, options: Options, meter: Meter) -> int:
    resumed, notes = _write(plan, destination, options, meter)
    plan.notes.extend(notes)
    return resumed


def _write(plan: Plan, destination: Destination, options: Options, meter: Meter) -> tuple[int, list[str]]:
    """Returns how many bytes an earlier run had already written, and notes."""
    unwritable = "Check its permissions and its disk, or name another destination."
    with os_errors(DestinationError, destination, unwritable):
        destination.refuse_if_source(plan)
        notes = destination.losses(plan)
    with (
        os_errors(DestinationError, destination, unwritable),
        Staging(destination, plan, overwrite=options.overwrite) as staging,
    ):
        complete = staging.prepare()
        resumed = sum(file.size if complete else staging.journal.durable(file) for file in plan.files)
        meter.advance(resumed)
        staged = f"The staged files are in {staging.folder}. The same command goes on from there."
        try:
            with os_errors(DestinationError, destination, "Mend that, and run it again."):
                if not complete:
                    _stage(plan, staging.journal, options, meter)
                    staging.seal()
                staging.publish()
        except (ConfigError, DataError, SourceChangedError):  # running again cannot help
            staging.discard()
            raise
        except StreamconvError as error:
            if staging.journal.has_progress():
                error.advice += f" {staged}"
            else:
                staging.discard()
            raise
        except KeyboardInterrupt:
            raise KeyboardInterrupt(staged) from None
    return resumed, notes


def _stage(plan: Plan, journal: Journal, options: Options, meter: Meter) -> None:
    for side in plan.side_files:
        (journal.files / side.name).parent.mkdir(exist_ok=True)
        write_durably(journal.files / side.name, side.blocks())
    unfinished = [file for file in plan.files if journal.durable(file) < file.size]
    with Engine(plan.budget, journal.folder / "spool") as engine:
        run_checks(engine, plan.checks)
        for file in unfinished if options.ray is None else ():
            journal.stage(file, engine, meter.advance)
    if options.ray is not None:
        from streamconv.publishing.cluster import write_on_cluster

        write_on_cluster(options.ray, unfinished, plan.budget, journal, meter.advance)
    for source in plan.inputs:
        source.check_unchanged()
    for file in plan.files if plan.is_folder else ():
        _open_with_reference_reader(journal.files / file.name, file)


def _open_with_reference_reader(path: Path, file: WeightsFile) -> None:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(os.fspath(path), "numpy") as shard:
            problem = "" if len(shard.keys()) == len(file.tensors) else "it finds other tensors"
    except SafetensorError as error:
        problem = str(error)
    except (OSError, MemoryError, UnicodeError):
        return  # it maps the whole file, which a limit on address space or the file system may forbid
    if problem:
        raise DataError(file.name, f"the safetensors library rejects this shard: {problem}", "Upgrade safetensors.")

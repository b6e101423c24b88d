"""Carry out a plan: stage its files, resuming where an earlier run stopped, and publish them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.files import Extent, File
from streamconv.core.plans import Plan, SideFile
from streamconv.core.result import Result
from streamconv.engine.session import reading
from streamconv.errors import ConfigError, DataError, DestinationError, SourceChangedError, StreamconvError, os_errors
from streamconv.memory.process import USUAL, peak_rss
from streamconv.options import Options
from streamconv.outputs.table import writer_named
from streamconv.planning.budget import MOST_TO_REOPEN, for_baseline
from streamconv.publishing.destination import Destination
from streamconv.publishing.staging import Staging, resume_advice
from streamconv.publishing.upload import Upload
from streamconv.storage.read_ahead import each_read_ahead
from streamconv.support.progress import Meter, Progress


class Conversion(Result, Struct, frozen=True, kw_only=True):
    """What `convert` did. The plan's notes include those on the destination and the upload."""

    plan: Plan
    seconds: float
    bytes_written: int
    bytes_resumed: int  # which an earlier run had written
    peak_rss: int  # of the whole process and its children, since it started
    url: str | None = None  # on the hub


def convert(
    planned: Plan, destination: str, options: Options, upload: Upload | None, progress: Progress | None, started: float
) -> Conversion:
    """Write the plan's files to the destination, and upload them. `started` is a `time.perf_counter()`."""
    planned = replace(planned, destination=destination)
    output = Destination.of(planned, destination)
    meter = Meter(sum(file.size for file in planned.files), progress)
    if upload:
        upload.check_card(planned)
    with _staging(output, planned, options) as staging:
        if upload:  # only now, so that a destination that is refused leaves no repository
            planned = upload.prepare(planned, options)
        resumed = _stage(planned, staging, options, meter)
        notes = staging.publish().notes()
        seconds, url = time.perf_counter() - started, None
        if upload:
            try:
                url, removed = upload.commit(planned, output)
            except StreamconvError as error:
                error.details += notes  # no summary will tell of them
                raise
            notes += removed
    return Conversion(
        plan=planned.with_notes(notes),
        seconds=seconds,
        bytes_written=meter.total - resumed,
        bytes_resumed=resumed,
        peak_rss=peak_rss(),
        url=url,
    )


@contextmanager
def _staging(output: Destination, plan: Plan, options: Options) -> Iterator[Staging]:
    """Hold the staging folder for all of the work, the upload included, so that any of it can be resumed."""
    with os_errors(
        DestinationError, output, "Check the permissions and the free space there, or name another destination."
    ):
        staging = Staging(output, plan, overwrite=options.overwrite)
        try:
            with staging:
                staging.prepare()
                with _resumable(staging):
                    yield staging
                staging.finish()
        except KeyboardInterrupt:
            raise KeyboardInterrupt(resume_advice(staging)) from None


@contextmanager
def _resumable(staging: Staging) -> Iterator[None]:
    """On a failure, keep the staged files and say where they are, unless running again could not use them."""
    try:
        with os_errors(DestinationError, staging.destination, "Fix that, and run the same command again."):
            yield
    except (ConfigError, DataError, SourceChangedError):
        staging.discard()
        raise
    except StreamconvError as error:
        if staging.has_progress():
            error.advice += f" {resume_advice(staging)}"
        else:
            staging.discard()
        raise


def _stage(plan: Plan, staging: Staging, options: Options, meter: Meter) -> int:
    """Write all that is not there and intact. Returns how many bytes of weights were."""
    journal = staging.journal
    for side in each_read_ahead(plan.side_files, _source_of, plan.budget.read_ahead):
        if not staging.check(side.name).finished:
            journal.stage_side_file(side)

    unfinished = []
    for file in plan.files:
        checked = staging.check(file.name)
        meter.advance(checked.size)
        if not checked.finished:
            unfinished.append((file, checked))
    resumed = meter.done

    crcs: Final = "none" if options.ignore_checksums else "as read"
    with reading(plan.sources, plan.budget, plan.checks, crcs=crcs, scratch=journal.folder) as engine:
        ledger = engine.ledger
        if options.ray is None:
            for file, checked in engine.each_file(unfinished):
                journal.stage_weights(file, checked, engine, meter.advance)
        else:
            from streamconv.publishing.cluster import write_on_cluster

            budget = for_baseline(plan.budget, options, USUAL)  # this process's own says nothing of the nodes'
            write_on_cluster(options.ray, unfinished, budget, journal, ledger, meter.advance)
        # What no tile of this run has read: the rest of a storage, and the sources of what an earlier run wrote.
        engine.check_members(ledger.local(ledger.behind(plan.tensors)))

    if cross_check := writer_named(plan.writer).cross_check:
        for file in plan.files:
            if len(file.tensors) <= MOST_TO_REOPEN:
                cross_check(journal.files / file.name, file)
    return resumed


def _source_of(side: SideFile) -> list[Extent]:
    return [Extent(side.source, 0, side.source.size)] if isinstance(side.source, File) else []

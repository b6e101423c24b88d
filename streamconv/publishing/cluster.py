"""--ray: one task for each shard, on a cluster whose machines share the source and the destination."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from streamconv.core.checksums import Checksums
from streamconv.core.plans import Budget, WeightsFile
from streamconv.engine.ledger import Ledger, Tally
from streamconv.engine.pool import Engine
from streamconv.errors import ResourceError, StreamconvError, missing_extra
from streamconv.publishing.journal import FileProgress, Journal

_RETRIES = 5  # of a shard whose worker was lost; each resumes from that shard's recorded progress
_START_ONE = (
    "Start a cluster with `ray start`, and set --ray to its head's HOST:PORT, or to `auto`. If the cluster needs a "
    "token, set RAY_AUTH_MODE."
)


class ShardTask(NamedTuple):
    """A shard and its sources' CRCs. They are pickled as one argument, so that they share the same file objects."""

    file: WeightsFile
    checksums: Checksums


def write_on_cluster(
    address: str,
    files: list[tuple[WeightsFile, FileProgress]],
    budget: Budget,
    journal: Journal,
    ledger: Ledger,
    advance: Callable[[int], None],
) -> None:
    """Write the rest of each file in a Ray task.

    Each file comes with the progress that is already staged, which the caller has reported to `advance`.
    """
    with _connected(address) as ray:
        task = ray.remote(max_retries=_RETRIES)(_write_shard)
        pending = {}
        try:
            for file, checked in files:
                members = ledger.behind(file.pieces())
                shard = ShardTask(file, Checksums(ledger.checksums[number] for number in members))
                pending[task.remote(shard, budget, journal)] = members, file.size - checked.size
            while pending:
                (finished,), _ = ray.wait(list(pending))
                members, size = pending.pop(finished)  # first, as cancelling a task that just failed can crash Ray
                passed, tallies = ray.get(finished)
                ledger.adopt(members, passed, tallies)
                advance(size)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, StreamconvError | OSError):
                raise cause from None
            advice = "Check that every node is running, and has this version of streamconv."
            raise ResourceError(address, f"a Ray task failed ({type(cause or error).__name__})", advice) from error
        finally:
            for reference in pending:
                ray.cancel(reference, force=True)
            if pending:
                ray.wait(list(pending), num_returns=len(pending), timeout=10)


def _write_shard(shard: ShardTask, budget: Budget, journal: Journal) -> tuple[bytearray, dict[int, Tally]]:
    """Write one shard on a worker. It checks the staged bytes itself, as it may be replacing a lost worker.

    Returns its progress on the sources' CRCs, because one storage may feed several shards.
    """
    file, ledger = shard.file, Ledger(shard.checksums)
    if not journal.files.is_dir():
        advice = "Put the source and the destination on a file system that every node mounts at the same path."
        raise ResourceError(journal.folder.parent, f"the node {socket.gethostname()} cannot see this folder", advice)
    checked = journal.check(file.name, journal.files / file.name)
    if not checked.finished:
        with Engine(budget, journal.spool_path(file.name), ledger=ledger) as engine:
            journal.stage_weights(file, checked, engine, advance=lambda _: None)
    return ledger.passed, ledger.tallies


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    try:
        import ray
    except ImportError:
        raise missing_extra("ray", "--ray") from None
    if ray.is_initialized():  # the caller's own session, which stays open
        yield ray
        return
    try:
        _require_listener(address)
        ray.init(address=address, logging_level="ERROR", log_to_driver=False)
    except (OSError, ValueError, ray.exceptions.RayError):
        raise ResourceError(address, "no Ray cluster accepted a connection at this address", _START_ONE) from None
    except RuntimeError as error:
        raise _refusal(address, error) from None
    try:
        yield ray
    finally:
        with suppress(Exception):
            ray.shutdown()


def _refusal(address: str, error: RuntimeError) -> ResourceError:
    """Explain a failed connection. Ray raises a plain RuntimeError for a version mismatch, so only its text tells."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if "mismatch" not in str(error).lower():
        return ResourceError(address, "Ray could not connect to that cluster:", _START_ONE, lines)
    advice = "Use the same versions of Ray and Python here and on the cluster."
    return ResourceError(address, "the cluster has a different version of Ray or Python:", advice, lines)


def _require_listener(address: str) -> None:
    """Fail unless something listens there. Ray would retry for minutes, and start a cluster for `local`."""
    if address != "auto":
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()

"""The one way in which a verb reads its sources' tensors."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from streamconv.core.plans import Budget
from streamconv.core.sources import Sources
from streamconv.core.tensors import Check
from streamconv.engine.checks import run_checks
from streamconv.engine.ledger import ChecksumError, Ledger
from streamconv.engine.pool import Engine
from streamconv.errors import DataError, VerificationError


@contextmanager
def reading(
    sources: Sources,
    budget: Budget,
    checks: Iterable[Check],
    *,
    crcs: Literal["none", "as read", "all"] = "none",
    scratch: Path | None = None,
    plain: bool = False,
) -> Iterator[Engine]:
    """Open an engine, run the checks on values, give it to the caller, and then confirm that no source has changed.

    `crcs` says which members of PyTorch zips are checked. Spools go in the folder `scratch`; without one, only a remote
    source is spooled, to a temporary folder. A `plain` engine avoids the fast transpose, so that it can check it.
    """
    ledger = Ledger() if crcs == "none" else Ledger(sources.checksums)
    every_member = range(len(ledger.checksums) if crcs == "all" else 0)
    with ExitStack() as stack:
        if scratch is None and any(file.remote for file in sources.files):
            scratch = Path(stack.enter_context(TemporaryDirectory()))
        engine = stack.enter_context(Engine(budget, scratch and scratch / "spool", plain=plain, ledger=ledger))
        try:
            engine.check_members(ledger.pickles)
            run_checks(engine, list(checks))
            yield engine
        except (DataError, VerificationError) as error:
            if every_member and not isinstance(error, ChecksumError):  # damage would explain it, and needs other advice
                engine.halt()
                engine.check_members(every_member)
            raise
        engine.check_members(every_member)
    sources.check_unchanged()

"""When an upload needs Xet, which takes far more memory than LFS, and the settings that keep it within the plan."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from msgspec.structs import replace

from streamconv.core.notes import Note
from streamconv.core.plans import Plan
from streamconv.errors import ResourceError
from streamconv.options import Options
from streamconv.planning.budget import LARGEST_BY_LFS, XET_CHUNK, upload_memory, with_room_for_xet
from streamconv.support.text import memory_size

_SETTINGS = {  # with which the costs in memory/costs.py hold
    "HF_XET_HIGH_PERFORMANCE": "0",
    "HF_XET_HP": "0",
    "HF_XET_CLIENT_AC_INITIAL_UPLOAD_CONCURRENCY": "2",
    "HF_XET_CLIENT_AC_MIN_UPLOAD_CONCURRENCY": "2",
    "HF_XET_CLIENT_AC_MAX_UPLOAD_CONCURRENCY": "2",
    "HF_XET_MAX_CONCURRENT_UPLOADS": "2",  # the same, in older versions
    "HF_XET_DATA_MAX_CONCURRENT_FILE_INGESTION": "1",
    "HF_XET_MAX_CONCURRENT_FILE_INGESTION": "1",  # in older versions
    "HF_XET_DEDUPLICATION_GLOBAL_DEDUP_QUERY_ENABLED": "0",  # each answer is an index of up to 64 MiB
    "TOKIO_WORKER_THREADS": "2",  # each thread's heap keeps what it has freed
}
_INDEX_SIZES = ("HF_XET_SHARD_CHUNK_INDEX_TABLE_MAX_SIZE", "HF_XET_CHUNK_INDEX_TABLE_MAX_SIZE")  # new, and older


def why_needed(plan: Plan, takes_only_xet: bool | None) -> str | None:
    """Return why the upload must go through Xet, or None if LFS will do."""
    if takes_only_xet:
        return "the repository accepts only Xet uploads"
    if max(plan.sizes.values()) > LARGEST_BY_LFS:
        return f"a file is over {LARGEST_BY_LFS // 10**9} GB"
    return None


def require_available(repo_id: str, why: str) -> None:
    """Refuse if Xet is turned off, or is not installed."""
    from huggingface_hub import constants

    cause = f"the upload needs Xet, because {why}"
    if constants.HF_HUB_DISABLE_XET:
        raise ResourceError(repo_id, f"{cause}, but HF_HUB_DISABLE_XET is set", "Unset HF_HUB_DISABLE_XET.")
    if not find_spec("hf_xet"):
        raise ResourceError(repo_id, f"{cause}, but hf_xet is not installed", "Run: pip install hf_xet")


def planned_for(plan: Plan, options: Options, takes_only_xet: bool | None) -> Plan:
    """Return the plan with the budget that its upload needs, and a note on Xet. None: the hub has not said."""
    if why := why_needed(plan, takes_only_xet):
        memory = memory_size(upload_memory(plan.files, plan.side_files, by_xet=True))
        note = Note("memory", f"The upload uses Xet, because {why}. That needs up to {memory} of memory.")
        return with_room_for_xet(plan, options).with_notes([note])
    if takes_only_xet is None:
        least = memory_size(with_room_for_xet(plan, replace(options, max_memory=None)).budget.limit)
        text = f"If the repository accepts only Xet uploads, the memory budget must be about {least}."
        return plan.with_notes([Note("memory", f"{text} convert checks that before it starts.")])
    return plan


@contextmanager
def transport(plan: Plan, *, by_xet: bool) -> Iterator[None]:
    """Make the hub's client use Xet within the plan's memory, or else LFS."""
    from huggingface_hub import constants

    # By default, Xet indexes 4 TB of earlier uploads. It starts with the newest, so this is enough for resuming one.
    settings = _SETTINGS | dict.fromkeys(_INDEX_SIZES, str(plan.size // XET_CHUNK + 1))
    was_disabled, environment = constants.HF_HUB_DISABLE_XET, {name: os.environ.get(name) for name in settings}
    constants.HF_HUB_DISABLE_XET = not by_xet
    os.environ.update(settings)
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_XET = was_disabled
        for name, value in environment.items():
            del os.environ[name]
            if value is not None:
                os.environ[name] = value

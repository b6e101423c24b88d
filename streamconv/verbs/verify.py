"""Compare a destination with its plan. It is read from its own headers, and by the plain path."""

import json
import os
import tempfile
import zlib
from contextlib import nullcontext
from pathlib import Path

from msgspec import Struct

from streamconv.core.checkpoint import Checkpoint, Checksum
from streamconv.core.file_names import INDEX
from streamconv.core.files import File
from streamconv.core.names import fold
from streamconv.core.plans import Plan, SideFile
from streamconv.engine.checks import run_checks
from streamconv.engine.comparison import WRONG, Statistics, compare
from streamconv.engine.pool import Engine
from streamconv.engine.worker import Worker
from streamconv.errors import ConfigError, SourceError, VerificationError
from streamconv.formats import index, safetensors
from streamconv.formats.detect import open_checkpoint
from streamconv.options import Options
from streamconv.publishing.destination import is_model_file, is_weights_file
from streamconv.storage.documents import read_document
from streamconv.storage.local import LocalFile, LocalPlace
from streamconv.support import limits
from streamconv.support.progress import Meter
from streamconv.tokenizers.finding import FAST, GPT2_REPO


class Verification(Struct):
    plan: Plan
    seconds: float
    peak_rss: int
    values: dict[str, Statistics]  # of the tensors that have something to report
    notes: list[str]


def verify_destination(plan: Plan, path: str, meter: Meter) -> tuple[dict[str, Statistics], list[str]]:
    """What the values are like, and notes. Raises at the first thing that is wrong."""
    try:
        stored = open_checkpoint(os.path.join(path, INDEX) if plan.is_folder else path, Options())
        _require_own_files(plan, stored)
        _compare_tables(plan, stored)
        notes = _compare_folder(plan, stored, LocalPlace(path)) if plan.is_folder else _compare_header(plan, stored)
    except (SourceError, ConfigError) as error:
        raise VerificationError(error.where, error.cause, WRONG, error.details) from None
    # Only a remote source is spooled, which spares fetching it in passes. Otherwise nothing at all is written.
    remote = any(file.remote for file in plan.inputs)
    with (
        tempfile.TemporaryDirectory() if remote else nullcontext() as scratch,
        Engine(plan.budget, Path(scratch, "spool") if scratch else None, plain=True) as engine,
    ):
        engine.run(_check_sum, plan.source.checksums)
        run_checks(engine, plan.checks)
        values = compare(engine, plan.tensors, stored.tensors, meter.advance)
    for file in (*plan.inputs, *stored.files):
        file.check_unchanged()
    return values, notes


def _require_own_files(plan: Plan, stored: Checkpoint) -> None:
    """Someone who is told that it matches may delete the source."""
    sources = {os.path.realpath(file.path) for file in plan.source.files if isinstance(file, LocalFile)}
    for file in stored.files:
        if isinstance(file, LocalFile) and os.path.realpath(file.path) in sources:
            raise VerificationError(file, "is the source itself, or a link to it", "Name the converted model as DST.")


def _compare_tables(plan: Plan, stored: Checkpoint) -> None:
    expected = {t.name: f"{t.dtype.name} {list(t.shape)}" for t in plan.tensors}
    actual = {name: f"{t.dtype.name} {list(t.shape)}" for name, t in stored.tensors.items()}
    differing = [
        (name, f"is {actual.get(name, 'absent')}, and should be {expected.get(name, 'absent')}")
        for name in expected | actual
        if expected.get(name) != actual.get(name)
    ]
    if differing:
        raise VerificationError(stored.place, "holds other tensors than the source gives:", WRONG, fold(differing))


def _compare_header(plan: Plan, stored: Checkpoint) -> list[str]:
    expected = plan.files[0].header
    actual = stored.files[0].read(0, len(expected))
    for at, (byte, wanted) in enumerate(zip(actual, expected, strict=False)):
        if byte != wanted:
            raise VerificationError(
                stored.place, f"its header differs from the source's config in slot {at // 4}", WRONG
            )
    return []


def _compare_folder(plan: Plan, stored: Checkpoint, folder: LocalPlace) -> list[str]:
    """Shards may be cut anywhere, so the index is held against the shards that are there."""
    listing = LocalFile(str(folder / INDEX))
    document = index.read_index(listing)
    homes = document.weight_map
    if unlisted := sorted(stored.tensors.keys() - homes.keys()):
        raise VerificationError(listing, "omits stored tensors:", WRONG, unlisted)
    total = sum(tensor.nbytes for tensor in stored.tensors.values())
    if document.metadata is None or document.metadata.total_size != total:
        raise VerificationError(listing, f"its metadata should give a total_size of {total}", WRONG)
    for shard in stored.files[1:]:
        if safetensors.read(folder, shard).metadata.get("format") != "pt":
            raise VerificationError(shard, 'lacks the metadata "format": "pt"', WRONG)
    if strays := [name for name in folder.names() if is_weights_file(name) and name not in {INDEX, *homes.values()}]:
        raise VerificationError(
            folder, "holds weights that its index does not list, and a loader may prefer:", WRONG, strays
        )

    expected = {*plan.names, *homes.values()}
    extras = [name for name in folder.names() if is_model_file(name) and name not in expected]
    if extras and plan.tokenizer and not plan.tokenizer.startswith(GPT2_REPO):
        raise VerificationError(folder, "holds files that the source does not give, and a loader reads:", WRONG, extras)
    notes = [f"Not from the source, so not checked: {', '.join(extras)}"] if extras else []
    # GPT-2's tokenizer is a default that comes from the hub, so the conversion may rightly have gone without it.
    optional = plan.tokenizer == GPT2_REPO and not folder.has(FAST)
    notes += ["The destination has no tokenizer."] if optional else []
    for side in plan.side_files:
        if side.name != INDEX and not (optional and side.name.startswith("tokenizer")):
            _compare_side_file(side, (folder / side.name).open())
    return notes


def _compare_side_file(side: SideFile, file: File) -> None:
    position = 0
    for block in side.blocks():
        if file.read(position, len(block)) != block:
            break
        position += len(block)
    else:
        if position == file.size:
            return
    details = []
    if isinstance(side.source, bytes) and side.name.endswith(".json") and file.size <= limits.CONFIG_BYTES:
        expected, actual = json.loads(side.source), read_document(file)
        if expected == actual:
            return
        shown = (
            (key, *(json.dumps(d[key]) if key in d else "absent" for d in (actual, expected)))
            for key in expected | actual
        )
        details = [f"{key} is {found}, and should be {wanted}" for key, found, wanted in shown if found != wanted]
    raise VerificationError(file, "differs from what the source gives", WRONG, details)


def _check_sum(worker: Worker, checksum: Checksum) -> None:
    crc, end = 0, checksum.offset + checksum.length
    for offset in range(checksum.offset, end, len(worker.buffer)):
        block = worker.buffer[: end - offset].data
        checksum.file.read_into(offset, block)
        crc = zlib.crc32(block, crc)
    if crc != checksum.crc32:
        cause = f"the source itself is damaged: its member {checksum.name} fails its CRC"
        raise VerificationError(checksum.file, cause, "Fetch the source again, and convert that.")

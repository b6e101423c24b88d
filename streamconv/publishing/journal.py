"""Record what a run has safely written, so that a later run can find how much of it is still there.

A record holds CRCs, which a later run checks against the bytes on disk. So a stale record, or a file that was damaged
since, causes work to be repeated and never a wrong output.
"""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from streamconv.core.compact import blocks_of
from streamconv.core.files import File
from streamconv.core.plans import Plan, SideFile, WeightsFile
from streamconv.core.tensors import identify
from streamconv.engine.file_writer import write_weights
from streamconv.engine.pool import Engine
from streamconv.engine.spans import Span, extend, intact_spans, span_of
from streamconv.publishing.disk import flush_folder, retrying, write_durably

_Entry = TypeVar("_Entry")


class FileProgress(Struct, frozen=True):
    """The record of one file: the spans that are on disk, in the order in which they were written."""

    spans: list[Span] = []
    finished: bool = False

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)


def fingerprint(plan: Plan) -> str:
    """Hash everything that decides the output's bytes. The sources' versions count; workers and memory do not."""
    digest = hashlib.sha256(_encoded((plan.sources.files, plan.is_folder)))
    numbers = {id(file): n for n, file in enumerate(plan.sources.files)}
    for file in plan.files:
        digest.update(_encoded(file.name))
        if file.alignment > 1:
            digest.update(_encoded((file.alignment, file.pad_end)))
        for block in blocks_of(file.header):
            digest.update(block)
        for tensor in file.tensors:
            for part in tensor.parts:
                digest.update(_encoded((part.pair, identify(part.tensor, numbers))))
    for side in plan.side_files:
        digest.update(_encoded(side.name))
        for block in [_encoded(side.source)] if isinstance(side.source, File) else blocks_of(side.source):
            digest.update(block)
    return digest.hexdigest()[:24]


class Journal:
    """The staged files of one plan, and a record of each. Its folder is named by the plan's fingerprint."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.files = folder, folder / "files"

    def record_path(self, name: str) -> Path:
        return self.folder / f"{_flat(name)}.progress"

    def spool_path(self, name: str) -> Path:
        return self.folder / f"{_flat(name)}.spool"

    def record(self, name: str) -> FileProgress:
        """Return the recorded progress of this file, without checking it."""
        return self.read(self.record_path(name), FileProgress) or FileProgress()

    def check(self, name: str, path: Path) -> FileProgress:
        """Return the part of this file's recorded progress that matches the bytes at `path`."""
        record = self.record(name)
        intact = intact_spans(path, record.spans)
        if record.finished and intact == record.spans and path.is_file() and path.stat().st_size == record.size:
            return record
        # A finished weights file's last span is its header, which resuming writes again, as it does all of a side file.
        return FileProgress(intact[: len(record.spans) - record.finished])

    def stage_weights(
        self, file: WeightsFile, checked: FileProgress, engine: Engine, advance: Callable[[int], None]
    ) -> None:
        """Write what `checked` lacks of the file, recording progress as it becomes durable."""
        path = self.record_path(file.name)
        if not checked.spans:
            (self.files / file.name).unlink(missing_ok=True)
        spans = write_weights(
            engine,
            file,
            self.files / file.name,
            checked.spans,
            record=lambda spans: self.write(path, FileProgress(spans)),
            advance=advance,
        )
        self.write(path, FileProgress(spans, finished=True))
        advance(len(file.header))

    def stage_side_file(self, file: SideFile) -> None:
        spans: list[Span] = []

        def noted(block: bytes | bytearray) -> bytes | bytearray:
            extend(spans, span_of(spans[-1].end if spans else 0, block))
            return block

        write_durably(self.files / file.name, map(noted, file.blocks()))
        self.write(self.record_path(file.name), FileProgress(spans, finished=True))

    def read(self, path: Path, kind: type[_Entry]) -> _Entry | None:
        """Read an entry that `write` stored. None if it is missing or damaged, or belongs to another plan or path."""
        try:
            seal, _, body = path.read_bytes().partition(b"\n")
            if seal == self._seal(path, body):
                return msgspec.convert(json.loads(body), kind)
        except (OSError, msgspec.ValidationError):
            pass
        return None

    def write(self, path: Path, entry: Struct) -> None:
        body = json.dumps(msgspec.to_builtins(entry)).encode()  # unlike msgspec, json takes names that are not UTF-8
        draft = path.with_suffix(".draft")
        write_durably(draft, [self._seal(path, body), b"\n", body])
        retrying(os.replace, draft, path)
        flush_folder(self.folder)

    def _seal(self, path: Path, body: bytes) -> bytes:
        return hashlib.sha256(_encoded((self.folder.name, path.name)) + body).hexdigest().encode()


def _flat(name: str) -> str:
    """A short name without folders, for a file of any name and depth."""
    return hashlib.sha256(_encoded(name)).hexdigest()[:24]


def _encoded(value: object) -> bytes:
    return ascii(value).encode()

"""Hold the staging folder for one run, and move what is in it to the destination.

A destination that does not exist appears in one rename. One that does keeps its other files: the old model's config
goes first and the new model's index comes last, so that in between no loader takes the folder for a model.
"""

from __future__ import annotations

import errno
import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from streamconv.core.file_names import CONFIG, INDEX
from streamconv.core.plans import Plan
from streamconv.errors import DestinationError, ResourceError
from streamconv.publishing.destination import Destination
from streamconv.publishing.journal import Journal, fingerprint, flush_folder
from streamconv.support.text import file_size

_LOCK = "lock"
_COMPLETE = "complete"  # every file is staged; it lists their sizes and the old model's files
_CLEARED = "cleared"  # the old model is gone, so whatever the destination holds of a model is ours


class Staging:
    def __init__(self, destination: Destination, plan: Plan, *, overwrite: bool) -> None:
        self.destination, self.plan, self.overwrite = destination, plan, overwrite
        self.folder = destination.staging
        self.journal = Journal(self.folder / fingerprint(plan))

    def __enter__(self) -> Staging:
        self._made = [path for path in self.folder.parents if not path.exists()]
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = _acquire(self.folder / _LOCK, self.destination)
        return self

    def __exit__(self, *_: object) -> None:
        """Leave nothing behind, unless there is work to resume."""
        with suppress(OSError):
            if sys.platform == "win32":  # it cannot remove an open file
                self._lock.close()
            if os.listdir(self.folder) == [_LOCK]:
                (self.folder / _LOCK).unlink()
                for path in (self.folder, *self._made):
                    path.rmdir()
        self._lock.close()

    def prepare(self) -> bool:
        """Refuse what cannot work, and clear away other plans' work. Returns whether every file is staged already."""
        complete = self._is_complete()
        if not (complete and self.journal.read(_CLEARED) is not None):
            self.destination.require_vacant(overwrite=self.overwrite)
        if complete:
            return True
        staged = sum(_allocated(path) for path in self.folder.rglob("*"))
        if self.plan.disk_needed > (free := self.destination.free_space() + staged):
            cause = (
                f"too little disk space: {file_size(self.plan.disk_needed)} is needed, and {file_size(free)} is free"
            )
            raise ResourceError(self.destination, cause, "Free some space, or name a destination on another disk.")
        for path in self.folder.iterdir():
            if path.name != _LOCK and (path != self.journal.folder or self.journal.read(_COMPLETE) is not None):
                shutil.rmtree(path)
        self.journal.files.mkdir(parents=True, exist_ok=True)
        for folder in (self.journal.folder, self.folder, self.folder.parent):
            flush_folder(folder)
        return False

    def discard(self) -> None:
        shutil.rmtree(self.journal.folder, ignore_errors=True)

    def seal(self) -> None:
        """Declare every file staged."""
        flush_folder(self.journal.files)
        self.destination.require_vacant(overwrite=self.overwrite)
        old = self.destination.old_model() if self.plan.is_folder and self.destination.path.exists() else []
        sizes = {name: (self.journal.files / name).stat().st_size for name in self.plan.names}
        self.journal.write(_COMPLETE, json.dumps({"sizes": sizes, "old": old}))

    def publish(self) -> None:
        target, staged = self.destination.path, self.journal.files
        if self.journal.read(_CLEARED) is None:
            if self.plan.is_folder and target.exists():
                self._clear(json.loads(self.journal.read(_COMPLETE) or "")["old"])
            self.journal.write(_CLEARED, "")
        if self.plan.is_folder and not target.exists():
            os.rename(staged, target)
        for name in sorted(self.plan.names, key=lambda name: (name == INDEX, name == CONFIG)):
            if (staged / name).exists():
                self._home(name).parent.mkdir(exist_ok=True)
                if name in (CONFIG, INDEX):  # a power cut must not let these overtake the files that they describe
                    flush_folder(target)
                os.replace(staged / name, self._home(name))
        flush_folder(target if self.plan.is_folder else target.parent)
        flush_folder(target.parent)
        self.discard()

    def _clear(self, old: list[str]) -> None:
        for name in dict.fromkeys([*old, *self.destination.old_model()]):
            (self.destination.path / name).unlink(missing_ok=True)
            if name == CONFIG or name.endswith(".index.json"):
                flush_folder(self.destination.path)
        flush_folder(self.destination.path)

    def _home(self, name: str) -> Path:
        return self.destination.path / name if self.plan.is_folder else self.destination.path

    def _is_complete(self) -> bool:
        """Whether an earlier run stopped while publishing, with each file still staged or already in its place."""
        marker, cleared = self.journal.read(_COMPLETE), self.journal.read(_CLEARED) is not None
        return marker is not None and all(
            any(
                path.is_file() and path.stat().st_size == size
                for path in (self.journal.files / name, self._home(name))[: 1 + cleared]
            )
            for name, size in json.loads(marker)["sizes"].items()
        )


def _allocated(path: Path) -> int:
    status = path.lstat()
    return min(status.st_size, getattr(status, "st_blocks", status.st_size) * 512)


def _acquire(path: Path, destination: Destination) -> BinaryIO:
    """The system releases this lock however the process ends."""
    file = path.open("ab")
    try:
        _lock(file.fileno())
        held = os.path.samestat(os.fstat(file.fileno()), path.stat())  # not so if its holder has just removed it
    except OSError as error:
        held = error.errno in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)  # a file system without locks
    if not held:
        file.close()
        raise DestinationError(
            destination, "another streamconv is already writing it", "Wait for that run, or stop it."
        )
    return file


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

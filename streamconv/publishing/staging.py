"""Stage a plan's files in a hidden folder, resume an earlier run's work there, and move them to the destination.

A loader never finds half a model. A destination that does not exist appears in one rename. In one that does, the old
model's entry points are removed first and the new model's are added last. Every step can be repeated after a crash.
"""

from __future__ import annotations

import filecmp
import os
import sys
from contextlib import closing, suppress
from enum import Enum, auto
from pathlib import Path

from msgspec.structs import replace

from streamconv.core.plans import Plan
from streamconv.errors import DestinationError, ResourceError
from streamconv.publishing.changes import PERMISSIONS, Changes, find_changes
from streamconv.publishing.destination import Destination, folders_of
from streamconv.publishing.disk import acquire, allocated, flush_folder, is_real_file, is_unshared_file, retrying, sweep
from streamconv.publishing.journal import FileProgress, Journal, fingerprint
from streamconv.publishing.model_files import is_entry_point, publishing_order
from streamconv.publishing.refusals import refuse_if_source, require_publishable, require_real_staging
from streamconv.storage.local import list_folder
from streamconv.storage.remote.ranges import RemoteFile
from streamconv.support.text import file_size


class Phase(Enum):
    """How far a run has got, which decides the advice given if it stops."""

    CHECKING = auto()
    STAGING = auto()
    PUBLISHING = auto()
    PUBLISHED = auto()  # with the journal still there, by which a later run knows the published files as its own
    FINISHED = auto()


class Staging:
    """One run's lock on the staging folder: `prepare`, `check` and write each file, then `publish` and `finish`."""

    def __init__(self, destination: Destination, plan: Plan, *, overwrite: bool) -> None:
        self.destination, self.plan, self.overwrite = destination, plan, overwrite
        self.folder, self.phase = destination.staging, Phase.CHECKING
        self.journal = Journal(self.folder / fingerprint(plan))
        self._lock_path = self.folder / "lock"
        self._changes_path = self.journal.folder / "changes"  # written before the destination is first touched
        self._placed: set[str] = set()  # the files that an earlier run moved to the destination, and that are intact
        # The fingerprint cannot see into the function that makes a side file, so each run calls it again.
        self._made_anew = {side.name for side in plan.side_files if side.make}

    def __enter__(self) -> Staging:
        require_real_staging(self.destination)
        self._new_parents = [path for path in self.folder.parents if not path.exists()]
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError:
            self._permitted_changes()  # which can often say better what is wrong
            raise
        lock = acquire(self._lock_path)
        if lock is None:
            cause = "another streamconv process is already writing to this destination"
            raise DestinationError(self.destination, cause, "Wait for that process to finish, or stop it.")
        self._lock = lock
        return self

    def __exit__(self, *_: object) -> None:
        """Leave nothing behind, unless there is work to resume."""
        with closing(self._lock), suppress(OSError):
            if sys.platform == "win32":  # it cannot remove an open file
                self._lock.close()
            if list_folder(self.folder) == [self._lock_path.name]:
                self._lock_path.unlink()
                self._lock.close()  # NFS keeps a removed file in its folder, under another name, while it is open
                for path in (self.folder, *self._new_parents):
                    path.rmdir()

    def prepare(self) -> None:
        """Refuse a destination that cannot be written, then delete other plans' work and stray files."""
        self._placed = {name for name in self.plan.names if self._is_placed(name)}
        self._permitted_changes()
        placed = sum(self.journal.record(name).size for name in self._placed)
        needed, free = self.plan.disk_needed - placed, self.destination.free_space() + allocated(self.folder)
        if needed > free:
            cause = f"there is not enough disk space: {file_size(needed)} is needed, and {file_size(free)} is free"
            raise ResourceError(self.destination, cause, "Free some space, or choose a DST on another disk.")
        self._sweep()
        for folder in folders_of(self.plan.names):
            (self.journal.files / folder).mkdir(parents=True, exist_ok=True)
        flush_folder(self.journal.folder)
        for path in (self.journal.folder, self.folder, *self._new_parents):
            flush_folder(path.parent)
        self.phase = Phase.STAGING

    def check(self, name: str) -> FileProgress:
        """Return how much of this file earlier runs wrote and is still intact, by reading it back."""
        path = self.journal.files / name
        if name in self._made_anew:
            checked = FileProgress()
        elif name in self._placed:
            return self.journal.record(name)
        else:
            checked = self.journal.check(name, path) if is_unshared_file(path) else FileProgress()
        if checked.finished:
            return checked
        if not checked.spans or not os.access(path, os.W_OK):  # it may have taken over a mode that forbids writing
            path.unlink(missing_ok=True)
            checked = FileProgress()
        if name not in self._placed and checked != self.journal.record(name):
            # Bytes that are written again would fit the old record before they are on the disk.
            self.journal.write(self.journal.record_path(name), checked)
        return checked

    def has_progress(self) -> bool:
        return any(self.journal.record(file.name).spans for file in self.plan.files)

    def discard(self) -> None:
        with suppress(OSError):
            sweep(self.folder, keep=[self._lock_path])

    def publish(self) -> Changes:
        """Move the staged files to the destination, and return what that did to the files that were there."""
        self._sweep()
        staged = [name for name in self.plan.names if (self.journal.files / name).exists()]
        for name in self.plan.names:
            self._require_finished(name, is_staged=name in staged)
        changes = self._permitted_changes()  # the destination may have changed during the work
        for name in changes.modes.keys() & staged:
            path = self.journal.files / name
            if path.stat().st_mode & PERMISSIONS != changes.modes[name]:  # some file systems refuse every chmod
                path.chmod(changes.modes[name])
        for folder in folders_of(self.plan.names):
            flush_folder(self.journal.files / folder)
        self.journal.write(self._changes_path, changes)

        self.phase = Phase.PUBLISHING
        _clear_destination(self.destination, self.plan, changes, self._placed)
        _move_in(self.destination, self.journal.files, [name for name in staged if name not in changes.equal])
        self.phase = Phase.PUBLISHED
        return _drop_equal_spares(self.destination, changes)

    def finish(self) -> None:
        """Delete the journal, once nothing is left to resume."""
        self.phase = Phase.FINISHED
        self.discard()

    def _permitted_changes(self) -> Changes:
        begun = self.journal.read(self._changes_path, Changes)
        changes = find_changes(self.destination, self.plan, self._placed, begun)
        refuse_if_source(self.destination, self.plan, changes)
        require_publishable(self.destination, self.plan, changes, overwrite=self.overwrite, placed=self._placed)
        return changes

    def _is_placed(self, name: str) -> bool:
        """Whether the destination has exactly the bytes that we staged. Any other file there is the user's."""
        home = self.destination.home(name)
        if not is_real_file(home):
            return False
        if is_real_file(self.journal.files / name) and name not in self._made_anew:
            return False
        return self.journal.check(name, home).finished

    def _require_finished(self, name: str, *, is_staged: bool) -> None:
        record = self.journal.record(name)
        path = self.journal.files / name
        if not is_staged and name in self._placed:
            path = self.destination.home(name)
        if not (record.finished and path.is_file() and path.stat().st_size == record.size):
            advice = "Run the same command again."
            raise DestinationError(path, "this file was removed or changed during the conversion", advice)

    def _sweep(self) -> None:
        files = [self.journal.files / name for name in self.plan.names]
        records = [self.journal.record_path(name) for name in self.plan.names]
        sweep(self.folder, keep=[self._lock_path, self._changes_path, *files, *records])


def resume_advice(staging: Staging) -> str:
    """Tell the user of a stopped run where the output is, and which command finishes the job.

    Before staging there is no advice, because the same command might still be refused.
    """
    if staging.phase is Phase.CHECKING:
        return ""
    complete = f"The model is complete in {staging.destination}."
    if staging.phase is Phase.FINISHED:
        return f"{complete} Nothing is left to do. To write it again, add --overwrite."
    staged = f"The partial output is in {staging.folder}."
    state = {
        Phase.STAGING: staged,
        Phase.PUBLISHING: (
            f"{staged} Some files may already have been moved to {staging.destination}, which may not load yet."
        ),
        Phase.PUBLISHED: complete,
    }[staging.phase]
    unpinned = (file for file in staging.plan.sources.files if isinstance(file, RemoteFile) and not file.validators)
    if file := next(unpinned, None):
        again = "run the command again" if staging.phase is Phase.STAGING else "run the command again with --overwrite"
        return (
            f"{state} The conversion cannot resume, because {file} has no ETag or Last-Modified header. To start "
            f"over, {again}."
        )
    return f"{state} Run the same command to resume."


def _clear_destination(destination: Destination, plan: Plan, changes: Changes, placed: set[str]) -> None:
    """Remove the old model, and rename any other files that are in the way."""
    if not destination.is_folder and not destination.is_split:
        _clear_beside(destination, plan, changes, placed)
        return
    going = [name for name in {*changes.touched} - placed if destination.has_file(name)]
    for name in reversed(publishing_order(going)):
        path = destination.home(name)
        if name in changes.set_aside:
            os.rename(path, destination.home(changes.set_aside[name]))
        else:
            path.unlink()
        if is_entry_point(name):  # a power cut must not keep it, and lose the files that it describes
            flush_folder(path.parent)
    needed = folders_of(plan.names)
    for folder in filter(destination.has_folder, reversed(folders_of(changes.touched))):
        flush_folder(destination.home(folder))
        if folder not in needed:
            with suppress(OSError):  # it still holds something
                destination.home(folder).rmdir()


def _clear_beside(destination: Destination, plan: Plan, changes: Changes, placed: set[str]) -> None:
    """Prepare for a one-file output. If a side file changes, remove the old weights so that no loader pairs the two."""
    changing = destination.beside - {*changes.equal, *placed}
    if not changing:
        return
    if plan.files[0].name not in placed:
        destination.path.unlink(missing_ok=True)
        flush_folder(destination.folder)
    for name in changing & changes.set_aside.keys():
        if destination.has_file(name):
            os.rename(destination.home(name), destination.neighbour(changes.set_aside[name]))


def _move_in(destination: Destination, staged: Path, names: list[str]) -> None:
    """Move these files from the `staged` folder to the destination, durably."""
    if destination.is_folder and not destination.path.exists():
        retrying(os.rename, staged, destination.path)
        flush_folder(destination.path.parent)
        return
    if not destination.is_folder:
        # A loader starts from the weights, and among splits from the first.
        for name in sorted(names, key=lambda name: (name in destination.beside, name), reverse=True):
            retrying(os.replace, staged / name, destination.home(name))
            flush_folder(destination.folder)
        return
    unflushed = {destination.folder}
    for folder in map(destination.home, folders_of(names)):
        folder.mkdir(exist_ok=True)
        unflushed.add(folder)
    for name in publishing_order(names):
        if is_entry_point(name):  # a power cut must not let it overtake the files that it describes
            _flush(unflushed)
            unflushed = set()
        retrying(os.replace, staged / name, destination.home(name))
        unflushed.add(destination.home(name).parent)
    _flush(unflushed)


def _drop_equal_spares(destination: Destination, changes: Changes) -> Changes:
    """Delete each renamed file that has the same bytes as its replacement. Return the changes without those."""
    kept = {}
    for name, spare in changes.set_aside.items():
        path = destination.neighbour(spare)
        with suppress(OSError):  # one that cannot be compared stays
            if not path.is_symlink() and filecmp.cmp(path, destination.home(name), shallow=False):
                path.unlink()
        if os.path.lexists(path):
            kept[name] = spare
    return replace(changes, set_aside=kept)


def _flush(folders: set[Path]) -> None:
    for folder in sorted(folders):
        flush_folder(folder)

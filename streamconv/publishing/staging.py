"""Hold the staging folder for one run: find what an earlier run left, and publish once every file is there."""

from __future__ import annotations

import os
import sys
from contextlib import closing, suppress
from enum import Enum, auto

from streamconv.core.plans import Plan
from streamconv.errors import DestinationError, ResourceError
from streamconv.publishing import moves
from streamconv.publishing.changes import PERMISSIONS, Changes, find_changes
from streamconv.publishing.destination import Destination, folders_of
from streamconv.publishing.disk import acquire, allocated, flush_folder, is_real_file, is_unshared_file, sweep
from streamconv.publishing.journal import Journal, Record, fingerprint
from streamconv.publishing.refusals import refuse_if_source, require_publishable, require_real_staging
from streamconv.support.text import file_size


class Phase(Enum):
    CHECKING = auto()
    STAGING = auto()
    PUBLISHING = auto()
    PUBLISHED = auto()  # with the journal still there, by which a later run knows the published files as its own
    FINISHED = auto()


class Staging:
    """One run's hold on the staging folder: `prepare`, then `check` and write each file, `publish`, and `finish`."""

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
            cause = "another streamconv is already writing it"
            raise DestinationError(self.destination, cause, "Wait for that run, or stop it.")
        self._lock = lock
        return self

    def __exit__(self, *_: object) -> None:
        """Leave nothing behind, unless there is work to resume."""
        with closing(self._lock), suppress(OSError):
            if sys.platform == "win32":  # it cannot remove an open file
                self._lock.close()
            if os.listdir(self.folder) == [self._lock_path.name]:
                self._lock_path.unlink()
                self._lock.close()  # NFS keeps a removed file in its folder, under another name, while it is open
                for path in (self.folder, *self._new_parents):
                    path.rmdir()

    def prepare(self) -> None:
        """Refuse what cannot work, then clear away other plans' work and stray files."""
        self._placed = {name for name in self.plan.names if self._is_placed(name)}
        self._permitted_changes()
        placed = sum(self.journal.record(name).size for name in self._placed)
        needed, free = self.plan.disk_needed - placed, self.destination.free_space() + allocated(self.folder)
        if needed > free:
            cause = f"too little disk space: {file_size(needed)} is needed, and {file_size(free)} is free"
            raise ResourceError(self.destination, cause, "Free some space, or name a destination on another disk.")
        self._sweep()
        for folder in folders_of(self.plan.names):
            (self.journal.files / folder).mkdir(parents=True, exist_ok=True)
        flush_folder(self.journal.folder)
        for path in (self.journal.folder, self.folder, *self._new_parents):
            flush_folder(path.parent)
        self.phase = Phase.STAGING

    def check(self, name: str) -> Record:
        """What earlier runs wrote of this file and is still intact, found by reading it back."""
        path = self.journal.files / name
        if name in self._made_anew:
            checked = Record()
        elif name in self._placed:
            return self.journal.record(name)
        else:
            checked = self.journal.check(name, path) if is_unshared_file(path) else Record()
        if checked.finished:
            return checked
        if not checked.spans or not os.access(path, os.W_OK):  # it may have taken over a mode that forbids writing
            path.unlink(missing_ok=True)
            checked = Record()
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
        moves.clear(self.destination, self.plan, changes, self._placed)
        moves.move_in(self.destination, self.journal.files, [name for name in staged if name not in changes.equal])
        self.phase = Phase.PUBLISHED
        return moves.drop_equal_spares(self.destination, changes)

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
        """Whether the destination holds the very bytes that we staged. Any other file there is the user's."""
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
            raise DestinationError(path, "was removed or changed during the run", "Run it again.")

    def _sweep(self) -> None:
        files = [self.journal.files / name for name in self.plan.names]
        records = [self.journal.record_path(name) for name in self.plan.names]
        sweep(self.folder, keep=[self._lock_path, self._changes_path, *files, *records])

"""Move staged files into the destination, so that at no moment does a loader take half a model from it.

A destination that does not exist appears in one rename. In one that does, the old model's entry points go first and
the new model's come last. Every step may be taken again after a crash.
"""

import filecmp
import os
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from streamconv.core.plans import Plan
from streamconv.publishing.changes import Changes
from streamconv.publishing.destination import Destination, folders_of
from streamconv.publishing.disk import flush_folder
from streamconv.publishing.model_files import is_entry_point, publishing_order


def clear(destination: Destination, plan: Plan, changes: Changes, placed: set[str]) -> None:
    """Remove the old model, and set aside what else is in the way."""
    if not destination.is_folder:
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
    """One file is replaced in one rename. But it goes first if a side file changes, so that none pairs the two."""
    changing = destination.beside - {*changes.equal, *placed}
    if not changing:
        return
    if plan.files[0].name not in placed:
        destination.path.unlink(missing_ok=True)
        flush_folder(destination.folder)
    for name in changing & changes.set_aside.keys():
        if destination.has_file(name):
            os.rename(destination.home(name), destination.neighbour(changes.set_aside[name]))


def move_in(destination: Destination, staged: Path, names: list[str]) -> None:
    """Move these files from the `staged` folder to their homes, durably."""
    if destination.is_folder and not destination.path.exists():
        os.rename(staged, destination.path)
        flush_folder(destination.path.parent)
        return
    if not destination.is_folder:
        for name in sorted(names, key=lambda name: name not in destination.beside):  # a loader starts from the weights
            os.replace(staged / name, destination.home(name))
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
        os.replace(staged / name, destination.home(name))
        unflushed.add(destination.home(name).parent)
    _flush(unflushed)


def drop_equal_spares(destination: Destination, changes: Changes) -> Changes:
    """Remove each file that was set aside for a new one with the same bytes. Returns the changes without those."""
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

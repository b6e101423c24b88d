"""Divide an upload into commits, so that no loader finds half a model and the old weights outlast the upload."""

from typing import NamedTuple

from streamconv.publishing.model_files import is_entry_point, model_folder, model_folders, publishing_order

MOST_IN_A_COMMIT = 90  # the hub advises fewer than 100 files, or the request may time out
GITIGNORE = ".gitignore"


class Change(NamedTuple):
    name: str
    adds: bool  # or else it deletes


def plan_commits(names: list[str], stale: list[str], present: list[str]) -> list[list[Change]]:
    """One commit, if the files are few enough.

    Otherwise the files that a loader starts from, such as the index, are deleted first and added last. In between, the
    other new files are added before the other old ones are deleted. A new .gitignore leads, so that it rules them all.
    """
    in_several = len(names) + len(stale) > MOST_IN_A_COMMIT
    replaced = [name for name in set(names).intersection(present) if in_several and is_entry_point(name)]
    changes = [Change(name, adds=False) for name in reversed(publishing_order([*stale, *replaced]))]
    changes += [Change(name, adds=True) for name in publishing_order(names)]

    def turn(change: Change) -> int:
        if is_entry_point(change.name):
            return 4 if change.adds else 1
        return 0 if change.name == GITIGNORE else 2 if change.adds else 3

    changes.sort(key=turn)
    # Cut from the end, so that the entry points come together.
    stops = range(len(changes), 0, -MOST_IN_A_COMMIT)
    return [changes[max(0, stop - MOST_IN_A_COMMIT) : stop] for stop in reversed(stops)]


def stale_files(present: list[str], names: list[str]) -> list[str]:
    """The model files that `names` do not replace, in the folders where a loader of the new model looks."""
    folders = model_folders(names)
    return [name for name in present if model_folder(name) in folders and name not in names]

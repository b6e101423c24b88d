"""What checkpoints with a file for each rank have in common: all of the ranks must be there, and be of one save."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import PureWindowsPath
from typing import Any

from streamconv.core.files import File, Place
from streamconv.core.names import skeleton
from streamconv.errors import SourceError
from streamconv.formats.discovery.library import library_files
from streamconv.storage.local import LocalPlace
from streamconv.storage.read_ahead import open_ahead
from streamconv.support import limits

ONE_SAVE = "Put every rank's files of one save, from every machine that wrote them, and no others, in the folder."
_MOST_RANKS = 100_000
_RANK_NUMBER = re.compile(r"(?:consolidated\.|rank[-_]?)([0-9]{1,9})")


def is_outranked(folder: Place) -> bool:
    """Whether the folder also holds a model that a library loads, which is then what its name stands for."""
    return bool(library_files(folder))


def behind_link(folder: Place) -> Place:
    """Where the folder really lies, if it is a link, since its config is above that."""
    if isinstance(folder, LocalPlace) and os.path.islink(os.path.normpath(folder.path)):
        return LocalPlace(os.path.realpath(folder.path))
    return folder


def require_ranks(folder: Place, world: int, name_of: Callable[[int], str], listed: Collection[int]) -> None:
    """Refuse unless the folder has the files of exactly `world` ranks. `listed` is empty if it cannot be listed."""
    limits.enforce(folder, "the number of ranks", world, _MOST_RANKS)
    open_ahead(folder / name_of(rank) for rank in range(world) if rank not in listed)
    missing = [rank for rank in range(world) if rank not in listed and not folder.has(name_of(rank))]
    if missing:
        others = f", and so are {len(missing) - 1:,} more" if len(missing) > 1 else ""
        cause = f"rank {missing[0]} of {world} is missing{others}. These files are not there:"
        raise SourceError(folder, cause, ONE_SAVE, [name_of(rank) for rank in missing])
    if extra := sorted(rank for rank in listed if rank >= world):
        cause = f"has a file of rank {extra[0]}, but rank 0 is of a run with {world} ranks. These are another run's:"
        raise SourceError(folder, cause, ONE_SAVE, [name_of(rank) for rank in extra])


def require_own_rank(file: File, saved_as: str) -> None:
    """Refuse a file that has been given another rank's name. Ranks have the same shapes, so nothing else shows it."""
    stem = PureWindowsPath(file.label).stem
    now, then = ([int(number) for number in _RANK_NUMBER.findall(name)] for name in (stem, saved_as))
    if skeleton(stem) == skeleton(saved_as) and now != then:
        cause = f"has another rank's name: it records that it was saved as {saved_as}"
        raise SourceError(file, cause, f"Give each rank's file the name that it was saved under. {ONE_SAVE}")


def require_same_save(where: object, ours: Mapping[str, Any], first: object, theirs: Mapping[str, Any]) -> None:
    """Refuse a file that does not record what the `first` of its kind does."""
    for key in (*theirs, *ours):
        own, other = ours.get(key), theirs.get(key)
        if own != other and repr(own) != repr(other):  # NaN is not equal to itself
            cause = f"is from another step or run: its {key} is {_shown(own)}, but {_shown(other)} in {first}"
            raise SourceError(where, cause, ONE_SAVE)


def _shown(value: object) -> str:
    return "absent" if value is None else str(value)

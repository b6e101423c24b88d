"""Where the output goes, and where it can be staged."""

import errno
import os
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from streamconv.core.plans import Plan
from streamconv.errors import DestinationError
from streamconv.publishing.disk import is_real_folder
from streamconv.storage.local import list_folder

STAGING = ".streamconv-partial"
_PROBE = ".streamconv-no-such-file"
_LONGEST_NAME = 200  # that leaves room for the staging folder's suffix


class Destination:
    """The output's location: a folder, or one file with the side files that go in its folder (`beside`).

    If that file `is_split`, its splits go in its folder too, and nothing is written under its own name.

    Names use `/`, as a plan's do. Links are resolved once, here, as far as the folder that receives the files. No link
    below that is followed, so if a one-file destination is a link, the link itself is replaced.
    """

    def __init__(self, given: str, *, is_folder: bool, beside: Iterable[str] = (), is_split: bool = False) -> None:
        if not given or "://" in os.path.splitdrive(given)[1]:
            advice = "Set DST to a local folder or file. To upload the result to the hub, add --push-to-hub."
            raise DestinationError(given or "''", "DST is not a local path", advice)
        self.label = given
        named = Path(given)
        self.path = Path(os.path.realpath(named)) if is_folder else Path(os.path.realpath(named.parent), named.name)
        self.is_folder, self.is_split = is_folder, is_split
        self.beside = set() if is_folder else set(beside)

    @classmethod
    def of(cls, plan: Plan, given: str) -> "Destination":
        beside = (side.name for side in plan.side_files)
        return cls(given, is_folder=plan.is_folder, beside=beside, is_split=plan.is_split)

    def __str__(self) -> str:
        return self.label

    @property
    def folder(self) -> Path:
        """The folder that receives the files."""
        return self.path if self.is_folder else self.path.parent

    def home(self, name: str) -> Path:
        """Return the final path of the plan's file with this name."""
        return self.folder / name if self.is_folder or self.is_split or name in self.beside else self.path

    def neighbour(self, name: str) -> Path:
        """Return the path of any other file in the folder that receives the files."""
        return self.folder / name

    def neighbours(self) -> list[str]:
        """Return the names in that folder, except the destination's own."""
        try:
            return [name for name in list_folder(self.folder) if name != self.path.name]
        except OSError:
            return []

    def has_file(self, name: str) -> bool:
        """Return whether a file or a link has this name. Files behind a linked folder do not count."""
        path = self.home(name)
        return os.path.lexists(path) and is_real_folder(path.parent) and not is_real_folder(path)

    def has_folder(self, name: str) -> bool:
        return self.is_folder and is_real_folder(self.path / name)

    def names_in(self, folder: str) -> list[str]:
        """Return the full names of a subfolder's entries, or none if it is missing or is a link."""
        if not self.has_folder(folder):
            return []
        return [str(PurePosixPath(folder, name)) for name in list_folder(self.path / folder)]

    @property
    def staging(self) -> Path:
        """The staging folder. It is next to the destination, or inside it if files cannot be renamed from there."""
        if self.is_folder and self.path.is_dir() and not self._can_stage_beside():
            return self.path / STAGING
        name = self.path.name
        if len(os.fsencode(name)) >= _LONGEST_NAME:
            name = f"{zlib.crc32(os.fsencode(name)):08x}"
        return self.path.with_name(f".{name}{STAGING}")

    def _can_stage_beside(self) -> bool:
        return os.access(self.path.parent, os.W_OK) and can_rename(self.path.parent, self.path)

    def free_space(self) -> int:
        return shutil.disk_usage(next(path for path in (self.folder, *self.folder.parents) if path.exists())).free


def folders_of(names: Iterable[str]) -> list[str]:
    """Return every folder on the way to these names, parents first. The top folder is ""."""
    folders = {"/".join(parts[:depth]) for parts in (name.split("/") for name in names) for depth in range(len(parts))}
    return sorted(folders)


def can_rename(outer: Path, inner: Path) -> bool:
    """Return whether a file can be renamed from `outer` into its subfolder `inner`, which takes one writable mount."""
    if os.path.ismount(inner):
        return False
    try:  # A bind mount looks like any folder, but the kernel refuses to cross it before it looks for the file.
        os.rename(outer / _PROBE, inner / _PROBE)
    except OSError as error:
        return error.errno not in (errno.EXDEV, errno.EROFS)
    return True

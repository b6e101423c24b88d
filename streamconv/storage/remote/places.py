"""What remote folders have in common: probing for files where there is no listing, and opening side files at once."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from streamconv.core.file_names import OF_A_TOKENIZER, TEMPLATES, Role, library_weights, names_of
from streamconv.core.files import File, Place
from streamconv.errors import ConfigError, SourceError
from streamconv.storage.read_ahead import open_in_case
from streamconv.storage.remote.ranges import AccessDeniedError, NoSuchFileError

# What is looked for in most folders, and so is requested all at once where a folder cannot be listed.
USUAL_NAMES = (
    *(f"{name}.index.json" for name in names_of(*Role) if library_weights(name)),
    *names_of(*Role),
    TEMPLATES,
)
_SIDE_FILE_NAMES = names_of(Role.PAPERS, *OF_A_TOKENIZER)
_SIDE_FILE_SUFFIXES = (".json", ".txt", ".md", ".py", ".jinja", ".model", ".yaml")  # small files, whatever their role
_MOST_SIDE_FILES = 64
_NO_SUCH_NAME = "streamconv-no-such-file"
# Each folder in which a refusal was taken for absence, with that refusal.
_doubts = ContextVar["dict[str, tuple[ProbedPlace, AccessDeniedError]] | None"]("doubts", default=None)


class ProbedPlace(Place):
    """A remote place whose files are found by requesting them.

    S3, for one, answers 403 for a missing file to a client that may not list the bucket. So a refusal counts as absence
    on a server that also refuses a name that cannot exist. `reporting_refusals` mentions it if the source then cannot
    be read.
    """

    remote = True
    opened: dict[str, File | NoSuchFileError]  # shared by all the places that were reached from one URL

    @abstractmethod
    def __truediv__(self, name: str) -> ProbedPlace: ...

    @abstractmethod
    def _open_anew(self) -> File: ...

    def has(self, name: str) -> bool:
        found = (self / name)._lookup()
        if isinstance(found, AccessDeniedError):
            if type((self / _NO_SUCH_NAME)._lookup()) is NoSuchFileError:
                raise found
            if (doubts := _doubts.get()) is not None:
                doubts.setdefault(str(self), (self, found))
        return not isinstance(found, NoSuchFileError)

    def open(self) -> File:
        if isinstance(found := self._lookup(), NoSuchFileError):
            raise found
        return found

    def _lookup(self) -> File | NoSuchFileError:
        if str(self) not in self.opened:
            try:
                self.opened.setdefault(str(self), self._open_anew())
            except NoSuchFileError as absent:
                self.opened[str(self)] = absent
        return self.opened[str(self)]


@contextmanager
def reporting_refusals() -> Iterator[None]:
    """Wrap the reading of sources, so that an error also reports any refusal that was taken for a missing file."""
    doubts: dict[str, tuple[ProbedPlace, AccessDeniedError]] = {}
    token = _doubts.set(doubts)
    try:
        yield
    except (SourceError, ConfigError) as error:
        if not doubts or isinstance(error, NoSuchFileError):
            raise
        for folder, refused in doubts.values():
            if not any(isinstance(found, File) for found in folder.opened.values()):
                cause = f"access was denied ({refused.problem}) to every file that was requested"
                raise SourceError(folder, cause, refused.advice) from None
        folder, refused = next(iter(doubts.values()))
        error.advice += (
            f" The server denied access to some files in {folder} ({refused.problem}), "
            "so they were treated as missing. If they exist, check your credentials."
        )
        raise
    finally:
        _doubts.reset(token)


def open_with_its_neighbours(place: Place, searched: set[str]) -> None:
    """When the first side file of a listed folder is opened, open the folder's other side files at the same time.

    `searched` records the folders for which that has been done.
    """
    folder = place.parent
    if _is_side_file(place.name) and str(folder) not in searched:
        searched.add(str(folder))
        names = list(filter(_is_side_file, folder.names()))
        open_in_case(folder / name for name in names[:_MOST_SIDE_FILES])


def _is_side_file(name: str) -> bool:
    return name in _SIDE_FILE_NAMES or name.endswith(_SIDE_FILE_SUFFIXES)

"""Sources at http:// and https://. A folder cannot be listed, so it is probed for the usual file names."""

from __future__ import annotations

from contextlib import AbstractContextManager
from urllib.parse import SplitResult, quote, unquote, urlsplit

from streamconv.core.files import File, Place
from streamconv.errors import SourceError
from streamconv.memory import costs
from streamconv.storage.read_ahead import open_in_case
from streamconv.storage.remote.client import Address
from streamconv.storage.remote.places import USUAL_NAMES, ProbedPlace
from streamconv.storage.remote.ranges import NoSuchFileError, RemoteFile, Response
from streamconv.support.text import without_credentials

_ASKED_IN_TURN = 2


class HttpFile(RemoteFile):
    """A file that is read with HTTP range requests."""

    client_memory = costs.HTTP_CLIENT
    log_in = "A folder's URL must end with a slash. Credentials are taken from the URL or from ~/.netrc."

    def __init__(self, label: str, address: Address) -> None:
        self.address = address
        super().__init__(label)

    def conditions(self) -> dict[str, str]:
        """Return the headers that make a request fail if the file has changed."""
        etag = self.validators.get("etag", "W/")
        return {} if etag.startswith("W/") else {"If-Match": etag}  # a weak tag never matches

    def request(self, byte_range: str) -> AbstractContextManager[Response]:
        return self.address.get(self.conditions() | {"Range": byte_range})


class HttpPlace(ProbedPlace):
    """A file or a folder at an http:// or https:// URL."""

    def __init__(self, url: SplitResult, opened: dict[str, File | NoSuchFileError]) -> None:
        self.url, self.opened = url, opened

    @classmethod
    def at(cls, text: str) -> HttpPlace:
        try:
            url = urlsplit(text)
            if url.hostname and url.port != 0:
                return cls(url, {})
        except ValueError:
            pass
        advice = "Check the URL. If it contains a password, percent-encode the password."
        raise SourceError("the URL", "the host or the port is not valid", advice)

    def __str__(self) -> str:
        return without_credentials(self.url.geturl())

    @property
    def name(self) -> str:
        return unquote(self.url.path.rstrip("/").rpartition("/")[2])

    @property
    def parent(self) -> Place:
        return self._with_path(self.url.path.rstrip("/").rpartition("/")[0] + "/")

    def __truediv__(self, name: str) -> HttpPlace:
        return self._with_path(f"{self.url.path.rstrip('/')}/{quote(name)}")

    def _with_path(self, path: str) -> HttpPlace:
        return HttpPlace(self.url._replace(path=path), self.opened)

    def is_folder(self) -> bool:
        if not self.name or self.url.path.endswith("/"):
            return True
        return "." not in self.name and isinstance(self._lookup(), NoSuchFileError)

    def names(self) -> list[str]:
        return []

    def has(self, name: str) -> bool:
        if name in USUAL_NAMES and str(self / name) not in self.opened:
            self._ask_for_the_usual_names()
        return super().has(name)

    def _ask_for_the_usual_names(self) -> None:
        """Probe for all the usual names at once, after a few probes show that this folder is being searched."""
        places = [self / name for name in USUAL_NAMES]
        unknown = [place for place in places if str(place) not in self.opened]
        if len(places) - len(unknown) >= _ASKED_IN_TURN:
            open_in_case(unknown)

    def _open_anew(self) -> File:
        return HttpFile(str(self), Address(self.url.geturl()))

"""http:// and https://. A folder cannot be listed, so its files are found by asking for their usual names."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import SplitResult, quote, unquote, urlsplit

import aiohttp
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from streamconv.core.files import File, Place
from streamconv.errors import SourceError
from streamconv.storage.remote.ranges import Absent, Answer, Refused, RemoteFile
from streamconv.support.text import MiB, without_credentials

_NO_SUCH_NAME = "streamconv-no-such-file"
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=20, sock_read=60)


class HttpFile(RemoteFile):
    client_memory = 24 * MiB
    log_in = "End a folder's URL with a slash. Credentials come from the URL or from ~/.netrc."

    def __init__(self, label: str, url: str) -> None:
        self.url = url
        super().__init__(label)

    def headers(self) -> dict[str, str]:
        etag = self.validators.get("etag", "W/")
        return {} if etag.startswith("W/") else {"If-Match": etag}  # a weak tag never matches

    @asynccontextmanager
    async def request(self, byte_range: str) -> AsyncIterator[Answer]:
        # fsspec's own reads hide the status and the headers, and take in the whole file where ranges are ignored.
        session = await self.file_system().set_session()
        url = URL(quote(self.url, safe="%/:=&?~#+!$,;'@()*[]"), encoded=True)  # a signature covers its exact spelling
        headers = self.headers() | {"Range": byte_range, "Accept-Encoding": "identity"}
        async with session.get(url, headers=headers, timeout=_TIMEOUT, auto_decompress=False) as response:
            yield Answer(response.status, response.headers, response.content)

    def file_system(self) -> HTTPFileSystem:
        return HTTPFileSystem(client_kwargs={"trust_env": True, "requote_redirect_url": False})  # cached by fsspec


class HttpPlace(Place):
    def __init__(self, url: SplitResult, opened: dict[str, File | Absent]) -> None:
        self.url, self.opened = url, opened

    @classmethod
    def at(cls, text: str) -> HttpPlace:
        try:
            url = urlsplit(text)
            if url.hostname and url.port != 0:
                return cls(url, {})
        except ValueError:
            pass
        raise SourceError("the URL", "has no valid host and port", "Check it; percent-encode any password in it.")

    def __str__(self) -> str:
        return without_credentials(self.url.geturl())

    @property
    def name(self) -> str:
        return unquote(self.url.path.removesuffix("/").rpartition("/")[2])

    @property
    def parent(self) -> Place:
        return self._with_path(self.url.path.removesuffix("/").rpartition("/")[0] + "/")

    def __truediv__(self, name: str) -> HttpPlace:
        return self._with_path(f"{self.url.path.removesuffix('/')}/{quote(name)}")

    def _with_path(self, path: str) -> HttpPlace:
        return HttpPlace(self.url._replace(path=path), self.opened)

    def is_folder(self) -> bool:
        if not self.name or self.url.path.endswith("/"):
            return True
        return "." not in self.name and isinstance(self._lookup(), Absent)

    def names(self) -> list[str]:
        return []

    def has(self, name: str) -> bool:
        found = (self / name)._lookup()
        if isinstance(found, Refused) and type((self / _NO_SUCH_NAME)._lookup()) is Absent:
            raise found  # this server has another answer for what does not exist
        return not isinstance(found, Absent)

    def open(self) -> File:
        if isinstance(found := self._lookup(), Absent):
            raise found
        return found

    def _lookup(self) -> File | Absent:
        if self.url.path not in self.opened:
            try:
                self.opened[self.url.path] = HttpFile(str(self), self.url.geturl())
            except Absent as absent:
                self.opened[self.url.path] = absent
        return self.opened[self.url.path]

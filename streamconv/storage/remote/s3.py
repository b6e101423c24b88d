"""s3://BUCKET/KEY, with the credentials and the endpoint that the AWS tools would use."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import ClientError as TransportError
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError, IncompleteReadError
from botocore.exceptions import ConnectionError as BotoConnectionError
from fsspec.asyn import get_loop, sync
from fsspec.config import conf
from fsspec.exceptions import FSTimeoutError
from s3fs import S3FileSystem

from streamconv.core.files import File, Place
from streamconv.errors import SourceError
from streamconv.storage.remote.pacing import MOST_REQUESTS, Transient, host, network
from streamconv.storage.remote.ranges import Absent, Answer, RemoteFile
from streamconv.storage.remote.usual_names import open_with_its_neighbours
from streamconv.support.text import MiB

_LOG_IN = "Credentials come from the AWS_* variables or ~/.aws; for a public bucket, set FSSPEC_S3_ANON=true."
_PIECE = 1 << 17
_DROPPED = (BotoConnectionError, HTTPClientError, IncompleteReadError, TransportError, FSTimeoutError, OSError)
_making = threading.Lock()
_file_systems: dict[int, S3FileSystem] = {}


class S3File(RemoteFile):
    client_memory = 56 * MiB
    log_in = _LOG_IN

    def __init__(self, path: str) -> None:
        self.bucket, _, self.key = path.partition("/")
        super().__init__(f"s3://{path}")

    @contextmanager
    def request(self, byte_range: str) -> Iterator[Answer]:
        server = host(f"s3://{self.bucket}")
        with server.turn():
            try:
                response = sync(get_loop(), self._get, _file_system(), byte_range)
            except ClientError as error:
                response = error.response
            except _DROPPED as error:
                raise Transient(type(error).__name__) from None
            except BotoCoreError as error:
                raise SourceError(self, f"cannot be asked for ({type(error).__name__})", _LOG_IN) from None
            details, body = response["ResponseMetadata"], response.get("Body")
            answer = Answer(details["HTTPStatusCode"], details.get("HTTPHeaders", {}), _pieces(body))
            try:
                server.heard(answer.status, answer.headers)
                yield answer
            finally:
                if body is not None:
                    get_loop().call_soon_threadsafe(body.close)

    async def _get(self, file_system: S3FileSystem, byte_range: str) -> Any:
        pin = {"IfMatch": self.validators["etag"]} if "etag" in self.validators else {}
        client = await file_system.set_session()
        return await client.get_object(Bucket=self.bucket, Key=self.key, Range=byte_range, **pin)


def _pieces(body: Any) -> Iterator[bytes]:
    try:
        while body is not None and (piece := sync(get_loop(), body.read, _PIECE)):
            yield piece
    except _DROPPED as error:
        raise Transient(type(error).__name__) from None


class S3Place(Place):
    remote = True

    def __init__(self, path: str, reached_from: S3Place | None = None) -> None:
        self.path = path.strip("/")
        self.listings: dict[str, list[str]] = reached_from.listings if reached_from else {}
        self.opened: dict[str, File] = reached_from.opened if reached_from else {}
        self.searched: set[str] = reached_from.searched if reached_from else set()
        if "@" in self.path.partition("/")[0]:
            raise SourceError("s3://", "takes no credentials in the URL", _LOG_IN)

    def __str__(self) -> str:
        return f"s3://{self.path}"

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Place:
        return S3Place(self.path.rpartition("/")[0], self)

    def __truediv__(self, name: str) -> Place:
        return S3Place(f"{self.path}/{name}", self)

    def is_folder(self) -> bool:
        return bool(self.names())

    def names(self) -> list[str]:
        if self.path not in self.listings:
            try:
                paths = network.call(lambda: _file_system().ls(self.path, refresh=True))
            except (FileNotFoundError, PermissionError):
                paths = []
            except (OSError, BotoCoreError, ClientError, ValueError) as error:
                raise SourceError(
                    self, f"cannot be listed ({type(error).__name__})", f"Check the address. {_LOG_IN}"
                ) from None
            inside = (path.removeprefix(f"{self.path}/") for path in paths if path.startswith(f"{self.path}/"))
            self.listings[self.path] = sorted(filter(None, inside))
        return self.listings[self.path]

    def has(self, name: str) -> bool:
        if self.names() and "/" not in name:
            return name in self.names()
        try:  # a policy may allow reading and forbid listing
            (self / name).open()
        except Absent:
            return False
        return True

    def open(self) -> File:
        open_with_its_neighbours(self, self.searched)
        if self.path not in self.opened:
            self.opened.setdefault(self.path, S3File(self.path))
        return self.opened[self.path]


def _file_system() -> S3FileSystem:
    """One for the process, where fsspec would make one for each thread."""
    with _making:
        if os.getpid() not in _file_systems:
            settings = {"max_pool_connections": MOST_REQUESTS} | conf.get("s3", {}).get("config_kwargs", {})
            file_system = S3FileSystem(config_kwargs=settings, skip_instance_cache=True)
            file_system.connect()
            _file_systems[os.getpid()] = file_system
        return _file_systems[os.getpid()]

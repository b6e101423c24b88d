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
from streamconv.errors import SourceError, causes
from streamconv.memory import costs
from streamconv.storage.remote.places import ProbedPlace, open_with_its_neighbours
from streamconv.storage.remote.ranges import NoSuchFileError, RemoteFile, Response
from streamconv.storage.remote.retries import MOST_REQUESTS, TransientError, host, network

_LOG_IN = "Credentials come from the AWS_* variables or ~/.aws; for a public bucket, set FSSPEC_S3_ANON=true."
_PIECE = 1 << 17
_DROPPED = (BotoConnectionError, HTTPClientError, IncompleteReadError, TransportError, FSTimeoutError, OSError)
_making = threading.Lock()
_file_systems: dict[int, S3FileSystem] = {}


class S3File(RemoteFile):
    """An S3 object, which is read in ranges and pinned by its ETag."""

    client_memory = costs.S3_CLIENT
    log_in = _LOG_IN

    def __init__(self, path: str) -> None:
        self.bucket, _, self.key = path.partition("/")
        super().__init__(f"s3://{path}")

    @contextmanager
    def request(self, byte_range: str) -> Iterator[Response]:
        server = host(f"s3://{self.bucket}")
        with server.turn():
            try:
                response = sync(get_loop(), self._get, _file_system(), byte_range)
            except ClientError as error:
                response = error.response
            except _DROPPED as error:
                raise TransientError(type(error).__name__) from None
            except BotoCoreError as error:
                raise SourceError(self, f"cannot be asked for ({type(error).__name__})", _LOG_IN) from None
            details, body = response["ResponseMetadata"], response.get("Body")
            answer = Response(details["HTTPStatusCode"], details.get("HTTPHeaders", {}), _pieces(body))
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
        raise TransientError(type(error).__name__) from None


class S3Place(ProbedPlace):
    """An object or a prefix in an S3 bucket. A prefix that may not be listed is probed for names."""

    def __init__(self, path: str, reached_from: S3Place | None = None) -> None:
        self.path = path.strip("/")
        self.listings: dict[str, list[str]] = reached_from.listings if reached_from else {}
        self.opened = reached_from.opened if reached_from else {}
        self.unlistable: dict[str, int] = reached_from.unlistable if reached_from else {}  # with the HTTP status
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
        return S3Place(self.path.rpartition("/")[0] or self.path, self)  # a bucket is a root

    def __truediv__(self, name: str) -> S3Place:
        return S3Place(f"{self.path}/{name}", self)

    def is_folder(self) -> bool:
        return bool(self.names())

    def names(self) -> list[str]:
        if self.path not in self.listings:
            try:
                paths = network.call(lambda: _file_system().ls(self.path, refresh=True))
            except FileNotFoundError:
                paths = []
            except (OSError, BotoCoreError, ClientError, ValueError) as error:
                status = _status(error)
                if not status or not (status in (401, 403) or isinstance(error, PermissionError)):
                    cause = f"cannot be listed ({f'HTTP {status}' if status else type(error).__name__})"
                    raise SourceError(self, cause, f"Check the address. {_LOG_IN}") from None
                paths, self.unlistable[self.path] = [], status
            inside = (path.removeprefix(f"{self.path}/") for path in paths if path.startswith(f"{self.path}/"))
            self.listings[self.path] = sorted(filter(None, inside))
        return self.listings[self.path]

    def has(self, name: str) -> bool:
        if self.names() and "/" not in name:
            return name in self.names()
        return super().has(name)  # a policy may allow reading and forbid listing

    def open(self) -> File:
        open_with_its_neighbours(self, self.searched)
        if self.path in self.unlistable and isinstance(found := self._lookup(), NoSuchFileError):
            cause = f"as a folder, the server refused to list it (HTTP {self.unlistable[self.path]}); as a file, "
            raise type(found)(
                self, cause + found.cause, f"{found.advice} Without the right to list, name the weights file."
            )
        return super().open()

    def _open_anew(self) -> File:
        return S3File(self.path)


def _status(error: BaseException) -> int | None:
    """The HTTP status that s3fs has turned into an OSError."""
    answers = (each.response for each in causes(error) if isinstance(each, ClientError))
    return next((answer["ResponseMetadata"]["HTTPStatusCode"] for answer in answers), None)


def _file_system() -> S3FileSystem:
    """One for the process, where fsspec would make one for each thread."""
    with _making:
        if os.getpid() not in _file_systems:
            settings = {"max_pool_connections": MOST_REQUESTS} | conf.get("s3", {}).get("config_kwargs", {})
            file_system = S3FileSystem(config_kwargs=settings, skip_instance_cache=True)
            file_system.connect()
            _file_systems[os.getpid()] = file_system
        return _file_systems[os.getpid()]

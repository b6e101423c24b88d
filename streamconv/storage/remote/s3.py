"""s3://BUCKET/KEY, with the credentials and the endpoint that the AWS tools would use."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError, IncompleteReadError
from botocore.exceptions import ConnectionError as BotoConnectionError
from fsspec.asyn import get_loop, sync
from fsspec.config import apply_config
from fsspec.exceptions import FSTimeoutError
from s3fs import S3FileSystem

from streamconv.core.files import File, Place
from streamconv.errors import ResourceError, SourceError, causes
from streamconv.memory import costs
from streamconv.storage.remote.failures import answered, client_failed, describe, is_of_the_network
from streamconv.storage.remote.places import ProbedPlace, open_with_its_neighbours
from streamconv.storage.remote.ranges import NoSuchFileError, RemoteFile, Response
from streamconv.storage.remote.retries import MOST_REQUESTS, TransientError, host, network

_LOG_IN = (
    "Credentials are taken from the AWS_* variables or ~/.aws. For a public bucket, set FSSPEC_S3_ANON=true. "
    "For a requester-pays bucket, set FSSPEC_S3_REQUESTER_PAYS=true."
)
_PIECE = 1 << 17
_DROPPED = (BotoConnectionError, HTTPClientError, IncompleteReadError, FSTimeoutError)
_making = threading.Lock()
_file_systems: dict[int, S3FileSystem] = {}


class S3File(RemoteFile):
    """An S3 object, which is read in ranges and pinned by its ETag."""

    client_memory = costs.S3_CLIENT
    log_in = _LOG_IN

    def __init__(self, path: str) -> None:
        self.path = path
        super().__init__(f"s3://{path}")

    @contextmanager
    def request(self, byte_range: str) -> Iterator[Response]:
        server = host(f"s3://{self.path.partition('/')[0]}")
        with server.turn():
            file_system = _file_system()
            try:
                response = sync(get_loop(), self._get, file_system, byte_range)
            except ClientError as error:
                response = error.response
            except Exception as error:
                raise _translated(self, error) from None
            details, body = response["ResponseMetadata"], response.get("Body")
            answer = Response(
                details["HTTPStatusCode"], details.get("HTTPHeaders", {}), _pieces(self, body), _reason(response)
            )
            try:
                server.heard(answer.status, answer.headers, answer.problem)
                yield answer
            finally:
                if body is not None:
                    get_loop().call_soon_threadsafe(body.close)

    async def _get(self, file_system: S3FileSystem, byte_range: str) -> Any:
        """s3fs has no public call that gives the headers, so this applies its settings for a request as it would."""
        await file_system.set_session()
        bucket, key, _ = file_system.split_path(self.path)  # an access point's ARN has a slash
        client = await file_system.get_s3(bucket)
        known = client.meta.service_model.operation_model("GetObject").input_shape.members
        settings = file_system.s3_additional_kwargs | file_system.req_kw  # such as who pays, and a customer's key
        arguments = {name: value for name, value in settings.items() if name in known}
        if "etag" in self.validators and not getattr(file_system, "local_expiry_check", False):
            arguments["IfMatch"] = self.validators["etag"]
        return await client.get_object(**arguments | {"Bucket": bucket, "Key": key, "Range": byte_range})


def _pieces(where: object, body: Any) -> Iterator[bytes]:
    try:
        while body is not None and (piece := sync(get_loop(), body.read, _PIECE)):
            yield piece
    except Exception as error:
        raise _translated(where, error) from None


def _translated(where: object, error: Any) -> Exception:
    """Our error for one of the client's that is not a response. Only those of the network are worth a retry."""
    if type(error) is HTTPClientError:  # in which the client wraps whatever it does not know
        error = error.kwargs["error"]
    if isinstance(error, _DROPPED) or is_of_the_network(error):
        return TransientError(describe(error))
    if isinstance(error, BotoCoreError):
        return SourceError(where, f"the request could not be sent ({describe(error)})", _LOG_IN)
    return client_failed(where, error)


def _reason(response: dict[str, Any]) -> str:
    """S3's code and message for an error. Without a body, the client makes those up from the status."""
    error = response.get("Error", {})
    return "" if str(error.get("Code") or 0).isdecimal() else f"{error['Code']}, {error.get('Message')}"


class S3Place(ProbedPlace):
    """An object or a prefix in an S3 bucket. A prefix that may not be listed is probed for names."""

    def __init__(self, path: str, reached_from: S3Place | None = None) -> None:
        self.path = path.strip("/")
        self.listings: dict[str, list[str]] = reached_from.listings if reached_from else {}
        self.opened = reached_from.opened if reached_from else {}
        self.unlistable: dict[str, str] = reached_from.unlistable if reached_from else {}  # with the answer
        self.searched: set[str] = reached_from.searched if reached_from else set()
        if "@" in self.path.partition("/")[0]:
            raise SourceError("s3://", "an S3 URL cannot contain credentials", _LOG_IN)
        if "?versionId=" in self.path:
            cause = "the URL has a versionId, but streamconv reads only the current version of an object"
            raise SourceError(self, cause, "Copy that version to a separate key, or pass its presigned https:// URL.")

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
            paths = network.call(self._list)
            inside = (path.removeprefix(f"{self.path}/") for path in paths if path.startswith(f"{self.path}/"))
            self.listings[self.path] = sorted(filter(None, inside))
        return self.listings[self.path]

    def _list(self) -> list[str]:
        file_system = _file_system()
        try:
            return list(file_system.ls(self.path, refresh=True))
        except FileNotFoundError:
            return []
        except Exception as error:  # s3fs has done the retries, and has turned a response into an OSError
            if response := next((each.response for each in causes(error) if isinstance(each, ClientError)), None):
                status = response["ResponseMetadata"]["HTTPStatusCode"]
                problem = answered(status, _reason(response))
                if status in (401, 403) or isinstance(error, PermissionError):
                    self.unlistable[self.path] = problem
                    return []
            elif isinstance(failure := _translated(self, error), TransientError):
                problem = str(failure)
            else:
                raise failure from None
            raise SourceError(
                self, f"the folder could not be listed ({problem})", f"Check the URL. {_LOG_IN}"
            ) from None

    def has(self, name: str) -> bool:
        if self.names() and "/" not in name:
            return name in self.names()
        return super().has(name)  # a policy may allow reading and forbid listing

    def open(self) -> File:
        open_with_its_neighbours(self, self.searched)
        if self.path in self.unlistable and isinstance(found := self._lookup(), NoSuchFileError):
            cause = (
                f"the server refused to list this path as a folder ({self.unlistable[self.path]}), "
                "and when it was requested as a file, "
            )
            raise type(found)(
                self,
                cause + found.cause,
                f"{found.advice} If you are not allowed to list the bucket, pass the weights file itself.",
            )
        return super().open()

    def _open_anew(self) -> File:
        return S3File(self.path)


def _file_system() -> S3FileSystem:
    """One for the process, where fsspec would make one for each thread."""
    with _making:
        if os.getpid() not in _file_systems:
            try:
                given = apply_config(S3FileSystem, {}).get("config_kwargs", {})
                settings = {"max_pool_connections": MOST_REQUESTS} | given
                file_system = S3FileSystem(config_kwargs=settings, skip_instance_cache=True)
                file_system.connect()
            except Exception as error:
                advice = "Check the AWS_* and FSSPEC_S3* variables, ~/.aws and ~/.config/fsspec, and run `pip check`."
                raise ResourceError("s3://", f"the S3 client could not be set up ({describe(error)})", advice) from None
            _file_systems[os.getpid()] = file_system
        return _file_systems[os.getpid()]

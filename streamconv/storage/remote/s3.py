"""s3://BUCKET/KEY, with the credentials and the endpoint that the AWS tools would use."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError, IncompleteReadError
from botocore.exceptions import ConnectionError as BotoConnectionError
from s3fs import S3FileSystem

from streamconv.core.files import File, Place
from streamconv.errors import SourceError
from streamconv.storage.remote.ranges import Absent, Answer, RemoteFile, Transient
from streamconv.support.text import MiB

_LOG_IN = "Credentials come from the AWS_* variables or ~/.aws; for a public bucket, set FSSPEC_S3_ANON=true."


class S3File(RemoteFile):
    client_memory = 48 * MiB
    log_in = _LOG_IN

    def __init__(self, path: str) -> None:
        self.bucket, _, self.key = path.partition("/")
        super().__init__(f"s3://{path}")

    @asynccontextmanager
    async def request(self, byte_range: str) -> AsyncIterator[Answer]:
        pin = {"IfMatch": self.validators["etag"]} if "etag" in self.validators else {}
        try:
            client = await _file_system().set_session()
            response = await client.get_object(Bucket=self.bucket, Key=self.key, Range=byte_range, **pin)
        except ClientError as error:
            yield Answer(error.response["ResponseMetadata"]["HTTPStatusCode"], {}, None)
            return
        except (BotoConnectionError, HTTPClientError) as error:
            raise Transient(type(error).__name__) from None
        except BotoCoreError as error:
            raise SourceError(self, f"cannot be asked for ({type(error).__name__})", _LOG_IN) from None
        details = response["ResponseMetadata"]
        try:
            yield Answer(details["HTTPStatusCode"], details["HTTPHeaders"], response["Body"])
        except (HTTPClientError, IncompleteReadError) as error:
            raise Transient(type(error).__name__) from None
        finally:
            response["Body"].close()


class S3Place(Place):
    def __init__(self, path: str, listings: dict[str, list[str]] | None = None) -> None:
        self.path = path.strip("/")
        self.listings = {} if listings is None else listings  # shared with every place that is reached from this one
        if "@" in self.path.partition("/")[0]:
            raise SourceError("s3://", "takes no credentials in the URL", _LOG_IN)

    def __str__(self) -> str:
        return f"s3://{self.path}"

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Place:
        return S3Place(self.path.rpartition("/")[0], self.listings)

    def __truediv__(self, name: str) -> Place:
        return S3Place(f"{self.path}/{name}", self.listings)

    def is_folder(self) -> bool:
        return bool(self.names())

    def names(self) -> list[str]:
        if self.path not in self.listings:
            try:
                paths = _file_system().ls(self.path, refresh=True)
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
        return S3File(self.path)


def _file_system() -> S3FileSystem:
    return S3FileSystem()  # cached by fsspec

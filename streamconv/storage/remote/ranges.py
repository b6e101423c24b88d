"""What every remote file does alike: request a range, validate the response, and retry when that may help."""

from __future__ import annotations

import re
import uuid
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from streamconv.core.files import File
from streamconv.errors import SourceError
from streamconv.storage.remote.failures import answered
from streamconv.storage.remote.retries import TransientError, network, retry
from streamconv.support.background import Task, raise_if_stopped

# Fetched on opening, as a ranged read gives the size even where a signed URL forbids HEAD. A config comes whole.
_HEAD, _HEAD_OF_A_DOCUMENT = 512, 16 << 10
_DOCUMENTS = (".json", ".yaml", ".yml", ".toml", ".jinja")
_SHORT_BODY = 1 << 16
# Any other Content-Encoding, such as `aws-chunked` or `utf-8`, is a label that an upload left on unchanged bytes.
_COMPRESSION = re.compile(r"\b(gzip|deflate|br|zstd|compress|bzip2|xz|lz4|snappy|dc[bz]|aes128gcm)\b", re.IGNORECASE)


class Response(NamedTuple):
    """An HTTP response, whose body is read as it arrives."""

    status: int
    headers: Mapping[str, str]  # looked up in lower case
    body: Iterator[bytes]
    reason: str = ""  # for an error status, if the hub or S3 gave one

    @property
    def problem(self) -> str:
        """The status and its reason, for a message."""
        return answered(self.status, self.reason)

    def drain(self) -> bytes:
        """Read a short body to its end, without which its connection could not be used again. Return what was read."""
        received = bytearray()
        for piece in self.body:
            received += piece
            if len(received) > _SHORT_BODY:
                break
        return bytes(received)


class NoSuchFileError(SourceError):
    """The server has no such file."""

    problem = ""

    def after(self, answer: Response) -> NoSuchFileError:
        """Record the response's `problem`, for a later error that takes the place of this one."""
        self.problem = answer.problem
        return self


class AccessDeniedError(NoSuchFileError):
    """The server refuses to give the file, which is also how some servers say that there is none."""


class CachedRanges(Protocol):
    """Ranges of one file that were fetched before they were read."""

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Fill as much of the buffer's start as it holds, and return that length."""

    def covers(self, offset: int, length: int) -> bool: ...


class _RangeRequest(Struct):
    """A buffer that is being filled from an offset, perhaps over several requests."""

    offset: int
    buffer: memoryview
    received: int = 0


class RemoteFile(File):
    """A file that is read in ranges, and pinned to the version that its first response had."""

    remote = True
    log_in = ""  # how to give this service's credentials

    def __init__(self, label: str) -> None:
        self.label, self.size, self.version = label, -1, ""
        self.validators: dict[str, str] = {}
        self.caches: list[CachedRanges] = []
        head = memoryview(bytearray(_HEAD_OF_A_DOCUMENT if label.endswith(_DOCUMENTS) else _HEAD))
        network.call(partial(self._fetch, 0, head))
        self._head = bytes(head[: self.size])
        # With nothing to pin it by, it must never pass for the version that an interrupted run was reading.
        self.version = f"{self.size}-{'-'.join(self.validators.values()) or uuid.uuid4()}"
        self._samples = self._sample()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"caches": []}

    @abstractmethod
    def request(self, byte_range: str) -> AbstractContextManager[Response]:
        """Ask for the range, on condition that the file still has its `validators`."""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer and (count := self._read_held(offset, buffer)):
            offset, buffer = offset + count, buffer[count:]
        if buffer:
            network.call(partial(self._fetch, offset, buffer))

    def start_fetching(self, offset: int, buffer: memoryview) -> Task[None]:
        return network.start(partial(self._fetch, offset, buffer))

    def holds(self, offset: int, length: int, apart_from: Collection[CachedRanges] = ()) -> bool:
        """Whether reading this range needs no further request."""
        others = (cache for cache in tuple(self.caches) if cache not in apart_from)
        return offset + length <= len(self._head) or any(cache.covers(offset, length) for cache in others)

    def _read_held(self, offset: int, buffer: memoryview) -> int:
        for cache in tuple(self.caches):  # another thread may change the list
            if count := cache.read_into(offset, buffer):
                return count
        known = self._head[offset : offset + len(buffer)]
        buffer[: len(known)] = known
        return len(known)

    def check_unchanged(self) -> None:
        """Read a few ranges again, unless the file has validators, by which every answer was checked as it came."""
        if self._sample() != self._samples:
            raise self.changed()

    def _sample(self) -> list[bytearray]:
        if self.validators or self.size <= _HEAD:
            return []
        offsets = [self.size * quarter // 4 + 1 for quarter in range(4)]
        samples = [bytearray(min(_HEAD, self.size - offset)) for offset in offsets]
        tasks = [self.start_fetching(at, memoryview(sample)) for at, sample in zip(offsets, samples, strict=True)]
        for task in tasks:
            task.result()
        return samples

    def _fetch(self, offset: int, buffer: memoryview) -> None:
        """Fill the buffer, trying again where that may help. After a dropped connection, ask only for the rest."""
        transfer = _RangeRequest(offset, buffer)
        retry(self, partial(self._receive, transfer), progress=lambda: transfer.received)

    def _receive(self, transfer: _RangeRequest) -> None:
        first, last = transfer.offset + transfer.received, transfer.offset + len(transfer.buffer) - 1
        if first > last or 0 <= self.size <= first:  # the connection broke after the last byte
            return
        with self.request(f"bytes={first}-{last}") as answer:
            if answer.status not in (200, 206):
                answer.drain()
            start = transfer.received
            stop = start + self._accept(answer, first, last)
            for data in answer.body:
                raise_if_stopped()  # as the buffer may have another use by now
                if transfer.received + len(data) > stop:
                    transfer.received = start
                    raise TransientError("the response was longer than the requested range")
                transfer.buffer[transfer.received : transfer.received + len(data)] = data
                transfer.received += len(data)
            if transfer.offset + transfer.received < min(last + 1, self.size):
                raise TransientError("the response was truncated")

    def _accept(self, answer: Response, first: int, last: int) -> int:
        """How many bytes follow, once the answer proves to be this range of this version."""
        status, headers, opening = answer.status, answer.headers, self.size < 0
        if opening and (status == 416 or (status == 200 and headers.get("content-length") == "0")):
            self.size = 0
            return 0
        if status in (404, 410, 412, 416) and not opening:
            raise self.changed()
        if status not in (200, 206):
            raise self._failure(answer, opening=opening)
        if packing := _COMPRESSION.search(headers.get("content-encoding", "")):
            cause = f"the server sends the file compressed ({packing[0]}), so it cannot be read with range requests"
            raise SourceError(
                self, cause, "Download and unpack the file, or upload it again without that Content-Encoding."
            )
        length = headers.get("content-length", "")
        found = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", headers.get("content-range", ""))
        if status == 200 and first == 0 and length.isdecimal() and int(length) <= last + 1:
            start, end, size = 0, int(length) - 1, int(length)  # all of a short file is a right answer too
        elif status == 206 and found:
            start, end, size = map(int, found.groups())
        else:
            cause = "the server does not support range requests, so the file cannot be streamed"
            raise SourceError(self, cause, "Download the file, and convert the local copy.")
        if opening:
            pin = "etag" if "etag" in headers else "last-modified"
            self.size = size
            self.validators = {pin: headers[pin]} if pin in headers else {}
        if size != self.size or any(headers.get(key, value) != value for key, value in self.validators.items()):
            raise self.changed()
        if start != first or not first <= end <= min(last, size - 1) or length not in ("", str(end - start + 1)):
            raise TransientError(f"bytes {first}-{last} were requested, but the server sent a different range")
        return end - start + 1

    def _failure(self, answer: Response, *, opening: bool) -> SourceError:
        advice = f"Check the URL. {self.log_in}"
        if opening and answer.status in (404, 410):
            return NoSuchFileError(self, f"the file does not exist ({answer.problem})", advice)
        cause = f"the server refused the request ({answer.problem})"
        return AccessDeniedError(self, cause, advice).after(answer) if opening else SourceError(self, cause, advice)

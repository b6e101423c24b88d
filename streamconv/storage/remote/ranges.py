"""What every remote file does alike: ask for a range, check the answer, and try again when that may help."""

from __future__ import annotations

import asyncio
import re
import time
import uuid
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

import aiohttp
from fsspec.asyn import get_loop, sync
from msgspec import Struct

from streamconv.core.files import File
from streamconv.errors import SourceError

PAUSES = (0.25, 0.5, 1, 2, 4, 8)  # in seconds, between tries that bring no byte
_HEAD = 512  # fetched on opening, as a ranged read gives the size even where a signed URL forbids HEAD
BUSY = {408, 425, 429, 500, 502, 503, 504}


class Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]  # looked up in lower case
    body: Any  # with an async read(count)


class Absent(SourceError):
    """There is no such file."""


class Refused(Absent):
    """The service will not give the file, which is also how some say that there is none."""


class Transient(Exception):
    """The same request may work later. Its text is safe to show."""


class _Transfer(Struct):
    """A buffer that is being filled from an offset, perhaps over several requests."""

    offset: int
    buffer: memoryview
    received: int = 0


class RemoteFile(File):
    """A file that is read in ranges, and pinned to the version that its first answer had."""

    remote = True
    log_in = ""  # how to give this service's credentials

    def __init__(self, label: str) -> None:
        self.label, self.size, self.version = label, -1, ""
        self.validators: dict[str, str] = {}
        head = memoryview(bytearray(_HEAD))
        self._fetch(0, head)
        self._head = bytes(head[: self.size])
        # With nothing to pin it by, it must never pass for the version that an interrupted run was reading.
        self.version = f"{self.size}-{'-'.join(self.validators.values()) or uuid.uuid4()}"
        self._samples = self._sample()

    @abstractmethod
    def request(self, byte_range: str) -> AbstractAsyncContextManager[Answer]:
        """Ask for the range, on condition that the file still has its `validators`."""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if offset + len(buffer) <= len(self._head):
            buffer[:] = self._head[offset : offset + len(buffer)]
        else:
            self._fetch(offset, buffer)

    def check_unchanged(self) -> None:
        """Read a few ranges again, unless the file has validators, by which every answer was checked as it came."""
        if self._sample() != self._samples:
            raise self.changed()

    def _sample(self) -> list[bytearray]:
        if self.validators or self.size <= _HEAD:
            return []
        return [self.read(self.size * quarter // 4 + 1, _HEAD) for quarter in range(4)]

    def _fetch(self, offset: int, buffer: memoryview) -> None:
        """Fill the buffer, trying again where that may help. After a dropped connection, ask only for the rest."""
        transfer, failures = _Transfer(offset, buffer), 0
        while True:
            before = transfer.received
            try:
                sync(get_loop(), self._receive, transfer)
                return
            except (Transient, aiohttp.ClientError, asyncio.TimeoutError, OSError) as error:
                # A client's own message may quote the URL, and so its credentials.
                problem = str(error) if isinstance(error, Transient) else type(error).__name__
            if transfer.received > before:
                failures = 0
                continue
            failures += 1
            if failures > len(PAUSES):
                cause = f"cannot be fetched after {failures} tries ({problem})"
                raise SourceError(self, cause, "Check the address and the connection, then run the command again.")
            time.sleep(PAUSES[failures - 1])

    async def _receive(self, transfer: _Transfer) -> None:
        first, last = transfer.offset + transfer.received, transfer.offset + len(transfer.buffer) - 1
        async with self.request(f"bytes={first}-{last}") as answer:
            stop = transfer.received + self._accept(answer, first, last)
            while transfer.received < stop:
                data = await answer.body.read(stop - transfer.received)
                if not data:
                    raise Transient("the answer was cut short")
                transfer.buffer[transfer.received : transfer.received + len(data)] = data
                transfer.received += len(data)
            if transfer.offset + stop < min(last + 1, self.size):
                raise Transient("the server sent a shorter range")

    def _accept(self, answer: Answer, first: int, last: int) -> int:
        """How many bytes follow, once the answer proves to be this range of this version."""
        status, headers, opening = answer.status, answer.headers, self.size < 0
        if status in BUSY:
            raise Transient(f"HTTP {status}")
        if opening and (status == 416 or (status == 200 and headers.get("content-length") == "0")):
            self.size = 0
            return 0
        if status in (404, 410, 412, 416) and not opening:
            raise self.changed()
        if status not in (200, 206):
            raise self._failure(status, opening=opening)
        length = headers.get("content-length", "")
        found = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", headers.get("content-range", ""))
        if status == 200 and first == 0 and length.isdecimal() and int(length) <= last + 1:
            start, end, size = 0, int(length) - 1, int(length)  # all of a short file is a right answer too
        elif status == 206 and found and headers.get("content-encoding", "identity") == "identity":
            start, end, size = map(int, found.groups())
        else:
            cause = "the server ignores range requests, so the file cannot be read in pieces"
            raise SourceError(self, cause, "Download it, and convert the local copy.")
        if opening:
            pin = "etag" if "etag" in headers else "last-modified"
            self.size = size
            self.validators = {pin: headers[pin]} if pin in headers else {}
        if size != self.size or any(headers.get(key, value) != value for key, value in self.validators.items()):
            raise self.changed()
        if start != first or not first <= end <= min(last, size - 1) or length not in ("", str(end - start + 1)):
            raise Transient(f"bytes {first}-{last} were asked for, and others came")
        return end - start + 1

    def _failure(self, status: int, *, opening: bool) -> SourceError:
        advice = f"Check the address. {self.log_in}"
        if opening and status in (404, 410):
            return Absent(self, f"does not exist (HTTP {status})", advice)
        kind = Refused if opening else SourceError
        return kind(self, f"the server refused it (HTTP {status})", advice)

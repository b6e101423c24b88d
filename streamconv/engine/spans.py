"""Runs of a file's bytes with their CRCs, taken as the bytes are written, so that a later run can check them."""

import io
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32, crc32_combine

from streamconv.support.text import MiB

# Neighbours are joined up to this length, so that a record stays short however small the tiles are.
JOIN_UP_TO = 64 * MiB
_READ_SIZE = MiB // 2


class Span(NamedTuple):
    """A range of an output file's bytes, with their CRC-32."""

    start: int
    end: int
    crc: int

    @property
    def size(self) -> int:
        return self.end - self.start


def span_of(start: int, data: bytes | bytearray | memoryview) -> Span:
    """Return the span of this data when it is written at `start`."""
    return Span(start, start + len(data), crc32(data))


def extend(spans: list[Span], following: Span) -> None:
    """Append a span that starts where the last one ends, joining the two if the last is short."""
    if spans and spans[-1].size < JOIN_UP_TO:
        last = spans[-1]
        spans[-1] = Span(last.start, following.end, crc32_combine(last.crc, following.crc, following.size))
    else:
        spans.append(following)


def intact_spans(path: Path, spans: Iterable[Span]) -> list[Span]:
    """Return the leading spans whose bytes in the file still match their CRCs. Unreadable bytes do not match."""
    intact, buffer = [], memoryview(bytearray(_READ_SIZE))
    with suppress(OSError), io.FileIO(path) as file:
        for span in spans:
            if _read_span(file, span.start, span.end, buffer) != span:
                break
            intact.append(span)
    return intact


def _read_span(file: io.FileIO, start: int, end: int, buffer: memoryview) -> Span:
    """The span that is there, which ends early if the file does."""
    at, crc = file.seek(start), 0
    while count := file.readinto(buffer[: end - at]):
        at, crc = at + count, crc32(buffer[:count], crc)
    if hasattr(os, "posix_fadvise"):  # nothing will read these pages again
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), start, end - start, os.POSIX_FADV_DONTNEED)
    return Span(start, at, crc)

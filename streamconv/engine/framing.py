"""Write a file whose tensors lie between records, taking each tensor's CRC from those of its tiles."""

import io
from array import array
from collections.abc import Iterator
from pathlib import Path

from zlib_ng.zlib_ng import crc32, crc32_combine

from streamconv.core.framing import FramedFile
from streamconv.engine.pool import Engine
from streamconv.engine.sink import Sink
from streamconv.engine.spans import Span, span_of
from streamconv.support.text import MiB

_READ_SIZE = MiB // 2


def write_framed(engine: Engine, file: FramedFile, sink: Sink, path: Path, done: int) -> Iterator[Span]:
    """Write all that follows the header, but for what lies before `done`. Yields the spans, in order."""

    def put(offset: int, record: bytes) -> Iterator[Span]:
        skipped = max(0, done - offset)
        if skipped < len(record):
            sink.write_plain(offset + skipped, memoryview(record)[skipped:])
            yield span_of(offset + skipped, record[skipped:])

    tiles = engine.write_apart(file.placed(), sink, done)
    crcs, end = array("L"), len(file.header)
    with io.FileIO(path) as staged:
        for number, (offset, start, end) in enumerate(file.frames()):
            stop = start + file.tensors[number].nbytes
            if end <= done:
                staged.seek(stop)
                crcs.append(file.crc_in(staged.read(end - stop)))
                continue
            yield from put(offset, file.before(number, offset))
            at = max(start, min(done, stop))
            crc = _crc_of(staged, start, at)
            while at < stop:
                span = next(tiles)
                crc, at = crc32_combine(crc, span.crc, span.size), span.end
                yield span
            crcs.append(crc)
            yield from put(stop, file.after(number, crc))
    for block in file.ending(crcs):
        yield from put(end, block)
        end += len(block)


def _crc_of(file: io.FileIO, start: int, end: int) -> int:
    """The CRC of the part of a tensor that an earlier run wrote."""
    crc = 0
    for offset in range(start, end, _READ_SIZE):
        file.seek(offset)
        crc = crc32(file.read(min(_READ_SIZE, end - offset)), crc)
    return crc

"""Write one weights file, telling the caller each time that more of it is safely on disk."""

import io
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from zlib_ng.zlib_ng import crc32, crc32_combine

from streamconv.core.compact import blocks_of
from streamconv.core.plans import FramedFile, WeightsFile
from streamconv.engine.pool import Engine
from streamconv.engine.sink import Sink
from streamconv.engine.spans import Span, extend, span_of
from streamconv.support.text import MiB

# A disk may take no writes while it flushes. A short flush ends before workers that compute have filled their tiles.
# A crash loses what is being flushed and what has been written since: twice this, and two tiles.
FLUSH_EVERY = 64 * MiB


def write_weights(
    engine: Engine,
    file: WeightsFile,
    path: Path,
    kept: list[Span],
    *,
    record: Callable[[list[Span]], None],
    advance: Callable[[int], None],
) -> list[Span]:
    """Write what follows the `kept` spans of its tensors, and return the spans of the whole file, now on disk.

    `record` is called with the spans each time that more are on disk, and `advance` with each count of bytes written.
    """
    spans = list(kept)
    flushed = kept[-1].end if kept else len(file.header)

    def save(durable: list[Span]) -> None:
        sink.flush()
        record(durable)

    with closing(Sink(path, file.size)) as sink, ThreadPoolExecutor(1) as saver:
        saving = saver.submit(lambda: None)
        if isinstance(file, FramedFile):
            written = write_framed(engine, file, sink, path, done=flushed)
        else:
            written = engine.write(file.body(), sink, len(file.header), done=flushed)
        try:
            for span in written:
                extend(spans, span)
                advance(span.size)
                if flushed + FLUSH_EVERY <= span.end < file.size:
                    saving.result()
                    saving, flushed = saver.submit(save, list(spans)), span.end
            saving.result()
        except KeyboardInterrupt:
            saving.result()  # a failed flush is reported only once, so no later one may vouch for its bytes
            saver.submit(save, spans).result()
            raise
        finally:
            engine.halt()
        # The header goes last, so that no reader takes a half-written file for a model.
        header = Span(0, 0, 0)
        for block in blocks_of(file.header):
            sink.write_plain(header.end, memoryview(block))
            header = Span(0, header.end + len(block), crc32(block, header.crc))
        sink.flush()
    return [*spans, header]


_READ_SIZE = MiB // 2


def write_framed(engine: Engine, file: FramedFile, sink: Sink, path: Path, done: int) -> Iterator[Span]:
    """Write a `FramedFile` from `done` on, combining each tensor's CRC from its tiles'. Yields the spans, in order."""

    def put(offset: int, record: bytes) -> Iterator[Span]:
        skipped = max(0, done - offset)
        if skipped < len(record):
            sink.write_plain(offset + skipped, memoryview(record)[skipped:])
            yield span_of(offset + skipped, record[skipped:])

    tiles = engine.write_apart(file.placed(), sink, done)
    crcs, end = array("L"), len(file.header)
    with io.FileIO(path) as staged:
        for frame in file.frames():
            stop, end = frame.stop, frame.end
            if end <= done:
                staged.seek(stop)
                crcs.append(frame.crc_in(staged.read(end - stop)))
                continue
            yield from put(frame.offset, frame.before)
            at = max(frame.start, min(done, stop))
            crc = _crc_of(staged, frame.start, at)
            while at < stop:
                span = next(tiles)
                crc, at = crc32_combine(crc, span.crc, span.size), span.end
                yield span
            crcs.append(crc)
            yield from put(stop, frame.after(crc))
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

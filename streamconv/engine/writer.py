"""Write one weights file, telling the caller each time that more of it is safely on disk."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from streamconv.core.compact import blocks_of
from streamconv.core.framing import FramedFile
from streamconv.core.plans import WeightsFile
from streamconv.engine.framing import write_framed
from streamconv.engine.pool import Engine
from streamconv.engine.sink import Sink
from streamconv.engine.spans import Span, extend
from streamconv.support.text import MiB

# With the engine's lookahead of 24 tiles of at most 16 MiB, a crash loses under 1 GB.
FLUSH_EVERY = 512 * MiB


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

    `record` hears of the spans each time that more are on disk, and `advance` of each count of bytes written.
    """
    spans = list(kept)
    flushed = kept[-1].end if kept else len(file.header)
    with closing(Sink(path, file.size)) as sink:
        if isinstance(file, FramedFile):
            written = write_framed(engine, file, sink, path, done=flushed)
        else:
            written = engine.write(file.tensors, sink, len(file.header), done=flushed)
        try:
            for span in written:
                extend(spans, span)
                advance(span.size)
                if flushed + FLUSH_EVERY <= span.end < file.size:
                    sink.flush()
                    record(spans)
                    flushed = span.end
        except KeyboardInterrupt:
            sink.flush()
            record(spans)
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

"""Write one weights file, telling the caller each time that more of it is safely on disk."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from streamconv.core.plans import WeightsFile
from streamconv.engine.pool import Engine
from streamconv.engine.sink import Sink
from streamconv.support.text import MiB

# With the engine's lookahead of 24 tiles of at most 16 MiB, a crash loses under 1 GB.
FLUSH_EVERY = 512 * MiB


def write_weights(
    engine: Engine,
    file: WeightsFile,
    path: Path,
    durable: int,
    record: Callable[[int], None],
    advance: Callable[[int], None],
) -> None:
    """Go on from byte `durable`. `record` hears of each longer prefix on disk, and `advance` of each byte count."""
    size, written = file.size, durable
    with closing(Sink(path, size)) as sink:
        try:
            for end in engine.write(file.tensors, sink, len(file.header), durable):
                advance(end - written)
                written = end
                if durable + FLUSH_EVERY <= written < size:
                    sink.flush()
                    record(durable := written)
        except KeyboardInterrupt:
            engine.halt()
            sink.flush()
            record(min(written, size - 1))
            raise
        finally:
            engine.halt()
        # The header goes last, so that no reader takes a half-written file for a model.
        sink.write_plain(0, memoryview(file.header))
        sink.flush()
    record(size)
    advance(size - written)

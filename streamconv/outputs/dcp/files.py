"""Pack chunks into a distributed checkpoint's files, and say where each one lies.

A large model has tens of thousands of chunks, so a file keeps only which ones it has. Their recipes are made as needed.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from streamconv.core.file_names import WeightNames
from streamconv.core.plans import Budget, Frame, FramedFile, spooled_bytes
from streamconv.core.tensors import Recipe
from streamconv.formats.distributed.dcp.save import PlacedChunk, SavedObjects, chunks_file_name
from streamconv.formats.torch.save import frame_of_one
from streamconv.outputs.dcp.grids import ChunkGrid
from streamconv.support.text import counted


class Run(NamedTuple):
    """Some consecutive chunks of one tensor."""

    grid: ChunkGrid
    start: int
    stop: int


class ChunksFile(FramedFile, frozen=True, dict=True):
    """A `.distcp` file: chunks end to end, each a zip of its own. The first file's header has the objects' zips."""

    runs: tuple[Run, ...] = ()
    objects: tuple[SavedObjects, ...] = ()

    def pieces(self) -> Iterator[Recipe]:
        return (run.grid.recipe(*box) for run in self.runs for box in run.grid.boxes(run.start, run.stop))

    @property
    def chunk_count(self) -> int:
        return sum(run.stop - run.start for run in self.runs)

    def contents(self) -> str:
        return counted(self.chunk_count, "chunk")

    def most_spooled(self, budget: Budget) -> int:
        firsts = (run.grid.recipe(*box) for run in self.runs for box in run.grid.boxes(run.start, run.start + 1))
        return max((spooled_bytes(chunk, budget) for chunk in firsts), default=0)

    def chunks(self) -> Iterator[tuple[Recipe, PlacedChunk]]:
        """Yield each chunk's place, with the tensor that it is of."""
        name, offset = self.name.removeprefix(self.among.folder), len(self.header)
        for grid, start, stop in self.runs:
            for origin, shape in grid.boxes(start, stop):
                length = frame_of_one(grid.tensor.dtype, shape).end
                yield grid.tensor, PlacedChunk(origin, shape, name, offset, length)
                offset += length

    def frames(self) -> Iterator[Frame]:
        for tensor, chunk in self.chunks():
            yield frame_of_one(tensor.dtype, chunk.shape)._replace(offset=chunk.offset)

    @cached_property
    def size(self) -> int:
        return len(self.header) + sum(chunk.length for _, chunk in self.chunks())


def packed(
    grids: Iterable[ChunkGrid], objects: tuple[SavedObjects, ...], subfolder: str, limit: int
) -> list[ChunksFile]:
    """Return files of at most `limit` bytes that have the chunks in order. A larger chunk is alone in its file."""
    header = b"".join(each.saved for each in objects)
    groups, size = [list[Run]()], len(header)
    for grid in grids:
        start = stop = 0
        for _, shape in grid.boxes():
            length = frame_of_one(grid.tensor.dtype, shape).end
            if size and size + length > limit:
                groups[-1] += [Run(grid, start, stop)] if stop else []
                groups.append([])
                start, size = stop, 0
            stop, size = stop + 1, size + length
        groups[-1].append(Run(grid, start, stop))
    return [
        ChunksFile(
            name=subfolder + chunks_file_name(number),
            header=b"" if number else header,
            tensors=tuple(run.grid.tensor for run in runs if not run.start),
            among=WeightNames(folder=subfolder),
            runs=tuple(runs),
            objects=() if number else objects,
        )
        for number, runs in enumerate(groups)
    ]


def chunks_by_tensor(files: list[ChunksFile]) -> Iterator[tuple[Recipe, Iterable[PlacedChunk]]]:
    """Yield each tensor with its chunks, which must be taken before the next tensor is."""
    groups = groupby((each for file in files for each in file.chunks()), lambda each: each[0].name)
    for tensor in (tensor for file in files for tensor in file.tensors):
        yield tensor, (chunk for _, chunk in next(groups)[1]) if tensor.nbytes else ()

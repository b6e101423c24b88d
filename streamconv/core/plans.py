"""The plan: plain data that `plan` prints, `convert` writes, `verify` compares against and a cluster divides."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.compact import Generated, blocks_of
from streamconv.core.config import Value
from streamconv.core.dtypes import U8
from streamconv.core.file_names import WeightNames
from streamconv.core.files import File, Place
from streamconv.core.notes import Note
from streamconv.core.report import Report
from streamconv.core.result import Result
from streamconv.core.sources import Sources
from streamconv.core.tensors import Check, Computed, Part, Recipe, Stored, Tensor
from streamconv.core.views import box_shape, row_major
from streamconv.memory.process import USUAL, Baseline
from streamconv.memory.projection import Needs
from streamconv.support.text import MiB, counted

# The largest tensor that we count on the page cache to hold while it is read in passes.
CACHEABLE = 256 * MiB


class WeightsFile(Struct, frozen=True, dict=True):
    """An output file of tensors: a header, then the tensors in order, with zeros between them if they are aligned."""

    name: str
    header: bytes | Generated
    tensors: tuple[Recipe, ...]
    among: WeightNames = WeightNames()  # in a folder, the set of shards that it is one of
    shared: dict[str, str] = {}  # further names in a PyTorch file, each with the tensor whose bytes it shares
    alignment: int = 1  # each tensor starts at a multiple of this, counted from the start of the file
    pad_end: bool = False  # the file's size is a multiple of `alignment` too

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}: {self.contents()}>"

    @cached_property
    def size(self) -> int:
        return len(self.header) + sum(recipe.nbytes for recipe in self.body())

    def pieces(self) -> Iterable[Recipe]:
        """What is written in it. In a format that cuts tensors into chunks, `tensors` has those that begin here."""
        return self.tensors

    def contents(self) -> str:
        """How many pieces it has, for people."""
        return counted(len(self.tensors), "tensor")

    def most_spooled(self, budget: "Budget") -> int:
        """The most bytes that the scratch file holds while this one is written."""
        return max((spooled_bytes(piece, budget) for piece in self.pieces()), default=0)

    def placed(self) -> Iterator[tuple[Recipe, int]]:
        """Yield each piece with its offset in the file."""
        offset = len(self.header)
        for tensor in self.tensors:
            offset += -offset % self.alignment
            yield tensor, offset
            offset += tensor.nbytes

    def body(self) -> Iterator[Recipe]:
        """Yield recipes for all that follows the header, end to end. Padding is a recipe of zeros with no name."""
        end = len(self.header)
        for tensor, offset in self.placed():
            if offset > end:
                yield _zeros(offset - end)
            yield tensor
            end = offset + tensor.nbytes
        if self.pad_end and end % self.alignment:
            yield _zeros(-end % self.alignment)

    def padding(self) -> Iterator[tuple[int, int]]:
        """Yield the start and the end of each run of zeros that `alignment` adds."""
        offset = len(self.header)
        for recipe in self.body() if self.alignment > 1 else ():
            if not recipe.name and not recipe.parts:
                yield offset, offset + recipe.nbytes
            offset += recipe.nbytes


def _zeros(count: int) -> Recipe:
    return Recipe("", U8, (count,), parts=(), zeros=count)


class Frame(NamedTuple):
    """The place of some tensor's bytes in a file, between two records."""

    offset: int  # of the first record
    before: bytes
    size: int  # of the tensor's bytes
    after: Callable[[int], bytes]  # from their CRC-32, which is its bytes 4 to 8
    size_after: int

    @property
    def start(self) -> int:
        return self.offset + len(self.before)

    @property
    def stop(self) -> int:
        return self.start + self.size

    @property
    def end(self) -> int:
        return self.stop + self.size_after

    def crc_in(self, after: bytes | bytearray) -> int:
        """The CRC that a written second record holds."""
        return int.from_bytes(after[4:8], "little")


class FramedFile(WeightsFile, frozen=True, dict=True):
    """A header, each of its pieces between two records of its own, and an ending.

    A piece's CRC-32 appears only after its bytes, so the file can be written in one pass. No record's length depends
    on a CRC, so every offset is known beforehand. The records do any aligning, so `alignment` does not apply.
    """

    def frames(self) -> Iterator[Frame]:
        """Yield a frame for each of its `pieces`, end to end."""
        raise NotImplementedError

    def ending(self, crcs: Sequence[int]) -> Iterator[bytes]:
        return iter(())

    @cached_property
    def size(self) -> int:
        last = max((frame.end for frame in self.frames()), default=len(self.header))
        return last + sum(map(len, self.ending(bytes(len(self.tensors)))))

    def placed(self) -> Iterator[tuple[Recipe, int]]:
        return zip(self.pieces(), (frame.start for frame in self.frames()), strict=True)


class SideFile(Struct, frozen=True):
    """An output file without tensors. It holds the given bytes, a copy of the given file, or `make(file)`."""

    name: str
    source: bytes | Generated | File
    make: Callable[[File], bytes | bytearray] | None = None
    is_editable: bool = False  # users are told to edit it, so --overwrite keeps an old one that differs

    def __repr__(self) -> str:
        return f"<SideFile {self.name}>"

    @property
    def size(self) -> int:
        """Exact unless it is made."""
        return self.source.size if isinstance(self.source, File) else len(self.source)

    def blocks(self) -> Iterator[bytes | bytearray]:
        if not isinstance(self.source, File):
            yield from blocks_of(self.source)
        elif self.make:
            yield self.make(self.source)
        else:
            for offset in range(0, self.source.size, MiB):
                yield self.source.read(offset, MiB)


class FileStatus(Struct, frozen=True):
    """Says whether one file or subfolder of an input is used, copied or left out."""

    status: Literal["used", "copied", "left out"]
    reason: str = ""  # why it is left out


class Budget(Struct, frozen=True, kw_only=True):
    """How the memory allowed is spent. Each worker has one tile of output and one window of source."""

    limit: int
    peak: int
    workers: int
    tile: int
    window: int
    mmap: bool
    read_ahead: int = 0  # for remote ranges that are on their way, or are waiting to be read
    needs: Needs = Needs()  # with `baseline`, what it was worked out from
    baseline: Baseline = USUAL


class Plan(Result, Struct, frozen=True, dict=True):
    """All that a conversion will read and write, worked out from headers alone.

    `files` are the weights files, `side_files` the other output files, and `enclosed` the configs inside a one-file
    output. `input_files` has the status of each input file, by path. `run` is the command that runs the output, and
    `settings` are the flags with which a trainer computes the same model.
    """

    source: Checkpoint
    named: Place  # the source as the user gave it, which may be a run's folder
    kind: str  # of model
    result: list[str]  # what the output is, for people
    architecture: str | None
    from_layout: str
    to_layout: str
    config: dict[str, Value]
    report: Report
    checks: list[Check]
    files: list[WeightsFile]
    side_files: list[SideFile]
    writer: str  # its name in outputs/table.py
    is_folder: bool  # if not, the destination is the one weights file, and side files or splits go in its folder
    tokenizer: str | None
    default_tokenizer: bool  # it is GPT-2's from the hub, which a conversion may rightly go without
    sources: Sources  # all that is read: `source`, any adapter, configs, and the files that are copied
    budget: Budget
    notes: list[Note]
    input_files: dict[str, FileStatus] = {}
    enclosed: list[str] = []
    run: str | None = None
    settings: list[str] = []
    subfolder: str = ""  # of the destination, that has the model and its configs, such as `release/`
    destination: str | None = None
    disk_free: int | None = None

    @property
    def tensors(self) -> list[Recipe]:
        return [tensor for file in self.files for tensor in file.tensors]

    @property
    def is_split(self) -> bool:
        """Whether several files, whose names are made from the destination's, take the place of that one file."""
        return not self.is_folder and len(self.files) > 1

    @property
    def names(self) -> list[str]:
        return [file.name for file in self.files] + [file.name for file in self.side_files]

    @property
    def sizes(self) -> dict[str, int]:
        return {file.name: file.size for file in self.files} | {file.name: file.size for file in self.side_files}

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    def with_notes(self, notes: Iterable[Note]) -> "Plan":
        return replace(self, notes=[*self.notes, *notes])

    @cached_property
    def disk_needed(self) -> int:
        return self.size + max((file.most_spooled(self.budget) for file in self.files), default=0)


def spooled_bytes(recipe: Recipe, budget: Budget) -> int:
    """Return how many bytes of a recipe's sources are copied to a scratch file before it is made."""
    matrices = sum(matrix.nbytes for matrix in matrices_to_spool(recipe, budget).values())
    inputs = (chunk.extent * each.dtype.size for each in inputs_to_spool(recipe, budget) for chunk in each.chunks)
    return matrices + sum(inputs)


def inputs_to_spool(recipe: Recipe, budget: Budget) -> list[Stored]:
    """Return the remote tensors under a recipe that would be fetched many times over.

    Those are the inputs of an op that every tile reads across, and a matrix of which the recipe takes only a strip of
    columns, as its neighbours in a distributed checkpoint do.
    """
    has_tiles = prod(recipe.shape) * recipe.dtype.unpacked_size > budget.tile
    found = list[Stored]()
    for part in recipe.parts:
        if has_tiles and isinstance(part.tensor, Computed):
            found += _read_across(part.tensor, is_transposed(part))
        if budget.needs.remote and _is_a_strip(part, budget) and part.name not in matrices_to_spool(recipe, budget):
            found += _read_across(part.tensor, flipped=True)
    return list(dict.fromkeys(each for each in found if each.chunks[0].file.remote))


def _is_a_strip(part: Part, budget: Budget) -> bool:
    """Whether it takes at most about half of each row, from rows that together are more than a tile."""
    if len(part.tensor.shape) < 2:
        return False
    *rows, columns = box_shape(part.pair.source.box)
    width = part.tensor.shape[-1]
    return 2 * columns <= width + 1 and prod(rows) * width * part.tensor.dtype.size > budget.tile


def _read_across(tensor: Tensor | Recipe, flipped: bool) -> Iterator[Stored]:
    """Yield the stored matrices under a tensor that are read across their stored rows. `flipped`: by columns."""
    if isinstance(tensor, Recipe):
        for part in tensor.parts:
            yield from _read_across(part.tensor, flipped != is_transposed(part))
    elif isinstance(tensor, Computed):
        for each in tensor.op.inputs():
            yield from _read_across(each, flipped != tensor.op.transposes)
    elif len(tensor.shape) > 1 and tensor.nbytes:
        *_, down, along = tensor.chunks[0].strides
        if flipped != (down < along):
            yield tensor


def matrices_to_spool(recipe: Recipe, budget: Budget) -> dict[str, Stored]:
    """Return the sources that are copied to a scratch file first, by name.

    Each tile of a transposed matrix needs a strip of all of it, which is too costly if it is large or remote.
    """
    if recipe.nbytes <= budget.tile:
        return {}
    return {
        part.name: part.tensor
        for part in recipe.parts
        if isinstance(part.tensor, Stored)
        and (part.tensor.nbytes > CACHEABLE or part.tensor.chunks[0].file.remote)
        and is_transposed(part)
    }


def is_transposed(part: Part) -> bool:
    """Return whether the part is transposed: the source is contiguous down the output's columns."""
    tensor = part.tensor
    rows = len(part.pair.target.start) - 2  # the output may be a stack of matrices
    if len(tensor.shape) != 2 or 0 in tensor.shape or rows < 0:
        return False
    strides = tensor.chunks[0].strides if isinstance(tensor, Stored) else row_major(tensor.shape)
    axes = zip(part.pair.target.axes, part.pair.source.axes, strict=True)
    return any(target.base == rows and 0 < strides[source.base] < strides[1 - source.base] for target, source in axes)

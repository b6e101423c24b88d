"""Flat files, such as llm.c's: a header, then tensors end to end in an order that the format fixes."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from streamconv.core.dtypes import DType
from streamconv.core.files import File
from streamconv.core.names import LAYER, Template
from streamconv.core.tensors import Stored, dense
from streamconv.core.views import Shape
from streamconv.errors import SourceError
from streamconv.support import limits


class FlatRow(NamedTuple):
    """One tensor of a flat file. A name with {i} stands for that tensor of every layer in turn."""

    name: str
    shape: Shape
    dtype: DType


class FlatTable(NamedTuple):
    """The tensors of a flat file, in the order in which they are stored."""

    layers: int
    rows: list[FlatRow]

    @property
    def nbytes(self) -> int:
        total = 0
        for name, shape, dtype in self.rows:
            copies = prod(self._counts[index] for index in Template(name).indices)
            total += copies * prod(shape) * dtype.size
        return total

    @property
    def _counts(self) -> dict[str, int]:
        return {LAYER: self.layers}

    def expanded(self) -> Iterator[FlatRow]:
        """Yield one row for each tensor, with the layer's number in place of {i}."""
        for name, shape, dtype in self.rows:
            template = Template(name)
            for indices in template.each(self._counts):
                yield FlatRow(template.format(indices), shape, dtype)


def require_dimensions(file: File, layers: int, width: int, heads: int, kv_heads: int, **others: int) -> None:
    """Refuse a header whose sizes are not positive, or whose head counts do not divide the width."""
    sizes = {"layers": layers, "width": width, "heads": heads, "KV heads": kv_heads} | others
    problems = [f"{name} is {size}" for name, size in sizes.items() if size < 1]
    if not problems and (width % heads or heads % kv_heads):
        problems.append(f"{heads} heads and {kv_heads} KV heads do not evenly divide a width of {width}")
    if problems:
        cause = f"the header has impossible sizes: {', '.join(problems)}"
        advice = "The file is damaged, or was written by a fork with a different format. Download or save it again."
        raise SourceError(file, cause, advice)
    limits.enforce(file, "the layer count", layers, limits.LAYERS)


def wrong_size(file: File, expected: int) -> SourceError:
    """Return the error for a file that is shorter or longer than the `expected` number of bytes."""
    if file.size < expected:
        problem, advice = (
            "the file is truncated",
            "The save or download did not finish. Wait for it to finish, or download the file again.",
        )
    else:
        problem = "the file is too long"
        advice = "Data was appended, or a fork of the trainer wrote extra tensors. Download or save the file again."
    return SourceError(
        file, f"{problem}: its header describes {expected:,} bytes, but the file has {file.size:,}", advice
    )


def read_table(file: File, start: int, table: FlatTable) -> dict[str, Stored]:
    """Locate the tensors of a table that begins at byte `start`. The table must end where the file does."""
    if start + table.nbytes != file.size:
        raise wrong_size(file, start + table.nbytes)
    tensors = {}
    for name, shape, dtype in table.expanded():
        tensors[name] = dense(file, start, dtype, shape)
        start += tensors[name].nbytes
    return tensors

"""The tensor table that every format yields, and the recipes that make output tensors from it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from math import prod
from typing import Any, Literal

from msgspec import Struct

from streamconv.core.dtypes import F32, DType
from streamconv.core.files import File, Place
from streamconv.core.views import Box, Pair, Shape, View, identity, row_major


class Chunk(Struct, frozen=True, gc=False):
    """A strided block of a file, and its place in a tensor. The offset is in bytes, strides in elements."""

    file: File
    offset: int
    shape: Shape
    strides: Shape
    origin: Shape

    @property
    def box(self) -> Box:
        return tuple((start, start + size) for start, size in zip(self.origin, self.shape, strict=True))


class Tensor(Struct, frozen=True, gc=False):
    dtype: DType
    shape: Shape
    chunks: tuple[Chunk, ...]
    scales: BlockScales | None = None

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size

    def transposed(self) -> Tensor:
        chunks = tuple(Chunk(c.file, c.offset, c.shape[::-1], c.strides[::-1], c.origin[::-1]) for c in self.chunks)
        scales = self.scales and BlockScales(self.scales.tensor.transposed(), self.scales.block[::-1])
        return Tensor(self.dtype, self.shape[::-1], chunks, scales)


class BlockScales(Struct, frozen=True):
    """A matrix's true value is the stored one times the scale of its block."""

    tensor: Tensor
    block: tuple[int, int]


def dense(file: File, offset: int, dtype: DType, shape: Shape) -> Tensor:
    return Tensor(dtype, shape, (Chunk(file, offset, shape, row_major(shape), (0,) * len(shape)),))


class Part(Struct, frozen=True, gc=False):
    name: str  # of the source tensor
    tensor: Tensor
    pair: Pair


class Recipe(Struct, frozen=True, gc=False):
    """A row-major tensor made of parts of source tensors and `zeros` elements of declared padding."""

    name: str
    dtype: DType
    shape: Shape
    parts: tuple[Part, ...]
    zeros: int = 0

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size

    def transposed(self) -> Recipe:
        def flipped(view: View) -> View:
            return View(view.start[::-1], tuple(axis._replace(base=1 - axis.base) for axis in view.axes))

        parts = tuple(Part(p.name, p.tensor, Pair(flipped(p.pair.target), p.pair.source)) for p in self.parts)
        return Recipe(self.name, self.dtype, self.shape[::-1], parts, self.zeros)


def as_stored(name: str, tensor: Tensor) -> Recipe:
    return Recipe(name, tensor.dtype, tensor.shape, (Part(name, tensor, identity(tensor.shape)),))


def main_dtype(tensors: Iterable[Tensor | Recipe]) -> DType:
    """The floating type that holds the most elements."""
    counts: Counter[DType] = Counter()
    for tensor in tensors:
        if tensor.dtype.floating:
            counts[tensor.dtype] += prod(tensor.shape)
    return counts.most_common(1)[0][0] if counts else F32


class Check(Struct, frozen=True):
    """What the plan assumes about values, tested before anything is written."""

    relation: Literal["zero", "equal", "rounded"]  # rounded: `tensor` is `other`, rounded up or down
    tensor: Recipe
    other: Recipe | None
    cause: str
    advice: str


class Checksum(Struct, frozen=True, gc=False):
    file: File
    offset: int
    length: int
    crc32: int
    name: str


class Settings(Struct, frozen=True):
    """Config values from one place, under that place's own keys."""

    origin: str
    values: dict[str, Any]
    origins: dict[str, str] = {}  # for the values that have more to say
    presumed: bool = False  # it merely lies beside the checkpoint, so neither may overrule the other


class Checkpoint(Struct):
    place: Place
    format: str
    tensors: dict[str, Tensor]
    files: list[File]
    layout: str | None = None  # where the format implies one; its header is then the whole config
    settings: list[Settings] = []
    metadata: dict[str, str] = {}
    dropped: dict[str, str] = {}  # name: why it is no weight
    unreadable: dict[str, str] = {}  # name: why this weight cannot be read, which matters only if it is needed
    checks: list[Check] = []
    checksums: list[Checksum] = []
    notes: list[str] = []
    parsing_memory: int = 0
    steps: dict[int, str] = {}  # in a run folder: the state of each

    @property
    def folder(self) -> Place:
        """Where its config and tokenizer would be."""
        return self.place if self.place.is_folder() else self.place.parent

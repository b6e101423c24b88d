"""Tensors, stored or computed, and the recipes that make output tensors from them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import asdict, astuple, replace

from streamconv.core.compact import Derived, shared
from streamconv.core.dtypes import F32, DType
from streamconv.core.files import File
from streamconv.core.rope_spec import Rope
from streamconv.core.views import Box, Pair, Shape, View, identity, row_major

if TYPE_CHECKING:
    import numpy as np

    Array = np.ndarray[Any, Any]
else:
    Array = Any  # planning must not import numpy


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

    @property
    def extent(self) -> int:
        """How many elements of the file lie from its first to its last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


class Stored(Struct, frozen=True, gc=False):
    """A tensor whose elements lie in files. Its chunks cover it exactly once.

    Most tensors are one row-major run of bytes. Those keep only their file and offset, in under half the memory.
    """

    dtype: DType
    shape: Shape
    where: tuple[Chunk, ...] | File
    offset: int = 0  # of that one run

    @property
    def chunks(self) -> tuple[Chunk, ...]:
        if isinstance(self.where, tuple):
            return self.where
        return (Chunk(self.where, self.offset, self.shape, row_major(self.shape), origin=(0,) * len(self.shape)),)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size


class Computed(Struct, frozen=True):
    """A tensor whose elements an op works out from other tensors, in float32, and rounds once."""

    shape: Shape
    op: Op
    dtype: DType = F32


Tensor = Stored | Computed


class Need(NamedTuple):
    """A box of one of an op's inputs, and the dtype in which the op wants it."""

    tensor: Tensor | Recipe
    box: Box
    dtype: DType


class OpContext(Protocol):
    """What the engine lends an op. Elements of every dtype travel as unsigned integers of their size."""

    room: int  # the bytes that an op may hold of what it reads

    def read(self, need: Need) -> Array:
        """An input that may be too large to be among the op's `needs`, so that it is read in pieces."""

    def widened(self, elements: Array, dtype: DType) -> Array:
        """At most 131,072 elements, as float32 values. They are gone at the next call to the engine."""

    def round_into(self, out: Array, values: Array) -> None:
        """Write float32 values as elements of the result's dtype."""

    def copy(self, out: Array, elements: Array) -> None:
        """`out[...] = elements`, which is quicker than numpy's if it transposes them."""

    def pieces(self, box: Box, together: int = 1) -> Iterator[tuple[tuple[slice, ...], Box]]:
        """The box in pieces that fit the CPU's cache: where each lies in the box, and in the tensor.

        Where elements are handled several `together`, a piece has that many times more.
        """


class Op(Struct, frozen=True):
    """One kind of arithmetic. Its fields are all that decides its result, so the resume fingerprint covers them."""

    verb: ClassVar[str]  # what `plan` calls it
    rounds: ClassVar[bool] = True  # if not, it only moves elements, which were tested for overflow as they were read

    def inputs(self) -> dict[str, Tensor | Recipe]:
        """Its fields that are tensors."""
        return {name: field for name, field in asdict(self).items() if isinstance(field, Stored | Computed | Recipe)}

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        """What it reads to give this box in this dtype."""
        raise NotImplementedError

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        """Write the box from what it needs. An element's bits must not depend on which box it is in."""
        raise NotImplementedError


def dense(file: File, offset: int, dtype: DType, shape: Shape) -> Stored:
    return Stored(dtype, shared(shape), file, offset)


def shapes_of(tensors: Mapping[str, Tensor | Recipe]) -> Mapping[str, Shape]:
    return Derived(tensors, lambda name: tensors[name].shape)


def first_file(tensor: Tensor | Recipe) -> File:
    """The file to name in a message about its values."""
    if isinstance(tensor, Recipe):
        return first_file(tensor.parts[0].tensor)
    if isinstance(tensor, Stored):
        return tensor.chunks[0].file
    inputs = tensor.op.inputs().values()
    return first_file(next(each for each in inputs if not isinstance(each, Recipe) or each.parts))


def identify(tensor: Tensor | Recipe, file_numbers: Mapping[int, int]) -> object:
    """Plain data that changes with all that decides its values. `file_numbers` goes by each file's `id`."""
    if isinstance(tensor, Recipe):
        parts = [(part.pair, identify(part.tensor, file_numbers)) for part in tensor.parts]
        return tensor.dtype.code, tensor.shape, parts
    if isinstance(tensor, Stored):
        chunks = [(file_numbers[id(c.file)], c.offset, c.shape, c.strides, c.origin) for c in tensor.chunks]
        return tensor.dtype.code, chunks
    fields = [identify(f, file_numbers) if isinstance(f, Stored | Computed | Recipe) else f for f in astuple(tensor.op)]
    return type(tensor.op).__name__, fields


class Part(Struct, frozen=True, gc=False):
    """A pair of views, and the tensor that its source side looks at."""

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

    @property
    def is_computed(self) -> bool:
        return any(isinstance(part.tensor, Computed) for part in self.parts)

    def transposed(self) -> Recipe:
        def flipped(view: View) -> View:
            return View(view.start[::-1], tuple(axis._replace(base=1 - axis.base) for axis in view.axes))

        parts = tuple(replace(part, pair=Pair(flipped(part.pair.target), part.pair.source)) for part in self.parts)
        return replace(self, shape=self.shape[::-1], parts=parts)


def copy_of(name: str, tensor: Tensor) -> Recipe:
    """The recipe that gives the tensor as it is."""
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

    # rounded: `tensor` is `other`, rounded up or down. mask: it has one value where a token sees another, and a second
    # elsewhere. rope: it is a table of the frequencies of `rope`.
    relation: Literal["zero", "finite", "equal", "rounded", "mask", "rope"]
    tensor: Recipe
    other: Recipe | None
    cause: str
    advice: str
    window: int | None = None  # of a mask: how many tokens each one sees, itself included
    rope: Rope | None = None

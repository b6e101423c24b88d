"""Tensors, stored or computed, and the recipes that make output tensors from them.

A computed tensor holds an op, whose inputs are tensors and recipes. So `Op` is here, and its subclasses are in ops/.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import astuple, force_setattr, replace

from streamconv.core.compact import Derived, shared
from streamconv.core.dtypes import F32, DType
from streamconv.core.files import File
from streamconv.core.rope_spec import Rope
from streamconv.core.views import Box, Pair, Shape, clip, identity, row_major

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
        return _box_at(self.origin, self.shape)

    @property
    def extent(self) -> int:
        """How many elements of the file lie from its first to its last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


@lru_cache(4096)  # layers are cut alike, so their chunks have few different boxes
def _box_at(origin: Shape, shape: Shape) -> Box:
    return tuple((start, start + size) for start, size in zip(origin, shape, strict=True))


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
    """A tensor whose elements an op computes from other tensors.

    Most ops compute in float32 and round once, to the dtype of the recipe that reads them. For those, `dtype` is only
    the default. If the op has a `fixed_dtype`, then `dtype` is set to that.
    """

    shape: Shape
    op: Op
    dtype: DType = F32

    def __post_init__(self) -> None:
        if fixed := self.op.fixed_dtype():
            force_setattr(self, "dtype", fixed)


Tensor = Stored | Computed


class Need(NamedTuple):
    """A box of one of an op's inputs, and the dtype in which the op wants it."""

    tensor: Tensor | Recipe
    box: Box
    dtype: DType


class UnusableValues(Exception):
    """Raised by an op with a cause and advice. The engine makes it a `DataError`, with the tensor's name and file."""


class OpContext(Protocol):
    """The engine's services for `Op.fill`.

    Arrays hold raw elements: unsigned integers of the dtype's size, or for a block type, numpy voids of that size.
    """

    room: int  # the bytes that an op may hold of what it gets from `read`

    def read(self, need: Need) -> Array:
        """Read a box of an input now. This is for an input that is too large to be among the op's `needs`."""

    def widened(self, elements: Array, dtype: DType) -> Array:
        """Return raw elements as float32 values: a view of those that are float32, and otherwise a new array.

        There may be 131,072 of them, or more if the op's `scratch` counts their floats.
        """

    def round_into(self, out: Array, values: Array) -> None:
        """Round float32 values to nearest even, and write them as the result's dtype: a float or an integer type.

        A value that does not fit stops the run with an error, so an op that means to saturate must clip first.
        """

    def copy(self, out: Array, elements: Array) -> None:
        """Do `out[...] = elements`, faster than numpy does if that is a transpose."""

    def pieces(self, box: Box, together: float = 1) -> Iterator[tuple[tuple[slice, ...], Box]]:
        """Cut the box into pieces that fit the CPU's cache. Yield each one's slices of the box, and its own box.

        A piece has at most 131,072 elements, times `together` for an op that handles that many as one. That is a
        fraction if the elements are blocks.
        """


class Op(Struct, frozen=True):
    """The base class of ops. Each computes any box of one tensor from boxes of its inputs.

    A subclass's fields are its inputs and constants. They must be all that decides its result, because the resume
    fingerprint is made of them. The engine calls `needs` for a box, reads what that lists, and then calls `fill`.

    `fill` may overwrite its inputs. An op that reduces a row must ask for the whole row in `needs`. Import numpy only
    inside `fill`, because planning must not import it.

    A quantizer's codes and scales are two computed tensors, and the op for the codes takes the scales as an input, so
    that it sees them as they are stored (ops/fp8.py). In a block type one element is one block along the last axis, so
    quantize after any transpose.
    """

    rounds: ClassVar[bool] = True  # if not, it only moves elements
    transposes: ClassVar[bool] = False  # the rows of its result are the columns of its inputs
    fills_columns: ClassVar[bool] = False  # it is quick to fill an `out` whose last two axes are swapped in memory

    @property
    def verb(self) -> str:
        """What `plan --verbose` calls it. A subclass sets this as a class attribute."""
        return type(self).__name__.lower()

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        """List what must be read to compute this box of the result in this dtype."""
        raise NotImplementedError

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        """Write the box to `out`, given an array for each need. An element's bits must not depend on the box."""
        raise NotImplementedError

    def fixed_dtype(self) -> DType | None:
        """Return the dtype of a result that has only one, such as a quantizer's codes or scales.

        `fill` then always writes that dtype, and --dtype leaves the tensor alone. None means real values, which are
        rounded to whichever dtype is asked for.
        """
        return None

    def scratch(self) -> int:
        """Return the most bytes that `fill` allocates, not counting its inputs and what it gets from `read`."""
        return 0

    def inputs(self) -> list[Tensor | Recipe]:
        """Return the tensors and recipes among its fields, including those in tuples."""
        return _inputs_among(astuple(self))

    def with_inputs(self, change: Callable[[Tensor | Recipe], Tensor | Recipe]) -> Op:
        """Return the same op with each input replaced by `change(input)`."""
        return replace(self, **dict(zip(self.__struct_fields__, _with_inputs(astuple(self), change), strict=True)))


def _inputs_among(fields: Iterable[Any]) -> list[Tensor | Recipe]:
    found = []
    for field in fields:
        if isinstance(field, (Stored, Computed, Recipe)):
            found.append(field)
        elif isinstance(field, (tuple, list)):
            found += _inputs_among(field)
    return found


def _with_inputs(field: Any, change: Callable[[Tensor | Recipe], object]) -> Any:
    """The field of an op, with `change` applied to every tensor in it at any depth."""
    if isinstance(field, Stored | Computed | Recipe):
        return change(field)
    if isinstance(field, tuple | list):
        make = getattr(field, "_make", type(field))  # a named tuple has its own
        return make(_with_inputs(item, change) for item in field)
    return field


def dense(file: File, offset: int, dtype: DType, shape: Shape) -> Stored:
    """Return a stored tensor that is one row-major run of bytes, starting at `offset` in the file."""
    return Stored(dtype, shared(shape), file, offset)


def shapes_of(tensors: Mapping[str, Tensor | Recipe]) -> Mapping[str, Shape]:
    """Return a mapping from each name to its tensor's shape, without copying the table."""
    return Derived(tensors, lambda name: tensors[name].shape)


def shown_shape(tensor: Tensor | Recipe) -> Shape:
    """Return its shape for people, which counts the values in blocks and not the blocks."""
    return tensor.dtype.logical_shape(tensor.shape) if tensor.dtype.block > 1 else tensor.shape


def inputs_of(tensor: Tensor | Recipe) -> list[Tensor | Recipe]:
    """Return what a recipe or a computed tensor is directly made from. A stored tensor has no inputs."""
    if isinstance(tensor, Recipe):
        return [part.tensor for part in tensor.parts]
    return tensor.op.inputs() if isinstance(tensor, Computed) else []


def chunks_of(tensor: Tensor | Recipe) -> Iterator[Chunk]:
    """Yield the chunks of every stored tensor that this one is made from, at any depth."""
    if isinstance(tensor, Stored):
        yield from tensor.chunks
    for each in inputs_of(tensor):
        yield from chunks_of(each)


def first_file(tensor: Tensor | Recipe) -> File | str:
    """Return the file to name in a message about a tensor's values, or a phrase if it comes from no file."""
    return next((chunk.file for chunk in chunks_of(tensor)), "a generated tensor")


def op_scratch(tensors: Iterable[Tensor | Recipe]) -> int:
    """Return the most scratch memory, in bytes, that ops hold while one worker makes any one of these tensors."""
    most = 0
    for tensor in tensors:
        if not isinstance(tensor, Stored):
            # An op may read an input while it holds its own scratch, so those along a chain add up.
            own = tensor.op.scratch() if isinstance(tensor, Computed) else 0
            most = max(most, own + op_scratch(inputs_of(tensor)))
    return most


def fixed_dtype_of(tensor: Tensor | Recipe) -> DType | None:
    """Return its dtype if it holds a quantizer's codes or scales, which no cast may change. Otherwise return None."""
    if isinstance(tensor, Recipe):
        return tensor.dtype if tensor.has_fixed_dtype else None
    if tensor.dtype.block > 1:
        return tensor.dtype
    return tensor.op.fixed_dtype() if isinstance(tensor, Computed) else None


def identify(tensor: Tensor | Recipe, file_numbers: Mapping[int, int]) -> object:
    """Return plain data for the resume fingerprint: all that decides its values. Files are numbered by `id`."""
    if isinstance(tensor, Recipe):
        parts = [(part.pair, identify(part.tensor, file_numbers)) for part in tensor.parts]
        return tensor.dtype.code, tensor.shape, parts
    if isinstance(tensor, Stored):
        chunks = [(file_numbers[id(c.file)], c.offset, c.shape, c.strides, c.origin) for c in tensor.chunks]
        return tensor.dtype.code, chunks
    fields = _with_inputs(list(astuple(tensor.op)), lambda each: identify(each, file_numbers))
    return type(tensor.op).__name__, fields


class Part(Struct, frozen=True, gc=False):
    """One piece of a recipe: a source tensor, and the pair of views that maps its elements to the output's."""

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
    finite: bool = False  # the engine refuses a NaN or an infinity in it, as it is made

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size

    @property
    def is_computed(self) -> bool:
        return any(isinstance(part.tensor, Computed) for part in self.parts)

    @property
    def copied(self) -> Tensor | None:
        """The tensor that it copies whole and in its own order, perhaps into another dtype. None if it does more."""
        if len(self.parts) != 1:
            return None
        tensor = self.parts[0].tensor
        return tensor if tensor.shape == self.shape and self.parts[0].pair == identity(self.shape) else None

    @property
    def has_fixed_dtype(self) -> bool:
        """Whether it holds a quantizer's codes or scales, which --dtype must leave as they are."""
        return any(fixed_dtype_of(part.tensor) for part in self.parts)

    def part_at(self, position: Iterable[int]) -> Part:
        """Return the part that gives the element at this position, so that a message can name its source."""
        box = tuple((at, at + 1) for at in position)
        return next(part for part in self.parts if any(clip(part.pair.swapped(), box)))

    def transposed(self) -> Recipe:
        """Return the recipe for the transpose of this matrix."""
        assert self.dtype.block == 1, "blocks lie along the last axis"
        parts = tuple(replace(part, pair=Pair(part.pair.target.transposed(), part.pair.source)) for part in self.parts)
        return replace(self, shape=self.shape[::-1], parts=parts)


def copy_of(name: str, tensor: Tensor) -> Recipe:
    """Return the recipe that copies the tensor unchanged."""
    return Recipe(name, tensor.dtype, tensor.shape, (Part(name, tensor, identity(tensor.shape)),))


def main_dtype(tensors: Iterable[Tensor | Recipe]) -> DType:
    """Return the floating type that holds the most parameters, or float32 if there is none."""
    counts: Counter[DType] = Counter()
    for tensor in tensors:
        if tensor.dtype.floating:
            counts[tensor.dtype] += prod(tensor.shape)
    return counts.most_common(1)[0][0] if counts else F32


class Check(Struct, frozen=True):
    """An assumption that the plan makes about values, which the engine tests before anything is written."""

    # rounded: `tensor` is `other`, rounded up or down. mask: it has one value where a token sees another, and a second
    # elsewhere. rope: it is a table of the frequencies of `rope`.
    relation: Literal["zero", "finite", "equal", "rounded", "mask", "rope"]
    tensor: Recipe
    other: Recipe | None
    cause: str
    advice: str
    window: int | None = None  # of a mask: how many tokens each one sees, itself included
    rope: Rope | None = None

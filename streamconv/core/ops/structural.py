"""Ops that only move elements: transposing, slicing, assembling, and reading in another dtype."""

from __future__ import annotations

from typing import TypeVar, overload

from msgspec.structs import replace

from streamconv.core.dtypes import DType
from streamconv.core.tensors import Array, Computed, Need, Op, OpContext, Part, Recipe, Stored, Tensor, fixed_dtype_of
from streamconv.core.views import Box, Pair, Shape

_T = TypeVar("_T")


@overload
def transposed(matrix: Stored) -> Stored: ...
@overload
def transposed(matrix: Computed) -> Computed: ...
def transposed(matrix: Tensor) -> Tensor:
    """Return the tensor with its last two axes swapped. A stored one needs no op, as its strides are swapped."""
    assert matrix.dtype.block == 1, "blocks lie along the last axis"
    if isinstance(matrix, Computed):
        return Computed(swapped(matrix.shape), Transpose(matrix), matrix.dtype)
    chunks = (
        replace(chunk, shape=swapped(chunk.shape), strides=swapped(chunk.strides), origin=swapped(chunk.origin))
        for chunk in matrix.chunks
    )
    return Stored(matrix.dtype, swapped(matrix.shape), tuple(chunks))


def swapped(axes: tuple[_T, ...]) -> tuple[_T, ...]:
    """Return a shape, box or strides with the last two axes swapped."""
    return axes[:-2] + axes[-2:][::-1]


class Transpose(Op, frozen=True):
    """Transposes a computed matrix, or each matrix of a stack."""

    matrix: Tensor

    verb = "transpose"
    rounds = False
    transposes = True

    def fixed_dtype(self) -> DType | None:
        return fixed_dtype_of(self.matrix)

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        return self._filler.needs(swapped(box), dtype) if self._filler else [Need(self.matrix, swapped(box), dtype)]

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        if self._filler:
            self._filler.fill(out.swapaxes(-1, -2), swapped(box), inputs, context)
        else:
            context.copy(out, inputs[0].swapaxes(-1, -2))

    @property
    def _filler(self) -> Op | None:
        """The matrix's own op, if that can write the transpose itself."""
        return self.matrix.op if isinstance(self.matrix, Computed) and self.matrix.op.fills_columns else None


class Cast(Op, frozen=True):
    """Reads a tensor that is stored in a different dtype from its model's, as ZeRO-3's weights are."""

    tensor: Tensor

    verb = "cast"
    rounds = False

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        return [Need(self.tensor, box, dtype)]

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        out[...] = inputs[0]


class Slice(Op, frozen=True):
    """Computes `tensor[index]`, where the index is into its first axes."""

    tensor: Tensor
    index: Shape

    verb = "slice"
    rounds = False

    def fixed_dtype(self) -> DType | None:
        return fixed_dtype_of(self.tensor)

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        return [Need(self.tensor, (*((at, at + 1) for at in self.index), *box), dtype)]

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        out[...] = inputs[0].reshape(out.shape)


class Assemble(Op, frozen=True):
    """Presents a recipe as a tensor, so that it can be used wherever a stored tensor can."""

    recipe: Recipe

    verb = "assemble"
    rounds = False

    def fixed_dtype(self) -> DType | None:
        return fixed_dtype_of(self.recipe)

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        return [Need(self.recipe, box, dtype)]

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        out[...] = inputs[0]


def unwrapped(part: Part) -> Part:
    """Return the part as one of the tensor that its own is a slice or a transpose of."""
    match part.tensor:
        case Computed(op=Slice(tensor=inner, index=index)):
            source = part.pair.source.inside(index)
        case Computed(op=Transpose(matrix=inner)):
            source = part.pair.source.transposed()
        case _:
            return part
    return unwrapped(Part(part.name, inner, Pair(part.pair.target, source)))

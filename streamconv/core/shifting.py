"""The op for norms that a layout stores minus one."""

from __future__ import annotations

from streamconv.core.dtypes import F32, DType
from streamconv.core.tensors import Array, Computed, Floats, Need, Op, Recipe, Tensor
from streamconv.core.views import Box


class Shift(Op, frozen=True):
    """A tensor plus a constant."""

    tensor: Tensor
    by: float

    verb = "shift by one"

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        return [Need(self.tensor, box, F32)]

    def fill(self, out: Array, box: Box, inputs: list[Array], floats: Floats) -> None:
        floats.round_into(out, inputs[0].view("f4") + self.by)


def shifted(tensor: Tensor, by: float) -> Tensor:
    """`tensor + by`, in float32. Two shifts that cancel give the original, since each would round."""
    if isinstance(tensor, Computed) and isinstance(tensor.op, Shift) and tensor.op.by == -by:
        return tensor.op.tensor
    return Computed(tensor.shape, Shift(tensor, by))


def is_shifted(recipe: Recipe) -> bool:
    return any(isinstance(part.tensor, Computed) and isinstance(part.tensor.op, Shift) for part in recipe.parts)

"""The op for norms that a layout stores minus one."""

from __future__ import annotations

from streamconv.core.dtypes import F32, DType
from streamconv.core.tensors import Array, Computed, Need, Op, OpContext, Recipe, Tensor
from streamconv.core.views import Box, box_shape


class Shift(Op, frozen=True):
    """A tensor plus a constant."""

    tensor: Tensor
    by: float

    verb = "shift by one"

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        return [Need(self.tensor, box, F32)]

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        context.round_into(out, inputs[0].view("f4") + self.by)


def shifted(tensor: Tensor, by: float) -> Tensor:
    """`tensor + by`, in float32. Two shifts that cancel give the original, since each would round."""
    if isinstance(tensor, Computed) and isinstance(tensor.op, Shift) and tensor.op.by == -by:
        return tensor.op.tensor
    return Computed(tensor.shape, Shift(tensor, by))


def is_shifted(recipe: Recipe) -> bool:
    return any(isinstance(part.tensor, Computed) and isinstance(part.tensor.op, Shift) for part in recipe.parts)


def visible(box: Box, window: int | None = None) -> Array:
    """For each element of the box, whether the token of its row sees that of its column. Those are its last axes."""
    import numpy as np

    *_, (first, last), columns = box
    rows, keys = np.arange(first, last)[:, None], np.arange(*columns)
    seen = keys <= rows
    if window is not None:
        seen &= keys > rows - window
    return np.broadcast_to(seen, box_shape(box))


class Triangle(Op, frozen=True):
    """Ones for the tokens that are `visible`, or else for the others, which lie in the upper triangle."""

    model: Recipe  # a weight whose file stands for it in messages; it is never read
    is_upper: bool

    verb = "make a causal mask"
    rounds = False

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        return []

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        for at, piece in context.pieces(box):
            context.round_into(out[at], (visible(piece) != self.is_upper).astype("f4").reshape(out[at].shape))

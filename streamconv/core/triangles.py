"""The triangle of a causal mask."""

from streamconv.core.dtypes import DType
from streamconv.core.tensors import Array, Floats, Need, Op, Recipe
from streamconv.core.views import Box, box_shape


def triangle(box: Box, *, is_upper: bool) -> Array:
    """For each element of the box, whether it lies above the diagonal of the last two axes; or the reverse."""
    import numpy as np

    *_, rows, columns = box
    is_above = np.arange(*columns) > np.arange(*rows)[:, None]
    return np.broadcast_to(is_above == is_upper, box_shape(box))


class Triangle(Op, frozen=True):
    """Ones in the `triangle`, and zeros elsewhere."""

    model: Recipe  # a weight whose file stands for it in messages; it is never read
    is_upper: bool

    verb = "make a causal mask"
    rounds = False

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        return []

    def fill(self, out: Array, box: Box, inputs: list[Array], floats: Floats) -> None:
        for at, piece in floats.pieces(box):
            floats.round_into(out[at], triangle(piece, is_upper=self.is_upper).astype("f4").reshape(out[at].shape))

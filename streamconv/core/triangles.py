"""The triangle of a causal mask."""

from streamconv.core.dtypes import DType
from streamconv.core.tensors import Array, Floats, Need, Op, Recipe
from streamconv.core.views import Box, box_shape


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

    def fill(self, out: Array, box: Box, inputs: list[Array], floats: Floats) -> None:
        for at, piece in floats.pieces(box):
            floats.round_into(out[at], (visible(piece) != self.is_upper).astype("f4").reshape(out[at].shape))

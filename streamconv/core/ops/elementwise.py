"""Ops in which each element depends only on its own position: scaling and shifting, constants, sines, masks."""

from __future__ import annotations

from streamconv.core.dtypes import F32, DType
from streamconv.core.tensors import Array, Computed, Need, Op, OpContext, Recipe, Tensor, UnusableValues
from streamconv.core.views import Box, box_shape
from streamconv.memory import costs


class Affine(Op, frozen=True):
    """Computes `tensor * scale + addend` in float32. The addend is a constant, or a tensor of the same shape."""

    tensor: Tensor | Recipe
    scale: float = 1
    addend: Tensor | Recipe | float = 0
    verb: str = "scale"

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        if isinstance(self.addend, int | float):
            return [Need(self.tensor, box, F32)]
        return [Need(self.tensor, box, F32), Need(self.addend, box, self.addend.dtype)]

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        values = inputs[0].view("f4")
        if self.scale != 1:
            values *= self.scale
        if not isinstance(self.addend, int | float):
            for at, _ in context.pieces(box):
                values[at] += context.widened(inputs[1][at], self.addend.dtype)
        elif self.addend:  # adding zero would turn -0.0 into 0.0
            values += self.addend
        context.round_into(out, values)


def shifted(tensor: Tensor, by: float) -> Tensor:
    """Return `tensor + by`, for a norm that is stored minus one. Opposite shifts cancel, since each would round."""
    if (shift := _shift_in(tensor)) and shift.addend == -by and not isinstance(shift.tensor, Recipe):
        return shift.tensor
    return Computed(tensor.shape, Affine(tensor, addend=by, verb="shift by one"))


def is_shifted(recipe: Recipe) -> bool:
    """Return whether any part of the recipe is a tensor plus or minus one, as `shifted` makes of a norm."""
    return any(_shift_in(part.tensor) for part in recipe.parts)


def _shift_in(tensor: Tensor) -> Affine | None:
    op = tensor.op if isinstance(tensor, Computed) else None
    return op if isinstance(op, Affine) and op.scale == 1 and op.addend in (1, -1) else None


class DecayRates(Op, frozen=True):
    """Computes -exp(tensor), as llama.cpp stores a delta net's A_log, or the `inverse` of that."""

    tensor: Tensor
    inverse: bool

    verb = "convert decay rates"

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        return [Need(self.tensor, box, F32)]

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        import numpy as np

        values = inputs[0].view("f4").astype("f8")
        if self.inverse and not (values < 0).all():
            raise UnusableValues("has a decay rate that is not negative", "Download or create the file again.")
        context.round_into(out, (np.log(-values) if self.inverse else -np.exp(values)).astype("f4"))


def decay_rates(tensor: Tensor, *, inverse: bool = False) -> Tensor:
    """Return `DecayRates` of the tensor. The two ways cancel, since each would round."""
    if isinstance(tensor, Computed) and isinstance(tensor.op, DecayRates) and tensor.op.inverse != inverse:
        return tensor.op.tensor
    return Computed(tensor.shape, DecayRates(tensor, inverse))


class Constants(Op, frozen=True):
    """Makes a short vector of given values."""

    values: tuple[float, ...]

    verb = "compute from the config"

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        return []

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        import numpy as np

        context.round_into(out, np.array(self.values[slice(*box[0])], np.float32))


class Sinusoids(Op, frozen=True):
    """Makes a table with a row for each position: the sines of its angles, and then their cosines."""

    sines: int
    steps: float  # of columns, over which the frequency falls from 1 to 1 / 10000
    zero_row: int | None = None

    verb = "compute sinusoidal positions"

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        return []

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        import numpy as np

        for at, (rows, span) in context.pieces(box, together=1 / 8):  # since it holds several arrays of float64
            positions, columns = np.arange(*rows)[:, None], np.arange(*span)
            angles = positions / 10000 ** (columns % self.sines / self.steps)
            waves = np.where(columns < self.sines, np.sin(angles), np.cos(angles))
            context.round_into(out[at], (waves * (positions != self.zero_row)).astype("f4"))

    def scratch(self) -> int:
        return costs.KERNEL


class Triangle(Op, frozen=True):
    """Makes a causal mask: ones where a token is `visible`, or, if `is_upper`, ones where it is not."""

    is_upper: bool

    verb = "make a causal mask"
    rounds = False

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        return []

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        for at, piece in context.pieces(box):
            context.round_into(out[at], (visible(piece) != self.is_upper).astype("f4").reshape(out[at].shape))

    def scratch(self) -> int:
        return costs.KERNEL


def visible(box: Box, window: int | None = None) -> Array:
    """Return, for a box of a causal mask, whether each row's token attends to each column's token."""
    import numpy as np

    *_, (first, last), columns = box
    rows, keys = np.arange(first, last)[:, None], np.arange(*columns)
    seen = keys <= rows
    if window is not None:
        seen &= keys > rows - window
    return np.broadcast_to(seen, box_shape(box))

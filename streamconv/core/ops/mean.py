"""The op that averages tensors. numpy is imported only when it runs, since planning must not import it."""

from __future__ import annotations

from streamconv.core.dtypes import DType
from streamconv.core.tensors import Array, Need, Op, OpContext, Recipe, first_file
from streamconv.core.views import Box, position
from streamconv.errors import DataError
from streamconv.memory import costs

_TOGETHER = 4  # pieces that are summed at once. With fewer, threads would spend their time waiting for the GIL


class Mean(Op, frozen=True):
    """Computes `sum(weight * tensor) / sum(weights)` in float32, adding in the order of `tensors`."""

    tensors: tuple[Recipe, ...]
    weights: tuple[float, ...]

    verb = "average"

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        return [Need(tensor, box, tensor.dtype) for tensor in self.tensors]

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        import numpy as np

        for at, piece in context.pieces(box, _TOGETHER):
            terms = (self._term(number, elements[at], context) for number, elements in enumerate(inputs))
            total = next(terms)
            if np.may_share_memory(total, inputs[0]):
                total = total.copy()
            for term in terms:
                total += term
            total /= sum(self.weights)
            if not np.isfinite(total).all():
                self._keep_what_all_share(total, piece, [elements[at] for elements in inputs], context)
            context.round_into(out[at], total)

    def scratch(self) -> int:
        """The sum, a term of it, and that term with its weight."""
        return costs.AVERAGING * (2 if set(self.weights) == {1} else 3) + costs.KERNEL // 2

    def _term(self, number: int, elements: Array, context: OpContext) -> Array:
        values, weight = context.widened(elements, self.tensors[number].dtype), self.weights[number]
        return values if weight == 1 else values * weight

    def _keep_what_all_share(self, total: Array, piece: Box, inputs: list[Array], context: OpContext) -> None:
        """Where the sum is not finite, all must hold the same value, as they do in a mask of minus infinity."""
        import numpy as np

        lost, columns = ~np.isfinite(total), zip(inputs, self.tensors, strict=True)
        total[lost] = shared = context.widened(inputs[0], self.tensors[0].dtype)[lost]
        for elements, tensor in columns:
            differs = context.widened(elements, tensor.dtype)[lost] != shared
            if differs.any():
                raise self._refusal(int(np.flatnonzero(lost)[differs.argmax()]), piece, inputs, context)

    def _refusal(self, index: int, piece: Box, inputs: list[Array], context: OpContext) -> DataError:
        """The error for this element of a piece, which names the source that has the worst value there."""
        import numpy as np

        columns = zip(inputs, self.tensors, strict=True)
        values = [float(context.widened(elements, tensor.dtype).flat[index]) for elements, tensor in columns]
        worst, where = int(np.abs(values).argmax()), position(piece, index)  # NaN counts as the largest
        part = self.tensors[worst].part_at(where)
        cause = f"{part.name} contains {values[worst]:.6g} at {where}, so the average would not be finite"
        advice = "This checkpoint's training may have diverged. Leave it out of the average."
        return DataError(first_file(part.tensor), cause, advice)

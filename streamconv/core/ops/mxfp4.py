"""MXFP4 weights as ggml's blocks of that type. Only their bits move, so nothing is lost."""

from __future__ import annotations

from streamconv.core.dtypes import F8_E8M0, DType
from streamconv.core.ggml.types import MXFP4
from streamconv.core.ops.dequantize import Coding, Dequantize
from streamconv.core.ops.structural import unwrapped
from streamconv.core.tensors import Array, Computed, Need, Op, OpContext, Part, Recipe
from streamconv.core.views import Axis, Box, Pair, box_shape
from streamconv.memory import costs

_BYTES = MXFP4.block // 2  # of one block's codes


class RepackMxfp4(Op, frozen=True):
    """Joins each 32 codes of a row with their exponent."""

    codes: Recipe  # two in each byte
    exponents: Recipe

    verb = "repack"

    def fixed_dtype(self) -> DType:
        return MXFP4

    def needs(self, box: Box, dtype: DType) -> list[Need]:
        codes = (*box[:-1], (box[-1][0] * _BYTES, box[-1][1] * _BYTES))
        return [Need(self.codes, codes, self.codes.dtype), Need(self.exponents, box, self.exponents.dtype)]

    def fill(self, out: Array, box: Box, inputs: list[Array], context: OpContext) -> None:
        import numpy as np

        from streamconv.core.ggml import simple

        block_type, codes = simple.MXFP4(), inputs[0].reshape(*out.shape, _BYTES)
        for at, piece in context.pieces(box, 1 / _BYTES):
            blocks = np.empty(out[at].size, block_type.layout)
            block_type.repack(codes[at], inputs[1][at], blocks)
            out[at] = blocks.view(out.dtype).reshape(box_shape(piece))

    def scratch(self) -> int:
        return costs.KERNEL


def repacked(recipe: Recipe) -> Computed | None:
    """Return the recipe as ggml's MXFP4, or None unless each of its rows is a row that was dequantized from MXFP4."""
    codes, exponents = list[Part](), list[Part]()
    for part in map(unwrapped, recipe.parts):
        op = part.tensor.op if isinstance(part.tensor, Computed) else None
        if not isinstance(op, Dequantize) or not _is_mxfp4(op) or recipe.shape[-1] % MXFP4.block:
            return None
        pairs = [_along_rows(part, recipe.shape[-1], together) for together in (2, MXFP4.block)]
        if not (pairs[0] and pairs[1]):
            return None
        codes.append(Part(part.name, op.codes, pairs[0]))
        exponents.append(Part(op.name, op.scales, pairs[1]))
    if not codes or recipe.zeros:
        return None

    def of(parts: list[Part], together: int) -> Recipe:
        shape = (*recipe.shape[:-1], recipe.shape[-1] // together)
        return Recipe(recipe.name, parts[0].tensor.dtype, shape, tuple(parts))

    op = RepackMxfp4(of(codes, 2), of(exponents, MXFP4.block))
    return Computed(op.exponents.shape, op)


def _is_mxfp4(op: Dequantize) -> bool:
    is_plain = not (op.zero_points or op.second_scale or op.groups) and op.factor == 1
    has_its_blocks = op.block[-1] == MXFP4.block and set(op.block[:-1]) == {1} and op.scales.dtype == F8_E8M0
    return op.coding == Coding("e2m1", 4) and op.codes.dtype.size == 1 and has_its_blocks and is_plain


def _along_rows(part: Part, length: int, together: int) -> Pair | None:
    """The part's pair for tensors that have one element for `together` of a row. None unless it copies whole rows."""
    views = part.pair.target, part.pair.source
    rows = [Axis(len(view.start) - 1, 1, length) for view in views]
    along = list(zip(*(view.axes for view in views), strict=True))
    if tuple(rows) not in along or part.tensor.shape[-1] != length:
        return None
    at = along.index((rows[0], rows[1]))
    return part.pair.slice(at, 0, length // together)

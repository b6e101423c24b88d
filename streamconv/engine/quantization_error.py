"""Measure what quantizing has cost: how far the stored values are from those that they were made of."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.dtypes import F32
from streamconv.core.ops.blocks import QuantizeBlocks, dequantized
from streamconv.core.ops.fp8 import Fp8Codes, Fp8Scales
from streamconv.core.tensors import Array, Computed, Op, Recipe, Stored, copy_of
from streamconv.core.views import Box
from streamconv.engine.blas import blas_on_one_thread
from streamconv.engine.comparison import Counterparts, blocks, side_by_side
from streamconv.engine.pool import Engine


class QuantizationLoss(Struct, frozen=True):
    """One tensor's quantization error."""

    rms: float
    relative: float  # that, over the RMS of the source's values
    largest: float


def quantized_pairs(recipes: Sequence[Recipe], stored: Mapping[str, Stored]) -> Iterator[Counterparts]:
    """Yield the values of each recipe that quantizes, with those of the blocks or codes that were stored for it."""
    scales = {id(op): stored[name] for name, op in _ops(recipes) if isinstance(op, Fp8Scales)}
    for name, op in _ops(recipes):
        if isinstance(op, QuantizeBlocks):
            rounded = dequantized(stored[name])
        elif isinstance(op, Fp8Codes):
            rounded = op.decoded(stored[name], scales[id(op.scales.op)])
        else:
            continue
        yield Counterparts(name, replace(op.values, dtype=F32), copy_of(name, rounded), op.values.shape)


def _ops(recipes: Iterable[Recipe]) -> Iterator[tuple[str, Op]]:
    """The name of each recipe that is computed, with its op."""
    for recipe in recipes:
        if recipe.parts and isinstance(made := recipe.parts[0].tensor, Computed):
            yield recipe.name, made.op


@blas_on_one_thread()
def measure_errors(
    engine: Engine, pairs: list[Counterparts], advance: Callable[[int], None]
) -> dict[str, QuantizationLoss]:
    """Return the error of each pair that `quantized_pairs` gave."""
    tiles: dict[str, list[tuple[float, float, float]]] = {pair.name: [] for pair in pairs}
    for name, sums in side_by_side(engine, pairs, _sums, advance):
        tiles[name].append(sums)
    errors = {}
    for pair in pairs:
        squared_errors, squares, largest = zip(*tiles[pair.name], strict=True)
        norm = math.sqrt(sum(squared_errors))
        relative = norm and norm / math.sqrt(sum(squares))
        errors[pair.name] = QuantizationLoss(norm / math.sqrt(math.prod(pair.shape)), relative, max(largest))
    return errors


def _sums(pair: Counterparts, box: Box, exact: Array, rounded: Array) -> tuple[float, float, float]:
    """The sums of a tile's squared errors and squared values, and its largest error."""
    squared_errors = squares = largest = 0.0
    for _, values, gaps in blocks(exact.view(np.float32), rounded.view(np.float32)):
        np.abs(np.subtract(gaps, values, out=gaps), out=gaps)
        squared_errors += float(np.vdot(gaps, gaps))
        squares += float(np.vdot(values, values))
        largest = max(largest, float(gaps.max()))
    return squared_errors, squares, largest

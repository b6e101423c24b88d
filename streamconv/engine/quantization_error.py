"""Measure what quantizing has cost: how far the values of stored blocks are from those that they were made of."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.dtypes import F32
from streamconv.core.ops.blocks import QuantizeBlocks, dequantized
from streamconv.core.tensors import Array, Computed, Recipe, Stored, copy_of
from streamconv.core.views import Box
from streamconv.engine.casts import Caster
from streamconv.engine.comparison import Counterparts, blocks, side_by_side
from streamconv.engine.pool import Engine


class QuantizationLoss(Struct, frozen=True):
    """One tensor's quantization error."""

    rms: float
    relative: float  # that, over the RMS of the source's values
    largest: float


def quantized_pairs(recipes: Iterable[Recipe], stored: Mapping[str, Stored]) -> Iterator[Counterparts]:
    """Yield the values of each recipe that quantizes, with those of the blocks that were stored for it."""
    for recipe in recipes:
        made = recipe.parts[0].tensor if recipe.parts else None
        if isinstance(made, Computed) and isinstance(made.op, QuantizeBlocks):
            values = replace(made.op.values, dtype=F32)
            yield Counterparts(
                recipe.name, values, copy_of(recipe.name, dequantized(stored[recipe.name])), values.shape
            )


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


def _sums(pair: Counterparts, box: Box, exact: Array, rounded: Array, caster: Caster) -> tuple[float, float, float]:
    """The sums of a tile's squared errors and squared values, and its largest error."""
    squared_errors = squares = largest = 0.0
    for _, values, gaps in blocks(exact.view(np.float32), rounded.view(np.float32)):
        np.abs(np.subtract(gaps, values, out=gaps), out=gaps)
        squared_errors += float(np.vdot(gaps, gaps))
        squares += float(np.vdot(values, values))
        largest = max(largest, float(gaps.max()))
    return squared_errors, squares, largest

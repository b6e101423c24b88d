"""Compare stored tensors with what their recipes give, element by element, and take stock of their values."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.dtypes import BF16, F16, F32, F64, DType
from streamconv.core.tensors import Array, Recipe, Stored, copy_of
from streamconv.core.views import Box
from streamconv.engine.casts import BLOCK, Caster, all_finite, is_lossless
from streamconv.engine.checks import position
from streamconv.engine.pool import Engine
from streamconv.engine.tiles import Patch, boxes
from streamconv.engine.worker import Worker
from streamconv.errors import VerificationError

WRONG = "Keep the source. If verify has the options that convert had, convert again with --overwrite."


class Statistics(Struct):
    """Of one tensor. The last two are of a cast that can lose precision."""

    nan: int = 0
    infinite: int = 0
    largest_error: float = 0.0
    flushed_to_zero: int = 0


def compare(
    engine: Engine, recipes: Iterable[Recipe], stored: Mapping[str, Stored], advance: Callable[[int], None]
) -> dict[str, Statistics]:
    """Raises at the first difference. Returns the tensors that have something to report."""
    found: dict[str, Statistics] = {}
    for run, _ in engine.runs(recipes, 0):
        jobs = (
            (recipe, stored[recipe.name], box)
            for recipe in run
            for box in boxes(recipe.shape, engine.budget.tile // (recipe.dtype.size + _reference(recipe).dtype.size))
        )
        for patch, values in engine.map(_compare, jobs):
            advance(patch.nbytes)
            if values != Statistics():
                total = found.setdefault(patch.recipe.name, Statistics())
                total.nan += values.nan
                total.infinite += values.infinite
                total.flushed_to_zero += values.flushed_to_zero
                total.largest_error = max(total.largest_error, values.largest_error)
    return found


def _reference(recipe: Recipe) -> Recipe:
    """Before a cast that loses precision, so that the loss can be measured."""
    exact = all(is_lossless(part.tensor.dtype, recipe.dtype) for part in recipe.parts)
    return recipe if exact else replace(recipe, dtype=F32)


def _compare(worker: Worker, job: tuple[Recipe, Stored, Box]) -> tuple[Patch, Statistics]:
    recipe, tensor, box = job
    dtype, caster, values = recipe.dtype, worker.transfer.caster, Statistics()
    reference = worker.fill(Patch(_reference(recipe), box))
    actual = worker.fill(Patch(copy_of(recipe.name, tensor), box), reference.nbytes)
    for start in range(0, len(actual), BLOCK):
        found, expected = actual[start : start + BLOCK], reference[start : start + BLOCK]
        if expected.dtype != found.dtype:
            exact, expected = expected.view(np.float32), np.empty_like(found)
            with np.errstate(all="ignore"):
                caster.narrow(expected, dtype, exact)
                _measure_loss(values, caster.widen(found, dtype), exact)
        if (differing := found != expected).any():
            at = int(differing.argmax())
            held, right = (_shown(elements[at : at + 1], dtype, caster) for elements in (found, expected))
            cause = f"{recipe.name} differs at {position(box, start + at)}: it holds {held}, and should hold {right}"
            raise VerificationError(tensor.chunks[0].file, cause, WRONG)
        if dtype.floating and not (dtype in (BF16, F16, F32) and all_finite(found, dtype)):
            floats = _floats(found, dtype, caster)
            values.nan += int(np.count_nonzero(np.isnan(floats)))
            values.infinite += int(np.count_nonzero(np.isinf(floats)))
    return Patch(recipe, box), values


def _measure_loss(values: Statistics, rounded: Array, exact: Array) -> None:
    values.flushed_to_zero += int(np.count_nonzero((rounded == 0) & (exact != 0)))
    errors = np.abs(np.subtract(rounded, exact, out=rounded), out=rounded)
    largest = errors.max()
    if not np.isfinite(largest):
        largest = errors.max(where=np.isfinite(errors), initial=0)
    values.largest_error = max(values.largest_error, float(largest))


def _floats(elements: Array, dtype: DType, caster: Caster) -> Array:
    return elements.view("<f8") if dtype == F64 else caster.widen(elements, dtype)


def _shown(element: Array, dtype: DType, caster: Caster) -> str:
    bits = f"0x{int(element[0]):0{2 * dtype.size}x}"
    return f"{_floats(element, dtype, caster)[0]:.9g} ({bits})" if dtype.floating else bits

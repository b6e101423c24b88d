"""Read two sets of tensors side by side, a tile at a time. `verify` uses that to require equal bits."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, groupby
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.casts import all_finite, is_lossless, narrow, widen
from streamconv.core.dtypes import BF16, F16, F32, F64, DType
from streamconv.core.files import Extent, File
from streamconv.core.plans import WeightsFile, spooled_bytes
from streamconv.core.tensors import Array, Recipe, Stored, copy_of, first_file
from streamconv.core.views import Box, Shape, box_shape, position
from streamconv.engine.pool import Engine
from streamconv.engine.reads import Reads
from streamconv.engine.tiles import BLOCK, Patch, boxes
from streamconv.engine.worker import Worker
from streamconv.errors import VerificationError

WRONG = "Do not delete the source. If verify was run with the same options as convert, convert again with --overwrite."
_Finding = TypeVar("_Finding")
_TINY, _MOST_TOGETHER = 4096, 64  # elements, and boxes


class Statistics(Struct):
    """What `verify` counted in one tensor. The last two fields measure a cast that can lose precision."""

    nan: int = 0
    infinite: int = 0
    largest_error: float = 0.0
    flushed_to_zero: int = 0


class Counterparts(NamedTuple):
    """Two tensors to compare, over a shape that both cover."""

    name: str
    first: Recipe
    second: Recipe
    shape: Shape


_Job = list[tuple[Counterparts, Box]]


def side_by_side(
    engine: Engine,
    pairs: Iterable[Counterparts],
    judge: Callable[[Counterparts, Box, Array, Array], _Finding],
    advance: Callable[[int], None],
) -> Iterator[tuple[str, _Finding]]:
    """Yield each tensor's name with what `judge` returns for each tile. Progress counts the second side's bytes."""

    def visit(worker: Worker, pair: Counterparts, box: Box) -> tuple[str, int, _Finding]:
        first = worker.fill(Patch(pair.first, box))
        second = worker.fill(Patch(pair.second, box), first.nbytes + -first.nbytes % pair.second.dtype.size)
        return pair.name, second.nbytes, judge(pair, box, first, second)

    def visit_each(worker: Worker, job: _Job) -> list[tuple[str, int, _Finding]]:
        return [visit(worker, pair, box) for pair, box in job]

    def both_sides(job: _Job) -> Iterator[Extent]:
        for pair, box in job:
            yield from chain(reads.of(pair.first, box), reads.of(pair.second, box))

    reads = Reads()
    for run in _runs(engine, pairs):
        for name, size, finding in chain.from_iterable(engine.map(visit_each, _jobs(run, engine), both_sides)):
            advance(size)
            yield name, finding


def _jobs(pairs: Iterable[Counterparts], engine: Engine) -> Iterator[_Job]:
    """Boxes that fit a tile. Tiny ones go together, since handing a job to a thread costs more than comparing them."""
    job: _Job = []
    for pair in pairs:
        for box in boxes(pair.shape, engine.budget.tile // (pair.first.dtype.size + pair.second.dtype.size)):
            job.append((pair, box))
            if prod(box_shape(box)) > _TINY or len(job) == _MOST_TOGETHER:
                yield job
                job = []
    if job:
        yield job


def _runs(engine: Engine, pairs: Iterable[Counterparts]) -> Iterator[Iterable[Counterparts]]:
    """The pairs in runs that are ready to read. There is one spool, so a pair that needs it is a run of its own."""

    def spooled_side(pair: Counterparts) -> str | None:
        sides = ("first", "second") if engine.spool_path else ()
        return next((side for side in sides if spooled_bytes(getattr(pair, side), engine.budget)), None)

    for side, group in groupby(pairs, spooled_side):
        if side is None:
            yield group
            continue
        for pair in group:
            for (spooled,), _ in engine.runs([getattr(pair, side)], 0):
                yield [pair._replace(first=spooled) if side == "first" else pair._replace(second=spooled)]


def blocks(first: Array, second: Array, size: int = BLOCK) -> Iterator[tuple[int, Array, Array]]:
    """Yield both tiles in pieces that fit the CPU's cache, each with the index of its first element."""
    for start in range(0, len(first), size):
        yield start, first[start : start + size], second[start : start + size]


def count_non_finite(elements: Array, dtype: DType) -> tuple[int, int]:
    """Return how many of a block's elements are NaN, and how many are infinite."""
    if not dtype.floating or (dtype in (BF16, F16, F32) and all_finite(elements, dtype)):
        return 0, 0
    floats = _floats(elements, dtype)
    return int(np.count_nonzero(np.isnan(floats))), int(np.count_nonzero(np.isinf(floats)))


def compare(
    engine: Engine, recipes: Iterable[Recipe], stored: Mapping[str, Stored], advance: Callable[[int], None]
) -> dict[str, Statistics]:
    """Check that the stored tensors equal their recipes bit for bit, and return any statistics that are not zero."""
    found: dict[str, Statistics] = {}
    pairs = (Counterparts(r.name, _reference(r), copy_of(r.name, stored[r.name]), r.shape) for r in recipes)
    for name, values in side_by_side(engine, pairs, _require_equal, advance):
        if values != Statistics():
            total = found.setdefault(name, Statistics())
            total.nan += values.nan
            total.infinite += values.infinite
            total.flushed_to_zero += values.flushed_to_zero
            total.largest_error = max(total.largest_error, values.largest_error)
    return found


def compare_padding(planned: WeightsFile, written: File) -> None:
    """Raise a `VerificationError` unless the file has its planned size, and only zeros as padding."""
    if written.size != planned.size:
        raise VerificationError(written, f"the file has {written.size:,} bytes, expected {planned.size:,}", WRONG)
    for start, end in planned.padding():
        if any(written.read(start, end - start)):
            raise VerificationError(written, f"the padding at byte {start:,} should be zeros", WRONG)


def _reference(recipe: Recipe) -> Recipe:
    """Before a cast that loses precision, so that the loss can be measured."""
    exact = all(is_lossless(part.tensor.dtype, recipe.dtype) for part in recipe.parts)
    return recipe if exact else replace(recipe, dtype=F32)


def _require_equal(pair: Counterparts, box: Box, reference: Array, actual: Array) -> Statistics:
    dtype, values = pair.second.dtype, Statistics()
    for start, expected, found in blocks(reference, actual):
        if expected.dtype != found.dtype:
            exact = expected.view(np.float32)
            expected = narrow(exact, dtype)
            with np.errstate(all="ignore"):
                _measure_loss(values, widen(found, dtype), exact)
        if (differing := found != expected).any():
            at = int(differing.argmax())
            held, right = (_shown(elements[at : at + 1], dtype) for elements in (found, expected))
            cause = f"{pair.name} differs at {position(box, start + at)}: found {held}, expected {right}"
            raise VerificationError(first_file(pair.second), cause, WRONG)
        nan, infinite = count_non_finite(found, dtype)
        values.nan += nan
        values.infinite += infinite
    return values


def _measure_loss(values: Statistics, rounded: Array, exact: Array) -> None:
    values.flushed_to_zero += int(np.count_nonzero((rounded == 0) & (exact != 0)))
    errors = np.abs(np.subtract(rounded, exact, out=rounded), out=rounded)
    largest = errors.max()
    if not np.isfinite(largest):
        largest = errors.max(where=np.isfinite(errors), initial=0)
    values.largest_error = max(values.largest_error, float(largest))


def _floats(elements: Array, dtype: DType) -> Array:
    return elements.view("<f8") if dtype == F64 else widen(elements, dtype)


def _shown(element: Array, dtype: DType) -> str:
    if dtype.block > 1:
        return f"the block {element.tobytes().hex()}"
    bits = f"0x{int(element[0]):0{2 * dtype.size}x}"
    return f"{_floats(element, dtype)[0]:.9g} ({bits})" if dtype.floating else bits

"""Test what a plan assumes about values: that copies are equal, placeholders zero, masks causal, and the like."""

from collections.abc import Iterable
from itertools import chain
from math import prod

import numpy as np
from msgspec.structs import replace

from streamconv.core.dtypes import BF16, F32
from streamconv.core.tensors import Array, Check, first_file
from streamconv.core.triangles import triangle
from streamconv.core.views import Box, box_shape
from streamconv.engine.casts import BLOCK
from streamconv.engine.pool import Engine
from streamconv.engine.reads import Reads
from streamconv.engine.tiles import Patch, boxes
from streamconv.engine.worker import Worker
from streamconv.errors import DataError

_WIDEST = 8  # bytes an element


def run_checks(engine: Engine, checks: Iterable[Check]) -> None:
    """Raise a `DataError` that names the first element to fail."""
    limit = engine.budget.tile // (2 * _WIDEST)  # a tile holds two patches
    jobs, reads = ((check, box) for check in checks for box in boxes(check.tensor.shape, limit)), Reads()
    engine.run(_run, jobs, lambda job: chain(reads.of(job[0].tensor, job[1]), reads.of(job[0].other, job[1])))


def position(box: Box, index: int) -> list[int]:
    """Where in its tensor a patch's `index`-th element lies."""
    return [start + int(at) for (start, _), at in zip(box, np.unravel_index(index, box_shape(box)), strict=True)]


def _run(worker: Worker, job: tuple[Check, Box]) -> None:
    check, box = job
    tensor, other = check.tensor, check.other
    if other and other.dtype != tensor.dtype and tensor.dtype.floating and other.dtype.floating:
        tensor, other = replace(tensor, dtype=F32), replace(other, dtype=F32)
    ours = worker.fill(Patch(tensor, box))
    theirs = ours
    if other:
        theirs = worker.fill(Patch(other, box), at=_WIDEST * prod(box_shape(box)))
    elif check.relation in ("upper", "lower"):
        theirs = triangle(box, is_upper=check.relation == "upper").ravel()
    for start in range(0, len(ours), BLOCK):
        failed = _failures(check, ours[start : start + BLOCK], theirs[start : start + BLOCK])
        if failed.any():
            where = f"{tensor.name} at {position(box, start + int(failed.argmax()))}"
            file = first_file(tensor)
            file.check_unchanged()
            raise DataError(file, f"{where} {check.cause}", check.advice)


def _failures(check: Check, ours: Array, theirs: Array) -> Array:
    """Which elements break the relation. They come as unsigned integers, so equal means the same bits."""
    if check.relation == "zero":
        return np.asarray((ours << 1) != 0)  # of either sign
    if check.relation in ("upper", "lower"):
        return np.asarray(((ours << 1) != 0) != theirs)
    if check.relation == "finite":  # of float32
        return np.asarray(~np.isfinite(ours.view(np.float32)))
    if check.relation == "rounded" and check.tensor.dtype == BF16:
        # llm.c rounds at random, to the bfloat16 just below or just above.
        return np.asarray(((ours >> 16) - (theirs >> 16) > 1) & np.isfinite(theirs.view(np.float32)))
    return np.asarray(ours != theirs)

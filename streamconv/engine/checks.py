"""Test what a plan assumes about values: that copies are equal, placeholders zero, masks causal, and the like."""

from collections.abc import Iterable
from itertools import chain
from math import prod
from typing import NoReturn

import numpy as np
from msgspec.structs import replace

from streamconv.core.dtypes import BF16, F32, F64
from streamconv.core.ops.elementwise import visible
from streamconv.core.rope_spec import Rope, position_axis, position_box
from streamconv.core.tensors import Array, Check, Recipe, chunks_of, first_file
from streamconv.core.views import Box, box_shape, position
from streamconv.engine.pool import Engine
from streamconv.engine.reads import Reads
from streamconv.engine.rope_frequencies import fits_table, theta_of_table
from streamconv.engine.tiles import BLOCK, Patch, boxes
from streamconv.engine.worker import Worker
from streamconv.errors import DataError


def run_checks(engine: Engine, checks: Iterable[Check]) -> None:
    """Run the checks, and raise a `DataError` that names the first element to fail one."""
    jobs, reads = ((check, box) for check in checks for box in _boxes(check, engine.budget.tile)), Reads()
    engine.run(_run, jobs, lambda job: chain(reads.of(job[0].tensor, job[1]), reads.of(job[0].other, job[1])))


def _boxes(check: Check, tile: int) -> Iterable[Box]:
    """Of a RoPE table, only the row of position 1, whose angles are the frequencies themselves."""
    shape = check.tensor.shape
    if check.relation != "rope":
        return boxes(shape, tile // (2 * _room_for_an_element(check)))  # a tile holds two patches
    return [position_box(shape, 1)]


def _room_for_an_element(check: Check) -> int:
    """Bytes enough for an element of either tensor, even if it is widened."""
    return max(F64.size, check.tensor.dtype.size)


def _run(worker: Worker, job: tuple[Check, Box]) -> None:
    check, box = job
    if check.rope:
        _check_rope(worker, check, check.rope, box)
        return
    tensor, other = check.tensor, check.other
    if other and other.dtype != tensor.dtype and tensor.dtype.floating and other.dtype.floating:
        tensor, other = replace(tensor, dtype=F32), replace(other, dtype=F32)
    ours = worker.fill(Patch(tensor, box))
    theirs = ours
    if other:
        theirs = worker.fill(Patch(other, box), at=_room_for_an_element(check) * prod(box_shape(box)))
    elif check.relation == "mask":
        seen, hidden = (
            _in_first_row(worker, tensor, column, at=_room_for_an_element(check) * len(ours)) for column in (0, -1)
        )
        theirs = np.where(visible(box, check.window).ravel(), seen, hidden if hidden != seen else ~seen)
    for start in range(0, len(ours), BLOCK):
        failed = _failures(check, ours[start : start + BLOCK], theirs[start : start + BLOCK])
        if failed.any():
            where = f"{tensor.name} at {position(box, start + int(failed.argmax()))}"
            _refuse(tensor, f"{where} {check.cause}", check.advice)


def _in_first_row(worker: Worker, mask: Recipe, column: int, at: int) -> Array:
    """The first token sees itself and not the last, so these two elements show which values the mask uses."""
    start = column % mask.shape[-1]
    box = (*((0, 1) for _ in mask.shape[:-1]), (start, start + 1))
    return worker.fill(Patch(mask, box), at=at).copy()


def _check_rope(worker: Worker, check: Check, rope: Rope, box: Box) -> None:
    table = replace(check.tensor, dtype=F32) if check.tensor.dtype.floating else check.tensor  # or pairs, if complex
    row, has_positions = worker.fill(Patch(table, box)).view(np.float32), position_axis(table.shape) is not None
    try:
        if fits_table(rope, row, has_positions=has_positions):
            return
    except (ArithmeticError, LookupError, TypeError, ValueError):
        pass  # a scaling that cannot be computed is not the table's
    theta = theta_of_table(rope, row, has_positions=has_positions)
    advice = "Pass the values that were used in training with --config or --set."
    if theta:
        unscaled = "" if rope.scaling["rope_type"] == "default" else " --set rope_scaling=null"
        advice = (
            f"The stored table matches --set rope_theta={theta:.0f}{unscaled}, so add that if it is the right value."
        )
    _refuse(table, f"{table.name} {check.cause}", f"{advice} {check.advice}")


def _refuse(tensor: Recipe, cause: str, advice: str) -> NoReturn:
    """Raise the error for a failed check, unless the true cause is a file that has changed."""
    for file in {chunk.file for chunk in chunks_of(tensor)}:
        file.check_unchanged()
    raise DataError(first_file(tensor), cause, advice)


def _failures(check: Check, ours: Array, theirs: Array) -> Array:
    """Which elements break the relation. They come as unsigned integers, so equal means the same bits."""
    if check.relation == "zero":
        return np.asarray((ours << 1) != 0)  # of either sign
    if check.relation == "finite":  # of float32
        return np.asarray(~np.isfinite(ours.view(np.float32)))
    if check.relation == "rounded" and check.tensor.dtype == BF16:
        # llm.c rounds at random, to the bfloat16 just below or just above.
        return np.asarray(((ours >> 16) - (theirs >> 16) > 1) & np.isfinite(theirs.view(np.float32)))
    return np.asarray(ours != theirs)

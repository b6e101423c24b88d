"""Divide the memory allowed into tiles and windows. The estimates are upper bounds; bench/ checks them."""

import os
import sys
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from streamconv.core.notes import Note
from streamconv.core.plans import Budget, Plan
from streamconv.core.sources import Sources
from streamconv.core.tensors import Recipe, op_scratch
from streamconv.errors import ResourceError
from streamconv.options import Options
from streamconv.planning import uploading
from streamconv.planning.bookkeeping import Bookkeeping, bookkeeping
from streamconv.support.allowance import INTERPRETER, NUMPY, ROOM_FOR_BUFFERS
from streamconv.support.installation import numpy_excess
from streamconv.support.text import MiB, memory_size

DEFAULT_LIMIT = 128 * MiB
_RAY_CLIENT = 128 * MiB
_BYTES_TO_REOPEN_A_TENSOR = 700  # the safetensors library parses each shard's header again
_SCRATCH, _CAST_SCRATCH = 1 * MiB, 3 * MiB  # of each worker
SMALLEST_TILE, _GOOD_TILE, _LARGEST_TILE = 1 * MiB, 6 * MiB, 16 * MiB
_LARGEST_WINDOW = 4 * MiB
_TILES_AHEAD = 6  # of a remote source, whose speed is what can be on its way at once
MOST_WORKERS = 16
MOST_TO_REOPEN = 5000  # tensors in a shard
_LEAST_ROOM = 8 * MiB  # for buffers. The default grows if it would leave less


class Costs(NamedTuple):
    """The memory that reading some tensors takes: once, and for each worker."""

    fixed: int
    tables: Bookkeeping
    scratch: int
    windows: int
    remote: bool
    computing: bool

    def window(self, tile: int) -> int:
        return min(_LARGEST_WINDOW, tile // 2)

    def read_ahead(self, tile: int) -> int:
        """A worker's share."""
        return _TILES_AHEAD * tile if self.remote else 0

    def of_a_worker(self, tile: int) -> int:
        return tile + self.windows * self.window(tile) + self.scratch + self.read_ahead(tile)


def make_budget(
    sources: Sources,
    recipes: Iterable[Recipe],
    options: Options,
    other_memory: int = 0,
    *,
    verifying: bool = False,
    tokenizer: int = 0,
    reopened: int = 0,
    upload: int = 0,
) -> Budget:
    """The safetensors library opens shards of up to `reopened` tensors. An `upload` follows the workers."""
    costs = costs_of(sources, recipes, options, verifying=verifying)
    other_memory += tokenizer
    fixed = costs.fixed + other_memory + _BYTES_TO_REOPEN_A_TENSOR * reopened
    apart = fixed + max(upload, costs.tables.resolving - NUMPY, costs.tables.reading_back)  # from the workers
    least = wanted = max(fixed + costs.of_a_worker(SMALLEST_TILE), apart)
    if fixed + _LEAST_ROOM > DEFAULT_LIMIT or least > DEFAULT_LIMIT:
        wanted = fixed + ROOM_FOR_BUFFERS
    other_way = ", or --tokenizer none" if tokenizer else ""
    limit = memory_limit(options, least, wanted, ", or leave out --push-to-hub" if upload else other_way)
    return _divided(costs, options, limit, fixed, apart)


def with_numpys_excess(plan: Plan, options: Options, *, verifying: bool = False) -> Plan:
    """The plan, with less for its workers where numpy takes more than usual. This imports it; planning must not."""
    excess, budget = numpy_excess(), plan.budget
    if not excess:
        return plan
    costs = costs_of(Sources(plan.sources.checkpoints), plan.tensors, options, verifying=verifying)
    fixed = budget.peak - budget.workers * costs.of_a_worker(budget.tile) + excess
    least = fixed + costs.of_a_worker(SMALLEST_TILE)
    limit = memory_limit(options, least, wanted=budget.limit)
    return replace(plan, budget=_divided(costs, options, limit, fixed, apart=0))


def _divided(costs: Costs, options: Options, limit: int, fixed: int, apart: int) -> Budget:
    """What `fixed` leaves of the limit, among workers. `apart` is the peak at times when they do not run."""
    room = limit - fixed
    # More workers than cores, so that the cores stay busy while some wait for the disk; but not on tiny tiles.
    # Those that compute wait less, and more of them would only contend for the GIL.
    busy = cores() + (1 if costs.computing else 2)
    asked = options.workers or max(2, min(busy, room // costs.of_a_worker(_GOOD_TILE), 8))
    workers = min(asked, MOST_WORKERS, room // costs.of_a_worker(SMALLEST_TILE))
    tile = next(size for size in range(_LARGEST_TILE, 0, -MiB // 4) if workers * costs.of_a_worker(size) <= room)
    peak = max(fixed + workers * costs.of_a_worker(tile), apart)
    window, ahead, mmap = costs.window(tile), workers * costs.read_ahead(tile), not options.no_mmap
    return Budget(limit=limit, peak=peak, workers=workers, tile=tile, window=window, mmap=mmap, read_ahead=ahead)


def memory_limit(options: Options, least: int, wanted: int, other_way: str = "") -> int:
    """--max-memory, unless that is under `least`. The default grows to `wanted`."""
    limit = options.max_memory or max(DEFAULT_LIMIT, -(-max(least, wanted) // MiB) * MiB)
    if limit < least:
        if "numpy" not in sys.modules:  # so its excess has not been counted
            least += numpy_excess()
        if numpy_excess():  # which the next run measures afresh
            least += MiB
        minimum = memory_size(least).replace(" ", "")
        cause = f"{limit / MiB:.4g} MiB is too small: the minimum here is {minimum}"
        raise ResourceError("--max-memory", cause, f"Give --max-memory {minimum} or more{other_way}.")
    return limit


def notes_on_growth(options: Options, budget: Budget, needer: str) -> list[Note]:
    """A note, if the default limit has grown."""
    if options.max_memory is None and budget.limit > DEFAULT_LIMIT:
        return [Note("memory", f"The memory budget grew to {memory_size(budget.limit)}, as {needer} needs it.")]
    return []


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def costs_of(sources: Sources, recipes: Iterable[Recipe], options: Options, *, verifying: bool = False) -> Costs:
    recipes = list(recipes)
    computing = any(recipe.is_computed for recipe in recipes)
    casting = computing or any(part.tensor.dtype != recipe.dtype for recipe in recipes for part in recipe.parts)
    client = max(file.client_memory for file in sources.files) + (_RAY_CLIENT if options.ray else 0)
    if options.push_to_hub:
        client += uploading.CLIENT_MEMORY
    tables = bookkeeping(sources, recipes, verifying=verifying)
    fixed = INTERPRETER + tables.lasting + client
    cast_buffers = int(casting) + int(verifying)
    if any(each.checks for each in sources.checkpoints):  # a check may widen what it compares
        cast_buffers = max(cast_buffers, 1)
    scratch = _SCRATCH + cast_buffers * _CAST_SCRATCH + op_scratch(recipes)
    remote = any(file.remote for file in sources.files)

    windows = 1
    if computing:  # a band's inputs; and its own, if one of those is computed too
        windows += 2
    return Costs(fixed=fixed, tables=tables, scratch=scratch, windows=windows, remote=remote, computing=computing)

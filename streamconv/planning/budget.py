"""Work out what a job needs from its sources and recipes, and divide the rest of --max-memory among workers."""

import os
import sys
from collections.abc import Iterable
from math import prod

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.notes import Note, without_kind
from streamconv.core.plans import Budget, Plan, SideFile, WeightsFile, is_transposed
from streamconv.core.sources import Sources
from streamconv.core.tensors import Computed, Part, Recipe, Stored, Tensor, inputs_of, op_scratch
from streamconv.core.views import Shape
from streamconv.errors import ResourceError
from streamconv.memory import costs, guard, process
from streamconv.memory.process import Baseline
from streamconv.memory.projection import Needs, projected_peak
from streamconv.options import Options
from streamconv.support.text import MiB, memory_size

DEFAULT_LIMIT = 128 * MiB
_LEAST_ROOM = 7 * MiB  # for buffers. The default grows if it would leave less
SMALLEST_TILE = MiB // 2  # of a single worker
_SMALL_TILE, _GOOD_TILE, _LARGEST_TILE = 1 * MiB, 6 * MiB, 16 * MiB
_TRANSPOSING_TILE = 4 * MiB  # with less, mapping the source again for each tile costs more than a second worker gains
_SMALL_TENSOR = 1 << 14  # elements
MOST_WORKERS = 16
MOST_TO_REOPEN = 5000  # tensors in a shard that the safetensors library checks, since it takes 700 bytes for each
LARGEST_BY_LFS = 50 * 10**9  # the hub takes a larger file only through Xet
XET_CHUNK = 64 << 10  # on average
_WITHOUT_UPLOAD = ", or remove --push-to-hub"
_LARGEST_INLINE = 10 * MiB  # a file up to this size may travel inside the commit's own request


def make_budget(
    sources: Sources,
    recipes: Iterable[Recipe],
    options: Options,
    other_memory: int = 0,
    *,
    verifying: bool = False,
    writing: bool = False,
    tokenizer: int = 0,
    planning: int = 0,
    upload: int = 0,
    scratch: int = 0,
) -> Budget:
    """Choose the workers and the tile size that fit --max-memory, or raise if none do.

    The numbers are bytes beyond `needs_of`: `other_memory` and `tokenizer` are held throughout, `planning` is taken
    until the plan is made, `upload` after the workers end, and `scratch` by each worker.
    """
    needs = needs_of(sources, recipes, options, verifying=verifying)
    needs = needs._replace(
        held=needs.held + other_memory + tokenizer,
        planning=needs.planning + planning,
        idle=max(needs.idle, upload, costs.FINISHING),
        scratch=needs.scratch + scratch,
        writing=writing,
    )
    other_way = _WITHOUT_UPLOAD if upload else ", or add --tokenizer none" if tokenizer else ""
    return _fit(needs, options, process.baseline(), other_way=other_way)


def for_baseline(budget: Budget, options: Options, baseline: Baseline) -> Budget:
    """Return the same job's budget for a process with this baseline, or raise if --max-memory is too small for it."""
    return budget if baseline == budget.baseline else _fit(budget.needs, options, baseline)


def with_room_for_xet(plan: Plan, options: Options) -> Plan:
    """Return the plan with a budget for an upload through Xet, or raise if --max-memory is too small."""
    needs = plan.budget.needs._replace(idle=upload_memory(plan.files, plan.side_files, by_xet=True))
    budget = _fit(needs, options, plan.budget.baseline, other_way=f" for the upload through Xet{_WITHOUT_UPLOAD}")
    notes = without_kind(plan.notes, "memory") + notes_on_growth(options, budget, "the upload")
    return replace(plan, budget=budget, notes=notes)


def _fit(needs: Needs, options: Options, baseline: Baseline, *, other_way: str = "") -> Budget:
    fixed = baseline.running + needs.held
    least = wanted = projected_peak(needs, baseline, 1, SMALLEST_TILE)
    if fixed + _LEAST_ROOM > DEFAULT_LIMIT or least > DEFAULT_LIMIT:
        wanted = fixed + guard.ROOM_FOR_BUFFERS
    limit = memory_limit(options, least, wanted, other_way)
    room = limit - fixed
    # One for each core, but not on tiny tiles. The thread that writes is not among them.
    asked = options.workers or max(2, min(cores(), room // needs.worker(_GOOD_TILE), 8))
    smallest = _TRANSPOSING_TILE if needs.transposing and not options.workers else _SMALL_TILE
    workers = max(1, min(asked, MOST_WORKERS, room // needs.worker(smallest)))
    tile = next(size for size in range(_LARGEST_TILE, 0, -MiB // 4) if workers * needs.worker(size) <= room)
    return Budget(
        limit=limit,
        peak=projected_peak(needs, baseline, workers, tile),
        workers=workers,
        tile=tile,
        window=needs.window(tile),
        mmap=not options.no_mmap,
        read_ahead=workers * needs.read_ahead(tile),
        needs=needs,
        baseline=baseline,
    )


def memory_limit(options: Options, least: int, wanted: int, other_way: str = "") -> int:
    """Return --max-memory, or raise if it is under `least`. Without that option, the default grows to `wanted`."""
    limit = options.max_memory or max(DEFAULT_LIMIT, -(-max(least, wanted) // MiB) * MiB)
    if limit >= least:
        return limit
    # The minimum must work in the next run, which will import numpy, and may measure a little more than this one.
    counted = process.baseline()
    process.import_numpy()
    least += process.baseline(with_jitter=True).running - counted.running
    minimum = memory_size(least).replace(" ", "")
    cause = f"{limit / MiB:.4g} MiB is too small: the minimum for this command is {minimum}"
    advice = f"Use --max-memory {minimum} or more{other_way}."
    raise ResourceError("--max-memory", cause, advice, arguments=["--max-memory", minimum])


def notes_on_growth(options: Options, budget: Budget, needer: str) -> list[Note]:
    """Return a note if the default limit has grown, and otherwise none."""
    if options.max_memory is None and budget.limit > DEFAULT_LIMIT:
        return [
            Note(
                "memory",
                f"The memory budget was raised to {memory_size(budget.limit)}, because {needer} needs more than the "
                "default.",
            )
        ]
    return []


def cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def needs_of(sources: Sources, recipes: Iterable[Recipe], options: Options, *, verifying: bool = False) -> Needs:
    """Return what it takes to make these recipes from these sources: their tables, clients and workers' scratch."""
    recipes = list(recipes)
    tables = table_memory(sources, recipes, verifying=verifying)
    clients = max(file.client_memory for file in sources.files)
    clients += (costs.RAY_CLIENT if options.ray else 0) + (costs.UPLOAD_CLIENT if options.push_to_hub else 0)
    computed = [part.tensor for recipe in recipes for part in recipe.parts if isinstance(part.tensor, Computed)]
    computing = not all(map(_is_small, computed))
    casting = computing or any(part.tensor.dtype != recipe.dtype for recipe in recipes for part in recipe.parts)
    casts = int(casting) + int(verifying)
    if any(each.checks for each in sources.checkpoints):  # a check may widen what it compares
        casts = max(casts, 1)
    return tables._replace(
        held=tables.held + clients,
        scratch=costs.WORKER + casts * costs.CAST + op_scratch(computed),
        remote=any(file.remote for file in sources.files),
        computing=computing,
        transposing=any(
            is_transposed(recipe.parts[0]) for recipe in recipes if recipe.nbytes > _GOOD_TILE and recipe.parts
        ),
    )


def _is_small(tensor: Tensor | Recipe) -> bool:
    """Whether computing it takes no more than a worker's small temporaries, as shifting a norm does."""
    return prod(tensor.shape) <= _SMALL_TENSOR and all(map(_is_small, inputs_of(tensor)))


def upload_memory(files: Iterable[WeightsFile], side_files: Iterable[SideFile], *, by_xet: bool = False) -> int:
    """Return the bytes that uploading these files takes on top of the hub's client. Xet is used only if needed."""
    side_sizes = [file.size for file in side_files]
    sizes = [*side_sizes, *(file.size for file in files)]
    inline = costs.INLINE_UPLOAD_COPIES * sum(size for size in side_sizes if size <= _LARGEST_INLINE)
    if not by_xet and max(sizes) <= LARGEST_BY_LFS:
        return inline + costs.LFS_UPLOAD
    chunks = (costs.XET_SENT_CHUNK * max(sizes) + costs.XET_INDEXED_CHUNK * sum(sizes)) // XET_CHUNK
    return inline + costs.XET_UPLOAD + chunks


def require_room_to_plan(sources: Sources) -> None:
    """Raise if --max-memory is too small for any plan of these sources, before the tables of one are built."""
    tables = table_memory(sources)
    least = projected_peak(tables, process.USUAL, workers=0, tile=0) - process.USUAL.running
    guard.require(sources.place, least, later=costs.TENSOR_AT_MOST * sources.tensor_count)
    guard.keep(tables.held)


def table_memory(sources: Sources, recipes: Iterable[Recipe] = (), *, verifying: bool = False) -> Needs:
    """Return what the tables of tensors take. With no recipes, that is the least for any plan of these sources."""
    tables = sum(map(_checkpoint_memory, sources.checkpoints))
    parsing = sum(each.parsing_memory for each in sources.checkpoints)

    def with_later(objects: int) -> int:
        """Python reuses the parser's freed heap, so charge the larger of the two and not their sum."""
        return tables + max(parsing, objects)

    stored = sources.tensor_count
    peak = with_later(costs.RECIPE * stored) + costs.RESOLVING_A_TENSOR * stored
    count = objects = index = 0
    counted = {id(tensor) for each in sources.checkpoints for tensor in each.tensors.values() if _is_sharded(tensor)}
    last = None
    for recipe in recipes:
        count, index = count + 1, index + len(recipe.name) + costs.VERIFYING_A_TENSOR
        objects += _recipe_memory(recipe, sources)
        for part in recipe.parts:
            if part.tensor is not last:  # parts that share one, as an expert's gate and up do, follow one another
                objects += _derived_memory(part, sources, counted)
            last = part.tensor
    held = with_later(objects)
    resolving = costs.RESOLVING_A_TENSOR * min(count, stored) + costs.RESOLVING_A_SLICE * max(count - stored, 0)
    peak = max(peak, held + resolving)
    if not verifying:
        return Needs(held=held, planning=peak - held)
    held = with_later(objects + costs.STORED_TENSOR * count) + costs.DICT_SLOT * count  # the destination's table too
    return Needs(held=held, planning=peak - held, idle=index)


def _checkpoint_memory(checkpoint: Checkpoint) -> int:
    memory = costs.CHECK * len(checkpoint.checks) + costs.CHECKSUM * len(checkpoint.checksums)
    last_origins: dict[Shape, Shape] = {}  # by the tensor's shape
    for name, tensor in checkpoint.tensors.items():
        memory += sys.getsizeof(name) + costs.NAME + costs.DICT_SLOT + costs.STORED_TENSOR
        if isinstance(tensor.where, tuple) and tensor.where:
            origin = tensor.where[-1].origin
            is_shared = last_origins.get(tensor.shape) is origin
            last_origins[tensor.shape] = origin
            memory += (costs.CHUNK + (0 if is_shared else costs.CHUNK_BOX)) * len(tensor.where)
    return memory


def _is_sharded(tensor: Stored) -> bool:
    return isinstance(tensor.where, tuple) and len(tensor.where) > 1


def _derived_memory(part: Part, sources: Sources, counted: set[int]) -> int:
    """What a part's tensor takes if it is not in a source's table. `counted` has the sharded ones that are."""
    tensor = part.tensor
    if isinstance(tensor, Computed):
        is_direct = all(isinstance(each, Stored) for each in tensor.op.inputs())
        return costs.COMPUTED_TENSOR + (0 if is_direct else costs.COMPUTED_INPUTS)
    memory = 0 if sources.has_tensor(part.name) else sys.getsizeof(part.name) + costs.SLICE
    if isinstance(tensor.where, tuple) and (memory or len(tensor.where) > 1) and id(tensor) not in counted:
        memory += costs.SLICE_CHUNK * len(tensor.where)
    return memory


def _recipe_memory(recipe: Recipe, sources: Sources) -> int:
    memory = costs.RECIPE
    if later := recipe.parts[1:]:
        memory += len(later) * (costs.RECIPE_PART if sources.has_tensor(later[0].name) else costs.RECIPE_SLICE)
    if not sources.has_tensor(recipe.name):
        memory += sys.getsizeof(recipe.name) + costs.NAME
    if any(part.tensor.dtype != recipe.dtype for part in recipe.parts):
        memory += costs.RECIPE_CAST
    return memory

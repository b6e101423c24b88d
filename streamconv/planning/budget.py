"""Divide the memory allowed into tiles and windows. The estimates are upper bounds; bench/ checks them."""

import os
from collections.abc import Iterable

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.plans import Budget
from streamconv.core.tensors import Recipe
from streamconv.errors import ResourceError
from streamconv.options import Options
from streamconv.support.text import MiB, memory_size

DEFAULT_LIMIT = 128 * MiB
_INTERPRETER = 42 * MiB  # Python with numpy and our other imports
_RAY_CLIENT = 128 * MiB
_BYTES_A_TENSOR, _BYTES_A_CHUNK, _BYTES_A_CHECKSUM = 600, 300, 150
_BYTES_TO_CHECK_A_TENSOR = 300  # the safetensors library parses each shard's header again
_SCRATCH, _CAST_SCRATCH = 1 * MiB, 3 * MiB  # of each worker
_SMALLEST_TILE, _GOOD_TILE, _LARGEST_TILE = 1 * MiB, 6 * MiB, 16 * MiB
_LARGEST_WINDOW = 4 * MiB
_MOST_WORKERS = 16
_ROOM_FOR_BUFFERS = 24 * MiB  # what the default grows to leave


def make_budget(
    checkpoint: Checkpoint,
    recipes: Iterable[Recipe],
    options: Options,
    other_memory: int = 0,
    *,
    verifying: bool = False,
    most_in_a_shard: int = 0,
) -> Budget:
    records, parts, casting, computing = len(checkpoint.checks), 0, False, False
    copies = 2 if verifying else 1  # the destination's table is read too
    for recipe in recipes:
        records += copies + len(recipe.parts) // 2
        parts += len({id(part.tensor) for part in recipe.parts})
        computing = computing or recipe.is_computed
        casting = casting or recipe.is_computed or any(part.tensor.dtype != recipe.dtype for part in recipe.parts)
    records += max(len(checkpoint.tensors), parts)  # each slice of a stack becomes a tensor
    chunks = sum(len(tensor.chunks) for tensor in checkpoint.tensors.values())
    client = max(file.client_memory for file in checkpoint.files) + (_RAY_CLIENT if options.ray else 0)
    bookkeeping = checkpoint.parsing_memory + _BYTES_A_TENSOR * records + _BYTES_A_CHUNK * chunks
    bookkeeping += _BYTES_A_CHECKSUM * len(checkpoint.checksums)
    bookkeeping += _BYTES_TO_CHECK_A_TENSOR * most_in_a_shard
    fixed = _INTERPRETER + bookkeeping + client + other_memory
    cast_buffers = int(casting) + int(verifying)
    if checkpoint.checks:  # a check may widen what it compares
        cast_buffers = max(cast_buffers, 1)
    scratch = _SCRATCH + cast_buffers * _CAST_SCRATCH
    remote = any(file.remote for file in checkpoint.files)

    windows = 1
    if remote:  # a client holds a response as it arrives
        windows += 1
    if computing:  # a band's inputs; and its own, if one of those is computed too
        windows += 2

    def window(tile: int) -> int:
        return tile if remote else min(_LARGEST_WINDOW, tile // 2)

    def cost(tile: int) -> int:
        return tile + windows * window(tile) + scratch

    limit = options.max_memory or max(DEFAULT_LIMIT, -(-(fixed + _ROOM_FOR_BUFFERS) // MiB) * MiB)
    if limit < fixed + cost(_SMALLEST_TILE):
        minimum = memory_size(fixed + cost(_SMALLEST_TILE)).replace(" ", "")
        advice = f"Give --max-memory {minimum} or more" + (", or --tokenizer none." if other_memory else ".")
        raise ResourceError(
            "--max-memory", f"{limit / MiB:.4g} MiB is too small: the minimum here is {minimum}", advice
        )
    room = limit - fixed
    # More workers than cores, so that the cores stay busy while some wait for the disk; but not on tiny tiles.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    wanted = options.workers or max(2, min(6 if remote else cores + 2, room // cost(_GOOD_TILE), 8))
    workers = min(wanted, _MOST_WORKERS, room // cost(_SMALLEST_TILE))
    tile = next(size for size in range(_LARGEST_TILE, 0, -MiB // 4) if workers * cost(size) <= room)
    peak = fixed + workers * cost(tile)
    return Budget(limit=limit, peak=peak, workers=workers, tile=tile, window=window(tile), mmap=not options.no_mmap)

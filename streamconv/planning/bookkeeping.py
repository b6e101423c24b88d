"""The memory that tables of tensors take. The figures are upper bounds, fitted to the peaks that bench/ measures."""

import sys
from collections.abc import Iterable
from typing import NamedTuple

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.checksums import Checksums
from streamconv.core.sources import Sources
from streamconv.core.tensors import Computed, Part, Recipe, Stored
from streamconv.core.views import Shape
from streamconv.support import allowance

_A_NAME = 60  # beside its own size: the allocator's rounding, and its place among the interned strings
_A_SLOT, _A_RUN = 45, 85  # a place in a dict, and a stored tensor
_A_CHECK = 600
_A_BOX = 160  # a chunk's shape, strides and origin, unless it shares them with another layer's chunk
_A_RECIPE, _A_CAST = 215, 65
_A_FURTHER_PART, _A_MADE_TENSOR = 300, 700  # the second is computed, or a slice of a stack
_TO_RESOLVE_A_TENSOR, _TO_READ_BACK_A_TENSOR = 360, 100


class Bookkeeping(NamedTuple):
    lasting: int
    resolving: int  # on top of that, until the plan is made
    reading_back: int = 0  # on top of it too, while `verify` reads the destination's index


def bookkeeping(sources: Sources, recipes: Iterable[Recipe], *, verifying: bool = False) -> Bookkeeping:
    """With no recipes, the least that any plan for these sources takes."""
    tables = sum(map(_of_the_checkpoint, sources.checkpoints))
    parsing = sum(each.parsing_memory for each in sources.checkpoints)

    def with_later(objects: int) -> int:
        """What parsing has freed mostly stays with the process, and later objects move into it."""
        return tables + max(parsing, objects)

    stored = sources.tensor_count
    peak = with_later(_A_RECIPE * stored) + _TO_RESOLVE_A_TENSOR * stored
    count = objects = index = 0
    counted = {id(tensor) for each in sources.checkpoints for tensor in each.tensors.values() if _is_sharded(tensor)}
    for recipe in recipes:
        count, index = count + 1, index + len(recipe.name) + _TO_READ_BACK_A_TENSOR
        objects += _of_a_recipe(recipe, sources) + _of_its_slices(recipe, counted)
    lasting = with_later(objects)
    peak = max(peak, lasting + _TO_RESOLVE_A_TENSOR * count)
    if not verifying:
        return Bookkeeping(lasting, resolving=peak - lasting)
    lasting = with_later(objects + _A_RUN * count) + _A_SLOT * count
    return Bookkeeping(lasting, resolving=peak - lasting, reading_back=index)


def _of_the_checkpoint(checkpoint: Checkpoint) -> int:
    memory = _A_CHECK * len(checkpoint.checks) + Checksums.BYTES_EACH * len(checkpoint.checksums)
    last_origins: dict[Shape, Shape] = {}  # by the tensor's shape
    for name, tensor in checkpoint.tensors.items():
        memory += sys.getsizeof(name) + _A_NAME + _A_SLOT + _A_RUN
        if isinstance(tensor.where, tuple) and tensor.where:
            origin = tensor.where[-1].origin
            is_shared = last_origins.get(tensor.shape) is origin
            last_origins[tensor.shape] = origin
            memory += (allowance.A_CHUNK + (0 if is_shared else _A_BOX)) * len(tensor.where)
    return memory


def _is_sharded(tensor: Stored) -> bool:
    return isinstance(tensor.where, tuple) and len(tensor.where) > 1


def _of_its_slices(recipe: Recipe, counted: set[int]) -> int:
    """A slice of a sharded stack has chunks of its own. Each is charged once, and then added to `counted`."""
    memory = 0
    for part in recipe.parts:
        if isinstance(part.tensor, Stored) and _is_sharded(part.tensor) and id(part.tensor) not in counted:
            counted.add(id(part.tensor))
            memory += (allowance.A_CHUNK + _A_BOX) * len(part.tensor.chunks)
    return memory


def _of_a_recipe(recipe: Recipe, sources: Sources) -> int:
    made = {id(part.tensor) for part in recipe.parts if _is_made(part, sources)}
    memory = _A_RECIPE + _A_MADE_TENSOR * len(made) + _A_FURTHER_PART * len(recipe.parts[1:])
    if not sources.has_tensor(recipe.name):
        memory += sys.getsizeof(recipe.name) + _A_NAME
    if any(part.tensor.dtype != recipe.dtype for part in recipe.parts):
        memory += _A_CAST
    return memory


def _is_made(part: Part, sources: Sources) -> bool:
    return isinstance(part.tensor, Computed) or not sources.has_tensor(part.name)


def require_room_to_plan(sources: Sources) -> None:
    least = bookkeeping(sources, ())
    planning = least.lasting + max(least.resolving - allowance.NUMPY, 0)
    allowance.require(sources.place, planning, later=allowance.AMPLE_FOR_A_TENSOR * sources.tensor_count)
    allowance.keep(least.lasting)

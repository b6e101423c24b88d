"""The memory that tables of tensors take. The figures are upper bounds, fitted to the peaks that bench/ measures."""

import sys
from collections.abc import Iterable
from typing import NamedTuple

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.checksums import Checksums
from streamconv.core.tensors import Computed, Part, Recipe
from streamconv.support import allowance

_A_NAME = 60  # beside its own size: the allocator's rounding, and its place among the interned strings
_A_STORED_TENSOR, _A_CHUNK, _A_CHECK = 130, 300, 600
_A_RECIPE, _A_CAST = 215, 65
_A_FURTHER_PART, _A_MADE_TENSOR = 300, 700  # the second is computed, or a slice of a stack
_TO_RESOLVE_A_TENSOR = 360


class Bookkeeping(NamedTuple):
    lasting: int
    passing: int  # on top of that, until the plan is made


def bookkeeping(checkpoint: Checkpoint, recipes: Iterable[Recipe]) -> Bookkeeping:
    """With no recipes, the least that any plan for this checkpoint takes."""
    tables = _A_CHECK * len(checkpoint.checks) + Checksums.BYTES_EACH * len(checkpoint.checksums)
    for name, tensor in checkpoint.tensors.items():
        tables += sys.getsizeof(name) + _A_NAME + _A_STORED_TENSOR
        if isinstance(tensor.where, tuple):
            tables += _A_CHUNK * len(tensor.where)

    count = of_recipes = 0
    for recipe in recipes:
        count += 1
        if recipe.name not in checkpoint.tensors:
            tables += sys.getsizeof(recipe.name) + _A_NAME
        if any(part.tensor.dtype != recipe.dtype for part in recipe.parts):
            of_recipes += _A_CAST
        made = {
            id(p.tensor) for p in recipe.parts if isinstance(p.tensor, Computed) or p.name not in checkpoint.tensors
        }
        tables += _A_MADE_TENSOR * len(made) + _A_FURTHER_PART * max(len(recipe.parts) - 1, 0)
    count = max(count, len(checkpoint.tensors))
    # What parsing has freed mostly stays with the process, and the recipes move into it.
    lasting = tables + max(checkpoint.parsing_memory, _A_RECIPE * count + of_recipes)
    return Bookkeeping(lasting, passing=_TO_RESOLVE_A_TENSOR * count)


def _is_made(part: Part, checkpoint: Checkpoint) -> bool:
    return isinstance(part.tensor, Computed) or part.name not in checkpoint.tensors


def require_room_to_plan(checkpoint: Checkpoint) -> None:
    least = bookkeeping(checkpoint, ())
    planning = least.lasting + max(least.passing - allowance.NUMPY, 0)
    allowance.require(checkpoint.place, planning, later=allowance.AMPLE_FOR_A_TENSOR * len(checkpoint.tensors))
    allowance.keep(least.lasting)

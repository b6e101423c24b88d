"""Refuse a --max-memory that reading a source would pass, before it has.

The plan's budget is the exact judge, but a plan exists only once the headers are read. So whatever is about to build a
large table says so here first.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from math import inf

from streamconv.errors import ResourceError
from streamconv.support.text import MiB

INTERPRETER = 42 * MiB  # Python with numpy and our other imports
NUMPY = 16 * MiB  # of that. It is imported once the plan is made
ROOM_FOR_BUFFERS = 24 * MiB  # with which the engine runs well
_USUAL_DOCUMENT = 2 * MiB  # a config that takes up to this is part of the interpreter's share
LEAST_FOR_A_TENSOR, AMPLE_FOR_A_TENSOR = 230, 1000
A_CHUNK = 140  # of a tensor that is not one row-major run, without the chunk's shape, strides and origin


@dataclass
class _Allowance:
    limit: int | None
    kept: int = 0  # of the tables that are built
    largest_document: int = 0


_current = ContextVar[_Allowance | None]("allowance", default=None)


@contextmanager
def of(limit: int | None) -> Iterator[None]:
    """Hold what is read inside to this limit. The default has none, since it grows."""
    token = _current.set(_Allowance(limit))
    try:
        yield
    finally:
        _current.reset(token)


def require(where: object, memory: int, *, later: int = 0, other_way: str = "") -> None:
    """Refuse unless there is room for this much more. The advice allows for what the job may take `later` too."""
    allowance = _current.get()
    if allowance is None or allowance.limit is None:
        return
    # What fits in numpy's place passes no budget that could do, and is left for the plan to name the exact minimum.
    if memory <= room():
        return
    ample = (INTERPRETER + allowance.kept + memory + later + ROOM_FOR_BUFFERS) // MiB + 1
    cause = f"{allowance.limit / MiB:.4g} MiB is too small to read {where}"
    advice = f"Give --max-memory {ample}MiB{other_way}. Without that option, the budget grows to what the job needs."
    raise ResourceError("--max-memory", cause, advice)


def room() -> float:
    """How much more may be taken for a moment, without a refusal."""
    allowance = _current.get()
    if allowance is None or allowance.limit is None:
        return inf
    return max(NUMPY, allowance.limit - INTERPRETER) - allowance.kept


def limit() -> int | None:
    allowance = _current.get()
    return allowance.limit if allowance else None


def require_for_tensors(where: object, count: int, parsing: int) -> None:
    """The same, for a table of this many tensors and what parsing it takes beside."""
    require(where, LEAST_FOR_A_TENSOR * count + parsing, later=AMPLE_FOR_A_TENSOR * count)


def require_for_chunks(where: object, count: int, *, tensors: int, in_all: int) -> None:
    """The same, for `count` of the chunks in which ranks hold these tensors. The advice is for `in_all`."""
    require(where, A_CHUNK * count, later=2 * A_CHUNK * in_all - A_CHUNK * count + AMPLE_FOR_A_TENSOR * tensors)


def require_for_document(where: object, memory: int) -> None:
    """The same, for a parsed config. What it took stays with the process, so the plan must count it."""
    require(where, memory)
    if allowance := _current.get():
        allowance.largest_document = max(allowance.largest_document, memory)


def taken_by_documents() -> int:
    allowance = _current.get()
    return max(0, allowance.largest_document - _USUAL_DOCUMENT) if allowance else 0


def reserve(where: object, memory: int, *, later: int) -> None:
    """As `require`, and then count this memory as taken."""
    require(where, memory, later=later)
    if allowance := _current.get():
        allowance.kept += memory


def keep(memory: int) -> None:
    """Say how much the tables that are built so far take in all."""
    if allowance := _current.get():
        allowance.kept = memory

"""Refuse a --max-memory that reading a source would exceed, before it is exceeded.

A plan's budget is the exact judge, but a plan exists only once the headers are read. So code that is about to build a
large table asks here first, with a figure that the plan's own will not be under.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf

from msgspec import Struct

from streamconv.errors import ResourceError
from streamconv.memory import costs
from streamconv.memory.process import baseline
from streamconv.support.text import MiB

ROOM_FOR_BUFFERS = 24 * MiB  # with which the engine runs well


class _Guard(Struct):
    limit: int | None
    kept: int = 0  # by the tables that are built
    largest_document: int = 0


_current = ContextVar[_Guard | None]("guard", default=None)


@contextmanager
def limit_to(limit: int | None) -> Iterator[None]:
    """Enforce this limit on what is read inside the block. The default budget is None, since it grows."""
    token = _current.set(_Guard(limit))
    try:
        yield
    finally:
        _current.reset(token)


def limit() -> int | None:
    """Return the limit that is being enforced, if there is one."""
    guard = _current.get()
    return guard.limit if guard else None


def room() -> float:
    """Return how many more bytes may be taken for a moment, without a refusal."""
    guard = _current.get()
    if guard is None or guard.limit is None:
        return inf
    # What fits in the place of the later imports exceeds no budget that could work, so the plan can name the minimum.
    return max(costs.NUMPY + costs.ENGINE, guard.limit - baseline().running) - guard.kept


def require(where: object, memory: int, *, later: int = 0, other_way: str = "") -> None:
    """Raise unless there is room for this many more bytes. The advice also allows for what the job may take `later`."""
    guard = _current.get()
    if guard is None or guard.limit is None or memory <= room():
        return
    ample = (baseline().running + guard.kept + memory + later + ROOM_FOR_BUFFERS) // MiB + 1
    cause = f"{guard.limit / MiB:.4g} MiB is too small to read {where}"
    advice = (
        f"Use --max-memory {ample}MiB{other_way}. "
        "Or leave out --max-memory, and the budget grows to what the job needs."
    )
    raise ResourceError("--max-memory", cause, advice, arguments=("--max-memory", f"{ample}MiB"))


def require_for_tensors(where: object, count: int, parsing: int) -> None:
    """Raise unless there is room for a table of `count` tensors, and for the bytes that parsing it takes."""
    require(where, costs.TENSOR_AT_LEAST * count + parsing, later=costs.TENSOR_AT_MOST * count)


def require_for_chunks(where: object, count: int, *, tensors: int, in_all: int) -> None:
    """Raise unless there is room for `count` chunks of sharded tensors. The advice allows for `in_all` of them."""
    later = costs.CHUNK * (2 * in_all - count) + costs.TENSOR_AT_MOST * tensors
    require(where, costs.CHUNK * count, later=later)


def require_for_document(where: object, memory: int) -> None:
    """Raise unless there is room for a parsed config or the like. Record its size, since the process keeps that."""
    require(where, memory)
    if guard := _current.get():
        guard.largest_document = max(guard.largest_document, memory)


def taken_by_documents() -> int:
    """Return what the largest config so far has taken beyond the usual."""
    guard = _current.get()
    return max(0, guard.largest_document - costs.USUAL_DOCUMENT) if guard else 0


def reserve(where: object, memory: int, *, later: int) -> None:
    """Raise as `require` does, or else count this memory as taken."""
    require(where, memory, later=later)
    if guard := _current.get():
        guard.kept += memory


def keep(memory: int) -> None:
    """Record how many bytes the tables that are built so far take in all."""
    if guard := _current.get():
        guard.kept = memory

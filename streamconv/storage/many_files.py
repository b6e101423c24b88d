"""Open and parse many remote files at once, such as shards or ranks. Local ones are taken in turn."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import TypeVar

from streamconv.core.files import Place
from streamconv.errors import SourceError
from streamconv.storage.remote.ranges import Absent
from streamconv.support.background import Background, Task, is_in_background
from streamconv.support.text import MiB

_Result = TypeVar("_Result")
_MOST_FILES = 32  # at once
_PARSING_ROOM = 16 * MiB  # for all of those together, before any worker has its buffers

_openers = Background(_MOST_FILES)


def read_each(
    places: Iterable[Place], read: Callable[[Place], _Result], memory: Callable[[_Result], int] | None
) -> Iterator[_Result]:
    """What `read` makes of each, in order. Remote ones are read several at once: as many as `memory` shows to fit."""
    pending: deque[Task[_Result]] = deque()
    width = 1 if memory else _MOST_FILES  # the first shows what one takes
    largest = 1

    def next_result() -> _Result:
        nonlocal width, largest
        result = pending[0].result()
        pending.popleft()
        if memory:
            largest = max(largest, memory(result))
            width = max(1, min(_MOST_FILES, _PARSING_ROOM // largest))
        return result

    try:
        for place in places:
            if not place.remote or is_in_background():  # where waiting for the other openers could be for ever
                yield read(place)
                continue
            pending.append(_openers.start(partial(copy_context().run, read, place)))
            while len(pending) >= width:
                yield next_result()
        while pending:
            yield next_result()
    finally:
        for task in pending:
            task.abandon()


def open_ahead(places: Iterable[Place]) -> None:
    """Open those that are remote and exist, all at once. A remote place remembers its file, or that it has none."""

    def try_to_open(place: Place) -> None:
        with suppress(Absent):
            if place.parent.has(place.name) and not place.is_folder():
                place.open()

    list(read_each((place for place in places if place.remote), try_to_open, memory=None))


def open_in_case(places: Iterable[Place]) -> None:
    """As `open_ahead`, for files that may not be wanted, so that a failure matters only once one is."""

    def try_to_open(place: Place) -> None:
        with suppress(SourceError):
            place.open()

    if not is_in_background():
        list(read_each(places, try_to_open, memory=None))

"""The checks that every format with a file for each rank needs: no rank is missing, all are from one save, and
replicas are equal.

A format calls `RankSet.find` with the names that its ranks must have, and then `RankSet.read` with a function that
parses one rank. What a rank holds, and how the shards are joined, is the format's own business.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Generic, Protocol, TypeVar

from msgspec import Struct, field

from streamconv.core.checksums import Checksums
from streamconv.core.dtypes import DType
from streamconv.core.files import File, Place
from streamconv.core.tensors import Check, Stored, copy_of
from streamconv.core.views import Shape
from streamconv.errors import SourceError
from streamconv.storage.local import LocalPlace
from streamconv.storage.read_ahead import open_ahead, read_each
from streamconv.support import limits
from streamconv.support.text import counted

ONE_SAVE = (
    "Put all ranks' files from one save in the folder, from every machine that wrote them, and remove any others."
)
MOST_RANKS = 100_000

_Content = TypeVar("_Content")


class Rank(Struct, Generic[_Content], frozen=True, kw_only=True):
    """One rank's file, as its format has parsed it."""

    place: Place  # as the set names it: the file, or a folder that holds the file
    file: File
    identity: Mapping[str, Any]  # what every rank of one save records alike, such as its step and its tensors' shapes
    content: _Content
    checksums: Checksums = field(default_factory=Checksums)
    memory: int = 0  # the most that parsing it took


class RankSet:
    """The ranks of one save, in order. `read` collects their files and checksums, and the memory that one takes."""

    def __init__(self, places: list[Place], advice: str = ONE_SAVE) -> None:
        self.places, self.advice = places, advice
        self.files: list[File] = []
        self.checksums = Checksums()
        self.memory = 0

    def __len__(self) -> int:
        return len(self.places)

    @classmethod
    def find(
        cls,
        folder: Place,
        world: int,
        name_of: Callable[[int], str],
        listed: Collection[str] = (),
        *,
        inner_file: str | None = None,
        advice: str = ONE_SAVE,
        error: type[SourceError] = SourceError,
    ) -> "RankSet":
        """Return the folder's `world` ranks, or raise `error` if one is missing or if it has more.

        `listed` has the names in the folder that look like a rank's, and is empty if the folder cannot be listed.
        With `inner_file`, each rank is a folder that must hold a file of that name.
        """
        limits.enforce(folder, "the number of ranks", world, MOST_RANKS)
        names, present = [name_of(rank) for rank in range(world)], set(listed)
        places = [folder / name for name in names]
        if inner_file:
            unseen = {rank: place / inner_file for rank, place in enumerate(places)}
        else:
            unseen = {rank: place for rank, place in enumerate(places) if names[rank] not in present}
        open_ahead(unseen.values())
        if missing := [rank for rank, file in unseen.items() if not file.parent.has(file.name)]:
            among = f" of {world}" if world > 1 else ""
            others = f", as are {len(missing) - 1:,} more" if len(missing) > 1 else ""
            cause = f"rank {missing[0]}{among} is missing{others}. These were not found:"
            raise error(folder, cause, advice, [names[rank] for rank in missing])
        if extra := sorted(present.difference(names)):
            cause = (
                f"the checkpoint has {counted(world, 'rank')}, "
                "but the folder also contains these ranks from a different save:"
            )
            raise error(folder, cause, advice, extra)
        return cls(places, advice)

    def read(
        self, read_rank: Callable[[Place], Rank[_Content]], first: Rank[_Content] | None = None
    ) -> Iterator[_Content]:
        """Yield each rank's content in order, and refuse a rank whose identity differs from the first one's.

        Only a few ranks are parsed at a time, so a thousand need little memory. `first` is a rank that the format has
        already parsed, to learn how many there are. It is not parsed again.
        """
        known = {first.place.name: first} if first else {}

        def read_once(place: Place) -> Rank[_Content]:
            return known.get(place.name) or read_rank(place)

        for rank in read_each(self.places, read_once, memory=lambda rank: rank.memory):
            first = first or rank
            require_same_save(rank.file, rank.identity, first.file, first.identity, self.advice)
            self.files.append(rank.file)
            self.checksums.extend(rank.checksums)
            self.memory = max(self.memory, rank.memory)
            yield rank.content


def require_same_save(
    where: object, ours: Mapping[str, Any], first: object, theirs: Mapping[str, Any], advice: str = ONE_SAVE
) -> None:
    """Refuse the file at `where` unless its identity, `ours`, equals `theirs`, which the file at `first` records."""
    if ours == theirs:
        return
    for key in (*theirs, *ours):
        own, other = ours.get(key), theirs.get(key)
        if own != other and repr(own) != repr(other):  # NaN is not equal to itself
            cause = (
                "this file is from a different step or run: "
                f"its {key} is {_shown(own)}, but is {_shown(other)} in {first}"
            )
            raise SourceError(where, cause, advice)


def _shown(value: object) -> str:
    return "absent" if value is None else str(value)


class _HasDTypeAndShape(Protocol):
    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> Shape: ...


def outline(tensors: Mapping[str, _HasDTypeAndShape]) -> dict[str, str]:
    """Return each tensor's dtype and shape as text, to serve as a rank's identity."""
    return {name: f"{tensor.dtype.name} {list(tensor.shape)}" for name, tensor in tensors.items()}


def replicas_equal(name: str, original: Stored, replicas: Iterable[Stored], advice: str = ONE_SAVE) -> list[Check]:
    """Return the checks that each replica of a tensor has the original's bits. They run before any writing."""
    if not original.chunks:
        return []
    cause = (
        f"differs from the same tensor in {original.chunks[0].file}, although these ranks should have identical copies"
    )
    source = copy_of(name, original)
    return [Check("equal", copy_of(name, each), source, cause, advice) for each in replicas if each is not original]


def resolve_link(folder: Place) -> Place:
    """Return the target of a linked folder of ranks, since a trainer keeps the config above the real folder."""
    if isinstance(folder, LocalPlace) and os.path.islink(os.path.normpath(folder.path)):
        return LocalPlace(os.path.realpath(folder.path))
    return folder

"""The files of a distributed checkpoint, by their names."""

import re

from streamconv.core.files import Place
from streamconv.errors import SourceError
from streamconv.formats.distributed.rank_set import RankSet

SAVE_AGAIN = "Copy every file of the checkpoint, from every machine that wrote it, or save it again."
UNFINISHED = "The save did not finish, or a copy left it out."
METADATA = ".metadata"
CHUNKS_SUFFIX = ".distcp"
_RANKS_METADATA = re.compile(r"__(?P<rank>[0-9]{1,9})\.metadata")  # as saved with use_collectives=False
_RANKS_FILE = re.compile(r"__(?P<rank>[0-9]{1,9})(?:_[0-9]+\.distcp|\.metadata)")


def is_listed(names: list[str]) -> bool:
    """Whether a folder with these names has metadata, which a save ends with."""
    return METADATA in names or any(map(_RANKS_METADATA.fullmatch, names))


def missing_metadata(names: list[str]) -> str | None:
    """The metadata file that the chunks among these names lack, if any."""
    if METADATA in names:
        return None
    if not is_listed(names):
        return METADATA if any(name.endswith(CHUNKS_SUFFIX) for name in names) else None
    present = set(names)
    return next((name for name in map(_metadata_name, range(_world(names))) if name not in present), None)


def refuse_missing_metadata(folder: Place) -> None:
    """Refuse a folder that has a distributed checkpoint's chunks but lacks its metadata, or one rank's."""
    if missing_metadata(folder.names()):
        metadata_files(folder)


def metadata_files(folder: Place) -> RankSet:
    """Return the checkpoint's `.metadata`, or else each rank's own. torch prefers them in the same order."""
    if folder.has(METADATA):
        return RankSet([folder / METADATA])
    names = folder.names()
    if not is_listed(names):
        raise SourceError(folder, f"has no {METADATA} file", UNFINISHED)
    listed = list(filter(_RANKS_METADATA.fullmatch, names))
    return RankSet.find(folder, _world(names), _metadata_name, listed, advice=UNFINISHED)


def _metadata_name(rank: int) -> str:
    return f"__{rank}{METADATA}"


def _world(names: list[str]) -> int:
    return 1 + max(int(found["rank"]) for found in map(_RANKS_FILE.fullmatch, names) if found)

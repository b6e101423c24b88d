"""The files of a distributed checkpoint, by their names."""

import re

from streamconv.core.files import Place
from streamconv.errors import SourceError

SAVE_AGAIN = "Copy every file of the checkpoint, from every machine that wrote it, or save it again."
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
    last = max(int(found["rank"]) for found in map(_RANKS_FILE.fullmatch, names) if found)
    present = set(names)
    return next((name for rank in range(last + 1) if (name := f"__{rank}{METADATA}") not in present), None)


def refuse_missing_metadata(folder: Place) -> None:
    if missing := missing_metadata(folder.names()):
        raise SourceError(folder, f"has no {missing} file", "The save did not finish, or a copy left it out.")


def metadata_names(folder: Place) -> list[str]:
    """As in torch, the one for all ranks outranks those of each. Those come in the order of their ranks."""
    if folder.has(METADATA):
        return [METADATA]
    refuse_missing_metadata(folder)
    count = sum(1 for name in folder.names() if _RANKS_METADATA.fullmatch(name))
    return [f"__{rank}{METADATA}" for rank in range(count)] or [METADATA]

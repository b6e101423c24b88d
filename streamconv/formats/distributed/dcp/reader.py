"""Read a distributed checkpoint's weights, and the objects that were saved with them.

With use_collectives=False, every rank saves its own metadata and its own copy of a replicated tensor. Nothing records
the number of ranks, so lost last ranks show only as missing regions or weights.
"""

import re
from math import prod
from typing import Any

import msgspec

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.file_names import DCP_METADATA, DCP_SUFFIX
from streamconv.core.files import File, Place
from streamconv.core.notes import Note
from streamconv.errors import SourceError
from streamconv.formats import index
from streamconv.formats.candidate import Candidate
from streamconv.formats.distributed.dcp.chunks import TRANSFORMED, ChunkSearch, open_zip
from streamconv.formats.distributed.dcp.metadata_table import (
    SAVE_AGAIN,
    TRAINING_STATE,
    is_listed,
    metadata_files,
)
from streamconv.formats.distributed.dcp.unpickler import read_metadata
from streamconv.formats.torch import state_dicts
from streamconv.formats.torch.state_dicts import Path
from streamconv.memory import costs, guard
from streamconv.storage.read_ahead import open_ahead
from streamconv.support import limits
from streamconv.support.text import counted

# torchtitan keeps a moving average as an optimizer's state, and leaves it out of its own exports.
_TITANS_AVERAGE = re.compile(r"ema\.state\.(?P<weight>.+)\.ema_params")


def recognises(candidate: Candidate) -> bool:
    """Tell whether the candidate is a distributed checkpoint's folder, or any one of its files."""
    place = candidate.place
    if candidate.is_folder:
        return place.has(DCP_METADATA) or is_listed(place.names())
    return is_listed([place.name]) or place.name.endswith(DCP_SUFFIX)


class DcpReader:
    """Parses a folder's metadata once, and opens its other files only for the tensors or objects asked for."""

    def __init__(self, folder: Place, key: str | None = None) -> None:
        self.folder, self._key = folder, key
        places = metadata_files(folder).places
        open_ahead(places)
        self._metadata = [place.open() for place in places]
        self.file = self._metadata[0]
        self._table = read_metadata(self._metadata, with_training_state=key is not None)
        self.names = list(self._table.entries)  # of tensors and objects alike
        self._files: dict[str, File] = {}

    def saved_object(self, name: str) -> Any | None:
        """The inert form of an entry that is no tensor, or None if there is no such entry."""
        if name in self._table.transformed:
            raise SourceError(
                self.folder, f"{name} is {TRANSFORMED}", "Save the checkpoint again without DCP extensions."
            )
        for file_name, (location, *_) in self._table.locations({name}):
            if location.origin is None:
                return open_zip(self._open(file_name, name), location).root
        return None

    def checkpoint(self) -> Checkpoint:
        """The weights under its key, or else under the likeliest key."""
        entries, key = self._table.entries, self._key
        paths = {self._path(name): name for name in entries}
        sizes = {path: prod(entry.shape) for path, name in paths.items() if (entry := entries[name])}
        others = [path for path in paths if path not in sizes]
        notes: list[Note] = []
        if key is None and any(map(_TITANS_AVERAGE.fullmatch, entries)):
            sizes = {path: size for path, size in sizes.items() if path[0] != "ema"}
            notes.append(
                Note("source", "Using the trained weights. To use their moving average (EMA) instead, add --key ema")
            )
        selection = state_dicts.select(self.file, sizes, others, key)
        wanted, dropped = {}, dict(selection.left_out)
        for name, path in selection.names.items():
            if path in sizes and not state_dicts.is_extra_state(name):
                wanted[name] = paths[path]
            else:
                dropped[name.partition("/")[0]] = "not a weight"
        limits.enforce(self.file, "the tensor count", len(wanted), limits.TENSORS)
        chunks = sum(len(entry.boxes) for own in wanted.values() if (entry := entries[own]))
        # The unpickler is done, so the chunks reuse its memory.
        parsing = self._table.memory + max(self._table.reading_memory - costs.CHUNK * chunks, 0)
        least = parsing + costs.CHUNK * chunks
        guard.require(self.folder, least, later=least + costs.TENSOR_AT_MOST * len(wanted))
        search = ChunkSearch(self._table, wanted.values(), has_replicas=len(self._metadata) > 1)
        if self.folder.remote:
            open_ahead(index.member(self.folder, name, self.file) for name in search.needed_files())
        search.run(self._open, remote=self.file.remote)
        stored = search.tensors(self.file)
        if search.diverged:
            buffers = f"{counted(len(search.diverged), 'buffer')}, such as {min(search.diverged)}"
            notes.append(
                Note("source", f"The ranks saved different values for {buffers}. The lowest rank's values are used.")
            )
        return Checkpoint(
            place=self.folder,
            format="PyTorch distributed (DCP)",
            tensors={name: stored[own] for name, own in wanted.items() if own in stored},
            files=[*self._metadata, *(self._files[name] for name in sorted(self._files))],
            wrapped=selection.wrapped_among(selection.names),
            dropped=dropped,
            unreadable={name: search.unreadable[own] for name, own in wanted.items() if own not in stored},
            checksums=search.checksums,
            notes=notes,
            parsing_memory=parsing,
        )

    def _path(self, name: str) -> Path:
        """Where the value was in the dict that was saved, before DCP joined its keys with dots."""
        if average := _TITANS_AVERAGE.fullmatch(name):
            return "ema", average["weight"]
        nested = self._table.nesting.get(name)
        if isinstance(nested, tuple | list) and len(nested) > 1:
            try:
                return tuple(map(str, msgspec.convert(nested[: limits.NESTING], tuple[str | int, ...])))
            except msgspec.ValidationError:
                raise SourceError(
                    self.file, f"the metadata's record of the keys of {name} is damaged", SAVE_AGAIN
                ) from None
        # It was saved flat, so only the plainest names can be taken for training state.
        if found := TRAINING_STATE.match(name):
            return *found[1].split("."), name[found.end() :]
        return (name,)

    def _open(self, file_name: str, name: str) -> File:
        if file_name not in self._files:
            place = index.member(self.folder, file_name, self.file)
            if not self.folder.has(file_name):
                raise SourceError(self.folder, f"{file_name} is missing, and it contains part of {name}", SAVE_AGAIN)
            self._files[file_name] = place.open()
        return self._files[file_name]

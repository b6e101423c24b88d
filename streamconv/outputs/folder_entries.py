"""What an input's folder holds, and which of that is no part of the model, whatever the target."""

import os
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from typing import NamedTuple

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.file_names import (
    CONFIG,
    DCP_METADATA,
    MANIFEST,
    MODEL,
    PIPELINE,
    TRACKER,
    TRAINED_VARIANTS,
    Role,
    is_index,
    library_weights,
    role_of,
)
from streamconv.core.files import Place
from streamconv.core.pipeline_index import listed_folders
from streamconv.errors import SourceError
from streamconv.formats.discovery.subfolders import LATEST, has_own_weights
from streamconv.formats.index import SHARD
from streamconv.model import unread_weights
from streamconv.model.model import Model
from streamconv.options import Options
from streamconv.storage.local import LocalPlace, resolved
from streamconv.support import limits


class LeftOutReason(Enum):
    """Why a file is left out. Each value completes the words "left out, as"."""

    COPIES = "other copies of the weights"
    OTHER_MODELS = "other models"
    TRAINING = "training state"
    CACHES = "version control and caches"
    CREDENTIALS = "credentials"
    SPECIAL = "broken links and special files"
    CIRCULAR = "circular links"
    MERGED = "adapter already merged; a loader would apply it twice"
    IGNORED = "matched by --ignore-file"
    REPLACED = "replaced by other files"
    IN_THE_ADAPTER = "the output has the adapter's tokenizer instead"
    OUTDATED = "out of date for the new weights"
    NO_PLACE = "not used by this kind of output"
    NOT_FOR_TEXT = "only needed for images, video or audio"
    # The summary does not name these, or names them in another note.
    NOT_NAMED = "not named in the command"
    NOT_SUPPLIED = "not taken from the --config folder"
    FIRST_SOURCES = "taken from the first averaged model instead"
    REST_OF_THE_RUN = "the rest of the training run"
    HOLDS_A_CREDENTIAL = "contains a credential"


class FolderEntry(NamedTuple):
    """A file or subfolder of an input's folder."""

    name: str  # its path in the folder. A subfolder's ends with a slash, and stands for all that it holds
    place: Place
    reason: LeftOutReason | None


_BY_ROLE = {
    Role.EXPORT: LeftOutReason.COPIES,
    Role.TRAINING: LeftOutReason.TRAINING,
    Role.CACHE: LeftOutReason.CACHES,
    Role.CREDENTIALS: LeftOutReason.CREDENTIALS,
}
_EXPORTS = ("original", "metal")  # folders in which publishers keep the weights as another program wants them


class Lister:
    """Lists the folders of one model's inputs. A destination inside one of them is no part of it."""

    def __init__(self, model: Model, options: Options, destination: str | None) -> None:
        self._model, self._source, self._options = model, model.source.checkpoint, options
        self._output = resolved(LocalPlace(destination)) if destination else None
        models = model.parts.values()
        self._read = {str(file) for each in models for file in each.source.checkpoint.files}
        self._size = sum(file.size for each in models for file in each.source.checkpoint.files)
        self._converted = [each.library.weights for each in models if each.library and each.tensors]
        self._converted += filter(None, [library_weights(self._source.place.name)])
        self._adapter_reason = None
        if unread_weights.ignores_the_adapter(self._options) and unread_weights.has_an_adapter(self._source):
            self._adapter_reason = LeftOutReason.IGNORED
        elif model.merge or unread_weights.has_a_merged_adapter(self._source):
            self._adapter_reason = LeftOutReason.MERGED

    def top(self, folder: Place, at: str = "") -> Iterator[FolderEntry]:
        """Its files and subfolders, each with the reason that its name gives."""
        names: list[str] = []
        with suppress(SourceError):  # a file may be readable in a folder that is not
            names = folder.names()
        for name in names:
            place = folder / name
            path = f"{at}{name}/" if str(place) not in self._read and place.is_folder() else at + name
            if self._output is None or resolved(place) != self._output:
                yield FolderEntry(path, place, self.reason_for(path))

    def everything(self) -> list[FolderEntry]:
        """Every file of a library's folder, at any depth. Those without a reason are read or can be copied."""
        entries, count = [], 0
        parts = {f"{path}/" for path in listed_folders(self._source.folder)}
        for entry in self._walk(self._source.folder, "", parts, frozenset()):
            entries.append(entry)
            count += entry.reason is None and str(entry.place) not in self._read
            if count > limits.CARRIED_FILES:
                cause = (
                    f"this folder has more than {limits.CARRIED_FILES:,} other files, which would all be copied to "
                    "the output"
                )
                advice = "Set SRC to the weights file or its index, instead of the folder."
                raise SourceError(self._source.folder, cause, advice)
        return entries

    def reason_for(self, path: str) -> LeftOutReason | None:
        """Why a file of this path is left out, if its name alone tells."""
        role, (folder, slash, name) = role_of(path), path.rpartition("/")
        if self._options.ignores(path):
            return LeftOutReason.IGNORED
        if self._adapter_reason and role in (Role.ADAPTER, Role.TRAINED_WITH_ADAPTER) and not slash:
            return self._adapter_reason
        if path == LATEST:
            return LeftOutReason.TRAINING
        if folder in _EXPORTS and role is Role.WEIGHTS:
            return LeftOutReason.COPIES
        names = library_weights(name)
        for own in self._converted:
            if names and (own.folder, own.stem) == (folder + slash, names.stem):
                return (
                    None if names.variant in TRAINED_VARIANTS and names.variant != own.variant else LeftOutReason.COPIES
                )
        return _BY_ROLE.get(role)

    def _walk(self, folder: Place, at: str, parts: set[str], above: frozenset[str]) -> Iterator[FolderEntry]:
        above |= {resolved(folder)}
        for entry in self.top(folder, at):
            if entry.reason or str(entry.place) in self._read:
                yield entry
            elif not entry.name.endswith("/"):
                yield entry._replace(reason=self._reason_in_file(entry))
            elif any(PurePath(each).is_relative_to(resolved(entry.place)) for each in above):
                yield entry._replace(reason=LeftOutReason.CIRCULAR)
            elif self._model.merge and resolved(entry.place) == resolved(self._model.merge.adapter.checkpoint.folder):
                yield entry._replace(reason=LeftOutReason.MERGED)
            elif not any(part.startswith(entry.name) for part in parts) and self._holds_a_model(entry.place):
                yield entry._replace(reason=LeftOutReason.OTHER_MODELS)
            else:
                yield from self._walk(entry.place, entry.name, parts, above)

    def _reason_in_file(self, entry: FolderEntry) -> LeftOutReason | None:
        if isinstance(entry.place, LocalPlace) and not os.path.isfile(entry.place.path):
            return LeftOutReason.SPECIAL
        if entry.name == MANIFEST:
            return LeftOutReason.OUTDATED
        if role_of(entry.name) is not Role.WEIGHTS or library_weights(entry.place.name):
            return None
        size = entry.place.open().size
        # A pipeline's root often has all of its parts again, in one file.
        if self._model.library and self._model.library.config_file == PIPELINE:
            return LeftOutReason.COPIES if "/" not in entry.name and 3 * size > self._size else None
        may_be_whole = 16 * size > self._size or is_index(entry.name) or SHARD.search(entry.name)
        return LeftOutReason.OTHER_MODELS if may_be_whole and self._is_a_model(entry.place) else None

    def _holds_a_model(self, folder: Place) -> bool:
        """A class of transformers' loads no subfolder, but a model's own code may load its parts from some."""
        if folder.has(TRACKER) or folder.has(DCP_METADATA):
            return True
        if not has_own_weights(folder):
            return False
        sets = filter(None, map(library_weights, folder.names()))
        stems = {names.stem for names in sets}
        if folder.has(MANIFEST) or (self._model.is_transformers_own and MODEL in stems and _names_a_model_type(folder)):
            return True
        return stems <= {MODEL} and self._is_a_model(folder)

    def _is_a_model(self, place: Place) -> bool:
        other = unread_weights.peek(place) if self._model.tensors else None
        if other is None or not unread_weights.is_another_model(other, self._source):
            return False
        return self._model.is_transformers_own or _shares_names(other, self._source)


def _shares_names(other: Checkpoint, source: Checkpoint) -> bool:
    return 2 * len(other.tensors.keys() & source.tensors.keys()) > len(other.tensors)


def _names_a_model_type(folder: Place) -> bool:
    config = folder.find(CONFIG)
    return config is not None and b'"model_type"' in config.read(0, limits.CONFIG_BYTES)

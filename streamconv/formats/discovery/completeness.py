"""Detect a save that did not finish, for trainers that write no marker. Each test reads a listing or a header."""

from streamconv.core.file_names import is_index
from streamconv.core.files import Place
from streamconv.errors import SourceError
from streamconv.formats import safetensors
from streamconv.formats.discovery.subfolders import (
    LATEST,
    leads_to_weights,
    litgpt_adapter,
    model_folder,
    weights_by_suffix,
)
from streamconv.formats.distributed import dcp
from streamconv.formats.index import SHARD, read_index
from streamconv.formats.torch.archives import ZIP_MAGIC
from streamconv.storage.local import LocalPlace

UNFINISHED_STEP = ".incomplete"  # which NeMo AutoModel keeps in a step's folder while it saves
_ZIP_END = b"PK\x05\x06"
_ZIP_END_BYTES = 22
_MOST_FILES_TRIED = 16


def why_incomplete(place: Place) -> str | None:
    """Return the reason why this file or folder is not a whole checkpoint, or None if nothing shows that."""
    try:
        if place.is_folder():
            return _folder_lacks(place)
        return "the file is truncated" if _is_cut_short(place) else None
    except SourceError as error:  # the trainer may be deleting it
        return error.cause


def _folder_lacks(folder: Place) -> str | None:
    names = folder.names()
    if UNFINISHED_STEP in names:
        return f"marked as unfinished by {UNFINISHED_STEP}"
    if metadata := dcp.missing_metadata(names):
        return f"{metadata} is missing"
    if dcp.is_listed(names) or LATEST in names:
        return None
    indexes = list(filter(is_index, names))
    for index in indexes:
        if missing := set(read_index((folder / index).open()).shards).difference(names):
            return f"{min(missing)} is missing"
    weights = list(weights_by_suffix(folder))
    # torchtune names its one file as a shard, and writes no index for it.
    if not indexes and any(int(shard["count"]) > 1 for shard in map(SHARD.search, weights) if shard):
        return "the shards have no index file"
    for name in weights[-_MOST_FILES_TRIED:]:
        if _is_cut_short(folder / name):
            return f"{name} is truncated"
    if weights:
        return None
    if adapter := litgpt_adapter(names):
        return f"it has only {adapter}, an unmerged adapter"
    if inner := model_folder(names):
        return _folder_lacks(folder / inner)
    if any(name.startswith("global_step") for name in names):
        return f"the file `{LATEST}` is missing"
    return None if leads_to_weights(folder) else "it has no weights"


def _is_cut_short(place: Place) -> bool:
    if not isinstance(place, LocalPlace):  # a bucket or the hub shows a file only once it is whole
        return False
    file = place.open()
    head = file.read(0, 9)
    if head.startswith(ZIP_MAGIC):
        return not file.read(max(0, file.size - _ZIP_END_BYTES), _ZIP_END_BYTES).startswith(_ZIP_END)
    if head[8:] == b"{":
        return safetensors.is_truncated(file)
    return len(head) < 9

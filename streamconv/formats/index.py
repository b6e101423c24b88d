"""Read a sharded checkpoint: an index.json and the safetensors or PyTorch shards that it lists."""

import re
import sys
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.checksums import Checksums
from streamconv.core.compact import blocks_of
from streamconv.core.file_names import is_index
from streamconv.core.files import File, Place
from streamconv.core.notes import Note
from streamconv.core.pipeline_index import inner_path
from streamconv.core.prefixes import strip_wrappers
from streamconv.core.tensors import Stored
from streamconv.errors import SourceError
from streamconv.formats.candidate import Candidate
from streamconv.formats.json_tables import entries_of
from streamconv.formats.safetensors import SAVE_DISTRIBUTED, SHARDING_INFO
from streamconv.memory import costs, guard
from streamconv.storage.read_ahead import open_ahead, read_each
from streamconv.support import limits

_SHORT_LINE = 48
SHARD = re.compile(r"-\d+-of-(?P<count>\d{1,9})\.")
_FETCH_AGAIN = "The index and the shards are from different saves. Download or save the model again."


class _Metadata(msgspec.Struct):
    total_size: float | str | None = None


class _IndexDocument(msgspec.Struct):
    weight_map: msgspec.Raw
    metadata: _Metadata | None = None


class ShardIndex(NamedTuple):
    """The content of an index.json."""

    shards: dict[str, list[str]]  # the tensor names in each shard
    total_size: float | str | None


def recognises(candidate: Candidate) -> bool:
    """Return whether the file begins like a JSON object."""
    head = candidate.head
    return head.removeprefix(b"\xef\xbb\xbf").lstrip()[:1] == b"{" and b"\0" not in head


def read_index(file: File) -> ShardIndex:
    """Parse an index.json, within the limits on size and memory."""
    limits.enforce(file, "the index's size in bytes", file.size, limits.INDEX_BYTES)
    guard.require(file, file.size, later=costs.TENSOR_AT_MOST * file.size // _SHORT_LINE)
    data = file.read(0, file.size)
    count = data.count(b":")
    limits.enforce(file, "the tensor count", count - 100, limits.SHARDED_TENSORS)
    guard.require_for_tensors(file, max(count - 100, 0), file.size)
    try:
        document = msgspec.json.decode(memoryview(data)[data.find(b"{") :], type=_IndexDocument)
        shards: dict[str, list[str]] = {}
        for name, shard_name in entries_of(blocks_of(memoryview(document.weight_map)), str, b'"'):
            shards.setdefault(shard_name, []).append(sys.intern(name))  # so that its shard's table shares it
        return ShardIndex(shards, document.metadata.total_size if document.metadata else None)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        advice = "Pass the weights file, its index.json or its folder as the source."
        raise SourceError(file, f"the file is JSON, but not an index of shards: {error}", advice) from None


def member(folder: Place, name: str, listing: File) -> Place:
    """Return the file `name` in `folder`, refusing a name that leaves the folder. Symlinks may still lead out.

    `listing` is the file that gave the name, and is blamed in the error.
    """
    if not inner_path(name):
        advice = "Move every shard into that folder, and refer to each one by its file name."
        raise SourceError(listing, f"the file refers to {name}, which is outside its folder", advice)
    return folder / name


def read(candidate: Candidate) -> Checkpoint:
    """Read every shard that the index lists, and join their tensors into one checkpoint."""
    folder, file = candidate.place.parent, candidate.file
    listed, total_size = read_index(file)
    places = {shard_name: member(folder, shard_name, file) for shard_name in sorted(listed)}
    open_ahead(places.values())
    if missing := [shard_name for shard_name in places if not folder.has(shard_name)]:
        advice = "Download or copy the missing files into the same folder."
        raise SourceError(file, "the index lists shards that are missing:", advice, missing)
    shards = []
    tensors: dict[str, Stored] = {}
    each_shard = read_each(places.values(), candidate.read_member, memory=lambda shard: shard.parsing_memory)
    for (shard_name, place), shard in zip(places.items(), each_shard, strict=True):
        _agree(shard, listed[shard_name], file)
        if clashes := [name for name in shard.tensors if name in tensors]:
            raise SourceError(place, f"{min(clashes)} is in both this shard and another one", _FETCH_AGAIN)
        tensors |= shard.tensors
        shards.append(replace(shard, tensors={}))
    metadata = {key: value for shard in shards for key, value in shard.metadata.items()}
    if metadata.pop(SHARDING_INFO, None):
        _require_every_ranks_bytes(file, total_size, tensors)
    container = shards[-1].format if shards else "an index"
    return Checkpoint(
        place=candidate.place,
        format=f"sharded {container}" if len(shards) > 1 else container,
        tensors=tensors,
        files=[file, *(each for shard in shards for each in shard.files)],
        metadata=metadata,
        wrapped={name: stored for shard in shards for name, stored in shard.wrapped.items()},
        dropped={name: why for shard in shards for name, why in shard.dropped.items()},
        unreadable={name: why for shard in shards for name, why in shard.unreadable.items()},
        checksums=Checksums(*(shard.checksums for shard in shards)),
        parsing_memory=max([file.size, *(shard.parsing_memory for shard in shards)]),
    )


def _require_every_ranks_bytes(index: File, total_size: float | str | None, tensors: dict[str, Stored]) -> None:
    """torch's index counts the bytes that all ranks wrote, even where they wrote them over one another's."""
    held = sum(tensor.nbytes for tensor in tensors.values())
    if isinstance(total_size, float) and held < total_size:
        cause = f"the index records {total_size:,.0f} bytes of tensors, but the shards contain only {held:,}"
        raise SourceError(index, cause, SAVE_DISTRIBUTED)


def marked_if_a_shard(checkpoint: Checkpoint) -> Checkpoint:
    """Mark the checkpoint of a single file as incomplete, if that file is one shard of several."""
    count = _shard_count(checkpoint.place)
    if count < 2 or len(checkpoint.files) > 1:  # a GGUF split leads to the others by itself
        return checkpoint
    why = f"{checkpoint.place.name} is one of {count} shards, not a whole model"
    note = Note("source", f"{why}. To read them all, pass the folder as the source.")
    return replace(checkpoint, incomplete=why, notes=[*checkpoint.notes, note])


def _shard_count(place: Place) -> int:
    """The number of shards of the model that this file belongs to, from its name or from an index in its folder."""
    if numbered := SHARD.search(place.name):
        return int(numbered["count"])
    if is_index(place.name):
        return 1
    with suppress(SourceError):  # the folder's other files may be damaged or unreadable
        for name in filter(is_index, place.parent.names()):
            shard_names = set(read_index((place.parent / name).open()).shards)
            if place.name in shard_names:
                return len(shard_names)
    return 1


def _agree(shard: Checkpoint, listed: list[str], index: File) -> None:
    """Refuse a shard that holds less than its index says. It may hold more, as when a tied head goes unlisted."""

    def holds(name: str) -> bool:
        return name in shard.tensors or name in shard.dropped or name in shard.unreadable

    plain = strip_wrappers(listed)
    if absent := sorted(name for name in listed if not holds(name) and not holds(plain[name])):
        raise SourceError(shard.place, f"this shard lacks tensors that {index} lists for it:", _FETCH_AGAIN, absent)

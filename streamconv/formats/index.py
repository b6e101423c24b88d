"""An index.json and the shards that it lists, safetensors or PyTorch."""

import re
from contextlib import suppress
from pathlib import PureWindowsPath

import msgspec
from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.file_names import is_index
from streamconv.core.files import File, Place
from streamconv.core.tensors import Stored
from streamconv.errors import SourceError
from streamconv.formats.candidate import Candidate
from streamconv.formats.torch.state_dicts import unwrapped
from streamconv.storage.read_ahead import open_ahead, read_each
from streamconv.support import limits

SHARD = re.compile(r"-\d+-of-(?P<count>\d{1,9})\.")
_FETCH_AGAIN = "The index and the shards are not from one save. Fetch or save the model again."


class _Metadata(msgspec.Struct):
    total_size: float | str | None = None


class Index(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: _Metadata | None = None


def recognises(candidate: Candidate) -> bool:
    head = candidate.head
    return head.removeprefix(b"\xef\xbb\xbf").lstrip()[:1] == b"{" and b"\0" not in head


def read_index(file: File) -> Index:
    data = file.read_all(limits.INDEX_BYTES)
    limits.enforce(file, "the tensor count", data.count(b":") - 100, limits.SHARDED_TENSORS)
    try:
        return msgspec.json.decode(memoryview(data)[data.find(b"{") :], type=Index)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        advice = "Name the weights, their index.json or their folder."
        raise SourceError(file, f"is JSON but not an index of shards: {error}", advice) from None


def member(folder: Place, name: str, listing: File) -> Place:
    """A file that a listing names. The name must stay inside the folder, though a symlink there may lead out."""
    path = PureWindowsPath(name)  # the stricter reading: both slashes, and drives
    if path.anchor or ".." in path.parts or not path.parts or not name.isprintable():
        raise SourceError(listing, f"names {name}, which lies outside its folder", "Keep every shard in that folder.")
    return folder / name


def read(candidate: Candidate) -> Checkpoint:
    folder, file = candidate.place.parent, candidate.file
    listed: dict[str, set[str]] = {}
    for name, home in read_index(file).weight_map.items():
        listed.setdefault(home, set()).add(name)
    places = {home: member(folder, home, file) for home in sorted(listed)}
    open_ahead(places.values())
    if missing := [home for home in places if not folder.has(home)]:
        raise SourceError(file, "lists shards that are missing:", "Fetch them into the same folder.", missing)
    shards = []
    tensors: dict[str, Stored] = {}
    each_shard = read_each(places.values(), candidate.read_member, memory=lambda shard: shard.parsing_memory)
    for (home, place), shard in zip(places.items(), each_shard, strict=True):
        _agree(shard, listed[home], file)
        if clashes := tensors.keys() & shard.tensors.keys():
            raise SourceError(place, f"{min(clashes)} is in another shard too", _FETCH_AGAIN)
        tensors |= shard.tensors
        shards.append(shard)
    container = shards[-1].format if shards else "an index"
    return Checkpoint(
        place=candidate.place,
        format=f"sharded {container}" if len(shards) > 1 else container,
        tensors=tensors,
        files=[file, *(each for shard in shards for each in shard.files)],
        metadata={key: value for shard in shards for key, value in shard.metadata.items()},
        wrapped={name: stored for shard in shards for name, stored in shard.wrapped.items()},
        dropped={name: why for shard in shards for name, why in shard.dropped.items()},
        unreadable={name: why for shard in shards for name, why in shard.unreadable.items()},
        checksums=[checksum for shard in shards for checksum in shard.checksums],
        parsing_memory=2 * file.size + max((shard.parsing_memory for shard in shards), default=0),
    )


def marked_if_a_shard(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint of a file that was named alone, called incomplete if it is one shard of several."""
    count = _shard_count(checkpoint.place)
    if count < 2:
        return checkpoint
    why = f"{checkpoint.place.name} is one of {count} shards, not a whole model"
    return replace(checkpoint, incomplete=why, notes=[*checkpoint.notes, f"{why}. Name its folder to get them all."])


def _shard_count(place: Place) -> int:
    """How many files the model has that this one is part of: by its name, or by an index beside it."""
    if numbered := SHARD.search(place.name):
        return int(numbered["count"])
    if is_index(place.name):
        return 1
    with suppress(SourceError):  # what lies beside the file may be damaged, or closed to us
        for name in filter(is_index, place.parent.names()):
            homes = set(read_index((place.parent / name).open()).weight_map.values())
            if place.name in homes:
                return len(homes)
    return 1


def _agree(shard: Checkpoint, listed: set[str], index: File) -> None:
    """Refuse a shard that holds less than its index says. It may hold more, as when a tied head goes unlisted."""
    held = shard.tensors.keys() | shard.dropped.keys() | shard.unreadable.keys()
    plain = unwrapped(listed) if listed - held else {}
    if absent := sorted(name for name in listed - held if plain[name] not in held):
        raise SourceError(shard.place, f"lacks tensors that {index} puts there:", _FETCH_AGAIN, absent)

"""An index.json and the shards that it lists, safetensors or PyTorch."""

from collections.abc import Callable
from pathlib import PureWindowsPath

import msgspec

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.files import File, Place
from streamconv.errors import SourceError
from streamconv.formats.torch.state_dicts import unwrapped
from streamconv.support import limits

_FETCH_AGAIN = "The index and the shards are not from one save. Fetch or save the model again."


class _Metadata(msgspec.Struct):
    total_size: float | str | None = None


class Index(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: _Metadata | None = None


def matches(head: bytes) -> bool:
    return head.removeprefix(b"\xef\xbb\xbf").lstrip()[:1] == b"{" and b"\0" not in head


def read_index(file: File) -> Index:
    data = file.read_all(limits.HEADER_BYTES)
    limits.enforce(file, "the tensor count", data.count(b":") - 100, limits.TENSORS)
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


def read(place: Place, file: File, read_shard: Callable[[Place], Checkpoint]) -> Checkpoint:
    homes = read_index(file).weight_map
    listed: dict[str, set[str]] = {}
    for name, home in homes.items():
        listed.setdefault(home, set()).add(name)
    places = {home: member(place.parent, home, file) for home in sorted(listed)}
    if missing := [home for home in places if not place.parent.has(home)]:
        raise SourceError(file, "lists shards that are missing:", "Fetch them into the same folder.", missing)
    whole = Checkpoint(place, "an index", {}, [file], parsing_memory=2 * file.size)
    for home, shard_place in places.items():
        shard = read_shard(shard_place)
        _agree(shard, listed[home], file)
        whole.format = f"sharded {shard.format}" if len(places) > 1 else shard.format
        if clashes := whole.tensors.keys() & shard.tensors.keys():
            raise SourceError(shard_place, f"{min(clashes)} is in another shard too", _FETCH_AGAIN)
        whole.tensors |= shard.tensors
        whole.files += shard.files
        whole.dropped |= shard.dropped
        whole.unreadable |= shard.unreadable
        whole.checksums += shard.checksums
        whole.metadata |= shard.metadata
        whole.parsing_memory = max(whole.parsing_memory, 2 * file.size + shard.parsing_memory)
    return whole


def _agree(shard: Checkpoint, listed: set[str], index: File) -> None:
    """A shard may hold more than its index says, as when a tied head goes unlisted, but never less."""
    held = shard.tensors.keys() | shard.dropped.keys() | shard.unreadable.keys()
    plain = unwrapped(listed) if listed - held else {}
    if absent := sorted(name for name in listed - held if plain[name] not in held):
        raise SourceError(shard.place, f"lacks tensors that {index} puts there:", _FETCH_AGAIN, absent)

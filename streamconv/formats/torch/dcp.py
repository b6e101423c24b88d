"""PyTorch's distributed checkpoints: `.metadata` places each chunk, and each chunk is a torch.save zip."""

import re
from math import prod
from typing import Any, NamedTuple

import msgspec

from streamconv.core.checkpoint import Checkpoint, Checksum
from streamconv.core.dtypes import DType
from streamconv.core.files import File
from streamconv.core.tensors import Stored
from streamconv.core.views import Shape
from streamconv.errors import SourceError
from streamconv.formats import index
from streamconv.formats.assembly import Placed, Subject, place_boxes
from streamconv.formats.candidate import Candidate
from streamconv.formats.torch import state_dicts
from streamconv.formats.torch.archives import ZIP_MAGIC, ZipArchive
from streamconv.formats.torch.pickles import Record, Unpickler
from streamconv.formats.torch.state_dicts import Path
from streamconv.formats.torch.tensors import Unreadable, is_tensor, locate, named_dtype
from streamconv.support import limits

METADATA = ".metadata"
_SAVE_AGAIN = "Copy every file of the checkpoint, from every machine that wrote it, or save it again."


class _Shard(NamedTuple):
    """What DCP calls a chunk: its box of the tensor, and where its zip lies."""

    origin: Shape
    shape: Shape
    file: str
    offset: int
    length: int
    transformed: bool


class _Entry(NamedTuple):
    dtype: Record
    shape: Shape
    shards: list[_Shard]


def recognises(candidate: Candidate) -> bool:
    return candidate.place.has(METADATA) if candidate.is_folder else candidate.place.name == METADATA


def read(candidate: Candidate) -> Checkpoint:
    folder = candidate.place if candidate.is_folder else candidate.place.parent
    listing = (folder / METADATA).open()
    limits.enforce(listing, "the pickle's size in bytes", listing.size, limits.PICKLE_BYTES)
    unpickler = Unpickler(listing, 0, listing.size)
    try:
        entries, others = _entries(listing, unpickler.load().fields)
    except (LookupError, TypeError, AttributeError, msgspec.ValidationError):
        raise SourceError(listing, "is damaged, or is no distributed checkpoint's metadata", _SAVE_AGAIN) from None
    sizes = {path: prod(entry.shape) for path, entry in entries.items()}
    selection = state_dicts.select(listing, sizes, others, candidate.options.key)
    files: dict[str, File] = {}
    tensors, dropped, unreadable = {}, dict(selection.left_out), {}
    checksums: list[Checksum] = []
    for name, path in selection.names.items():
        if path not in entries or state_dicts.is_extra_state(name):
            dropped[name] = "not a weight"
            continue
        entry = entries[path]
        for file_name in {shard.file for shard in entry.shards} - files.keys():
            place = index.member(folder, file_name, listing)
            if not folder.has(file_name):
                raise SourceError(folder, f"{file_name}, which holds part of {name}, is missing", _SAVE_AGAIN)
            files[file_name] = place.open()
        try:
            tensors[name], own_checksums = _tensor(Subject(listing, name, _SAVE_AGAIN), entry, files)
            checksums += own_checksums
        except Unreadable as reason:
            unreadable[name] = str(reason)
    return Checkpoint(
        place=folder,
        format="PyTorch distributed (DCP)",
        tensors=tensors,
        files=[listing, *(files[name] for name in sorted(files))],
        wrapped=selection.wrapped,
        dropped=dropped,
        unreadable=unreadable,
        checksums=checksums,
        parsing_memory=unpickler.memory,
    )


def _entries(listing: File, metadata: dict[str, Any]) -> tuple[dict[Path, _Entry], list[Path]]:
    """The tensors that the metadata describes, and the paths of its other values."""
    homes = {}
    for key, home in metadata["storage_data"].items():
        if key.fields.get("offset") is not None:
            homes[msgspec.convert(key.fields["fqn"], str), _size(key.fields["offset"])] = home.fields
    nesting = metadata.get("planner_data")
    if not isinstance(nesting, dict):
        nesting = {}
    entries: dict[Path, _Entry] = {}
    others, chunk_count = [], 0
    limits.enforce(listing, "the tensor count", len(metadata["state_dict_metadata"]), limits.TENSORS)
    for name, record in metadata["state_dict_metadata"].items():
        path, fields = _path(name, nesting.get(name)), record.fields
        if "chunks" not in fields:
            others.append(path)
            continue
        chunk_count += len(fields["chunks"])
        limits.enforce(listing, "the chunk count", chunk_count, 5 * limits.TENSORS)
        shards = []
        for chunk in fields["chunks"]:
            origin, shape = _size(chunk.fields["offsets"]), _size(chunk.fields["sizes"])
            if all(shape):
                shards.append(_shard(origin, shape, homes[name, origin]))
        properties = fields["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        if not isinstance(dtype, Record):
            raise TypeError
        entries[path] = _Entry(dtype, _size(fields["size"]), shards)
    return entries, others


def _shard(origin: Shape, shape: Shape, home: dict[str, Any]) -> _Shard:
    file, offset, length = msgspec.convert(
        (home["relative_path"], home["offset"], home["length"]), tuple[str, int, int]
    )
    transformed = bool(home.get("transform_descriptors"))
    return _Shard(origin, shape, file=file, offset=offset, length=length, transformed=transformed)


def _size(record: Any) -> Shape:
    return msgspec.convert(record.args[0][: limits.AXES + 1], Shape)


def _path(name: str, nested: Any) -> Path:
    """Where the value lay in the dict that was saved, before DCP joined its keys with dots."""
    if nested and len(nested) > 1:
        return tuple(map(str, msgspec.convert(nested[: limits.NESTING], tuple[str | int, ...])))
    first, _, rest = name.partition(".")  # saved flat, so only the plainest names can be taken for training state
    return (first, rest) if re.fullmatch(r"optim(izers?)?(_\d+)?|rng_state", first) else (name,)


def _tensor(subject: Subject, entry: _Entry, files: dict[str, File]) -> tuple[Stored, list[Checksum]]:
    dtype = named_dtype(entry.dtype)
    placed = []
    checksums: list[Checksum] = []
    for shard in entry.shards:
        stored, archive = _open_shard(subject.name, dtype, shard, files[shard.file])
        placed.append(Placed(shard.origin, stored))
        checksums += archive.checksums.values()
    return place_boxes(subject, dtype, entry.shape, placed), checksums


def _open_shard(name: str, dtype: DType, shard: _Shard, file: File) -> tuple[Stored, ZipArchive]:
    if shard.transformed:
        raise Unreadable("compressed or otherwise transformed; save it without DCP extensions")
    if not 0 <= shard.offset < shard.offset + shard.length <= file.size:
        raise SourceError(file, f"is truncated inside {name}", _SAVE_AGAIN)
    if file.read(shard.offset, 4) != ZIP_MAGIC:
        advice = "If it was saved in DCP's safetensors format, save it in the default one."
        raise SourceError(file, f"the chunk of {name} at byte {shard.offset:,} is not from torch.save", advice)
    archive = ZipArchive(file, shard.offset, shard.length)
    stored = locate(name, archive.root, archive) if is_tensor(archive.root) else None
    if stored is None or (stored.dtype, stored.shape) != (dtype, shard.shape):
        raise SourceError(file, f"its chunk of {name} is not the one that {METADATA} describes", _SAVE_AGAIN)
    return stored, archive

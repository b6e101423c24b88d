"""PyTorch's distributed checkpoints: `.metadata` places each chunk, and each chunk is a torch.save zip."""

import re
from math import prod
from typing import Any, NamedTuple

import msgspec

from streamconv.core.checkpoint import Checkpoint, Checksum
from streamconv.core.dtypes import DType
from streamconv.core.files import File, Place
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
CHUNKS_SUFFIX = ".distcp"
# torchtitan keeps a moving average as an optimizer's state, and leaves it out of its own exports.
_TITANS_AVERAGE = re.compile(r"ema\.state\.(?P<weight>.+)\.ema_params")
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


def is_listed(names: list[str]) -> bool:
    """Whether a folder with these names has the metadata that a save ends with."""
    return METADATA in names


def recognises(candidate: Candidate) -> bool:
    return candidate.place.has(METADATA) if candidate.is_folder else candidate.place.name == METADATA


def read(candidate: Candidate) -> Checkpoint:
    folder = candidate.place if candidate.is_folder else candidate.place.parent
    return Listing(folder).checkpoint(candidate.options.key)


class Listing:
    """What a folder's metadata lists. It is parsed once, and nothing else is opened until it is asked for."""

    def __init__(self, folder: Place) -> None:
        self.folder, self.file = folder, (folder / METADATA).open()
        limits.enforce(self.file, "the pickle's size in bytes", self.file.size, limits.PICKLE_BYTES)
        unpickler = Unpickler(self.file, 0, self.file.size)
        try:
            metadata = unpickler.load().fields
            self._entries, self._others = _entries(self.file, metadata)
            self.names: list[str] = list(metadata["state_dict_metadata"])  # of tensors and objects alike
            self._objects = {
                key.fields["fqn"]: _shard((), (), home.fields)
                for key, home in metadata["storage_data"].items()
                if key.fields.get("offset") is None
            }
        except (LookupError, TypeError, AttributeError, msgspec.ValidationError):
            cause = "is damaged, or is no distributed checkpoint's metadata"
            raise SourceError(self.file, cause, _SAVE_AGAIN) from None
        self._has_titans_average = any(map(_TITANS_AVERAGE.fullmatch, self.names))
        self._memory = unpickler.memory
        self._files: dict[str, File] = {}

    def saved_object(self, name: str) -> Any | None:
        """The inert form of an entry that is no tensor, or None if there is no such entry."""
        shard = self._objects.get(name)
        if shard is None:
            return None
        try:
            return _open_zip(name, shard, self._open(shard.file, name)).root
        except Unreadable as reason:
            raise SourceError(self.folder, f"{name} is {reason}", "Save it again.") from None

    def checkpoint(self, key: str | None) -> Checkpoint:
        """The weights under `key`, or else under the likeliest key."""
        sizes = {path: prod(entry.shape) for path, entry in self._entries.items()}
        notes = []
        if key is None and self._has_titans_average:
            sizes = {path: size for path, size in sizes.items() if path[0] != "ema"}
            notes.append("These are the trained weights. For their moving average, give --key ema")
        selection = state_dicts.select(self.file, sizes, self._others, key)
        tensors, dropped, unreadable = {}, dict(selection.left_out), {}
        checksums: list[Checksum] = []
        for name, path in selection.names.items():
            if path not in self._entries or state_dicts.is_extra_state(name):
                dropped[name.partition("/")[0]] = "not a weight"
                continue
            entry = self._entries[path]
            files = {shard.file: self._open(shard.file, name) for shard in entry.shards}
            try:
                tensors[name], own_checksums = _tensor(Subject(self.file, name, _SAVE_AGAIN), entry, files)
                checksums += own_checksums
            except Unreadable as reason:
                unreadable[name] = str(reason)
        return Checkpoint(
            place=self.folder,
            format="PyTorch distributed (DCP)",
            tensors=tensors,
            files=[self.file, *(self._files[name] for name in sorted(self._files))],
            wrapped=selection.wrapped,
            dropped=dropped,
            unreadable=unreadable,
            checksums=checksums,
            notes=notes,
            parsing_memory=self._memory,
        )

    def _open(self, file_name: str, name: str) -> File:
        if file_name not in self._files:
            place = index.member(self.folder, file_name, self.file)
            if not self.folder.has(file_name):
                raise SourceError(self.folder, f"{file_name}, which holds part of {name}, is missing", _SAVE_AGAIN)
            self._files[file_name] = place.open()
        return self._files[file_name]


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
    if average := _TITANS_AVERAGE.fullmatch(name):
        return "ema", average["weight"]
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


def _open_zip(name: str, shard: _Shard, file: File) -> ZipArchive:
    if shard.transformed:
        raise Unreadable("compressed or otherwise transformed; save it without DCP extensions")
    if not 0 <= shard.offset < shard.offset + shard.length <= file.size:
        raise SourceError(file, f"is truncated inside {name}", _SAVE_AGAIN)
    if file.read(shard.offset, 4) != ZIP_MAGIC:
        advice = "If it was saved in DCP's safetensors format, save it in the default one."
        raise SourceError(file, f"the chunk of {name} at byte {shard.offset:,} is not from torch.save", advice)
    return ZipArchive(file, shard.offset, shard.length)


def _open_shard(name: str, dtype: DType, shard: _Shard, file: File) -> tuple[Stored, ZipArchive]:
    archive = _open_zip(name, shard, file)
    stored = locate(name, archive.root, archive) if is_tensor(archive.root) else None
    if stored is None or (stored.dtype, stored.shape) != (dtype, shard.shape):
        raise SourceError(file, f"its chunk of {name} is not the one that {METADATA} describes", _SAVE_AGAIN)
    return stored, archive

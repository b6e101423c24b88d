"""PyTorch's distributed checkpoints: `.metadata` places each chunk, and each chunk is a torch.save zip."""

import re
from collections import Counter
from itertools import product
from math import prod
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.files import File, Place
from streamconv.core.tensors import Chunk, Stored
from streamconv.core.views import Box, Shape
from streamconv.errors import SourceError
from streamconv.formats import index
from streamconv.formats.torch import state_dicts
from streamconv.formats.torch.archives import ZIP_MAGIC, ZipArchive
from streamconv.formats.torch.pickles import Record, Unpickler
from streamconv.formats.torch.state_dicts import Path
from streamconv.formats.torch.tensors import Unreadable, is_tensor, locate, named_dtype
from streamconv.support import limits

METADATA = ".metadata"
_SAVE_AGAIN = "Copy every file of the checkpoint, from every machine that wrote it, or save it again."
_MOST_CUT_AXES = 4


class _Piece(NamedTuple):
    origin: Shape
    shape: Shape
    file: str
    offset: int
    length: int
    transformed: bool


class _Entry(NamedTuple):
    dtype: Record
    shape: Shape
    pieces: list[_Piece]


def read(folder: Place, key: str | None) -> Checkpoint:
    listing = (folder / METADATA).open()
    limits.enforce(listing, "the pickle's size in bytes", listing.size, limits.PICKLE_BYTES)
    unpickler = Unpickler(listing, 0, listing.size)
    try:
        entries, others = _entries(listing, unpickler.load().fields)
    except (LookupError, TypeError, AttributeError, msgspec.ValidationError):
        raise SourceError(listing, "is damaged, or is no distributed checkpoint's metadata", _SAVE_AGAIN) from None
    sizes = {path: prod(entry.shape) for path, entry in entries.items()}
    _, names, left_out = state_dicts.select(listing, sizes, others, key)
    checkpoint = Checkpoint(folder, "PyTorch distributed (DCP)", {}, [listing], dropped=left_out)
    checkpoint.parsing_memory = unpickler.memory
    files: dict[str, File] = {}
    for name, path in names.items():
        if path not in entries or state_dicts.is_extra_state(name):
            checkpoint.dropped[name] = "not a weight"
            continue
        dtype, shape, pieces = entries[path]
        _require_cover(listing, name, entries[path])
        for file_name in {piece.file for piece in pieces} - files.keys():
            place = index.member(folder, file_name, listing)
            if not folder.has(file_name):
                raise SourceError(folder, f"{file_name}, which holds part of {name}, is missing", _SAVE_AGAIN)
            files[file_name] = place.open()
        try:
            tensor = Stored(named_dtype(dtype), shape, ())
            chunks = tuple(_chunk(name, tensor, piece, files[piece.file], checkpoint) for piece in pieces)
            checkpoint.tensors[name] = replace(tensor, chunks=chunks)
        except Unreadable as reason:
            checkpoint.unreadable[name] = str(reason)
    checkpoint.files += [files[name] for name in sorted(files)]
    return checkpoint


def _entries(listing: File, metadata: dict[str, Any]) -> tuple[dict[Path, _Entry], list[Path]]:
    homes = {}
    for key, home in metadata["storage_data"].items():
        if key.fields.get("offset") is not None:
            homes[msgspec.convert(key.fields["fqn"], str), _size(key.fields["offset"])] = home.fields
    nesting = metadata.get("planner_data")
    entries: dict[Path, _Entry] = {}
    others, chunk_count = [], 0
    limits.enforce(listing, "the tensor count", len(metadata["state_dict_metadata"]), limits.TENSORS)
    for name, record in metadata["state_dict_metadata"].items():
        path, fields = _path(name, nesting.get(name) if isinstance(nesting, dict) else None), record.fields
        if "chunks" not in fields:
            others.append(path)
            continue
        chunk_count += len(fields["chunks"])
        limits.enforce(listing, "the chunk count", chunk_count, 5 * limits.TENSORS)
        pieces = []
        for chunk in fields["chunks"]:
            origin, shape = _size(chunk.fields["offsets"]), _size(chunk.fields["sizes"])
            if all(shape):
                home = homes[name, origin]
                where = msgspec.convert((home["relative_path"], home["offset"], home["length"]), tuple[str, int, int])
                pieces.append(_Piece(origin, shape, *where, bool(home.get("transform_descriptors"))))
        properties = fields["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        if not isinstance(dtype, Record):
            raise TypeError
        entries[path] = _Entry(dtype, _size(fields["size"]), pieces)
    return entries, others


def _size(record: Any) -> Shape:
    return msgspec.convert(record.args[0][: limits.AXES + 1], Shape)


def _path(name: str, nested: Any) -> Path:
    if nested and len(nested) > 1:
        return tuple(map(str, msgspec.convert(nested[: limits.NESTING], tuple[str | int, ...])))
    first, _, rest = name.partition(".")  # saved flat, so only the plainest names can be taken for training state
    return (first, rest) if re.fullmatch(r"optim(izers?)?(_\d+)?|rng_state", first) else (name,)


def _require_cover(listing: File, name: str, entry: _Entry) -> None:
    """Boxes fill a tensor exactly once if and only if their signed corners cancel to the tensor's own."""
    limits.enforce_shape(listing, name, entry.shape)
    whole = tuple((0, size) for size in entry.shape)
    boxes: list[Box] = []
    for origin, shape, *_ in entry.pieces:
        if not len(origin) == len(shape) == len(whole) or min(shape, default=1) < 1:
            raise SourceError(listing, f"a chunk of {name} has the impossible shape {list(shape)}", _SAVE_AGAIN)
        boxes.append(tuple((start, start + size) for start, size in zip(origin, shape, strict=True)))
    cut = [axis for axis in range(len(whole)) if any(box[axis] != whole[axis] for box in boxes)]
    limits.enforce(listing, f"the number of axes on which {name} is sharded", len(cut), _MOST_CUT_AXES)
    corners: Counter[Shape] = Counter()
    for sign, box in [(-1 if all(entry.shape) else 0, whole), *((1, box) for box in boxes)]:
        for ends in product((0, 1), repeat=len(cut)):
            corners[tuple(box[axis][end] for axis, end in zip(cut, ends, strict=True))] += sign * (-1) ** sum(ends)
    if any(corners.values()):
        raise SourceError(listing, f"the chunks of {name} leave a region uncovered, or overlap", _SAVE_AGAIN)


def _chunk(name: str, tensor: Stored, piece: _Piece, file: File, checkpoint: Checkpoint) -> Chunk:
    if piece.transformed:
        raise Unreadable("compressed or otherwise transformed; save it without DCP extensions")
    if not 0 <= piece.offset < piece.offset + piece.length <= file.size:
        raise SourceError(file, f"is truncated inside {name}", _SAVE_AGAIN)
    if file.read(piece.offset, 4) != ZIP_MAGIC:
        advice = "If it was saved in DCP's safetensors format, save it in the default one."
        raise SourceError(file, f"the chunk of {name} at byte {piece.offset:,} is not from torch.save", advice)
    archive = ZipArchive(file, piece.offset, piece.length)
    stored = locate(name, archive.root, archive) if is_tensor(archive.root) else None
    if stored is None or (stored.dtype, stored.shape) != (tensor.dtype, piece.shape):
        raise SourceError(file, f"its chunk of {name} is not the one that {METADATA} describes", _SAVE_AGAIN)
    checkpoint.checksums += archive.checksums.values()
    return replace(stored.chunks[0], origin=piece.origin)

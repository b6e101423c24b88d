"""Produce the `.metadata` that torch would pickle for a distributed checkpoint, piece by piece.

The classes and the names of their fields come first, and go into the memo. Each record after that has the opcodes that
Python's pickler gives it, so that `fast_path.py` reads it quickly.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pickle import APPENDS, BUILD, EMPTY_DICT, EMPTY_LIST, MARK, MEMOIZE, NEWFALSE, REDUCE, SETITEMS, TUPLE, TUPLE1
from typing import NamedTuple

from streamconv.core.file_names import DCP_SUFFIX
from streamconv.core.tensors import Recipe
from streamconv.core.views import Shape

_PROTOCOL, _VERSION = 4, "1.0.0"
_BATCH = 1000
_METADATA_CLASSES = (
    *("Metadata", "TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata", "MetadataIndex"),
    *("TensorProperties", "_MEM_FORMAT_ENCODING"),
)
_MODULES = dict.fromkeys(_METADATA_CLASSES, "torch.distributed.checkpoint.metadata")
_MODULES |= {"_StorageInfo": "torch.distributed.checkpoint.filesystem", "Size": "torch"}
_MODULES |= {"_get_layout": "torch.serialization"}
_FIELDS = ("properties", "size", "chunks", "offsets", "sizes", "fqn", "index", "offset", "relative_path", "length")
_FETCH = {name: pickle.BINGET + bytes([number]) for number, name in enumerate((*_MODULES, *_FIELDS))}


class PlacedChunk(NamedTuple):
    """A chunk's box in its tensor, and the range of a file that its zip takes."""

    origin: Shape
    shape: Shape
    file: str
    offset: int
    length: int


class SavedObjects(NamedTuple):
    """Entries that are no tensors, and that all have one value. Its zip is stored once."""

    names: Callable[[], Iterable[str]]  # Ray pickles this, so it is a module's function or a `partial` of one
    saved: bytes  # as torch.save writes it


Tensors = Callable[[], Iterator[tuple[Recipe, Iterable[PlacedChunk]]]]


def chunks_file_name(number: int) -> str:
    """Return the name that torch gives this file of a checkpoint that one rank saved."""
    return f"__0_{number}{DCP_SUFFIX}"


def metadata_pickle(tensors: Tensors, objects: tuple[SavedObjects, ...]) -> Iterator[bytes]:
    """Yield the pickle. The objects' zips lie end to end at the start of the first file."""
    yield pickle.PROTO + bytes([_PROTOCOL])
    for name in _FETCH:
        yield (_global(_MODULES[name], name) if name in _MODULES else _text(name)) + MEMOIZE + pickle.POP
    yield _begin("Metadata") + _text("state_dict_metadata") + EMPTY_DICT
    for tensor, chunks in tensors():
        yield _text(tensor.name) + _tensor(tensor)
        yield from _in_batches(APPENDS, (_chunk(chunk.origin, chunk.shape) for chunk in chunks))
        yield SETITEMS + BUILD + pickle.SETITEM
    names = (name for each in objects for name in each.names())
    yield from _in_batches(SETITEMS, (_text(name) + MEMOIZE + _new("BytesStorageMetadata") for name in names))

    yield _text("planner_data") + EMPTY_DICT  # the keys that lead to each tensor in the saved dict, which was flat
    yield from _in_batches(SETITEMS, (2 * _text(tensor.name) + TUPLE1 for tensor, _ in tensors()))
    yield _text("storage_data") + EMPTY_DICT
    yield from _in_batches(SETITEMS, _locations(tensors, objects))
    yield _text("storage_meta") + pickle.NONE + _text("version") + _text(_VERSION) + SETITEMS + BUILD + pickle.STOP


def _tensor(tensor: Recipe) -> bytes:
    """Its record, up to the list of its chunks. It is strided and contiguous, needs no gradient, and is unpinned."""
    layout = _FETCH["_get_layout"] + _text("torch.strided") + TUPLE1 + REDUCE
    memory_format = _FETCH["_MEM_FORMAT_ENCODING"] + _number(0) + TUPLE1 + REDUCE
    state = MARK + _global("torch", tensor.dtype.name) + layout + NEWFALSE + memory_format + NEWFALSE + TUPLE
    properties = _FETCH["properties"] + _new("TensorProperties") + state + BUILD
    size = _FETCH["size"] + _size(tensor.shape)
    return _begin("TensorStorageMetadata") + properties + size + _FETCH["chunks"] + EMPTY_LIST


def _locations(tensors: Tensors, objects: tuple[SavedObjects, ...]) -> Iterator[bytes]:
    for tensor, chunks in tensors():
        name = _text(tensor.name)
        for number, (origin, _, file, offset, length) in enumerate(chunks):
            yield _location(name, _number(number) + _FETCH["offset"] + _size(origin), file, offset, length)
    offset = 0
    for names, saved in objects:
        yield from (_location(_text(name), pickle.NONE, chunks_file_name(0), offset, len(saved)) for name in names())
        offset += len(saved)


def _location(name: bytes, chunk: bytes, file: str, offset: int, length: int) -> bytes:
    return _LOCATION % (name + MEMOIZE, chunk, _text(file) + MEMOIZE, _number(offset), _number(length))


def _chunk(origin: Shape, shape: Shape) -> bytes:
    return _CHUNK % (_size(origin), _size(shape))


def _in_batches(opcode: bytes, items: Iterable[bytes]) -> Iterator[bytes]:
    """Add the items to the list or the dict that is on top of the stack."""
    yield MARK
    for count, item in enumerate(items, 1):
        yield item if count % _BATCH else item + opcode + MARK
    yield opcode


def _new(kind: str) -> bytes:
    return _FETCH[kind] + pickle.EMPTY_TUPLE + pickle.NEWOBJ + MEMOIZE


def _begin(kind: str) -> bytes:
    """An object of this class, up to the names and the values of its fields."""
    return _new(kind) + EMPTY_DICT + MEMOIZE + MARK


def _record(kind: str, *fields: str) -> bytes:
    """An object of this class, with `%b` for the value of each field."""
    return _begin(kind) + b"".join(_FETCH[field] + b"%b" for field in fields) + SETITEMS + BUILD


_CHUNK = _record("ChunkStorageMetadata", "offsets", "sizes")
_LOCATION = _record("MetadataIndex", "fqn", "index") + _record("_StorageInfo", "relative_path", "offset", "length")


@lru_cache(4096)
def _size(shape: Shape) -> bytes:
    """A `torch.Size`."""
    numbers = b"".join(map(_number, shape))
    short = {1: pickle.TUPLE1, 2: pickle.TUPLE2, 3: pickle.TUPLE3}.get(len(shape))
    lengths = numbers + short if short else MARK + numbers + TUPLE
    return _FETCH["Size"] + lengths + MEMOIZE + TUPLE1 + MEMOIZE + REDUCE + MEMOIZE


def _global(module: str, name: str) -> bytes:
    return _text(module) + _text(name) + pickle.STACK_GLOBAL


def _number(number: int) -> bytes:
    return pickle.dumps(number, 2)[2:-1]


def _text(text: str) -> bytes:
    encoded = text.encode(errors="surrogatepass")
    if len(encoded) < 256:
        return pickle.SHORT_BINUNICODE + bytes([len(encoded)]) + encoded
    return pickle.BINUNICODE + len(encoded).to_bytes(4, "little") + encoded

"""Read and write safetensors headers: an 8-byte length and a JSON table, which the tensors follow end to end."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from math import prod

import msgspec

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.compact import Generated
from streamconv.core.dtypes import BY_CODE
from streamconv.core.files import File, Place
from streamconv.core.tensors import Recipe, Stored, dense
from streamconv.errors import ReadOptionError, SourceError
from streamconv.formats import embedded_configs
from streamconv.formats.candidate import Candidate
from streamconv.formats.json_tables import entries_of
from streamconv.memory import guard
from streamconv.support import limits
from streamconv.support.text import MiB

METADATA = "__metadata__"
SHARDING_INFO = "DCP_SHARDING_INFO"  # in which torch's HuggingFaceStorageWriter records where each slice starts
SAVE_DISTRIBUTED = (
    "Without save_distributed=True, the ranks of PyTorch's HuggingFaceStorageWriter overwrite each other's files. "
    "Save the checkpoint again with save_distributed=True."
)
_FETCH_AGAIN = "Download or save the file again."
_LONGEST_ENTRY = 4096
_BLOCK = MiB
_OFFSETS = b'"data_offsets"'
_DAMAGE = (ValueError, RecursionError, msgspec.MsgspecError)


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


_decode_entry = msgspec.json.Decoder(_Entry).decode


def recognises(candidate: Candidate) -> bool:
    """Return whether a JSON object begins after the file's first 8 bytes."""
    return candidate.head[8:].lstrip()[:1] == b"{"


def read(place: Place, file: File) -> Checkpoint:
    """Read a safetensors header, and check that its tensors fill the file with no gap or overlap."""
    length = _header_length(file)
    start = 8 + length
    if start > file.size:
        cause = (
            f"the file is truncated: its header alone should be {length:,} bytes, but the whole file has {file.size:,}"
        )
        raise SourceError(file, cause, _FETCH_AGAIN)
    metadata, tensors = {}, {}
    try:
        for name, raw in _entries(file, length):
            if name == METADATA:
                metadata = _metadata(raw)
            else:
                tensors[sys.intern(name)] = _tensor(file, name, _decode_entry(raw), start)
    except _DAMAGE as error:
        raise SourceError(file, f"the safetensors header is damaged: {error}", _FETCH_AGAIN) from None
    if any(one.offset + one.nbytes != other.offset for one, other in pairwise(tensors.values())):
        order = sorted(tensors, key=lambda name: (tensors[name].offset, tensors[name].nbytes))
        tensors = {name: tensors[name] for name in order}
    end = start
    for name, tensor in tensors.items():
        if tensor.offset != end:
            raise SourceError(
                file, f"the data of {name} overlaps the previous tensor, or starts after a gap", _FETCH_AGAIN
            )
        end += tensor.nbytes
    if end != file.size:
        problem = "the file is truncated" if file.size < end else "the file is too long"
        cause = f"{problem}: its header describes {end:,} bytes, but the file has {file.size:,}"
        raise SourceError(file, cause, _FETCH_AGAIN)
    configs = {key: metadata.pop(key).encode() for key in list(metadata) if key.startswith(embedded_configs.PREFIX)}
    return Checkpoint(
        place=place,
        format="safetensors",
        tensors=tensors,
        files=[file],
        enclosed=embedded_configs.files_in(file, configs),
        metadata=metadata,
        parsing_memory=length,
    )


def is_truncated(file: File) -> bool:
    """Return whether the file is shorter than its header says. Any other damage is left for `read` to report."""
    length = _header_length(file)
    if 8 + length > file.size:
        return True
    try:
        ends = (_decode_entry(raw).data_offsets[1] for name, raw in _entries(file, length) if name != METADATA)
        return 8 + length + max(ends, default=0) > file.size
    except _DAMAGE:
        return False


def read_metadata(file: File) -> dict[str, str]:
    """Return all the metadata, embedded configs included, of a file that `read` has accepted."""
    return next((_metadata(raw) for name, raw in _entries(file, _header_length(file)) if name == METADATA), {})


def _header_length(file: File) -> int:
    return int.from_bytes(file.read(0, 8), "little")


def _entries(file: File, length: int) -> Iterator[tuple[str, msgspec.Raw]]:
    limits.enforce(file, "the header's size in bytes", length, limits.HEADER_BYTES)
    first = file.read(8, min(length, _BLOCK))  # mostly all of it

    def blocks() -> Iterator[bytearray]:
        yield first
        yield from (file.read(8 + start, min(length - start, _BLOCK)) for start in range(_BLOCK, length, _BLOCK))

    # Counting keys costs no memory, so a table past the limit is never built. An entry has four.
    count, keys, tail = 0, 0, bytearray()
    for block in blocks():
        count += (tail + block).count(_OFFSETS)
        keys, tail = keys + block.count(b":"), block[1 - len(_OFFSETS) :]
    limits.enforce(file, "the tensor count", count, limits.TENSORS)
    limits.enforce(file, "the number of keys in the header", keys, 5 * limits.TENSORS)
    guard.require_for_tensors(file, count, length)
    for name, raw in entries_of(blocks(), msgspec.Raw, b"}"):
        if name == METADATA:
            limits.enforce(file, "the metadata's size in bytes", len(raw), limits.METADATA_BYTES)
        else:
            limits.enforce(file, "the size in bytes of one header entry", len(raw), _LONGEST_ENTRY)
        yield name, raw


def _metadata(raw: msgspec.Raw) -> dict[str, str]:
    metadata = msgspec.json.decode(raw, type=dict[str, object] | None) or {}
    return {key: value for key, value in metadata.items() if isinstance(value, str)}


def _tensor(file: File, name: str, entry: _Entry, start: int) -> Stored:
    dtype, shape, (begin, end) = BY_CODE.get(entry.dtype), entry.shape, entry.data_offsets
    if dtype is None:
        advice = "Upgrade streamconv, or save the tensor in another dtype."
        raise SourceError(file, f"{name} has the unknown dtype {entry.dtype}", advice)
    limits.enforce_shape(file, name, shape)
    if prod(shape) * dtype.bits != (end - begin) * 8:
        cause = f"{name} is {entry.dtype} {list(shape)}, which does not match its {end - begin:,} bytes of data"
        raise SourceError(file, cause, _FETCH_AGAIN)
    if dtype.bits < 8:
        if shape[-1] * dtype.bits % 8:
            cause = f"the rows of {name} end in the middle of a byte"
            raise SourceError(file, cause, "Save the tensor in a dtype of at least 8 bits.")
        shape = (*shape[:-1], shape[-1] * dtype.bits // 8)
    return dense(file, start + begin, dtype, shape)


def header(tensors: Sequence[Recipe], metadata: dict[str, str]) -> Generated:
    """Return the header of a file in which `tensors` follow in this order, with no gaps."""
    length = sum(map(len, _table(tensors, metadata)))
    if length > limits.HEADER_BYTES:
        cause = f"one shard would have so many tensors that its header would exceed {limits.HEADER_BYTES // MiB} MiB"
        raise ReadOptionError("--max-shard-size", cause, "Use a smaller --max-shard-size.")
    padding = -length % 8
    return Generated(partial(_header_pieces, tensors, metadata, length, padding), 8 + length + padding)


def _header_pieces(tensors: Sequence[Recipe], metadata: dict[str, str], length: int, padding: int) -> Iterator[bytes]:
    yield (length + padding).to_bytes(8, "little")
    yield from _table(tensors, metadata)
    yield b" " * padding


def _table(tensors: Sequence[Recipe], metadata: dict[str, str]) -> Iterator[bytes]:
    encode = msgspec.json.encode
    yield b"{%s:%s" % (encode(METADATA), encode(metadata | {"format": "pt"}))
    end = 0
    for tensor in tensors:
        shape = tensor.shape
        if tensor.dtype.bits < 8:
            shape = (*shape[:-1], shape[-1] * 8 // tensor.dtype.bits)
        start, end = end, end + tensor.nbytes
        yield b",%s:%s" % (encode(tensor.name), encode(_Entry(tensor.dtype.code, shape, (start, end))))
    yield b"}"

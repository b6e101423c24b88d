"""safetensors: an 8-byte length, a JSON table of tensors, and their bytes end to end."""

from collections.abc import Iterable
from math import prod

import msgspec

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.dtypes import BY_CODE
from streamconv.core.files import File, Place
from streamconv.core.tensors import Recipe, Stored, dense
from streamconv.errors import SourceError
from streamconv.formats import enclosed
from streamconv.formats.candidate import Candidate
from streamconv.support import limits
from streamconv.support.text import MiB

METADATA = "__metadata__"
_FETCH_AGAIN = "Fetch or save the file again."
_LONGEST_ENTRY = 4096


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


_decode_entry = msgspec.json.Decoder(_Entry).decode


def recognises(candidate: Candidate) -> bool:
    return candidate.head[8:].lstrip()[:1] == b"{"


def read_candidate(candidate: Candidate) -> Checkpoint:
    return read(candidate.place, candidate.file)


def read(place: Place, file: File) -> Checkpoint:
    length = int.from_bytes(file.read(0, 8), "little")
    start = 8 + length
    if start > file.size:
        cause = f"is truncated: the header's size alone is {length:,} bytes, and the file has {file.size:,}"
        raise SourceError(file, cause, _FETCH_AGAIN)
    try:
        metadata, entries = _parse(file, length)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise SourceError(file, f"the safetensors header is damaged: {error}", _FETCH_AGAIN) from None
    tensors, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.data_offsets[0] != end:
            raise SourceError(file, f"{name} overlaps the tensor before it, or leaves a gap", _FETCH_AGAIN)
        tensors[name], end = _tensor(file, name, entry, start), entry.data_offsets[1]
    if start + end != file.size:
        problem = "is truncated" if file.size < start + end else "is oversized"
        cause = f"{problem}: its header describes {start + end:,} bytes, and it has {file.size:,}"
        raise SourceError(file, cause, _FETCH_AGAIN)
    configs = {key: metadata.pop(key).encode() for key in list(metadata) if key.startswith(enclosed.PREFIX)}
    return Checkpoint(
        place=place,
        format="safetensors",
        tensors=tensors,
        files=[file],
        enclosed=enclosed.files_in(file, configs),
        metadata=metadata,
        parsing_memory=2 * length,
    )


def is_truncated(file: File) -> bool:
    """Whether it is shorter than its header says. Any other fault is left for `read` to name."""
    length = int.from_bytes(file.read(0, 8), "little")
    if 8 + length > file.size:
        return True
    try:
        _, entries = _parse(file, length)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return False
    return 8 + length + max((entry.data_offsets[1] for entry in entries.values()), default=0) > file.size


def _parse(file: File, length: int) -> tuple[dict[str, str], dict[str, _Entry]]:
    limits.enforce(file, "the header's size in bytes", length, limits.HEADER_BYTES)
    header = file.read(8, length)
    # Counting keys costs no memory, so a table past the limit is never built. An entry has four.
    limits.enforce(file, "the tensor count", header.count(b'"data_offsets"'), limits.TENSORS)
    limits.enforce(file, "the number of keys in the header", header.count(b":"), 5 * limits.TENSORS)
    raw = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
    raw_metadata = raw.pop(METADATA, msgspec.Raw(b"null"))
    limits.enforce(file, "the metadata's size in bytes", len(raw_metadata), limits.METADATA_BYTES)
    limits.enforce(file, "the size in bytes of one entry", max(map(len, raw.values()), default=0), _LONGEST_ENTRY)
    metadata = msgspec.json.decode(raw_metadata, type=dict[str, object] | None) or {}
    strings = {key: value for key, value in metadata.items() if isinstance(value, str)}
    return strings, {name: _decode_entry(entry) for name, entry in raw.items()}


def _tensor(file: File, name: str, entry: _Entry, start: int) -> Stored:
    dtype, shape, (begin, end) = BY_CODE.get(entry.dtype), entry.shape, entry.data_offsets
    if dtype is None:
        raise SourceError(file, f"{name} has the unknown dtype {entry.dtype}", "A newer streamconv may know it.")
    limits.enforce_shape(file, name, shape)
    if prod(shape) * dtype.bits != (end - begin) * 8:
        cause = f"{name} is {entry.dtype} {list(shape)}, which does not fill its {end - begin:,} bytes"
        raise SourceError(file, cause, _FETCH_AGAIN)
    if dtype.bits < 8:
        if shape[-1] * dtype.bits % 8:
            raise SourceError(file, f"the rows of {name} end in the middle of a byte", "Save it in a wider dtype.")
        shape = (*shape[:-1], shape[-1] * dtype.bits // 8)
    return dense(file, start + begin, dtype, shape)


def header(tensors: Iterable[Recipe], metadata: dict[str, str]) -> bytes:
    """Everything before the data of `tensors`, which follow in this order with no gaps."""
    table: dict[str, object] = {METADATA: metadata | {"format": "pt"}}
    end = 0
    for tensor in tensors:
        shape = tensor.shape
        if tensor.dtype.bits < 8:
            shape = (*shape[:-1], shape[-1] * 8 // tensor.dtype.bits)
        table[tensor.name] = _Entry(tensor.dtype.code, shape, (end, end + tensor.nbytes))
        end += tensor.nbytes
    text = msgspec.json.encode(table)
    text += b" " * (-len(text) % 8)
    if len(text) > limits.HEADER_BYTES:
        cause = f"one shard's header would pass {limits.HEADER_BYTES // MiB} MiB"
        raise SourceError("--max-shard-size", cause, "Give a smaller --max-shard-size.")
    return len(text).to_bytes(8, "little") + text

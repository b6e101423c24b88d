"""Produce what torch.save would write around the tensors: the pickle of a state dict, and the zip's records.

torch's weights-only loader accepts the pickle. The zip's members are uncompressed and aligned for mmap, and use zip64
where they must.
"""

import io
import pickle
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

from streamconv.core.compact import blocks_of
from streamconv.core.dtypes import DType
from streamconv.core.plans import Frame, FramedFile
from streamconv.core.tensors import Recipe
from streamconv.core.views import Shape, row_major
from streamconv.errors import DestinationError
from streamconv.formats.torch.archives import STORAGES

_PROTOCOL = 2  # the only one that the weights-only loader takes
_BATCH = 1000
_STORAGE_CLASSES = {dtype: f"{kind}Storage" for kind, dtype in STORAGES.items() if kind != "Untyped"}
ALIGNMENT = 64
ZIP64_FROM = 0xFFFFFFFF  # the first size or offset that needs the wider field
_SEE_ZIP64, _MOST_COUNTED = 0xFFFFFFFF, 0xFFFF
_ROOT = "archive/"  # torch takes any, and this one keeps the bytes independent of the file's name
_VERSION, _VERSION_64 = 20, 45
_UTF8, _CRC_FOLLOWS = 0x800, 0x8
_FIRST_DAY = 0x21  # 1980-01-01, so that equal conversions give equal files
_ENTRIES_A_BLOCK = 1000
FRAME_AT_MOST = 1200  # the bytes that the zip of one tensor adds to it


def require_dtypes(destination: str, tensors: Mapping[str, Recipe]) -> None:
    """Refuse a tensor whose dtype torch lacks. Those are the 6-bit floats and the block types."""
    for name, tensor in tensors.items():
        if tensor.dtype.bits == 6 or tensor.dtype.block > 1:
            cause = f"{name} cannot be written to a PyTorch file, because PyTorch has no {tensor.dtype.name} dtype"
            raise DestinationError(
                destination, cause, "Write a safetensors file instead, or cast the tensor with --dtype."
            )


def state_dict_pickle(tensors: Iterable[tuple[str, Recipe, int]], key: str | None, others: Mapping[str, Any]) -> bytes:
    """Return the pickle of a state dict. Each of `tensors` is a name, a recipe and the number of its storage.

    With a `key`, the state dict goes under that key in a dict that also holds the plain values `others`.
    """
    out = _Pickle()
    out.write(pickle.PROTO + bytes([_PROTOCOL]))
    if key is not None:
        out.plain(dict(others))
        out.plain(key)
    out.write(pickle.EMPTY_DICT + pickle.MARK)
    for count, (name, tensor, storage) in enumerate(tensors, 1):
        out.plain(name)
        out.tensor(tensor, storage)
        if count % _BATCH == 0:
            out.write(pickle.SETITEMS + pickle.MARK)
    out.write(pickle.SETITEMS)
    if key is not None:
        out.write(pickle.SETITEM)
    out.write(pickle.STOP)
    return out.getvalue()


class _Pickle(io.BytesIO):
    def __init__(self) -> None:
        super().__init__()
        self._memo: dict[bytes, int] = {}

    def plain(self, value: Any) -> None:
        self.write(_opcodes(value))

    def tensor(self, tensor: Recipe, storage: int) -> None:
        """Write the call that rebuilds a tensor. Older dtypes have a storage class; newer ones count untyped bytes."""
        typed = _STORAGE_CLASSES.get(tensor.dtype.name)
        self._global("torch._utils", "_rebuild_tensor_v2" if typed else "_rebuild_tensor_v3")
        self.write(pickle.MARK + pickle.MARK)
        self._remembered(_opcodes("storage"))
        if typed:
            self._global("torch", typed)
        else:
            self._global("torch.storage", "UntypedStorage")
        self.plain(str(storage))
        self._remembered(_opcodes("cpu"))
        self.plain(prod(tensor.shape) if typed else tensor.nbytes)
        self.write(pickle.TUPLE + pickle.BINPERSID)
        offset, requires_grad = 0, False
        for argument in (offset, tuple(tensor.shape), tuple(row_major(tensor.shape)), requires_grad):
            self.plain(argument)
        self._global("collections", "OrderedDict")  # its backward hooks
        self.write(pickle.EMPTY_TUPLE + pickle.REDUCE)
        if not typed:
            self._global("torch", tensor.dtype.name)
        self.write(pickle.TUPLE + pickle.REDUCE)

    def _global(self, module: str, name: str) -> None:
        self._remembered(pickle.GLOBAL + f"{module}\n{name}\n".encode())

    def _remembered(self, opcodes: bytes) -> None:
        """One of the few dozen constants: in full the first time, and then by its number."""
        if opcodes in self._memo:
            self.write(pickle.BINGET + bytes([self._memo[opcodes]]))
        else:
            self._memo[opcodes] = len(self._memo)
            self.write(opcodes + pickle.BINPUT + bytes([self._memo[opcodes]]))


def _opcodes(value: Any) -> bytes:
    """The opcodes that put a plain value on the stack."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, _PROTOCOL)
    pickler.fast = True  # no memo, whose numbers would clash with ours
    pickler.dump(value)
    return stream.getvalue()[2:-1]


class _MemberToWrite(NamedTuple):
    name: bytes
    size: int
    crc: int
    flags: int

    @property
    def is_large(self) -> bool:
        return self.size >= ZIP64_FROM


class TorchZip(FramedFile, frozen=True, dict=True):
    """A torch.save zip to be written. Its header holds the small members, and tensor N is the member `data/N`."""

    listed: tuple[bytes, ...] = ()  # the directory's entries for the small members

    def frames(self) -> Iterator[Frame]:
        offset = len(self.header)
        for number, tensor in enumerate(self.tensors):
            before = _local_header(self._member(number, 0), offset)
            after = partial(_descriptor, tensor.nbytes)
            yield (frame := Frame(offset, before, tensor.nbytes, after, len(after(0))))
            offset = frame.end

    def ending(self, crcs: Sequence[int]) -> Iterator[bytes]:
        entries, size, end = list(self.listed), 0, len(self.header)
        for number, frame in enumerate(self.frames()):
            end = frame.end
            entries.append(_directory_entry(self._member(number, crcs[number]), frame.offset))
            if len(entries) >= _ENTRIES_A_BLOCK:
                size += sum(map(len, entries))
                yield b"".join(entries)
                entries = []
        size += sum(map(len, entries))
        yield b"".join(entries) + _end_records(len(self.listed) + len(self.tensors), start=end, size=size)

    def _member(self, number: int, crc: int) -> _MemberToWrite:
        return _MemberToWrite(f"{_ROOT}data/{number}".encode(), self.tensors[number].nbytes, crc, _UTF8 | _CRC_FOLLOWS)


def torch_zip(
    name: str, pickled: bytes, others: Mapping[str, bytes], tensors: tuple[Recipe, ...], shared: dict[str, str]
) -> TorchZip:
    """Lay out the zip for a pickle whose storages are `tensors`. `others` are extra members, which torch ignores."""
    # Without `.format_version`, torch reads each offset from the zip instead of assuming its own writer's.
    members = {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n", **others}
    blocks, listed, offset = list[bytes](), [], 0
    for inner, data in members.items():
        member = _MemberToWrite(f"{_ROOT}{inner}".encode(), len(data), zlib.crc32(data), _UTF8)
        listed.append(_directory_entry(member, offset))
        blocks += [_local_header(member, offset), data]
        offset += len(blocks[-2]) + len(data)
    return TorchZip(name=name, header=b"".join(blocks), tensors=tensors, shared=shared, listed=tuple(listed))


def saved_value(value: Any) -> bytes:
    """Return the whole zip that torch.save would write for a value without tensors."""
    file = torch_zip("", pickle.dumps(value, _PROTOCOL), {}, (), {})
    return b"".join([*blocks_of(file.header), *file.ending([])])


@lru_cache(1024)
def frame_of_one(dtype: DType, shape: Shape) -> Frame:
    """Return the frame at offset 0 that makes a whole zip of one tensor's bytes."""
    tensor, out = Recipe("", dtype, shape, parts=()), _Pickle()
    out.write(pickle.PROTO + bytes([_PROTOCOL]))
    out.tensor(tensor, storage=0)
    file = torch_zip("", out.getvalue() + pickle.STOP, {}, (tensor,), {})
    (frame,) = file.frames()

    def after(crc: int) -> bytes:
        return b"".join([frame.after(crc), *file.ending([crc])])

    return Frame(0, b"".join([*blocks_of(file.header), frame.before]), frame.size, after, len(after(0)))


def _descriptor(size: int, crc: int) -> bytes:
    """The record after a member whose CRC follows its data."""
    return struct.pack("<4sIQQ" if size >= ZIP64_FROM else "<4sIII", b"PK\x07\x08", crc, size, size)


def _local_header(member: _MemberToWrite, offset: int) -> bytes:
    """The record before a member, padded to align its data. Where the CRC follows the data, so do the sizes."""
    size = 0 if member.flags & _CRC_FOLLOWS else member.size
    extra = _zip64_field([size, size] if member.is_large else [])
    padding = -(offset + 30 + len(member.name) + len(extra) + 4) % ALIGNMENT
    extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
    version, size = (_VERSION_64, _SEE_ZIP64) if member.is_large else (_VERSION, size)
    fields = (version, member.flags, 0, 0, _FIRST_DAY, member.crc, size, size, len(member.name), len(extra))
    return struct.pack("<4s5H3I2H", b"PK\x03\x04", *fields) + member.name + extra


def _directory_entry(member: _MemberToWrite, offset: int) -> bytes:
    numbers = (member.size, member.size, offset)
    extra = _zip64_field([number for number in numbers if number >= ZIP64_FROM])
    size, _, offset = map(_narrow, numbers)
    version = _VERSION_64 if extra else _VERSION
    fields = (version, version, member.flags, 0, 0, _FIRST_DAY, member.crc, size, size, len(member.name), len(extra))
    return struct.pack("<4s6H3I5H2I", b"PK\x01\x02", *fields, 0, 0, 0, 0, offset) + member.name + extra


def _end_records(count: int, start: int, size: int) -> bytes:
    """What follows a directory of `count` entries. As in torch's own files, zip64's records are always there."""
    wide = struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, _VERSION_64, _VERSION_64, 0, 0, count, count, size, start)
    locator = struct.pack("<4sIQI", b"PK\x06\x07", 0, start + size, 1)
    count = min(count, _MOST_COUNTED)
    narrow = struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, count, count, _narrow(size), _narrow(start), 0)
    return wide + locator + narrow


def _zip64_field(numbers: list[int]) -> bytes:
    return struct.pack(f"<2H{len(numbers)}Q", 1, 8 * len(numbers), *numbers) if numbers else b""


def _narrow(number: int) -> int:
    return _SEE_ZIP64 if number >= ZIP64_FROM else number

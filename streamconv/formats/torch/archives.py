"""The two containers of torch.save, zip and pre-zip. Each gives the pickled object and its storages' offsets."""

import io
import re
import struct
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

from streamconv.core.checksums import Checksum, Checksums
from streamconv.core.dtypes import BY_NAME, DType
from streamconv.core.files import Extent, File
from streamconv.errors import SourceError
from streamconv.formats.torch.objects import PickleRecord
from streamconv.formats.torch.pickles import Unpickler
from streamconv.memory import costs, guard
from streamconv.storage.read_ahead import RecordSeries, fetched
from streamconv.support import limits

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
}
_OTHER_SIZES = {"ComplexDouble": 16, "QInt8": 1, "QUInt8": 1, "QInt32": 4, "QUInt4x2": 1, "QUInt2x4": 1}
ZIP_END_BYTES = 2048  # enough for the directory and the end records of a zip of a few members
SAVE_AGAIN = "Download the file again, or load it with PyTorch and save its state_dict."
_ROW = struct.Struct("<qQI?")
_STORAGE = re.compile(r"data/(0|[1-9][0-9]{0,8})")
_SHORTEST_ENTRY = 56  # in the directory, of a storage


def storage_dtype(storage_class: PickleRecord) -> DType | None:
    """Return the dtype of a storage class such as `torch.FloatStorage`, or None if safetensors lacks it."""
    return BY_NAME.get(STORAGES.get(_storage_kind(storage_class), ""))


def _storage_kind(storage_class: PickleRecord) -> str:
    return storage_class.name.rpartition(".")[2].removesuffix("Storage")


class Archive(ABC):
    """A pickled object, and the storages that its tensors refer to."""

    file: File
    root: Any
    memory: int  # the most that reading it took
    root_memory: int  # of that, what the pickle took
    checksums: Checksums  # of the pickle and the storages that were asked for

    @abstractmethod
    def storage(self, key: str) -> tuple[int, int]:
        """The storage's offset in the file and its length, in bytes."""

    def _big_endian(self) -> SourceError:
        return SourceError(
            self.file,
            "the file is big-endian, which streamconv does not read",
            "Load it and save it again with PyTorch on a little-endian machine.",
        )


class ZipMember(NamedTuple):
    """One entry of a zip's central directory."""

    number: int
    header_offset: int
    size: int
    crc32: int  # zero when torch was told to skip them
    is_stored: bool  # neither compressed nor encrypted


class ZipDirectory:
    """The central directory of a torch.save zip, packed into arrays since it has an entry for each tensor.

    Members are named relative to the folder that holds `data.pkl`.
    """

    def __init__(self, file: File, start: int, length: int) -> None:
        import zipfile

        reader = _DirectoryReader(file, start, length)
        try:
            with (
                fetched(Extent(file, start + length - ZIP_END_BYTES, ZIP_END_BYTES)),
                zipfile.ZipFile(reader) as archive,
            ):
                found = archive.infolist()
            self._rows = bytearray()
            for each in found:
                is_stored = not (each.compress_type or each.flag_bits & 1)
                self._rows += _ROW.pack(each.header_offset, each.file_size, each.CRC, is_stored)
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, OverflowError, struct.error) as error:
            raise SourceError(file, f"the zip archive is truncated or damaged ({error})", SAVE_AGAIN) from None
        pickles = [m.filename for m in found if m.filename.count("/") == 1 and m.filename.endswith("/data.pkl")]
        if len(pickles) != 1:
            advice = "Unpack it, and pass the checkpoint inside as the source."
            raise SourceError(file, "the file is a zip archive that was not written by torch.save", advice)
        root = pickles[0].removesuffix("data.pkl")
        self.saved_as = root.removesuffix("/")  # torch.save gives it the file's name, without its suffix
        self.parsing_memory = reader.parsing_memory
        self._storages = array("i", [-1]) * len(found)  # by its key, each one's number among the members
        self._others: dict[str, int] = {}
        for number, each in enumerate(found):
            if each.filename.startswith(root):
                self._add(each.filename.removeprefix(root), number)

    def __len__(self) -> int:
        return len(self._storages)

    def get(self, name: str) -> ZipMember | None:
        key = self._key_in(name)
        number = self._others.get(name, -1) if key is None else self._storages[key]
        return self._at(number) if number >= 0 else None

    def under(self, prefix: str) -> Iterator[tuple[str, ZipMember]]:
        if "data/".startswith(prefix):
            yield from ((f"data/{key}", self._at(n)) for key, n in enumerate(self._storages) if n >= 0)
        yield from ((name, self._at(n)) for name, n in self._others.items() if name.startswith(prefix))

    def _add(self, name: str, number: int) -> None:
        key = self._key_in(name)
        if key is None:
            self._others[name] = number
        else:
            self._storages[key] = number

    def _key_in(self, name: str) -> int | None:
        """torch numbers its storages from zero, though releases before 1.9 used their addresses."""
        found = _STORAGE.fullmatch(name)
        return int(found[1]) if found and int(found[1]) < len(self) else None

    def _at(self, number: int) -> ZipMember:
        return ZipMember(number, *_ROW.unpack_from(self._rows, number * _ROW.size))


class _DirectoryReader(io.BufferedReader):
    """A stream that limits each read, since zipfile reads the directory in one, at whatever size the file claims."""

    def __init__(self, file: File, start: int, length: int) -> None:
        super().__init__(file.stream(start, length).detach(), 1024)
        self.file, self.parsing_memory = file, 0

    def read(self, size: int | None = -1) -> bytes:
        limits.enforce(self.file, "the zip directory's size in bytes", size or 0, limits.ZIP_DIRECTORY_BYTES)
        self._require_room(size or 0, entries=(size or 0) // _SHORTEST_ENTRY)
        data = super().read(size)
        entries = data.count(b"PK\x01\x02")
        self.parsing_memory = max(
            self.parsing_memory, costs.ZIP_ENTRY * entries + costs.ZIP_DIRECTORY_COPIES * len(data)
        )
        self._require_room(self.parsing_memory, entries)
        return data

    def _require_room(self, memory: int, entries: int) -> None:
        guard.require(self.file, memory, later=costs.TENSOR_AT_MOST * entries)


class ZipArchive(Archive):
    """The zip format of torch.save, in a range of a file: `data.pkl`, and a member for each storage."""

    def __init__(self, file: File, start: int, length: int) -> None:
        self.file, self.start, self.length = file, start, length
        self._directory = directory = ZipDirectory(file, start, length)
        self.saved_as = directory.saved_as
        self.checksums, self._has_checksum = Checksums(), bytearray(len(directory))
        self._local_headers = RecordSeries(
            file, 30, (start + member.header_offset for _, member in directory.under(""))
        )
        if directory.get("constants.pkl"):
            advice = (
                "Save its weights with torch.save(torch.jit.load(path).state_dict(), 'weights.pt'), "
                "and convert that file."
            )
            raise SourceError(file, "the file is a TorchScript program, not a state dict", advice)
        if directory.get("byteorder") and file.read(self._member("byteorder")[0], 3) == b"big":
            raise self._big_endian()
        unpickler = Unpickler(file, *self._member("data.pkl"))
        self.root = unpickler.load()
        self.root_memory = unpickler.memory
        self.memory = max(directory.parsing_memory, unpickler.memory)

    def storage(self, key: str) -> tuple[int, int]:
        return self._member(f"data/{key}")

    def members_under(self, prefix: str) -> dict[str, bytes]:
        """Return the content of the members with this prefix, up to one config file's size in all."""
        members = dict(self._directory.under(prefix))
        total = sum(member.size for member in members.values())
        limits.enforce(self.file, f"the size in bytes of the zip entries under {prefix}", total, limits.CONFIG_BYTES)
        return {name: bytes(self.file.read(*self._member(name))) for name in members}

    def only_storage(self) -> str:
        """The key of the storage of a zip that holds one tensor."""
        names = [name for name, _ in self._directory.under("data/")]
        if len(names) != 1:
            cause = (
                f"the zip archive at byte {self.start:,} should contain one tensor's storage, "
                "but does not have exactly one"
            )
            raise SourceError(self.file, cause, SAVE_AGAIN)
        return names[0].removeprefix("data/")

    def refuse_if_saved_without_data(self) -> None:
        """Refuse a file saved under `skip_data`. Its storages are holes, known only by their lack of a checksum."""
        have_checksums = {bool(member.crc32) for _, member in self._directory.under("data/") if member.size}
        pickle = self._directory.get("data.pkl")
        if pickle and pickle.crc32 and have_checksums == {False}:
            cause = "the file was saved under torch.serialization.skip_data, so it contains no weights"
            raise SourceError(self.file, cause, "Save the model again without skip_data.")

    def _member(self, name: str) -> tuple[int, int]:
        """The offset and length of a member's data. Its CRC is recorded for the engine to check."""
        member = self._directory.get(name)
        if member is None:
            raise SourceError(self.file, f"the zip archive lacks the entry {name}", SAVE_AGAIN)
        if not member.is_stored:
            cause = f"the zip entry {name} is compressed or encrypted, so it cannot be streamed"
            advice = "Load the file and save it again with PyTorch, or zip it again without compression (`zip -0`)."
            raise SourceError(self.file, cause, advice)
        # The padding that aligns the data is in the local header alone.
        inside = 0 <= member.header_offset < self.length
        local = self._local_headers.read(self.start + member.header_offset) if inside else b""
        if len(local) < 30 or not local.startswith(ZIP_MAGIC):
            raise SourceError(self.file, f"the zip archive is damaged at the entry {name}", SAVE_AGAIN)
        offset = member.header_offset + 30 + sum(struct.unpack_from("<2H", local, 26))
        if offset + member.size > self.length:
            raise SourceError(self.file, f"the file is truncated in the middle of the zip entry {name}", SAVE_AGAIN)
        if member.crc32 and not self._has_checksum[member.number]:
            self._has_checksum[member.number] = True
            self.checksums.append(
                Checksum(self.file, self.start + offset, length=member.size, crc32=member.crc32, name=name)
            )
        return self.start + offset, member.size


class LegacyArchive(Archive):
    """The pre-zip format of torch.save: five pickles, then each storage after its element count."""

    def __init__(self, file: File) -> None:
        self.file, self.checksums = file, Checksums()
        unpickler = Unpickler(file, 0, file.size, fills_range=False)
        _magic, _version, system, self.root, keys = (unpickler.load() for _ in range(5))
        self.memory = self.root_memory = unpickler.memory
        if isinstance(system, dict) and system.get("little_endian") is False:
            raise self._big_endian()
        self.storages: dict[str, tuple[int, int]] = {}
        position = unpickler.stream.tell()
        try:
            identities = (found for found in unpickler.storages or () if found[0] == "storage")
            sizes = {_text(found[2]): _storage_bytes(found) for found in identities}
            for key in map(_text, keys):
                self.storages[key] = (position + 8, sizes[key])
                position += 8 + sizes[key]
        except (LookupError, TypeError, AttributeError):
            raise SourceError(
                file, "the file's list of tensor storages is damaged or in an unknown format", SAVE_AGAIN
            ) from None
        if position != file.size:
            problem = "the file is truncated" if file.size < position else "the file is too long"
            raise SourceError(
                file, f"{problem}: its contents describe {position:,} bytes, but the file has {file.size:,}", SAVE_AGAIN
            )

    def storage(self, key: str) -> tuple[int, int]:
        if key not in self.storages:
            raise SourceError(self.file, f"the file lacks the tensor storage {key}", SAVE_AGAIN)
        return self.storages[key]


def _text(key: Any) -> str:
    if not isinstance(key, str):
        raise TypeError
    return key


def _storage_bytes(identity: tuple[Any, ...]) -> int:
    storage_class, count, view = identity[1], identity[4], identity[5]
    if view is not None or not isinstance(count, int) or count < 0:
        raise TypeError
    dtype = storage_dtype(storage_class)
    return count * (dtype.size if dtype else _OTHER_SIZES[_storage_kind(storage_class)])

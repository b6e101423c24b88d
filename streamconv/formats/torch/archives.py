"""The two containers of torch.save, zip and pre-zip: the pickled object, and where each storage's bytes lie."""

import io
import struct
from abc import ABC, abstractmethod
from typing import Any

from streamconv.core.checkpoint import Checksum
from streamconv.core.dtypes import BY_NAME, DType
from streamconv.core.files import Extent, File
from streamconv.errors import SourceError
from streamconv.formats.torch.pickles import Record, Unpickler
from streamconv.storage.read_ahead import Series, fetched
from streamconv.support import limits

ZIP_MAGIC = b"PK\x03\x04"
ZIP_END_BYTES = 2048  # enough for the directory and the end records of a zip of a few members
LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
SAVE_AGAIN = "Fetch the file again, or load it with torch and save its state_dict."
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


def storage_dtype(storage_class: Record) -> DType | None:
    return BY_NAME.get(STORAGES.get(_storage_kind(storage_class), ""))


def _storage_kind(storage_class: Record) -> str:
    return storage_class.name.rpartition(".")[2].removesuffix("Storage")


class Archive(ABC):
    """A pickled object, and the storages that its tensors refer to."""

    file: File
    root: Any
    memory: int
    checksums: dict[str, Checksum]  # of the pickle and the storages that were asked for

    @abstractmethod
    def storage(self, key: str) -> tuple[int, int]:
        """The storage's offset in the file and its length, in bytes."""

    def _big_endian(self) -> SourceError:
        return SourceError(
            self.file, "holds big-endian data", "Load and save it with torch on a little-endian machine."
        )


class ZipArchive(Archive):
    """A zip in a range of a file, with `data.pkl` and a member for each storage."""

    def __init__(self, file: File, start: int, length: int) -> None:
        import zipfile

        self.file, self.start, self.length = file, start, length
        self.checksums = {}
        try:
            end = Extent(file, start + length - ZIP_END_BYTES, ZIP_END_BYTES)
            with fetched(end), zipfile.ZipFile(_DirectoryReader(file, start, length)) as archive:
                members = archive.infolist()
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, OverflowError, struct.error) as error:
            raise SourceError(file, f"the zip is truncated or damaged ({error})", SAVE_AGAIN) from None
        pickles = [m.filename for m in members if m.filename.count("/") == 1 and m.filename.endswith("/data.pkl")]
        if len(pickles) != 1:
            raise SourceError(
                file, "is a zip, but not one from torch.save", "Unpack it, and name the checkpoint inside."
            )
        root = pickles[0].removesuffix("data.pkl")
        self.members = {m.filename.removeprefix(root): m for m in members if m.filename.startswith(root)}
        self._local_headers = Series(file, 30, (start + member.header_offset for member in members))
        if "constants.pkl" in self.members:
            advice = "Save its weights with torch.save(torch.jit.load(path).state_dict(), ...)."
            raise SourceError(file, "is a TorchScript program, not a state dict", advice)
        if "byteorder" in self.members and file.read(self._member("byteorder")[0], 3) == b"big":
            raise self._big_endian()
        offset, size = self._member("data.pkl")
        unpickler = Unpickler(file, offset, size)
        self.root = unpickler.load()
        self._identities = unpickler.storages
        self.memory = unpickler.memory + 800 * len(members)

    def storage(self, key: str) -> tuple[int, int]:
        name = f"data/{key}"
        if name not in self.members:
            raise SourceError(self.file, f"the zip lacks its member {name}", SAVE_AGAIN)
        return self._member(name)

    def members_under(self, prefix: str) -> dict[str, bytes]:
        """The content of these members, which together may be as large as one config file."""
        names = [name for name in self.members if name.startswith(prefix)]
        total = sum(self.members[name].file_size for name in names)
        limits.enforce(self.file, f"the size in bytes of its members under {prefix}", total, limits.CONFIG_BYTES)
        return {name: bytes(self.file.read(*self._member(name))) for name in names}

    def only_storage(self) -> str:
        """The key of the storage of a zip that holds one tensor."""
        if len(self._identities) != 1:
            raise SourceError(self.file, f"the zip at byte {self.start:,} has several storages, not one", SAVE_AGAIN)
        return str(self._identities[0][2])

    def refuse_if_saved_without_data(self) -> None:
        """Refuse a file saved under `skip_data`. Its storages are holes, known only by their lack of a checksum."""
        filled = [member for name, member in self.members.items() if name.startswith("data/") and member.file_size]
        if self.members["data.pkl"].CRC and filled and not any(member.CRC for member in filled):
            raise SourceError(
                self.file, "was saved under skip_data, so it holds no weights", "Save it again with them."
            )

    def _member(self, name: str) -> tuple[int, int]:
        """The offset and length of its data. Its checksum is kept, for the engine to check."""
        member = self.members[name]
        if member.compress_type or member.flag_bits & 1:
            cause = f"the member {name} is compressed or encrypted, so it cannot be read in place"
            raise SourceError(self.file, cause, "Load and save it with torch, or zip it again with `zip -0`.")
        # The padding that aligns the data is in the local header alone.
        inside = 0 <= member.header_offset < self.length
        local = self._local_headers.read(self.start + member.header_offset) if inside else b""
        if len(local) < 30 or not local.startswith(ZIP_MAGIC):
            raise SourceError(self.file, f"the zip is damaged at its member {name}", SAVE_AGAIN)
        offset = member.header_offset + 30 + sum(struct.unpack_from("<2H", local, 26))
        if offset + member.file_size > self.length:
            raise SourceError(self.file, f"is truncated inside its member {name}", SAVE_AGAIN)
        if member.CRC:  # zero when torch was told to skip them
            self.checksums[name] = Checksum(
                self.file, self.start + offset, length=member.file_size, crc32=member.CRC, name=name
            )
        return self.start + offset, member.file_size


class _DirectoryReader(io.BufferedReader):
    """A stream that limits each read, since zipfile reads the directory in one, at whatever size the file claims."""

    def __init__(self, file: File, start: int, length: int) -> None:
        super().__init__(file.stream(start, length).detach(), 1024)
        self.file = file

    def read(self, size: int | None = -1) -> bytes:
        limits.enforce(self.file, "the zip directory's size in bytes", size or 0, limits.ZIP_DIRECTORY_BYTES)
        return super().read(size)


class LegacyArchive(Archive):
    """Five pickles, then each storage behind its element count."""

    def __init__(self, file: File) -> None:
        self.file, self.checksums = file, {}
        unpickler = Unpickler(file, 0, file.size, fills_range=False)
        _magic, _version, system, self.root, keys = (unpickler.load() for _ in range(5))
        self.memory = unpickler.memory
        if isinstance(system, dict) and system.get("little_endian") is False:
            raise self._big_endian()
        self.storages: dict[str, tuple[int, int]] = {}
        position = unpickler.stream.tell()
        try:
            sizes = {_text(found[2]): _storage_bytes(found) for found in unpickler.storages if found[0] == "storage"}
            for key in map(_text, keys):
                self.storages[key] = (position + 8, sizes[key])
                position += 8 + sizes[key]
        except (LookupError, TypeError, AttributeError):
            raise SourceError(file, "its list of storages is damaged or of an unknown kind", SAVE_AGAIN) from None
        if position != file.size:
            problem = "is truncated" if file.size < position else "is oversized"
            raise SourceError(file, f"{problem}: it describes {position:,} bytes, and has {file.size:,}", SAVE_AGAIN)

    def storage(self, key: str) -> tuple[int, int]:
        if key not in self.storages:
            raise SourceError(self.file, f"lacks the storage {key}", SAVE_AGAIN)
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

"""The members of a zip from torch.save, packed, since it has one for each tensor."""

import io
import re
import struct
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from streamconv.core.files import Extent, File
from streamconv.errors import SourceError
from streamconv.storage.read_ahead import fetched
from streamconv.support import allowance, limits

ZIP_END_BYTES = 2048  # enough for the directory and the end records of a zip of a few members
SAVE_AGAIN = "Fetch the file again, or load it with torch and save its state_dict."
_ROW = struct.Struct("<qQI?")
_STORAGE = re.compile(r"data/(0|[1-9][0-9]{0,8})")
_SHORTEST_ENTRY = 56  # in the directory, of a storage
_BYTES_TO_PARSE_AN_ENTRY = 480


class Member(NamedTuple):
    number: int
    header_offset: int
    size: int
    crc32: int  # zero when torch was told to skip them
    is_stored: bool  # neither compressed nor encrypted


class Directory:
    """Members go by their names under the folder that holds `data.pkl`."""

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
            raise SourceError(file, f"the zip is truncated or damaged ({error})", SAVE_AGAIN) from None
        pickles = [m.filename for m in found if m.filename.count("/") == 1 and m.filename.endswith("/data.pkl")]
        if len(pickles) != 1:
            advice = "Unpack it, and name the checkpoint inside."
            raise SourceError(file, "is a zip, but not one from torch.save", advice)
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

    def get(self, name: str) -> Member | None:
        key = self._key_in(name)
        number = self._others.get(name, -1) if key is None else self._storages[key]
        return self._at(number) if number >= 0 else None

    def under(self, prefix: str) -> Iterator[tuple[str, Member]]:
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

    def _at(self, number: int) -> Member:
        return Member(number, *_ROW.unpack_from(self._rows, number * _ROW.size))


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
        self.parsing_memory = max(self.parsing_memory, _BYTES_TO_PARSE_AN_ENTRY * entries + 2 * len(data))
        self._require_room(self.parsing_memory, entries)
        return data

    def _require_room(self, memory: int, entries: int) -> None:
        allowance.require(self.file, memory, later=allowance.AMPLE_FOR_A_TENSOR * entries)

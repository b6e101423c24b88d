"""The configs that a single file of ours encloses, where its loaders do not look: a folder's, under their own names.

In safetensors each is an entry of the metadata, and in a PyTorch zip a member.
"""

from collections.abc import Iterable, Mapping

from streamconv.core.files import File
from streamconv.core.plans import SideFile

PREFIX = "streamconv/"


class EmbeddedFile(File):
    def __init__(self, outer: File, name: str, data: bytes) -> None:
        self.label, self.size, self.version = f"{outer}#{name}", len(data), outer.version
        self._data = data

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self._data[offset : offset + len(buffer)]

    def check_unchanged(self) -> None:
        """The file around it is checked."""


def entries_for(files: Iterable[SideFile]) -> dict[str, bytes]:
    return {PREFIX + file.name: b"".join(file.blocks()) for file in files}


def files_in(outer: File, entries: Mapping[str, bytes]) -> dict[str, File]:
    names = {key: key.removeprefix(PREFIX) for key in entries}
    return {name: EmbeddedFile(outer, name, entries[key]) for key, name in names.items()}

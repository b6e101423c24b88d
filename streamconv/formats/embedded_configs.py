"""The config files that streamconv embeds in a single-file output, where other programs' loaders ignore them.

Each is stored as `streamconv/NAME`: a metadata entry in safetensors, and a member in a PyTorch zip.
"""

from collections.abc import Iterable, Mapping

from streamconv.core.files import File
from streamconv.core.plans import SideFile

PREFIX = "streamconv/"


class EmbeddedFile(File):
    """A config file that is stored inside a weights file, and has been read into memory."""

    def __init__(self, outer: File, name: str, data: bytes) -> None:
        self.label, self.size, self.version = f"{outer}#{name}", len(data), outer.version
        self._data = data

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self._data[offset : offset + len(buffer)]

    def check_unchanged(self) -> None:
        """Do nothing, since the weights file that holds it is checked."""


def entries_for(files: Iterable[SideFile]) -> dict[str, bytes]:
    """Return the keys and contents under which these files are embedded."""
    return {PREFIX + file.name: b"".join(file.blocks()) for file in files}


def files_in(outer: File, entries: Mapping[str, bytes]) -> dict[str, File]:
    """Return the files that are embedded in `outer`, by name, given its entries under `PREFIX`."""
    names = {key: key.removeprefix(PREFIX) for key in entries}
    return {name: EmbeddedFile(outer, name, entries[key]) for key, name in names.items()}

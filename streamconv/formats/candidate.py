"""The argument of every reader's `recognises` and `read`."""

from collections.abc import Callable
from functools import cached_property

from msgspec import Struct

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.files import File, Place
from streamconv.options import Options

_HEAD_BYTES = 64


class Candidate(Struct, frozen=True, kw_only=True, dict=True):
    """A file or a folder that may be a checkpoint. The file is opened once, and only if a format looks at it."""

    place: Place
    options: Options
    read_member: Callable[[Place], Checkpoint]  # for a checkpoint of several files: reads one of them
    is_folder: bool = False
    is_member: bool = False  # then it need not be a whole model

    @cached_property
    def file(self) -> File:
        return self.place.open()

    @cached_property
    def head(self) -> bytes:
        """The file's first 64 bytes, or no bytes for a folder."""
        return b"" if self.is_folder else bytes(self.file.read(0, _HEAD_BYTES))

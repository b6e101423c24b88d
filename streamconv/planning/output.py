"""The files of a plan, however they were laid out."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from streamconv.core.config import Config
from streamconv.core.files import File
from streamconv.core.notes import Note
from streamconv.core.plans import SideFile, WeightsFile
from streamconv.planning.listing import Entry


class Output(NamedTuple):
    files: list[WeightsFile]
    config: Config
    notes: list[Note]
    side_files: list[SideFile]
    inputs: list[File]
    enclosed: Sequence[str] = ()  # the configs inside a single file
    tokenizer: str | None = None
    default_tokenizer: bool = False
    entries: Sequence[Entry] = ()  # of the source's folder, where its files were looked at in order to copy them
    with_credentials: Collection[str] = ()  # the paths of the files that are left out because they hold one
    memory: int = 0  # that making the side files takes

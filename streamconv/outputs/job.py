"""What a writer is given, and what it returns."""

from collections.abc import Collection, Sequence

from msgspec import Struct

from streamconv.core.config import Config
from streamconv.core.files import File, Place
from streamconv.core.notes import Note
from streamconv.core.plans import SideFile, WeightsFile
from streamconv.model.model import Model
from streamconv.options import Options
from streamconv.outputs.folder_entries import FolderEntry
from streamconv.outputs.target import Target


class WriteJob(Struct, frozen=True, kw_only=True):
    """A finished model, and where it is to go."""

    model: Model
    target: Target  # its tensors, under the names that --to asks for
    options: Options
    named: Place  # the source as the user gave it
    destination: str | None  # None for `inspect`, and for a `plan` without DST
    online: bool  # a tokenizer may be fetched
    scans_in_full: bool  # for credentials. `plan` and `inspect` must stay quick, however large the side files are


class LaidOut(Struct, frozen=True, kw_only=True):
    """The files of a plan. Nothing has been written yet."""

    files: list[WeightsFile]
    side_files: list[SideFile] = []
    result: list[str] = []  # what the output is, as the first lines of the summary
    notes: list[Note] = []
    config: Config | None = None  # the model's, if the writer has changed it, as with a tokenizer's ids
    inputs: list[File] = []  # that were read or are copied, beside the source's weights and configs
    enclosed: Sequence[str] = ()  # the configs inside a single file
    tokenizer: str | None = None  # where the one that is written is from
    default_tokenizer: bool = False
    entries: Sequence[FolderEntry] = ()  # of the source's folder, where its files were looked at in order to copy them
    with_credentials: Collection[str] = ()  # the paths of the files that are left out because they hold one
    memory: int = 0  # that making the side files takes

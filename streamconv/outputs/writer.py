"""What a writer is. The verbs call it in this order:

1. `claims` chooses it, by DST's name and the layout of --to, unless --format does.
2. `model_of` may take the model from the pipeline in its own way, `target_of` gives its tensors the names of --to, and
   `lay_out` turns those into files, from headers alone. The engine then writes their bytes.
3. `cross_check` may have another library open each staged file, before it is published.
4. `reopen` finds the tensors in the finished files, for `verify`.

`job.target.tensors` has the tensors to write, with a tied weight once. core/plans.py has the kinds of file:
`WeightsFile`, which may be aligned, `FramedFile` for records around each tensor, and `SideFile`.

Never write `model.config` or `model.hf_config` into a file, because they still have any credentials and the source's
dtype. A single file takes its configs from `enclose` of single_file.py, and must store all of those `entries`. A
folder takes them from `with_side_files` of hf_folder.py.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from msgspec import Struct

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.config import Config
from streamconv.core.file_names import WeightNames
from streamconv.core.files import File, Place
from streamconv.core.notes import Note
from streamconv.core.plans import Plan, SideFile, WeightsFile
from streamconv.core.tensors import dense
from streamconv.errors import SourceError
from streamconv.formats.detect import open_checkpoint
from streamconv.layout.schema import Layout, Renaming
from streamconv.memory.projection import Needs
from streamconv.model.model import Model
from streamconv.options import Options
from streamconv.outputs.folder_entries import FolderEntry
from streamconv.outputs.target import Target, make_target
from streamconv.storage.local import LocalPlace
from streamconv.transforms.pipeline import Pipeline

CONVERT_AGAIN = "Run convert again, with --overwrite."  # the advice of `reopen`


class WriteJob(Struct, frozen=True, kw_only=True):
    """A finished model, and where it is to go."""

    writer: Writer
    model: Model
    target: Target  # its tensors, under the names that --to asks for
    options: Options
    named: Place  # the source as the user gave it
    destination: str | None  # None for `inspect`, and for a `plan` without DST
    online: bool  # a tokenizer may be fetched
    scans_in_full: bool  # for credentials. `plan` and `inspect` must stay quick, however large the side files are

    @property
    def file_name(self) -> str:
        """The last part of DST, which is the name of a single file."""
        return os.path.basename(self.destination or "")


class LaidOut(Struct, frozen=True, kw_only=True):
    """The files of a plan. Nothing has been written yet."""

    files: list[WeightsFile]
    side_files: list[SideFile] = []
    result: list[str] = []  # what the output is, for the summary. By default, "one" and the writer's name
    layout: str | None = None  # the name of its tensors' layout, if --to has not chosen that
    run: str | None = None  # the command that runs the output
    settings: list[str] = []  # with which a trainer computes the same model
    subfolder: str = ""  # of DST, that has the model and its configs
    notes: list[Note] = []
    config: Config | None = None  # the model's, if the writer has changed it, as with a tokenizer's ids
    inputs: list[File] = []  # that were read or are copied, apart from the source's weights and configs
    enclosed: Sequence[str] = ()  # the configs inside a single file
    tokenizer: str | None = None  # where the one that is written is from
    default_tokenizer: bool = False
    entries: Sequence[FolderEntry] = ()  # of the source's folder, where its files were looked at in order to copy them
    with_credentials: Collection[str] = ()  # the paths of the files that are left out because they hold one
    memory: int = 0  # that making the side files takes
    needs: Needs = Needs()  # any other memory that the layout holds, or took while it was made
    reopening: int = 0  # the memory that `reopen` takes, beyond an entry for each tensor


Reopened = dict[WeightNames, Checkpoint]  # a checkpoint for each set of weights that a plan's files are `among`


def suffix(*suffixes: str) -> Callable[[str, Layout | None], bool]:
    """A `claims` for the names that end with one of these, in any letter case."""
    return lambda name, _: os.path.splitext(name)[1].lower() in suffixes


def by_its_reader(plan: Plan, path: str) -> Reopened:
    """A `reopen` for a file of a format that streamconv reads, so that its own header says where tensors are."""
    first = os.path.join(os.path.dirname(path), plan.files[0].name) if plan.is_split else path
    return {plan.files[0].among: open_checkpoint(first, Options())}


def as_planned(plan: Plan, path: str) -> Reopened:
    """A `reopen` for a single file of any format. It goes by the plan's offsets, and `verify` compares the header."""
    planned, place = plan.files[0], LocalPlace(path)
    file = place.open()
    if file.size != planned.size:
        raise SourceError(file, f"the file has {file.size:,} bytes, expected {planned.size:,}", CONVERT_AGAIN)
    tensors = {each.name: dense(file, offset, each.dtype, each.shape) for each, offset in planned.placed()}
    return {planned.among: Checkpoint(place=place, format=plan.writer, tensors=tensors, files=[file])}


class Writer(Struct, frozen=True):
    """One kind of output."""

    name: str  # as a message would call it, such as "PyTorch file"
    claims: Callable[[str, Layout | None], bool]
    lay_out: Callable[[WriteJob], LaidOut]
    reopen: Callable[[Plan, str], Reopened] = as_planned
    cross_check: Callable[[Path, WeightsFile], None] | None = None
    is_folder: bool = False  # if not, DST is the one weights file, and any side files or splits go in the same folder
    model_of: Callable[[Pipeline], Model] | None = None  # for a format with a layout of its own
    target_of: Callable[[Model, list[Layout] | Renaming], Target] = make_target
    if_different: str = ""  # its own advice for a destination whose headers are not the planned ones

"""What writers of one file share: which other files go into it, which into its folder, and which are left out."""

import os

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.file_names import CONFIG, GENERATION_CONFIG, MANIFEST
from streamconv.core.notes import Note, without_kind
from streamconv.core.plans import SideFile, WeightsFile
from streamconv.errors import DestinationError
from streamconv.formats.embedded_configs import entries_for
from streamconv.outputs.copied_files import SETTINGS
from streamconv.outputs.side_file_edits import (
    assigned_files,
    assignments_of,
    redacted_files,
    redacted_metadata,
    refuse_to_publish,
)
from streamconv.outputs.side_files import SideFiles, plan_side_files
from streamconv.outputs.summary import describe_file
from streamconv.outputs.writer import LaidOut, WriteJob, as_planned
from streamconv.support import limits
from streamconv.support.text import command_line, file_size


class Enclosure(Struct, frozen=True, kw_only=True):
    """A model's side files, sorted for a single file, after --set and without credentials."""

    side: SideFiles  # all that a folder would have
    inside: list[SideFile]
    beside: list[SideFile]
    with_credentials: set[str]  # the paths of those that are left out because they hold one
    metadata: dict[str, str]  # the source's own
    notes: list[Note]
    notes_on_metadata: list[Note]

    @property
    def entries(self) -> dict[str, bytes]:
        """What goes inside, under the names by which streamconv finds it there."""
        return entries_for(self.inside)


def enclose(job: WriteJob, side: SideFiles | None = None, tokenizer: SideFile | None = None) -> Enclosure:
    """Sort the side files, which are planned here unless they are given.

    A `tokenizer` takes the place of the model's own, and goes in the file's folder.
    """
    model, layout, side = job.model, job.target.layout, side or plan_side_files(job, in_one_file=True)
    if (count := len(job.target.tensors)) > limits.TENSORS:
        cause = f"a single file can store at most {limits.TENSORS:,} tensors, and the model has {count:,}"
        raise DestinationError(job.destination, cause, "Set DST to a folder.")
    inside, beside = {MANIFEST}, set()
    if model.has_class:
        inside |= {CONFIG, GENERATION_CONFIG, *SETTINGS}
    in_a_trainers_folder = False
    if layout and not layout.is_hf:
        inside.add(layout.config_file)
        in_a_trainers_folder = layout.saved.beside
        if in_a_trainers_folder:
            beside.add(layout.config_file)
    if tokenizer:
        others = [file for file in side.files if file not in side.tokenizer.files]
        side = replace(side, files=[tokenizer, *others], tokenizer=replace(side.tokenizer, files=[tokenizer]))
    if tokenizer or in_a_trainers_folder or job.options.tokenizer is not None:
        beside |= {file.name for file in side.tokenizer.files if "/" not in file.name}

    assignments = assignments_of(model, job.options)
    written = assigned_files([file for file in side.files if file.name in inside | beside], assignments)
    kept, notes = redacted_files(written, layout, in_full=job.scans_in_full)
    metadata, on_metadata = redacted_metadata(model, assignments)
    # What is only named in a note is no input, so it may change during the run.
    unused = [each for each in side.files if each.name not in inside | beside and each not in side.tokenizer.files]
    inputs = [each for each in side.inputs if not any(left.source is each for left in unused)]
    return Enclosure(
        side=replace(side, inputs=inputs),
        inside=[file for file in kept if file.name in inside],
        beside=[file for file in kept if file.name in beside],
        with_credentials=side.paths_left_out(inside | beside, kept),
        metadata=metadata,
        notes=notes,
        notes_on_metadata=on_metadata,
    )


def with_enclosure(job: WriteJob, file: WeightsFile, enclosure: Enclosure, notes: list[Note]) -> LaidOut:
    """The output for a file that holds the enclosure's entries and its metadata. `notes` are the writer's own."""
    options, layout, side = job.options, job.target.layout, enclosure.side
    if options.max_shard_size and file.size > options.max_shard_size:
        cause = f"DST would be a single file of {file_size(file.size)}, which is larger than --max-shard-size"
        raise DestinationError(job.destination, cause, "Remove --max-shard-size, or set DST to a folder.")
    if options.push_to_hub:
        refuse_to_publish(options.push_to_hub, [*enclosure.inside, *enclosure.beside], [enclosure.metadata])

    beside = {each.name for each in enclosure.beside}
    has_tokenizer = any(each.name in beside for each in side.tokenizer.files) or options.tokenizer not in (None, "none")
    notes = enclosure.notes + notes + (side.notes if has_tokenizer else _notes_without_tokenizer(side))
    if layout and layout.saved.file and not job.writer.claims(layout.saved.file, None):
        example = command_line([os.path.join(os.path.dirname(str(job.destination)), layout.saved.file)])
        note = (
            f"{layout.name} itself cannot load a {job.writer.name}. To write a file that it can load, set DST to "
            f"{example}"
        )
        notes.append(Note("output", note))
    return LaidOut(
        files=[file],
        result=describe_file(job.model, job.target, job.writer.name, is_readable=job.writer.reopen is not as_planned),
        config=side.config,
        notes=list(dict.fromkeys(notes)),
        side_files=enclosure.beside,
        enclosed=[each.name for each in enclosure.inside],
        inputs=side.inputs,
        tokenizer=side.tokenizer.origin if has_tokenizer else None,
        entries=side.entries,
        with_credentials=enclosure.with_credentials,
        memory=side.tokenizer.memory,
    )


def _notes_without_tokenizer(side: SideFiles) -> list[Note]:
    notes = without_kind(side.notes, "tokenizer")
    if side.tokenizer.origin and not side.tokenizer.is_default:
        note = (
            f"The tokenizer ({side.tokenizer.origin}) is not written. Add --tokenizer to write one in the same folder "
            "as DST."
        )
        notes.append(Note("tokenizer", note))
    return notes

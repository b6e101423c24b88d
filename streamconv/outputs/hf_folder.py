"""A folder of safetensors shards with their index, as transformers and other libraries load it."""

import heapq
import os
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, repeat
from math import inf

import msgspec
from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.compact import Generated
from streamconv.core.file_names import MODEL, WeightNames, is_index, is_weights_file
from streamconv.core.notes import Note
from streamconv.core.plans import Plan, SideFile, WeightsFile
from streamconv.core.tensors import Recipe
from streamconv.errors import SourceError
from streamconv.formats import index, safetensors
from streamconv.formats.detect import open_checkpoint
from streamconv.layout.schema import Layout
from streamconv.model.torchtitan import names_a_model
from streamconv.model.trainers import is_for_megatron
from streamconv.options import Options
from streamconv.outputs.safetensors_file import open_with_the_library, safetensors_file
from streamconv.outputs.side_file_edits import (
    assigned_files,
    assignments_of,
    redacted_files,
    redacted_metadata,
    refuse_to_publish,
)
from streamconv.outputs.side_files import SideFiles, plan_side_files
from streamconv.outputs.summary import describe_folder
from streamconv.outputs.writer import CONVERT_AGAIN, LaidOut, Reopened, WriteJob, Writer
from streamconv.support.text import command_line

DEFAULT_SHARD_SIZE = 5 * 10**9


def _lay_out(job: WriteJob) -> LaidOut:
    """The shards of the model and of each component, and their side files."""
    model, target, options = job.model, job.target, job.options
    assignments = assignments_of(model, options)
    files, indexes, notes, all_metadata = list[WeightsFile](), [], [], []

    for folder, each in model.parts.items():
        tensors = each.tensors if folder else target.tensors
        if not tensors:
            continue
        names, limit = WeightNames(), float(options.max_shard_size or DEFAULT_SHARD_SIZE)
        if each.library and (folder or not target.renaming):
            is_asked_for = each.loader is None and options.max_shard_size is not None
            names, limit = each.library.weights, limit if each.library.reads_shards or is_asked_for else inf
        metadata, removals = redacted_metadata(each, assignments)
        own = _shards(tensors.values(), names, limit, metadata)
        files += own
        notes += removals
        all_metadata.append(metadata)
        if len(own) > 1 or names.stem == MODEL:
            indexes.append(_index(own))
        if limit == inf and options.max_shard_size and own[0].size > options.max_shard_size:
            notes.append(
                Note("output", f"{own[0].name} is not split, because its library can load only a single file.")
            )
    folder_of = with_side_files(job, plan_side_files(job), files, all_metadata)
    return replace(
        folder_of,
        result=describe_folder(model, target),
        side_files=folder_of.side_files + indexes,
        notes=list(dict.fromkeys(folder_of.notes + notes)) + _notes_on_a_folder(job.destination, target.layout),
    )


def with_side_files(
    job: WriteJob, side: SideFiles, files: list[WeightsFile], metadata: list[dict[str, str]]
) -> LaidOut:
    """A folder of these weights, with the side files as --set has edited them and without any credentials."""
    edited = assigned_files(side.files, assignments_of(job.model, job.options))
    side_files, notes = redacted_files(edited, job.target.layout, in_full=job.scans_in_full)
    if job.options.push_to_hub:
        refuse_to_publish(job.options.push_to_hub, side_files, metadata)
    return LaidOut(
        files=files,
        config=side.config,
        notes=side.notes + notes,
        side_files=side_files,
        inputs=side.inputs,
        tokenizer=side.tokenizer.origin,
        default_tokenizer=side.tokenizer.is_default,
        entries=side.entries,
        with_credentials=side.paths_left_out([file.name for file in side.files], side_files),
        memory=side.tokenizer.memory,
    )


def _shards(tensors: Iterable[Recipe], names: WeightNames, limit: float, metadata: dict[str, str]) -> list[WeightsFile]:
    """Split as huggingface_hub does: in order, with a tensor over the limit in a shard of its own."""
    groups: list[list[Recipe]] = []
    current: list[Recipe] = []
    size = 0
    for tensor in tensors:
        if tensor.nbytes > limit:
            groups.append([tensor])
            continue
        if size + tensor.nbytes > limit:
            groups.append(current)
            current, size = [], 0
        current.append(tensor)
        size += tensor.nbytes
    if current:
        groups.append(current)
    files = (safetensors_file(names.shard(n, len(groups)), group, metadata) for n, group in enumerate(groups, 1))
    return [replace(file, among=names) for file in files]


def _index(files: list[WeightsFile]) -> SideFile:
    """The index of one set of shards."""
    return SideFile(files[0].among.index, Generated(partial(_index_pieces, files)))


def _index_pieces(files: list[WeightsFile]) -> Iterator[bytes]:
    total = sum(file.size - len(file.header) for file in files)
    yield b'{\n  "metadata": {\n    "total_size": %d\n  },\n  "weight_map": {' % total
    separator = b""
    for name, home in heapq.merge(*map(_homes, files)):
        yield b"%s\n    %s: %s" % (separator, msgspec.json.encode(name), home)
        separator = b","
    yield b"\n  }\n}\n"


def _homes(file: WeightsFile) -> Iterator[tuple[str, bytes]]:
    """Its tensors' names in order, each with its own as JSON."""
    home = msgspec.json.encode(file.name.removeprefix(file.among.folder))
    return zip(sorted(tensor.name for tensor in file.tensors), repeat(home))


def _notes_on_a_folder(destination: str | None, layout: Layout | None) -> list[Note]:
    """Where a folder of safetensors may not be what its user expects."""
    notes = []
    if layout and layout.saved.file:
        example = command_line([os.path.join(destination or "DIR", layout.saved.file)])
        notes.append(
            f"{layout.name} itself cannot load a safetensors folder. To write a file that it can load, set DST to "
            f"{example}"
        )
    if layout and (is_for_megatron(layout) or names_a_model(layout)):
        notes.append(
            f"{layout.name} itself cannot load a safetensors folder. To write a checkpoint that it can load, add "
            "--format dcp"
        )
    return [Note("output", note) for note in notes]


def _reopen(plan: Plan, path: str) -> Reopened:
    """Each set of weights, by its index if it has one. Its shards may be cut anywhere."""
    sets = {}
    for names in dict.fromkeys(file.among for file in plan.files):
        has_index = names.stem == MODEL or os.path.exists(os.path.join(path, names.index))
        sets[names] = open_checkpoint(os.path.join(path, names.index if has_index else names.single), Options())
        _check_shards(plan, names, sets[names])
    return sets


def _check_shards(plan: Plan, names: WeightNames, stored: Checkpoint) -> None:
    """Check the index against the shards that are there, and that a loader finds no other weights."""
    folder, shards, own = stored.folder, stored.files, {stored.place.name}
    if is_index(stored.place.name):
        listing, *shards = stored.files
        document = index.read_index(listing)
        if unlisted := stored.names_beyond(chain(*document.shards.values())):
            raise SourceError(listing, "the index does not list these stored tensors:", CONVERT_AGAIN, unlisted)
        total = sum(tensor.nbytes for tensor in stored.tensors.values())
        if document.total_size != total:
            raise SourceError(listing, f"the index should have a total_size of {total} in its metadata", CONVERT_AGAIN)
        own.update(document.shards)
    for shard in shards:
        if safetensors.read_metadata(shard).get("format") != "pt":
            raise SourceError(shard, 'this shard lacks the metadata "format": "pt"', CONVERT_AGAIN)
    carried = {side.name for side in plan.side_files}
    others = (name for name in folder.names() if name not in own and names.folder + name not in carried)
    if strays := [name for name in others if is_weights_file(name)]:
        cause = "this folder has weights that its index does not list, and that a loader may read instead:"
        raise SourceError(folder, cause, CONVERT_AGAIN, strays)


HF_FOLDER = Writer("folder", lambda *_: True, _lay_out, _reopen, open_with_the_library, is_folder=True)

"""A folder of safetensors shards with their index, as transformers and other libraries load it."""

import heapq
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import repeat
from math import inf

import msgspec

from streamconv.core.compact import Generated
from streamconv.core.file_names import MODEL, WeightNames
from streamconv.core.notes import Note
from streamconv.core.plans import SideFile, WeightsFile
from streamconv.core.tensors import Recipe
from streamconv.errors import LayoutError
from streamconv.formats import safetensors
from streamconv.outputs.assignments import assigned_files, assignments_of
from streamconv.outputs.container import notes_on_a_folder
from streamconv.outputs.job import LaidOut, WriteJob
from streamconv.outputs.redact import redacted_files, redacted_metadata, refuse_to_publish
from streamconv.outputs.side_files import plan_side_files

DEFAULT_SHARD_SIZE = 5 * 10**9


def hf_folder(job: WriteJob) -> LaidOut:
    """The shards of the model and of each component, and their side files."""
    model, target, options = job.model, job.target, job.options
    assignments = assignments_of(model, options)
    side = plan_side_files(job)
    side_files, notes = redacted_files(
        assigned_files(side.files, assignments), target.layout, in_full=job.scans_in_full
    )
    files, notes, all_metadata = list[WeightsFile](), side.notes + notes, []

    for folder, each in model.parts.items():
        tensors = each.tensors if folder else target.tensors
        if not tensors:
            continue
        names, limit = WeightNames(), float(options.max_shard_size or DEFAULT_SHARD_SIZE)
        if each.library and (folder or not target.renaming):
            is_asked_for = each.loader is None and options.max_shard_size is not None
            names, limit = each.library.weights, limit if each.library.reads_shards or is_asked_for else inf
        metadata, removals = redacted_metadata({} if each.is_mapped else each.source.checkpoint.metadata, assignments)
        own = shards(tensors.values(), names, limit, metadata)
        files += own
        notes += removals
        all_metadata.append(metadata)
        if len(own) > 1 or names.stem == MODEL:
            side_files.append(_index(own))
        if limit == inf and options.max_shard_size and own[0].size > options.max_shard_size:
            notes.append(Note("output", f"{own[0].name} is not split, as its library reads only one file."))
    if options.push_to_hub:
        refuse_to_publish(options.push_to_hub, side_files, all_metadata)
    return LaidOut(
        files=files,
        config=side.config,
        notes=list(dict.fromkeys(notes)) + notes_on_a_folder(job.destination, target.layout),
        side_files=side_files,
        inputs=side.inputs,
        tokenizer=side.tokenizer.origin,
        default_tokenizer=side.tokenizer.is_default,
        entries=side.entries,
        with_credentials=side.paths_left_out([file.name for file in side.files], side_files),
        memory=side.tokenizer.memory,
    )


def shards(tensors: Iterable[Recipe], names: WeightNames, limit: float, metadata: dict[str, str]) -> list[WeightsFile]:
    """Split as huggingface_hub does: in order, with a tensor over the limit in a shard of its own."""
    groups: list[list[Recipe]] = []
    current: list[Recipe] = []
    size = 0
    for tensor in tensors:
        if tensor.name == safetensors.METADATA:
            raise LayoutError(tensor.name, "safetensors reserves this name", "Rename the tensor, or give --drop.")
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
    files = []
    for number, group in enumerate(groups, 1):
        ordered = tuple(sorted(group, key=lambda tensor: -tensor.dtype.size))  # so that every tensor is aligned
        header = safetensors.header(ordered, metadata)
        files.append(WeightsFile(names.shard(number, len(groups)), header, ordered, among=names))
    return files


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

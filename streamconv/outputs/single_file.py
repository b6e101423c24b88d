"""A destination that is one file: which of a folder's other files go into it, which beside it, and which nowhere."""

import os
import shlex
from math import inf

from msgspec.structs import replace

from streamconv.core.file_names import CONFIG, GENERATION_CONFIG, MANIFEST, WeightNames
from streamconv.core.notes import Note, without_kind
from streamconv.core.plans import SideFile, WeightsFile
from streamconv.errors import DestinationError
from streamconv.formats import embedded_configs
from streamconv.mapping.expressing import config_document
from streamconv.mapping.rules import Saved
from streamconv.model.model import Model
from streamconv.outputs import copied_files, hf_folder
from streamconv.outputs.assignments import assigned_files, assignments_of
from streamconv.outputs.container import Container, named_by
from streamconv.outputs.job import LaidOut, WriteJob
from streamconv.outputs.nanogpt_meta import Dataset, dataset_for
from streamconv.outputs.redact import notes_on_removed, redacted_files, redacted_metadata, refuse_to_publish
from streamconv.outputs.side_files import SideFiles, plan_side_files
from streamconv.outputs.target import Target, state_dict_of
from streamconv.outputs.torch_file import torch_file
from streamconv.support import limits
from streamconv.support.privacy import without_secrets
from streamconv.support.text import file_size, listed

_NAME_A_FOLDER = "Name a folder as DST."


def one_file(job: WriteJob, container: Container) -> LaidOut:
    """The file and what goes beside it."""
    model, target, options, destination = job.model, job.target, job.options, str(job.destination)
    side = plan_side_files(job, in_one_file=True)
    saved = target.layout.saved if target.layout else Saved()
    _require_one_set(model, target, destination)
    dataset = Dataset()
    if saved.dataset and container is Container.TORCH:
        dataset = dataset_for(model.source.checkpoint, side, destination)
    if saved.dataset and dataset.name:
        saved = replace(saved, extras=saved.extras | {saved.dataset: {"dataset": dataset.name}})
    inside, beside = _places(job, side)
    if dataset.table:
        side = _with_only(dataset.table, side)
        beside.add(dataset.table.name)
    assignments = assignments_of(model, options)
    written = assigned_files([file for file in side.files if file.name in inside | beside], assignments)
    kept, notes = redacted_files(written, target.layout, in_full=job.scans_in_full)
    entries = embedded_configs.entries_for(file for file in kept if file.name in inside)
    stored = {} if model.is_mapped else model.source.checkpoint.metadata
    metadata, of_metadata = redacted_metadata(stored, assignments)

    name, notes = os.path.basename(destination), [*notes, *dataset.notes]
    if container is Container.TORCH:
        settings = config_document(target.layout, side.config) if target.layout and saved.config else {}
        (settings, extras), removed = without_secrets([settings, saved.extras])
        notes += notes_on_removed(name, removed)
        file = torch_file(name, state_dict_of(model, target), replace(saved, extras=extras), settings, entries)
        if lost := sorted(metadata.keys() - {"format"}):
            notes.append(Note("output", f"Not written, as a PyTorch file has no metadata: {listed(lost)}"))
        if saved.adamw is not None:
            notes.append(
                Note(
                    "output",
                    "Its optimizer is a fresh AdamW with the trainer's default settings, so training starts anew.",
                )
            )
    else:
        file = _safetensors_file(name, target, metadata, entries)
        notes += of_metadata
    if options.max_shard_size and file.size > options.max_shard_size:
        cause = f"names one file, which would take {file_size(file.size)}, more than --max-shard-size"
        raise DestinationError(destination, cause, "Leave that out, or name a folder.")
    if options.push_to_hub:
        refuse_to_publish(options.push_to_hub, kept, [] if container is Container.TORCH else [metadata])

    has_tokenizer = any(each.name in beside for each in side.tokenizer.files) or options.tokenizer not in (None, "none")
    notes += _notes_on_the_rest(side, has_tokenizer=has_tokenizer)
    if target.layout and saved.file and named_by(saved.file) is not container:
        example = shlex.quote(os.path.join(os.path.dirname(destination), saved.file))
        notes.append(
            Note(
                "output",
                f"{target.layout.name}'s own code does not open a {container.value}. For that, name DST {example}",
            )
        )
    # What is only named in a note is no input, so it may change during the run.
    carried = [each for each in side.files if each.name not in inside | beside and each not in side.tokenizer.files]
    return LaidOut(
        files=[file],
        config=side.config,
        notes=list(dict.fromkeys(notes)),
        side_files=[each for each in kept if each.name in beside],
        enclosed=[each.name for each in kept if each.name in inside],
        inputs=[each for each in side.inputs if not any(left.source is each for left in carried)],
        tokenizer=side.tokenizer.origin if has_tokenizer else None,
        entries=side.entries,
        with_credentials=side.paths_left_out(inside | beside, kept),
        memory=side.tokenizer.memory,
    )


def _require_one_set(model: Model, target: Target, destination: str) -> None:
    if model.components:
        parts = list(model.components)
        advice = "Name a folder as DST, or one part's weights as SRC."
        raise DestinationError(destination, "names one file, and the source has weights in these parts:", advice, parts)
    if len(target.tensors) > limits.TENSORS:
        cause = f"names one file, and {len(target.tensors):,} tensors are past the limit of {limits.TENSORS:,} for that"
        raise DestinationError(destination, cause, _NAME_A_FOLDER)


def _places(job: WriteJob, side: SideFiles) -> tuple[set[str], set[str]]:
    """The names of the side files that are enclosed, and of those that are written beside it."""
    model, target = job.model, job.target
    inside, beside = {MANIFEST}, set()
    if model.is_mapped or model.hf_config is not None:
        inside |= {CONFIG, GENERATION_CONFIG, *copied_files.SETTINGS}
    in_a_trainers_folder = False
    if target.layout and not target.layout.is_hf:
        inside.add(target.layout.config_file)
        in_a_trainers_folder = target.layout.saved.beside
        if in_a_trainers_folder:
            beside.add(target.layout.config_file)
    if in_a_trainers_folder or job.options.tokenizer is not None:
        beside |= {file.name for file in side.tokenizer.files if "/" not in file.name}
    return inside, beside


def _with_only(tokenizer: SideFile, side: SideFiles) -> SideFiles:
    """The side files, with this one in place of the tokenizer's."""
    others = [file for file in side.files if file not in side.tokenizer.files]
    return replace(side, files=[tokenizer, *others], tokenizer=replace(side.tokenizer, files=[tokenizer]))


def _safetensors_file(name: str, target: Target, metadata: dict[str, str], entries: dict[str, bytes]) -> WeightsFile:
    metadata = metadata | {key: data.decode(errors="replace") for key, data in entries.items()}
    if 2 * sum(map(len, entries.values())) > limits.METADATA_BYTES:  # quotes and line ends are escaped
        raise DestinationError(name, "has no room in its metadata for so large a config", _NAME_A_FOLDER)
    (file,) = hf_folder.shards(target.tensors.values(), WeightNames(), inf, metadata)
    return replace(file, name=name)


def _notes_on_the_rest(side: SideFiles, *, has_tokenizer: bool) -> list[Note]:
    if has_tokenizer:
        return side.notes
    notes = without_kind(side.notes, "tokenizer")
    if side.tokenizer.origin and not side.tokenizer.is_default:
        notes.append(
            Note("output", f"The tokenizer, {side.tokenizer.origin}, is not written. --tokenizer puts one beside DST.")
        )
    return notes

"""Read a torch.save file: its weights, and any config that was saved with them."""

from math import prod

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.compact import Derived
from streamconv.core.files import File, Place
from streamconv.core.notes import Note
from streamconv.errors import SourceError
from streamconv.formats import embedded_configs
from streamconv.formats.candidate import Candidate
from streamconv.formats.discovery.trainer_state import is_weight
from streamconv.formats.torch import objects, state_dicts
from streamconv.formats.torch.archives import LEGACY_MAGIC, SAVE_AGAIN, ZIP_MAGIC, Archive, LegacyArchive, ZipArchive
from streamconv.formats.torch.objects import PickleRecord
from streamconv.formats.torch.one_rank import NAME_THE_RANKS, OneRankError, refuse_one_rank, require_own_rank
from streamconv.formats.torch.pickled_configs import pickled_configs, saved_settings
from streamconv.formats.torch.tensor_records import Unreadable, apparent_shape, is_one_ranks_slice, is_tensor, locate
from streamconv.memory import costs, guard


def recognises(candidate: Candidate) -> bool:
    """Return whether the file is a zip, or begins with the magic number of torch's pre-zip format."""
    head = candidate.head
    return head.startswith(ZIP_MAGIC) or (head.startswith(b"\x80") and LEGACY_MAGIC in head)


def read(candidate: Candidate) -> Checkpoint:
    """Read the pickle of a torch.save file, and locate its weights."""
    return read_archive(candidate, open_archive(candidate.file))


def read_archive(candidate: Candidate, archive: Archive, usual_key: str | None = None) -> Checkpoint:
    """Locate the weights under --key, or else under the trainer's `usual_key`, or else under the likeliest key."""
    file = archive.file
    records = objects.leaves(file, archive.root)
    others = {path: value for path, value in records.items() if not is_tensor(value)}
    for path in others:
        del records[path]
    choosing = archive.root_memory + costs.TENSOR_PATH * len(records)
    guard.require(file, choosing, later=costs.TENSOR_AT_MOST * len(records))
    shapes = Derived(records, lambda path: apparent_shape(records[path]))
    settings = saved_settings(archive.root)
    notes: list[Note] = []
    if not candidate.is_member:
        notes = refuse_one_rank(candidate.place, archive.root, settings.configs, shapes, candidate.options.ignore_key)
    selection = state_dicts.select(
        file,
        sizes=Derived(records, lambda path: prod(shapes[path])),
        others=others,
        key=usual_key if candidate.options.key is None else candidate.options.key,
        is_member=candidate.is_member,
    )
    is_nested = selection.root != state_dicts.WHOLE

    guard.require_for_tensors(file, len(selection.names), choosing)
    tensors, dropped, unreadable = {}, dict(selection.left_out), {}
    for name, path in selection.names.items():
        value = records[path] if path in records else others[path]
        if state_dicts.is_extra_state(name):
            dropped[name] = "a module's extra state, not a weight"
        elif is_one_ranks_slice(value) and not candidate.is_member:
            cause = f"the file is only one rank of several: {name} is one rank's slice of a DTensor or a ShardedTensor"
            raise OneRankError(file, cause, NAME_THE_RANKS)
        elif is_tensor(value):
            try:
                tensors[name] = locate(name, value, archive)
            except Unreadable as reason:
                unreadable[name] = str(reason)
        elif isinstance(value, PickleRecord) and (is_weight(name) or _wraps_a_tensor(value)):
            unreadable[name] = (
                f"an object that can only be rebuilt by running {value.name}, "
                "and streamconv runs no code from a checkpoint"
            )
        elif name.endswith(".weight_format") and isinstance(value, str) and value != "row":  # of older bitsandbytes
            unreadable[name] = "a marker that bitsandbytes stored the weight in a GPU-specific order"
        else:
            dropped[name if is_nested else path[0]] = "not a tensor"

    pickled = pickled_configs(file, archive.root, selection.root)
    if is_nested and selection.root != usual_key:
        notes.append(Note("source", f"Using the weights under the key `{selection.root}`."))
    reused = costs.TENSOR_AT_LEAST * len(tensors)  # the table takes the place of the zip's directory
    entries = archive.members_under(embedded_configs.PREFIX) if isinstance(archive, ZipArchive) else {}
    return Checkpoint(
        place=candidate.place,
        format="PyTorch zip" if isinstance(archive, ZipArchive) else "PyTorch pre-zip",
        tensors=tensors,
        files=[file],
        configs=pickled.configs + settings.configs,
        enclosed=embedded_configs.files_in(file, entries),
        generation=pickled.generation,
        wrapped=selection.wrapped_among(tensors),
        dropped=dropped,
        unreadable=unreadable,
        checksums=archive.checksums,
        notes=notes + pickled.notes + settings.notes,
        parsing_memory=max(choosing - costs.TENSOR_PATH * len(tensors), archive.memory - reused),
    )


def read_verbatim(place: Place) -> Checkpoint:
    """Locate every tensor of a file with one state dict, keeping wrappers in the names. `verify` uses this."""
    archive = open_archive(place.open())
    leaves = objects.leaves(archive.file, archive.root)
    tensors = {}
    for path, value in leaves.items():
        if is_tensor(value):
            try:
                tensors[path[-1]] = locate(path[-1], value, archive)
            except Unreadable as reason:
                raise SourceError(place, f"{path[-1]} is {reason}", SAVE_AGAIN) from None
    return Checkpoint(place=place, format="PyTorch", tensors=tensors, files=[archive.file], checksums=archive.checksums)


def open_archive(file: File) -> Archive:
    """Parse a torch.save file's container and pickle. Refuse one that has no data, or was saved as another rank."""
    if file.read(0, 4) != ZIP_MAGIC:
        return LegacyArchive(file)
    archive = ZipArchive(file, 0, file.size)
    archive.refuse_if_saved_without_data()
    require_own_rank(file, archive.saved_as)
    return archive


def _wraps_a_tensor(record: PickleRecord) -> bool:
    return any(map(is_tensor, (*(record.args or ()), *record.fields.values())))

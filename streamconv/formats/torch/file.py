"""A torch.save file: its weights, and whatever config was saved with them."""

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.files import File
from streamconv.formats.candidate import Candidate
from streamconv.formats.torch import objects, state_dicts
from streamconv.formats.torch.archives import LEGACY_MAGIC, ZIP_MAGIC, Archive, LegacyArchive, ZipArchive
from streamconv.formats.torch.configs import saved_configs
from streamconv.formats.torch.pickles import Record
from streamconv.formats.torch.tensors import Unreadable, element_count, is_tensor, locate


def recognises(candidate: Candidate) -> bool:
    head = candidate.head
    return head.startswith(ZIP_MAGIC) or (head.startswith(b"\x80") and LEGACY_MAGIC in head)


def read(candidate: Candidate) -> Checkpoint:
    file = candidate.file
    archive = _open_archive(file)
    leaves = objects.leaves(file, archive.root)
    sizes = {path: element_count(value) for path, value in leaves.items() if is_tensor(value)}
    others = [path for path in leaves if path not in sizes]
    selection = state_dicts.select(file, sizes, others, candidate.options.key)
    is_nested = selection.root != state_dicts.WHOLE

    tensors, dropped, unreadable = {}, dict(selection.left_out), {}
    for name, path in selection.names.items():
        value = leaves[path]
        if state_dicts.is_extra_state(name):
            dropped[name] = "a module's extra state, not a weight"
        elif is_tensor(value):
            try:
                tensors[name] = locate(name, value, archive)
            except Unreadable as reason:
                unreadable[name] = str(reason)
        elif isinstance(value, Record) and (name.endswith(("weight", "bias")) or _wraps_a_tensor(value)):
            unreadable[name] = f"an object that only running {value.name} could rebuild"
        else:
            dropped[name if is_nested else path[0]] = "not a tensor"

    saved = saved_configs(file, archive.root, selection.root)
    notes = [f"The weights are those under `{selection.root}`."] if is_nested else []
    return Checkpoint(
        place=candidate.place,
        format="PyTorch zip" if isinstance(archive, ZipArchive) else "PyTorch pre-zip",
        tensors=tensors,
        files=[file],
        configs=saved.configs,
        wrapped=selection.wrapped,
        dropped=dropped,
        unreadable=unreadable,
        checksums=list(archive.checksums.values()),
        notes=notes + saved.notes,
        parsing_memory=archive.memory,
    )


def _open_archive(file: File) -> Archive:
    if file.read(0, 4) != ZIP_MAGIC:
        return LegacyArchive(file)
    archive = ZipArchive(file, 0, file.size)
    archive.refuse_if_saved_without_data()
    return archive


def _wraps_a_tensor(record: Record) -> bool:
    return any(map(is_tensor, (*(record.args or ()), *record.fields.values())))

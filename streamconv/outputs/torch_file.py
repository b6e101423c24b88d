"""One PyTorch file, in the shape in which its trainer saves."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from streamconv.core.compact import without
from streamconv.core.file_names import is_pickled, library_weights
from streamconv.core.notes import Note
from streamconv.core.plans import Plan, WeightsFile
from streamconv.core.tensors import Recipe, Stored
from streamconv.errors import SourceError
from streamconv.formats.torch.file import read_verbatim
from streamconv.formats.torch.save import require_dtypes, state_dict_pickle, torch_zip
from streamconv.layout.config.write import config_document
from streamconv.layout.schema import Layout, SaveFormat
from streamconv.outputs.nanogpt_meta import Dataset, dataset_for
from streamconv.outputs.side_file_edits import notes_on_lost_metadata, notes_on_removed
from streamconv.outputs.side_files import plan_side_files
from streamconv.outputs.single_file import enclose, with_enclosure
from streamconv.outputs.target import state_dict_of
from streamconv.outputs.writer import CONVERT_AGAIN, LaidOut, Reopened, WriteJob, Writer, suffix
from streamconv.storage.local import LocalPlace
from streamconv.support.privacy import without_secrets

_SUFFIX = suffix(".pt", ".pth")


def _claims(name: str, layout: Layout | None) -> bool:
    """pytorch_model.bin is one too, but llm.c's model.bin is not."""
    return _SUFFIX(name, layout) or (is_pickled(name) and library_weights(name) is not None)


def _lay_out(job: WriteJob) -> LaidOut:
    layout, side = job.target.layout, plan_side_files(job, in_one_file=True)
    saved = layout.saved if layout else SaveFormat()
    dataset = dataset_for(job.model.source.checkpoint, side, str(job.destination)) if saved.dataset else Dataset()
    extras = (
        saved.extras | {saved.dataset: {"dataset": dataset.name}} if saved.dataset and dataset.name else saved.extras
    )
    enclosure = enclose(job, side, dataset.table)
    settings = config_document(layout, side.config) if layout and saved.config else {}
    (settings, extras), removed = without_secrets([settings, extras])
    tensors = state_dict_of(job.model, job.target)
    file = _zip_of(job.file_name, tensors, replace(saved, extras=extras), settings, enclosure.entries)

    notes = [*dataset.notes, *notes_on_removed(job.file_name, removed)]
    notes += notes_on_lost_metadata(job.writer.name, enclosure.metadata)
    if saved.adamw is not None:
        note = (
            "The optimizer state is a new AdamW with the trainer's default settings, so training will start from the "
            "first step."
        )
        notes.append(Note("output", note))
    return with_enclosure(job, file, replace(enclosure, metadata={}), notes)


def _reopen(plan: Plan, path: str) -> Reopened:
    """Names that share another's bytes are checked to do so, and left out."""
    file, stored = plan.files[0], read_verbatim(LocalPlace(path))
    for name, first in file.shared.items():
        if name not in stored.tensors or stored.tensors[name] != stored.tensors.get(first):
            raise SourceError(path, f"{name} should share the storage of {first}", CONVERT_AGAIN)
    return {file.among: replace(stored, tensors=without(stored.tensors, file.shared))}


def _zip_of(
    name: str, tensors: Mapping[str, Recipe], saved: SaveFormat, settings: dict[str, Any], enclosed: Mapping[str, bytes]
) -> WeightsFile:
    """The file of these tensors, with what `saved` adds to them. `settings` is the config in the trainer's keys."""
    require_dtypes(name, tensors)
    shared = _shared(tensors)
    stored = tuple(tensor for key, tensor in tensors.items() if key not in shared)
    others = dict(saved.extras)
    if saved.config:
        others[saved.config] = settings
    if saved.adamw is not None:
        others["optimizer"] = _fresh_adamw(saved.adamw, stored)
    pickled = state_dict_pickle(_with_storages(tensors, shared), saved.weights, others)
    return torch_zip(name, pickled, enclosed, stored, shared)


def _with_storages(tensors: Mapping[str, Recipe], shared: dict[str, str]) -> Iterator[tuple[str, Recipe, int]]:
    """Each name and tensor with the number of its storage, which a shared one takes from its original."""
    originals = dict.fromkeys(shared.values(), 0)  # only their numbers are kept, to spare memory
    number = 0
    for name, tensor in tensors.items():
        if name in shared:
            yield name, tensor, originals[shared[name]]
            continue
        if name in originals:
            originals[name] = number
        yield name, tensor, number
        number += 1


def _shared(tensors: Mapping[str, Recipe]) -> dict[str, str]:
    """The tensors that are made of the same bytes as an earlier one, such as a tied head, each with that one's name."""
    first: dict[int, Recipe] = {}  # by a hash, which takes less memory than what it is of
    shared = {}
    for name, tensor in tensors.items():
        if not tensor.parts or not tensor.nbytes:  # zeros that stand for two biases must not become one bias
            continue
        source, pair = tensor.parts[0].tensor, tensor.parts[0].pair
        origin = source.chunks[0] if isinstance(source, Stored) else tensor.parts[0].name
        earlier = first.setdefault(hash((origin, pair)), tensor)
        if earlier is not tensor and _making(earlier) == _making(tensor):
            shared[name] = earlier.name
    return shared


def _making(tensor: Recipe) -> object:
    return tensor.dtype, tensor.shape, [(part.tensor, part.pair) for part in tensor.parts]


def _fresh_adamw(settings: dict[str, Any], parameters: tuple[Recipe, ...]) -> dict[str, Any]:
    """The state of an AdamW before its first step, with matrices in a group that decays and vectors in another."""
    matrices = sum(len(parameter.shape) > 1 for parameter in parameters)
    decayed = settings | {"params": list(range(matrices))}
    others = settings | {"weight_decay": 0.0, "params": list(range(matrices, len(parameters)))}
    return {"state": {}, "param_groups": [decayed, others]}


TORCH_FILE = Writer("PyTorch file", _claims, _lay_out, _reopen)

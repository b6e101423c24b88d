"""Find the signs that ranks are missing, though the slices that are there leave no gap.

The files record neither the number of ranks nor a tensor's whole shape. So without its last ranks a checkpoint looks
like that of a smaller model. A rank's number may also be absent rightly, since torch saves what several ranks hold on
only one of them, and a rank that is left with nothing writes no file.
"""

import re
from collections.abc import Iterator, Mapping

from streamconv.core.files import Place
from streamconv.core.names import with_wildcards
from streamconv.core.tensors import Stored
from streamconv.formats.discovery.completeness import UNFINISHED_STEP
from streamconv.formats.distributed.safetensors.files import (
    HF_METADATA,
    RankFile,
    folders_of_the_step,
    has_torchs_name,
)
from streamconv.storage.documents import read_document

_NORM = re.compile(r"(?:norm|\bln_\w+)\.weight$")
# In any model, the first axis of some tensor on the left is as long as the second axis of some tensor on the right.
_SAME_WIDTH = (
    (_NORM, re.compile("")),
    (re.compile(r"\.lora_A\."), re.compile(r"\.lora_B\.")),
)
_LAYER = re.compile(r"(?P<stack>.*?)\.(?P<number>\d{1,9})\.(?P<rest>\D.*\..+)")
_OPTIMIZERS_RANK = re.compile(r"__(\d{1,9})_0\.distcp")
_TENSOR_LIST = "fqn_to_file_index_mapping.json"
_MAY_BE_TIED = "lm_head.weight"


def proofs(tensors: Mapping[str, Stored]) -> Iterator[str]:
    """Yield each thing that these joined tensors show, and that the tensors of a whole model would not."""
    for outputs, inputs in _SAME_WIDTH:
        rows = {name: tensor.shape[0] for name, tensor in tensors.items() if tensor.shape and outputs.search(name)}
        columns = {tensor.shape[1] for name, tensor in tensors.items() if tensor.shape[1:] and inputs.search(name)}
        if rows and columns and columns.isdisjoint(rows.values()):
            name = max(rows, key=rows.__getitem__)
            yield f"{name} has only {rows[name]:,} rows, and no weight matrix has that input size"
    most_cut: dict[str, str] = {}
    for name in sorted(tensors, key=lambda name: len(tensors[name].chunks), reverse=True):
        other = most_cut.setdefault(with_wildcards(name), name)
        own, others = tensors[name], tensors[other]
        is_shorter = len(own.chunks) < len(others.chunks) and own.shape != others.shape
        if is_shorter and {chunk.box for chunk in own.chunks} < {chunk.box for chunk in others.chunks}:
            yield f"{name} has only {len(own.chunks):,} of the {len(others.chunks):,} slices that {other} has"


def doubts(folder: Place, files: list[RankFile], tensors: Mapping[str, Stored]) -> Iterator[str]:
    """Yield each sign of a missing rank that some whole models show too."""
    yield from in_the_names(files, is_cut=any(len(tensor.chunks) > 1 for tensor in tensors.values()))
    for above in folders_of_the_step(folder):
        if above.has(UNFINISHED_STEP):
            yield f"{above / UNFINISHED_STEP} marks the save as unfinished"
    if (world := _optimizers_ranks(folder)) > files[-1].rank:
        yield f"the optimizer was saved by {world:,} ranks, but the weights by only {files[-1].rank:,}"
    listed = (folder / HF_METADATA).find(_TENSOR_LIST)
    if listed and (absent := read_document(listed).keys() - tensors.keys() - {_MAY_BE_TIED}):
        yield f"{listed} lists {min(absent)}, which is in no rank's file"
    yield from _in_the_layers(tensors)


def in_the_names(files: list[RankFile], *, is_cut: bool) -> Iterator[str]:
    """Yield each gap in the files' numbers. Ranks that share tensors, as `is_cut` says, usually have the same parts."""
    parts_of: dict[int, set[int]] = {}
    for file in files:
        parts_of.setdefault(file.rank, set()).add(file.part)
    first = 1 if has_torchs_name(files[0].name) else min(files[0].rank, 1)
    for expected, rank in enumerate(parts_of, first):
        if rank != expected:
            yield f"rank {expected} has no file"
    saved, parts = {file.part for file in files}, files[0].parts
    if absent := set(range(1, parts + 1)) - saved:
        yield f"file {min(absent)} of {parts} is missing for every rank"
    fullest = max(parts_of.values(), key=len)
    for rank, own in parts_of.items():
        if is_cut and own < fullest:
            yield f"file {min(fullest - own)} of {parts} is missing for rank {rank}"


def are_counted(folder: Place) -> bool:
    """Tell whether the trainer's other files record the number of ranks, or the names of all tensors."""
    return bool(_optimizers_ranks(folder)) or (folder / HF_METADATA).has(_TENSOR_LIST)


def would_show_a_gap(tensors: Mapping[str, Stored]) -> bool:
    """Tell whether `proofs` would find any missing rank that can be found, as under plain FSDP.

    There every norm is cut, so a missing rank makes it too short. A norm after the layers is the last pipeline stage's.
    Tensors that are no model of layers, with norms or an embedding, have nothing to go by.
    """
    if not any(map(_LAYER.fullmatch, tensors)) or not any(_NORM.search(name) or "embed" in name for name in tensors):
        return True
    norms = [name for name in tensors if _NORM.search(name)]
    return not all(map(_LAYER.fullmatch, norms)) and all(len(tensors[name].chunks) > 1 for name in norms)


def _optimizers_ranks(folder: Place) -> int:
    """The number of ranks that saved the step's optimizer, in whose DCP each has a file. It is 0 if there is none."""
    places = [
        place for above in folders_of_the_step(folder) for place in (above / "optim", above / "optimizer" / "optim")
    ]
    names = (name for place in places if place.is_folder() for name in place.names())
    return max((int(found[1]) + 1 for found in map(_OPTIMIZERS_RANK.fullmatch, names) if found), default=0)


def _in_the_layers(tensors: Mapping[str, Stored]) -> Iterator[str]:
    """What several ranks hold is saved by each in turn, so a missing rank takes away some layers, or parts of them."""
    stacks: dict[str, dict[int, set[str]]] = {}
    for found in filter(None, map(_LAYER.fullmatch, tensors)):
        stacks.setdefault(found["stack"], {}).setdefault(int(found["number"]), set()).add(found["rest"])
    for stack, layers in stacks.items():
        fullest = max(layers.values(), key=len)
        for number in range(len(layers)):
            if (own := layers.get(number, set())) < fullest:
                yield f"{stack}.{number}.{min(fullest - own)} is missing, although another layer has that tensor"

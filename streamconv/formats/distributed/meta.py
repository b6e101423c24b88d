"""Meta's consolidated.NN.pth files: each tensor-parallel rank holds a slice of most tensors."""

import re
from typing import Any

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.checksums import Checksums
from streamconv.core.files import Place
from streamconv.core.tensors import Check, Stored, copy_of
from streamconv.errors import SourceError
from streamconv.formats.candidate import Candidate
from streamconv.formats.distributed.shards import Subject, join_along
from streamconv.options import Options
from streamconv.storage.documents import read_document
from streamconv.storage.local import LocalFile
from streamconv.storage.read_ahead import read_each

_RANK = re.compile(r"consolidated\.(\d\d)\.(pth|pt|safetensors)")
_AXES = {"wq": 0, "wk": 0, "wv": 0, "w1": 0, "w3": 0, "output": 0, "wo": 1, "w2": 1}
_QUERIES = "layers.0.attention.wq.weight"
_ALL_RANKS = "Put every rank of one model, and no other, in the folder."


def is_rank(name: str) -> bool:
    return bool(_RANK.fullmatch(name))


def recognises(candidate: Candidate) -> bool:
    return not candidate.is_folder and is_rank(candidate.place.name)


def read(candidate: Candidate) -> Checkpoint:
    """The whole model, whichever of its ranks was named."""
    folder = candidate.place.parent
    places = [folder / name for name in _rank_names(candidate.place)]
    ranks = list(read_each(places, candidate.read_member, memory=lambda rank: rank.parsing_memory))
    params = _params(folder, candidate.options)
    whole = ranks[0] if len(ranks) == 1 else _join(ranks, _kv_heads(params))
    queries = whole.tensors.get(_QUERIES)
    if queries and len(queries.shape) == 2 and queries.shape[0] < queries.shape[1] and "head_dim" not in params:
        cause = f"ranks are missing: with the {len(ranks)} here, {_QUERIES} has the shape {list(queries.shape)}"
        raise SourceError(folder, cause, _ALL_RANKS)
    return whole


def _rank_names(named: Place) -> list[str]:
    folder, suffix = named.parent, named.name.rpartition(".")[2]
    names: list[str] = []
    while folder.has(absent := f"consolidated.{len(names):02d}.{suffix}"):
        names.append(absent)
    later = [name for name in folder.names() if is_rank(name) and name.endswith(suffix) and name > absent]
    if later or not names:
        raise SourceError(folder, f"rank {len(names)}, {absent}, is missing", _ALL_RANKS)
    return names


def _params(folder: Place, options: Options) -> dict[str, Any]:
    if options.config_values is not None:
        return options.config_values | options.set
    file = LocalFile(options.config) if options.config else folder.find("params.json")
    return (read_document(file) if file else {}) | options.set


def _kv_heads(params: dict[str, Any]) -> int | None:
    stated = str(params.get("num_key_value_heads") or params.get("n_kv_heads"))
    return int(stated) if re.fullmatch("[0-9]{1,9}", stated) else None


def _join(ranks: list[Checkpoint], kv_heads: int | None) -> Checkpoint:
    first = ranks[0]
    for rank in ranks:
        if _outline(rank) != _outline(first):
            raise SourceError(rank.place, f"holds other tensors or shapes than {first.place}", _ALL_RANKS)
    tensors: dict[str, Stored] = {}
    checks: list[Check] = []
    for name in first.tensors:
        axis = _axis(name, first)
        if axis is None:
            copies = len(ranks)
            tensors[name] = first.tensors[name]
        else:
            copies = _copies_of_a_slice(name, len(ranks), kv_heads)
            slices = [rank.tensors[name] for rank in ranks[::copies]]
            tensors[name] = join_along(Subject(first.place.parent, name, _ALL_RANKS), axis, slices)
        checks += _copies_are_equal(name, ranks, copies)
    return replace(
        first,
        format=f"{first.format}, {len(ranks)} ranks",
        tensors=tensors,
        files=[file for rank in ranks for file in rank.files],
        checks=checks,
        checksums=Checksums(*(rank.checksums for rank in ranks)),
    )


def _copies_of_a_slice(name: str, ranks: int, kv_heads: int | None) -> int:
    """How many ranks in a row hold the same slice. A KV head repeats when there are fewer of those than ranks."""
    if (".wk." in name or ".wv." in name) and kv_heads and kv_heads < ranks:
        return ranks // kv_heads
    return 1


def _copies_are_equal(name: str, ranks: list[Checkpoint], copies: int) -> list[Check]:
    checks = []
    for start in range(0, len(ranks), copies):
        original, *others = ranks[start : start + copies]
        cause = f"should be a copy of the one in {original.place}, but differs"
        for other in others:
            copy, source = copy_of(name, other.tensors[name]), copy_of(name, original.tensors[name])
            checks.append(Check("equal", copy, source, cause=cause, advice=_ALL_RANKS))
    return checks


def _outline(rank: Checkpoint) -> dict[str, object]:
    return {**rank.unreadable, **{name: (tensor.dtype, tensor.shape) for name, tensor in rank.tensors.items()}}


def _axis(name: str, rank: Checkpoint) -> int | None:
    """The axis on which Meta's code cuts this tensor, if it does."""
    shape, norm = rank.tensors[name].shape, rank.tensors.get("norm.weight")
    if name == "tok_embeddings.weight" and norm and len(shape) == 2:
        return 0 if shape[1:] == norm.shape else 1  # Llama 3 cuts the vocabulary; Llama 1 and 2 cut the width
    axis = _AXES.get(name.rpartition(".")[0].rpartition(".")[2])
    return axis if axis is not None and axis < len(shape) else None

"""Meta's consolidated.NN.pth files: each tensor-parallel rank holds a slice of most tensors."""

import re
from collections.abc import Callable

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.files import Place
from streamconv.core.tensors import Check, Stored, copy_of
from streamconv.errors import SourceError
from streamconv.options import Options
from streamconv.storage.documents import read_document
from streamconv.storage.local import LocalFile

_RANK = re.compile(r"consolidated\.(\d\d)\.(pth|pt|safetensors)")
_AXES = {"wq": 0, "wk": 0, "wv": 0, "w1": 0, "w3": 0, "output": 0, "wo": 1, "w2": 1}
_QUERIES = "layers.0.attention.wq.weight"
_ALL_RANKS = "Put every rank of one model, and no other, in the folder."


def is_rank(name: str) -> bool:
    return bool(_RANK.fullmatch(name))


def read(place: Place, options: Options, read_rank: Callable[[Place], Checkpoint]) -> Checkpoint:
    folder, suffix = place.parent, place.name.rpartition(".")[2]
    names: list[str] = []
    while folder.has(name := f"consolidated.{len(names):02d}.{suffix}"):
        names.append(name)
    if not names or any(is_rank(other) and other.endswith(suffix) and other > name for other in folder.names()):
        raise SourceError(folder, f"rank {len(names)}, {name}, is missing", _ALL_RANKS)
    ranks = [read_rank(folder / name) for name in names]
    file = LocalFile(options.config) if options.config else folder.find("params.json")
    params = (read_document(file) if file else {}) | options.set
    kv_heads = str(params.get("num_key_value_heads") or params.get("n_kv_heads"))
    whole = ranks[0] if len(ranks) == 1 else _join(ranks, int(kv_heads) if re.fullmatch("[0-9]{1,9}", kv_heads) else 0)
    queries = whole.tensors.get(_QUERIES)
    if queries and len(queries.shape) == 2 and queries.shape[0] < queries.shape[1] and "head_dim" not in params:
        cause = f"ranks are missing: with the {len(ranks)} here, {_QUERIES} has the shape {list(queries.shape)}"
        raise SourceError(folder, cause, _ALL_RANKS)
    return whole


def _join(ranks: list[Checkpoint], kv_heads: int) -> Checkpoint:
    first = ranks[0]
    whole = replace(first, format=f"{first.format}, {len(ranks)} ranks", tensors={}, files=[], checksums=[])
    for rank in ranks:
        if _outline(rank) != _outline(first):
            raise SourceError(rank.place, f"holds other tensors or shapes than {first.place}", _ALL_RANKS)
        whole.files += rank.files
        whole.checksums += rank.checksums
    for name in first.tensors:
        slices = [rank.tensors[name] for rank in ranks]
        axis = _axis(name, first)
        # Ranks repeat what is not cut at all, and a KV head when there are fewer of those than ranks.
        copies = len(ranks) if axis is None else 1
        if ".wk." in name or ".wv." in name:
            copies = len(ranks) // kv_heads if 0 < kv_heads < len(ranks) else 1
        for n, copy in enumerate(slices):
            if n % copies:
                cause = f"should be a copy of the one in {ranks[n - n % copies].place}, but differs"
                original = copy_of(name, slices[n - n % copies])
                whole.checks.append(Check("equal", copy_of(name, copy), original, cause, _ALL_RANKS))
        whole.tensors[name] = slices[0] if axis is None else _concatenate(slices[::copies], axis)
    return whole


def _outline(rank: Checkpoint) -> dict[str, object]:
    return {**rank.unreadable, **{name: (tensor.dtype, tensor.shape) for name, tensor in rank.tensors.items()}}


def _axis(name: str, rank: Checkpoint) -> int | None:
    shape, norm = rank.tensors[name].shape, rank.tensors.get("norm.weight")
    if name == "tok_embeddings.weight" and norm and len(shape) == 2:
        return 0 if shape[1:] == norm.shape else 1  # Llama 3 cuts the vocabulary; Llama 1 and 2 cut the width
    axis = _AXES.get(name.rpartition(".")[0].rpartition(".")[2])
    return axis if axis is not None and axis < len(shape) else None


def _concatenate(slices: list[Stored], axis: int) -> Stored:
    dtype, shape = slices[0].dtype, slices[0].shape
    chunks = tuple(
        replace(chunk, origin=tuple(n * size if at == axis else 0 for at, size in enumerate(shape)))
        for n, tensor in enumerate(slices)
        for chunk in tensor.chunks
    )
    return Stored(dtype, tuple(size * len(slices) if at == axis else size for at, size in enumerate(shape)), chunks)

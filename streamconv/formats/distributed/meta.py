"""Meta's consolidated.NN.pth files: each tensor-parallel rank holds a slice of most tensors."""

import re
from functools import partial
from typing import Any

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.file_names import CONFIG
from streamconv.core.files import Place
from streamconv.core.tensors import Check, Stored
from streamconv.errors import SourceError
from streamconv.formats.candidate import Candidate
from streamconv.formats.distributed.rank_set import Rank, RankSet, outline, replicas_equal
from streamconv.formats.distributed.shards import ErrorContext, join_along
from streamconv.options import Options
from streamconv.storage.documents import read_document
from streamconv.storage.locations import config_place

_RANK = re.compile(r"consolidated\.(\d\d)\.(pth|pt|safetensors)")
_AXES = {"wq": 0, "wk": 0, "wv": 0, "w1": 0, "w3": 0, "output": 0, "wo": 1, "w2": 1}
_QUERIES = "layers.0.attention.wq.weight"
_ALL_RANKS = "Put all the consolidated.NN files of one model in the folder, and remove any others."


def is_rank(name: str) -> bool:
    """Tell whether this is the name of one rank's file, such as consolidated.01.pth."""
    return bool(_RANK.fullmatch(name))


def recognises(candidate: Candidate) -> bool:
    """Tell whether the candidate is a file with the name of one of Meta's ranks."""
    return not candidate.is_folder and is_rank(candidate.place.name)


def read(candidate: Candidate) -> Checkpoint:
    """Join every rank in the candidate's folder into one checkpoint, whichever rank was named."""
    folder = candidate.place.parent
    ranks = _find_ranks(candidate.place)
    params = _params(folder, candidate.options)
    if len(ranks) == 1:
        whole = candidate.read_member(ranks.places[0])
    else:
        whole = _join(ranks, list(ranks.read(partial(_read_rank, candidate))), _kv_heads(params))
    queries = whole.tensors.get(_QUERIES)
    if queries and len(queries.shape) == 2 and queries.shape[0] < queries.shape[1] and "head_dim" not in params:
        cause = (
            f"some ranks are missing: with the {len(ranks)} found here, {_QUERIES} has shape "
            f"{list(queries.shape)}, but it should be square"
        )
        raise SourceError(folder, cause, _ALL_RANKS)
    return whole


def _find_ranks(named: Place) -> RankSet:
    """No file records the number of ranks, so it is taken from the highest rank that is present."""
    folder, suffix = named.parent, named.name.rpartition(".")[2]

    def name_of(rank: int) -> str:
        return f"consolidated.{rank:02d}.{suffix}"

    listed = {found[0]: int(found[1]) for found in map(_RANK.fullmatch, folder.names()) if found and found[2] == suffix}
    world = max(listed.values(), default=0) + 1
    while folder.has(name_of(world)):  # the folder may be one that cannot be listed
        world += 1
    return RankSet.find(folder, world, name_of, listed, advice=_ALL_RANKS)


def _read_rank(candidate: Candidate, place: Place) -> Rank[Checkpoint]:
    member = candidate.read_member(place)
    return Rank(
        place=place,
        file=member.files[0],
        identity=member.unreadable | outline(member.tensors),
        content=member,
        checksums=member.checksums,
        memory=member.parsing_memory,
    )


def _params(folder: Place, options: Options) -> dict[str, Any]:
    if options.config_values is not None:
        return options.config_values | options.set
    given = config_place(options.config) if options.config else None
    if given and not given.is_folder():
        return read_document(given.open()) | options.set
    file = folder.find("params.json") or (given.find("params.json", CONFIG) if given else None)
    return (read_document(file) if file else {}) | options.set


def _kv_heads(params: dict[str, Any]) -> int | None:
    stated = str(params.get("num_key_value_heads") or params.get("n_kv_heads"))
    return int(stated) if re.fullmatch("[0-9]{1,9}", stated) else None


def _join(ranks: RankSet, members: list[Checkpoint], kv_heads: int | None) -> Checkpoint:
    first = members[0]
    tensors: dict[str, Stored] = {}
    checks: list[Check] = []
    for name in first.tensors:
        held, axis = [member.tensors[name] for member in members], _axis(name, first)
        if axis is None:
            copies = len(held)
            tensors[name] = held[0]
        else:
            copies = _copies_of_a_slice(name, len(held), kv_heads)
            tensors[name] = join_along(ErrorContext(first.place.parent, name, _ALL_RANKS), axis, held[::copies])
        for start in range(0, len(held), copies):
            checks += replicas_equal(name, held[start], held[start + 1 : start + copies], _ALL_RANKS)
    return replace(
        first,
        format=f"{first.format}, {len(ranks)} ranks",
        tensors=tensors,
        files=ranks.files,
        checks=checks,
        checksums=ranks.checksums,
    )


def _copies_of_a_slice(name: str, ranks: int, kv_heads: int | None) -> int:
    """How many ranks in a row hold the same slice. A KV head repeats when there are fewer of those than ranks."""
    if (".wk." in name or ".wv." in name) and kv_heads and kv_heads < ranks:
        return ranks // kv_heads
    return 1


def _axis(name: str, rank: Checkpoint) -> int | None:
    """The axis on which Meta's code cuts this tensor, if it does."""
    shape, norm = rank.tensors[name].shape, rank.tensors.get("norm.weight")
    if name == "tok_embeddings.weight" and norm and len(shape) == 2:
        return 0 if shape[1:] == norm.shape else 1  # Llama 3 cuts the vocabulary; Llama 1 and 2 cut the width
    axis = _AXES.get(name.rpartition(".")[0].rpartition(".")[2])
    return axis if axis is not None and axis < len(shape) else None

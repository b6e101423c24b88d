"""How the ranks' files are named, and where each trainer puts them, the config and the tokenizer."""

import re
from functools import reduce
from itertools import count
from operator import truediv
from typing import NamedTuple

from streamconv.core.files import Place
from streamconv.core.names import skeleton
from streamconv.errors import SourceError
from streamconv.formats.discovery.run_table import folders_of_the_run
from streamconv.formats.distributed.rank_set import MOST_RANKS, ONE_SAVE, resolve_link
from streamconv.storage.read_ahead import open_ahead
from streamconv.support import limits

HF_METADATA = ".hf_metadata"  # in which AutoModel keeps the config and the tokenizer
_TORCHS = re.compile(r"shard-(?P<rank>\d{5})-model-(?P<part>\d{5})-of-(?P<parts>\d{5})\.safetensors")
_RENAMED = re.compile(r"(?P<start>.*(?:rank|shard)[-_]?|.*?(?=\d+\D*$))(?P<rank>\d{1,9})(?P<end>\D.*|)")
# From a step's folder to the ranks: torchtitan's and torch's own, AutoModel's, and NeMo-RL's.
_PATHS = ("sharded", "model", "weights/model", "policy/weights/model")
_PROBED_AT_ONCE = 8


class RankFile(NamedTuple):
    """One of a rank's files. Each rank divides its tensors among the same `parts`, and writes those that have any."""

    rank: int
    part: int
    parts: int
    name: str


def parsed(name: str) -> RankFile | None:
    """Return what a file's name says of its rank. In a name of the user's own, that is usually the last number."""
    if found := _TORCHS.fullmatch(name):
        return RankFile(int(found["rank"]), int(found["part"]), int(found["parts"]), name)
    found = _RENAMED.fullmatch(name)
    return RankFile(int(found["rank"]), 1, 1, name) if found else None


def has_torchs_name(name: str) -> bool:
    """Tell whether torch gives this name to a rank's file."""
    return bool(_TORCHS.fullmatch(name))


def first_file(folder: Place) -> Place | None:
    """Return a file with torch's name for a rank, in this folder or where a trainer puts it in a step's folder."""
    listed = folder.names()
    paths = [path for path in _PATHS if not listed or path.partition("/")[0] in listed]
    for inner in (folder, *(reduce(truediv, path.split("/"), folder) for path in paths)):
        if listed:
            names = inner.names() if inner.is_folder() else []
        else:  # it cannot be listed, and the usual save has one file for each rank
            names = list(filter(inner.has, [_torchs_name(1, 1, 1)]))
        if found := next(filter(has_torchs_name, names), None):
            return inner / found
    return None


def series_of(place: Place) -> list[RankFile]:
    """Return the files in its folder that are named like this one, by rank."""
    folder, own = place.parent, parsed(place.name)
    if own is None:
        return [RankFile(0, 1, 1, place.name)]
    alike = (name for name in folder.names() or _probed(folder, own) if skeleton(name) == skeleton(own.name))
    found = sorted({own, *filter(None, map(parsed, alike))})
    if len(counts := {each.parts: each.name for each in reversed(found)}) > 1:
        raise SourceError(
            folder, "the folder contains rank files from different saves:", ONE_SAVE, sorted(counts.values())
        )
    return found


def _probed(folder: Place, own: RankFile) -> list[str]:
    """The names of the series in a folder that cannot be listed. It ends where several ranks in a row are absent."""
    limits.enforce(folder, "the number of rank files", (own.rank + 1) * own.parts, MOST_RANKS)
    found: list[str] = []
    for start in count(step=_PROBED_AT_ONCE):
        names = [name for rank in range(start, start + _PROBED_AT_ONCE) for name in _names_of_rank(own, rank)]
        open_ahead(folder / name for name in names)
        present = list(filter(folder.has, names))
        if not present and start > own.rank:
            break
        found += present
        limits.enforce(folder, "the number of rank files", len(found), MOST_RANKS)
    return found


def _names_of_rank(like: RankFile, rank: int) -> list[str]:
    if has_torchs_name(like.name):
        return [_torchs_name(rank, part + 1, like.parts) for part in range(like.parts)]
    return [_RENAMED.sub(lambda found: f"{found['start']}{rank:0{_padding(found['rank'])}}{found['end']}", like.name)]


def _padding(number: str) -> int:
    return len(number) if number.startswith("0") else 1


def _torchs_name(rank: int, part: int, parts: int) -> str:
    return f"shard-{rank:05}-model-{part:05}-of-{parts:05}.safetensors"


def folders_of_the_step(folder: Place) -> list[Place]:
    """Return the parents of the ranks' folder up to the step's, as far as their names are a trainer's."""
    folder, above = resolve_link(folder), []
    path = folder.name
    while path in _PATHS:
        folder = folder.parent
        above.append(folder)
        path = f"{folder.name}/{path}"
    return above


def nearby(folder: Place) -> list[Place]:
    """Return the folders that may hold the config and the tokenizer.

    AutoModel once moved them to consolidated/, and NeMo-RL has the tokenizer in policy/tokenizer/.
    """
    above = folders_of_the_step(folder)
    tokenizer = [policy / "tokenizer" for policy in above[1:2]]
    return [
        folder / HF_METADATA,
        folder / "consolidated",
        *tokenizer,
        *above,
        *folders_of_the_run([folder, *above][-1]),
    ]

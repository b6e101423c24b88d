"""How verl and accelerate name the file of each rank."""

import re
from typing import NamedTuple

from streamconv.core.files import Place
from streamconv.errors import SourceError
from streamconv.formats.discovery.run_table import folders_of_the_run
from streamconv.formats.distributed.rank_set import ONE_SAVE, resolve_link
from streamconv.storage.documents import read_document

_VERL = re.compile(r"(?P<start>model_world_size_(?P<world>[1-9]\d{0,8})_rank_)(?P<rank>\d{1,9})(?P<end>\.pt)")
_ACCELERATE = re.compile(r"(?P<start>pytorch_model_fsdp(_\d+)?_rank)(?P<rank>\d{1,9})(?P<end>\.bin)")
_VERL_SETTINGS = "fsdp_config.json"


class Series(NamedTuple):
    """The names of one model's files, which differ only in the rank."""

    start: str
    end: str
    world: int | None  # where the names say

    def name(self, rank: int) -> str:
        return f"{self.start}{rank}{self.end}"

    def ranks(self, names: list[str]) -> dict[str, int]:
        """Those of the names that belong to this series, each with its rank."""
        return {found[0]: int(found["rank"]) for found in map(_match, names) if found and found["start"] == self.start}

    def progress_name(self, rank: int) -> str | None:
        """The file in which verl keeps a rank's scheduler."""
        return f"extra_state_world_size_{self.world}_rank_{rank}.pt" if self.world else None


def series_of(name: str) -> Series | None:
    found = _match(name)
    if found is None:
        return None
    return Series(found["start"], found["end"], int(found["world"]) if found.re is _VERL else None)


def series_in(folder: Place) -> list[Series]:
    names = folder.names()
    if not names and (settings := folder.find(_VERL_SETTINGS)):  # a folder that cannot be listed
        names = [f"model_world_size_{read_document(settings).get('world_size')}_rank_0.pt"]
    return list(dict.fromkeys(filter(None, map(series_of, names))))


def only_series(folder: Place) -> Series:
    found = series_in(folder)
    if len(found) > 1:
        advice = f"Name one of these files, which stands for all of its ranks. Or: {ONE_SAVE}"
        raise SourceError(folder, "holds the ranks of different runs or models:", advice, [s.name(0) for s in found])
    return found[0]


def nearby(folder: Place) -> list[Place]:
    """verl keeps the config and the tokenizer in huggingface/, and Trainer in the run's folder if anywhere."""
    return [folder / "huggingface", *folders_of_the_run(resolve_link(folder))]


def _match(name: str) -> re.Match[str] | None:
    return _VERL.fullmatch(name) or _ACCELERATE.fullmatch(name)

"""Find the subfolders that hold weights, when a folder has none itself. Only names are read, and no content."""

import re
from collections.abc import Iterator
from itertools import islice

from streamconv.core.file_names import WEIGHTS_SUFFIXES, is_bookkeeping
from streamconv.core.files import Place
from streamconv.core.names import skeleton
from streamconv.errors import SourceError
from streamconv.formats.distributed import dcp
from streamconv.formats.torch.one_rank import MERGE_FIRST, RANK_NAME, OneRankError

NAME_ONE = "Pass the path of the one that you want as the source."
LATEST = "latest"  # the file in which DeepSpeed names its newest step's folder
_INNER_FOLDER = re.compile(r"checkpoints?|lightning_logs|version_[0-9]+")
_DEEPEST = 3  # as in Lightning's lightning_logs/version_0/checkpoints/
_MOST_VISITED = 10_000


class NoModelError(SourceError):
    """No file in the folder is a model, though a subfolder may hold one."""


def model_folder(names: list[str]) -> str | None:
    """Return the subfolder, among a step's names, in which verl, NeMo AutoModel or accelerate puts the model."""
    if "actor" in names:
        return "actor"
    if "model" in names and "step_scheduler.pt" in names:
        return "model"
    sharded = [name for name in names if re.fullmatch(r"pytorch_model_fsdp_[0-9]+", name)]
    return sharded[0] if len(sharded) == 1 else None


def litgpt_adapter(names: list[str]) -> str | None:
    """Return the file, among a step's names, that litgpt saves in place of the model when it trains an adapter."""
    return next((name for name in names if re.fullmatch(r"lit_model\.pth\.(lora|adapter(_v2)?)", name)), None)


def inner_folder(folder: Place, names: list[str]) -> str | None:
    """Return the subfolder in which a trainer put its steps or its model, if there is exactly one."""
    found = [name for name in names if _INNER_FOLDER.fullmatch(name)]
    if model := model_folder(names):
        found.append(model)
    found = [name for name in found if (folder / name).is_folder()]
    if len(found) > 1:  # testing a model leaves a version that has only logs
        found = [name for name in found if leads_to_weights(folder / name)]
    return found[0] if len(found) == 1 else None


def refuse_models_in_subfolders(folder: Place) -> None:
    """If any subfolders hold weights, raise an error that lists them for the user to choose from."""
    if len(ranks := _rank_folders(folder)) > 1:
        raise OneRankError(folder, "the folder contains one model split over these rank folders:", MERGE_FIRST, ranks)
    visited = islice(_subfolders(folder, _DEEPEST), _MOST_VISITED)
    found = sorted((str(place) for place, has_weights in visited if has_weights), key=in_number_order)
    if not found:
        return
    advice = NAME_ONE
    if len(found) == 1:
        advice = f"Pass {found[0]} as the source."
    elif len(set(map(skeleton, found))) == 1 and "pytorch_model_fsdp" not in found[0]:  # which numbers models
        advice += f" The one with the highest number is {found[-1]}."
    raise NoModelError(folder, "the folder itself contains no model, but these subfolders have weights:", advice, found)


def visible_names(folder: Place) -> list[str]:
    """Return the names in the folder, without hidden files and trainer state."""
    return [name for name in folder.names() if not name.startswith(".") and not is_bookkeeping(name)]


def weights_by_suffix(folder: Place) -> Iterator[str]:
    """Yield the names of the folder's visible files that have a weights suffix, such as `.pt`."""
    return (
        name for name in visible_names(folder) if name.endswith(WEIGHTS_SUFFIXES) and not (folder / name).is_folder()
    )


def in_number_order(name: str) -> str:
    """Return a sort key by which checkpoint-900 comes before checkpoint-1000."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name)


def leads_to_weights(folder: Place) -> bool:
    """Return whether the folder, or a subfolder up to three levels down, seems to hold weights."""
    below = islice(_subfolders(folder, _DEEPEST), _MOST_VISITED)
    return has_own_weights(folder) or any(has_weights for _, has_weights in below)


def has_own_weights(folder: Place) -> bool:
    """Return whether the folder itself seems to hold weights: as files, as a DCP, or as one folder for each rank."""
    return dcp.is_listed(folder.names()) or any(weights_by_suffix(folder)) or len(_rank_folders(folder)) > 1


def _subfolders(folder: Place, depth: int) -> Iterator[tuple[Place, bool]]:
    """Each subfolder, and whether it seems to hold weights. Those that do are not looked into further."""
    for name in visible_names(folder):
        place = folder / name
        if not place.is_folder():
            continue
        try:
            has_weights = has_own_weights(place)
        except SourceError:  # a folder that we may not list
            continue
        yield place, has_weights
        if not has_weights and depth > 1:
            yield from _subfolders(place, depth - 1)


def _rank_folders(folder: Place) -> list[str]:
    return [name for name in folder.names() if RANK_NAME.search(name) and (folder / name).is_folder()]

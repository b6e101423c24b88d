"""Which file in a folder is the checkpoint."""

import re
from collections.abc import Callable, Iterator
from itertools import islice

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.file_names import ADAPTER, DIFFUSION, MODEL, WeightNames, is_index, library_weights
from streamconv.core.files import Place
from streamconv.errors import SourceError
from streamconv.formats import ranks, table
from streamconv.formats.bookkeeping import NoWeightsError, is_bookkeeping
from streamconv.formats.candidate import Candidate
from streamconv.formats.index import SHARD
from streamconv.formats.library import library_files as library_files
from streamconv.formats.library import refuse_two_models
from streamconv.formats.torch import dcp
from streamconv.formats.torch.one_rank import MERGE_FIRST, RANK_NAME, OneRankError

_TRAINERS_NAMES = ("consolidated.00.pth", "model.pt", "ckpt.pt")
_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
_NAME_ONE = "Name the one you mean as the source."
_DEEPEST = 3  # as in Lightning's lightning_logs/version_0/checkpoints/
_MOST_SUBFOLDERS = 1000


def read(
    folder: Place, candidate_at: Callable[..., Candidate], read_file: Callable[[Candidate], Checkpoint]
) -> Checkpoint:
    """The checkpoint under a usual name, or else the only one in the folder."""
    if usual := _usual_name(folder):
        return read_file(candidate_at(folder / usual))
    if any(name.endswith(".distcp") for name in folder.names()):
        raise SourceError(folder, f"has no {dcp.METADATA} file", "The save did not finish, or a copy left it out.")
    names = _possible_names(folder, candidate_at)
    _refuse_shards_without_index(folder, names)
    if names and all(map(ranks.is_rank, names)):
        names = names[:1]

    # Only its content tells a model from, say, an optimizer under a name of the user's own.
    outcomes: list[Checkpoint | SourceError] = []
    without_weights = []
    for name in names:
        try:
            outcomes.append(read_file(candidate_at(folder / name)))
        except NoWeightsError:
            without_weights.append(name)
        except SourceError as error:
            outcomes.append(error)
        if len(outcomes) > 1:
            break
    match outcomes:
        case []:
            raise _no_checkpoint(folder, without_weights)
        case [Checkpoint() as checkpoint]:
            return checkpoint
        case [SourceError() as refusal] | [OneRankError() as refusal, OneRankError()]:
            raise refusal
    rivals = sorted(set(names) - set(without_weights), key=_in_number_order)
    raise SourceError(folder, "holds several checkpoints", _NAME_ONE, rivals)


def _usual_name(folder: Place) -> str | None:
    """A library's model, or else a trainer's, or else an adapter, which must never win over its base."""
    sets = library_files(folder)
    if name := _of_stem(folder, sets, MODEL) or _of_stem(folder, sets, DIFFUSION):
        return name
    for name in _TRAINERS_NAMES:
        if folder.has(name):
            return name
    adapter = _of_stem(folder, sets, ADAPTER)
    if adapter:
        _refuse_shards_of_a_base(folder, sets)
    return adapter


def _refuse_shards_of_a_base(folder: Place, sets: dict[WeightNames, str]) -> None:
    """Refuse a library's shards that have lost their index, or an adapter beside them would be taken instead."""
    orphans = [
        name for name in folder.names() if name.endswith(_SUFFIXES) and library_weights(name) not in (None, *sets)
    ]
    _refuse_shards_without_index(folder, orphans)


def _of_stem(folder: Place, sets: dict[WeightNames, str], stem: str) -> str | None:
    """The file of the plain set, or of its only variant."""
    plain = WeightNames(stem)
    found = [plain] if plain in sets else [weights for weights in sets if weights.stem == stem]
    if not found:
        return None
    if len(found) > 1:
        raise SourceError(folder, "holds several variants of its weights", _NAME_ONE, [sets[each] for each in found])
    refuse_two_models(folder, found[0])
    return sets[found[0]]


def _possible_names(folder: Place, candidate_at: Callable[..., Candidate]) -> list[str]:
    """The likeliest kind of file that the folder has: indexes, weights by suffix and content, or by either alone."""
    names = _visible_names(folder)
    if indexes := [name for name in names if is_index(name)]:
        return indexes

    def is_recognised(name: str) -> bool:
        try:
            return table.format_of(candidate_at(folder / name, is_member=True)) is not None
        except SourceError:  # a folder, or a dangling link
            return False

    by_suffix = [name for name in names if name.endswith(_SUFFIXES) and not (folder / name).is_folder()]
    # The last resort is unreadable, but reading it makes the error say what it is.
    return list(filter(is_recognised, by_suffix)) or list(filter(is_recognised, names)) or by_suffix


def _visible_names(folder: Place) -> list[str]:
    return [name for name in folder.names() if not name.startswith(".") and not is_bookkeeping(name)]


def _refuse_shards_without_index(folder: Place, names: list[str]) -> None:
    shards = [found for found in map(SHARD.search, names) if found]
    if shards:
        cause = f"has {len(shards)} of {int(shards[0]['count'])} shards but no index.json"
        raise SourceError(folder, cause, "Fetch the index and any missing shards.")


def _no_checkpoint(folder: Place, without_weights: list[str]) -> SourceError:
    """The refusal, with the subfolders that do hold one, or else with the files that were passed over."""
    if len(rank_folders := _rank_folders(folder)) > 1:
        return OneRankError(folder, "holds the ranks of one model:", MERGE_FIRST, rank_folders)
    walked = islice(_subfolders(folder, _DEEPEST), _MOST_SUBFOLDERS)
    inside = sorted((str(place) for place, has_weights in walked if has_weights), key=_in_number_order)
    if inside:
        advice = _NAME_ONE
        if len(inside) == 1:
            advice = f"Name {inside[0]} as the source."
        elif len({re.sub("[0-9]+", "", path) for path in inside}) == 1:
            advice = f"{_NAME_ONE} The highest number is {inside[-1]}."
        return SourceError(folder, "holds no checkpoint itself, but these folders in it have weights:", advice, inside)
    advice = "Name the weights file, or the folder that directly holds it."
    state = [name for name in folder.names() if is_bookkeeping(name) and name.endswith((*_SUFFIXES, ".pkl"))]
    if passed_over := sorted(state + without_weights):
        return SourceError(folder, "holds no checkpoint of a model, only training state:", advice, passed_over)
    return SourceError(folder, "holds no checkpoint", advice)


def _subfolders(folder: Place, depth: int) -> Iterator[tuple[Place, bool]]:
    """Each subfolder, and whether its files' names suggest weights. Those that do are not looked into further."""
    for name in _visible_names(folder):
        place = folder / name
        if not place.is_folder():
            continue
        try:
            files = [inner for inner in _visible_names(place) if not (place / inner).is_folder()]
        except SourceError:  # not ours to list
            continue
        has_weights = any(file.endswith((*_SUFFIXES, ".distcp")) for file in files) or len(_rank_folders(place)) > 1
        yield place, has_weights
        if not has_weights and depth > 1:
            yield from _subfolders(place, depth - 1)


def _rank_folders(folder: Place) -> list[str]:
    return [name for name in folder.names() if RANK_NAME.search(name) and (folder / name).is_folder()]


def _in_number_order(name: str) -> str:
    """A key by which checkpoint-900 comes before checkpoint-1000."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name)

"""Choose which file in a folder is the checkpoint.

The order of preference, which detect.py completes, is: a checkpoint that is the folder itself, such as a DCP; what
transformers or diffusers loads; a trainer's usual file name; a PEFT adapter; the only other checkpoint; a step of a
run; a trainer's usual subfolder.
"""

from collections.abc import Callable

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.file_names import (
    ADAPTER,
    DIFFUSION,
    GGUF_SPLIT,
    MODEL,
    WEIGHTS_SUFFIXES,
    WeightNames,
    is_bookkeeping,
    is_index,
    library_weights,
)
from streamconv.core.files import Place
from streamconv.errors import SourceError
from streamconv.formats import table
from streamconv.formats.candidate import Candidate
from streamconv.formats.discovery.library import library_files, refuse_two_models
from streamconv.formats.discovery.subfolders import (
    NAME_ONE,
    NoModelError,
    in_number_order,
    litgpt_adapter,
    refuse_models_in_subfolders,
    visible_names,
    weights_by_suffix,
)
from streamconv.formats.discovery.trainer_state import NoWeightsError, is_weight
from streamconv.formats.distributed import dcp, meta
from streamconv.formats.index import SHARD
from streamconv.formats.torch.one_rank import OneRankError

_TRAINERS_NAMES = ("consolidated.00.pth", "model.pt", "ckpt.pt", "lit_model.pth", "model-00001-of-00001.bin")
CandidateAt = Callable[..., Candidate]
ReadFile = Callable[[Candidate], Checkpoint]


def find(folder: Place, candidate_at: CandidateAt, read_file: ReadFile) -> Checkpoint | None:
    """Read the folder's checkpoint as `read` does, but return None if the folder itself holds no model."""
    if not usual_name(folder) and not any(weights_by_suffix(folder)):
        return None
    try:
        return read(folder, candidate_at, read_file)
    except NoModelError:
        return None


def read(folder: Place, candidate_at: CandidateAt, read_file: ReadFile) -> Checkpoint:
    """Read the checkpoint that has a usual name, or else the only one in the folder. Trainer state is ignored."""
    if usual := usual_name(folder):
        return read_file(candidate_at(folder / usual))
    dcp.refuse_missing_metadata(folder)
    if adapter := litgpt_adapter(folder.names()):
        advice = (
            "If it is a LoRA adapter, run `litgpt merge_lora` on the folder to write lit_model.pth, "
            "and convert that. litgpt's other kinds of adapter cannot be merged."
        )
        raise SourceError(
            folder, f"the folder contains only {adapter}, which is a litgpt adapter and not a whole model", advice
        )
    names = _one_for_each_set_of_splits(_possible_names(folder, candidate_at))
    _refuse_shards_without_index(folder, names)
    if names and all(map(meta.is_rank, names)):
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
        case [Checkpoint() as checkpoint]:
            if not checkpoint.layout and not any(map(is_weight, checkpoint.tensors)):  # a run's losses, perhaps
                refuse_models_in_subfolders(folder)
            return checkpoint
        case [SourceError() as refusal] | [OneRankError() as refusal, OneRankError()]:
            raise refusal
        case []:
            refuse_models_in_subfolders(folder)
            for name in sorted(set(weights_by_suffix(folder)) - set(names)):
                read_file(candidate_at(folder / name))  # no format recognised it, so this says what it is
            raise _no_checkpoint(folder, without_weights)
    rivals = sorted(set(names) - set(without_weights), key=in_number_order)
    raise SourceError(folder, "the folder contains several checkpoints:", NAME_ONE, rivals)


def usual_name(folder: Place) -> str | None:
    """Return the name of the folder's weights file, if it is one that a library or a known trainer uses.

    A library's name comes first, then a trainer's, and an adapter's last, so that an adapter never wins over its base.
    """
    sets = library_files(folder)
    if name := _of_stem(folder, sets, MODEL) or _of_stem(folder, sets, DIFFUSION):
        return name
    for name in _TRAINERS_NAMES:
        if folder.has(name):
            return name
    adapter = _of_stem(folder, sets, ADAPTER)
    if adapter:
        _refuse_a_possible_base(folder, adapter, sets)
    return adapter


def _refuse_a_possible_base(folder: Place, adapter: str, sets: dict[WeightNames, str]) -> None:
    """Refuse an adapter whose folder also has shards with no index, or larger weights of an unusual name."""
    others = [name for name in weights_by_suffix(folder) if library_weights(name) not in sets]
    _refuse_shards_without_index(folder, others)
    size = (folder / adapter).open().size
    if larger := [name for name in others if (folder / name).open().size > size]:
        cause = "the folder contains an adapter, and also weights that may be its base model:"
        raise SourceError(folder, cause, NAME_ONE, [adapter, *larger])


def _of_stem(folder: Place, sets: dict[WeightNames, str], stem: str) -> str | None:
    """The file to open for the weights with this stem: those with no variant, or else the only variant."""
    plain = WeightNames(stem)
    found = [plain] if plain in sets else [weights for weights in sets if weights.stem == stem]
    if not found:
        return None
    if len(found) > 1:
        raise SourceError(
            folder, "the folder contains several variants of the weights:", NAME_ONE, [sets[each] for each in found]
        )
    refuse_two_models(folder, found[0])
    return sets[found[0]]


def _possible_names(folder: Place, candidate_at: Callable[..., Candidate]) -> list[str]:
    """The files to try: any indexes, or else weights with a usual suffix, or else any that a reader recognises."""
    names = visible_names(folder)
    if indexes := [name for name in names if is_index(name)]:
        return indexes

    def is_recognised(name: str) -> bool:
        try:
            return table.format_of(candidate_at(folder / name, is_member=True)) is not None
        except SourceError:  # a folder, or a dangling link
            return False

    by_suffix = [name for name in names if name.endswith(WEIGHTS_SUFFIXES)]
    return list(filter(is_recognised, by_suffix)) or list(filter(is_recognised, names))


def _one_for_each_set_of_splits(names: list[str]) -> list[str]:
    """The names, with only the first of each GGUF model's splits, which leads to the others."""
    firsts: dict[object, str] = {}
    for name in names:
        split = GGUF_SPLIT.fullmatch(name)
        firsts.setdefault(split.group("stem", "count") if split else name, name)
    return list(firsts.values())


def _is_shard(name: str) -> bool:
    return bool(SHARD.search(name)) and not GGUF_SPLIT.fullmatch(name)


def _refuse_shards_without_index(folder: Place, names: list[str]) -> None:
    shards = [found for found in map(SHARD.search, filter(_is_shard, names)) if found]
    if shards:
        cause = f"the folder has {len(shards)} of {int(shards[0]['count'])} shards, but no index.json that lists them"
        raise SourceError(folder, cause, "Download or copy the index file and any missing shards into the folder.")


def _no_checkpoint(folder: Place, without_weights: list[str]) -> SourceError:
    advice = "Pass the weights file as the source, or the folder that directly contains it."
    state = [name for name in folder.names() if is_bookkeeping(name) and name.endswith((*WEIGHTS_SUFFIXES, ".pkl"))]
    if ignored := sorted(state + without_weights):
        return NoModelError(
            folder, "the folder contains no model checkpoint, only these training state files:", advice, ignored
        )
    return NoModelError(folder, "the folder contains no checkpoint", advice)

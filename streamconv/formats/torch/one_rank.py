"""Refuse a PyTorch file that holds only one rank's part of a model, or that has another rank's name."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import PureWindowsPath
from typing import Any

from streamconv.core.checkpoint import ConfigSource
from streamconv.core.files import File, Place
from streamconv.core.names import skeleton
from streamconv.core.notes import Note
from streamconv.core.views import Shape
from streamconv.errors import SourceError
from streamconv.formats.distributed.rank_set import ONE_SAVE
from streamconv.formats.torch.objects import attributes
from streamconv.formats.torch.state_dicts import Path

RANK_NAME = re.compile(r"(?:^|_)[mtp]p_rank_\d+")
MERGE_FIRST = "streamconv cannot join these ranks. Merge them with the trainer's tools, and convert the result."
NAME_THE_RANKS = (
    "Put all W ranks' files in one folder, named model_world_size_W_rank_R.pt, and pass that folder as the source. "
    "Or save a distributed checkpoint (DCP) or a full state dict."
)
NAME_THE_ORIGINAL = "Pass the ZeRO checkpoint that ds_to_universal was run on, such as global_step100, as the source."
EXPERTS = "this is a DeepSpeed MoE checkpoint, whose experts are in separate files"
PIPELINE = "this is a DeepSpeed pipeline checkpoint, whose layers are in separate files"
UNIVERSAL = "a DeepSpeed universal checkpoint (with one folder in zero/ for each parameter)"
_NAME_THE_TAG = (
    "Pass the folder that has every rank's files under their original names, such as global_step100, as the source."
)
_RANK_NUMBER = re.compile(r"(?:consolidated\.|rank[-_]?)([0-9]{1,9})")
_LAYER_FILE = re.compile(r"layer_\d+[-_].*model_states\.pt")
_UNIVERSAL_FILES = ("fp32.pt", "exp_avg.pt", "exp_avg_sq.pt")
_TENSOR_PARALLEL = ("tensor_model_parallel_size", "model_parallel_size")
_PARALLEL_SIZES = (
    *_TENSOR_PARALLEL,
    "pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
)
_MEGATRON_NAME = re.compile(r"\.linear_(qkv|proj|fc1|fc2)\.|language_model\.(embedding|encoder|transformer)\.")
_EMBEDDING = re.compile(r"(word_embeddings|tok_embeddings|embed_tokens|embed_in|wte)\.weight$")
_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.")


class OneRankError(SourceError):
    """The source is one part of a model whose ranks streamconv cannot join."""


def refuse_one_rank(
    place: Place, root: Any, settings: list[ConfigSource], shapes: Mapping[Path, Shape], ignored: Collection[str]
) -> list[Note]:
    """Raise `OneRankError` if the file's content or name shows that other ranks hold the rest of the model.

    Returns notes on parallel sizes that only record how a merged model was trained. If the tensors cannot show whether
    the file was merged, it is refused unless those sizes' keys are in `ignored`.
    """
    top = attributes(root)
    refuse_model_parallel(place, top)
    refuse_stage_3(place, top)
    notes: list[Note] = []
    for origin, values in _sections(settings):
        parallel = {key: values[key] for key in _PARALLEL_SIZES if _count(values, key) > 1}
        if not parallel:
            continue
        said = f"{origin} has {' and '.join(f'{key} = {size}' for key, size in parallel.items())}"
        named = {".".join(path): shape for path, shape in shapes.items()}
        if _is_a_share(place, top, values, named):
            raise OneRankError(place, f"the file is only one rank of several: {said}", MERGE_FIRST)
        if not _can_show_a_share(values, named) and not parallel.keys() <= set(ignored):
            flags = " ".join(f"--ignore-key {key}" for key in parallel)
            advice = f"{MERGE_FIRST} If this file has already been merged, add {flags}"
            raise OneRankError(place, f"the file seems to be only one rank of several: {said}", advice)
        notes.append(Note("source", f"{said}, but the file is read as a whole model whose ranks were already merged."))
    _refuse_by_name(place)
    return notes


def require_own_rank(file: File, saved_as: str) -> None:
    """Refuse a file that was saved under another rank's name. Ranks have equal shapes, so nothing else shows it."""
    stem = PureWindowsPath(file.label).stem
    now, then = ([int(number) for number in _RANK_NUMBER.findall(name)] for name in (stem, saved_as))
    if skeleton(stem) == skeleton(saved_as) and now != then:
        cause = f"the file has been renamed to another rank's name: it was saved as {saved_as}"
        raise SourceError(file, cause, f"Rename each rank's file back to the name that it was saved under. {ONE_SAVE}")


def is_deepspeeds(top: Mapping[Any, Any]) -> bool:
    """Tell whether this is the top-level dict of a DeepSpeed model file. A merged file may keep some of its keys."""
    return "module" in top and any(key in top for key in ("ds_version", "ds_config", "param_shapes"))


def zero_stage(top: Mapping[Any, Any]) -> int:
    """Return the ZeRO stage that a DeepSpeed file's `ds_config` records, or 0 if it records none."""
    return _count(attributes(attributes(top.get("ds_config")).get("zero_optimization")), "stage")


def refuse_model_parallel(where: object, top: Mapping[Any, Any]) -> None:
    """Refuse a DeepSpeed model file of a run with pipeline, expert or tensor parallelism."""
    if is_deepspeeds(top) and top["module"] is None:
        raise OneRankError(where, f"{PIPELINE} (layer_*.pt)", MERGE_FIRST)
    if is_deepspeeds(top) and top.get("num_experts"):
        raise OneRankError(where, f"{EXPERTS} (layer_*_expert_*.pt)", MERGE_FIRST)
    if "module" in top and _count(top, "mp_world_size") > 1:
        cause = (
            "the file is only one rank of a tensor-parallel or pipeline-parallel run: "
            f"its mp_world_size is {top['mp_world_size']}"
        )
        raise OneRankError(where, cause, MERGE_FIRST)


def refuse_stage_3(place: Place, top: Mapping[Any, Any]) -> None:
    """Refuse a model file of ZeRO stage 3, which holds placeholders instead of weights."""
    if is_deepspeeds(top) and (zero_stage(top) == 3 or place.name.startswith("zero_pp_rank_")):
        cause = (
            "this is one rank's model file from ZeRO stage 3, which has only empty placeholders. "
            "The weights are in *_optim_states.pt"
        )
        raise OneRankError(place, cause, _NAME_THE_TAG)


def _refuse_by_name(place: Place) -> None:
    if place.name in _UNIVERSAL_FILES and place.parent.parent.name == "zero":
        raise OneRankError(place, f"the file is a single parameter of {UNIVERSAL}", NAME_THE_ORIGINAL)
    if _LAYER_FILE.fullmatch(place.name):
        raise OneRankError(place, "the file is a single layer or expert of a DeepSpeed checkpoint", MERGE_FIRST)
    for own in (place, place.parent):
        others = []
        if RANK_NAME.search(own.name):
            with suppress(SourceError):  # a folder that we may not list
                others = [name for name in own.parent.names() if _is_another_rank(name, own.name)]
        if others:
            cause = f"the file is only one rank of several: {others[0]} is in the same folder as {own.name}"
            raise OneRankError(place, cause, MERGE_FIRST)


def _is_another_rank(name: str, own: str) -> bool:
    """Whether the names differ in their ranks' numbers, and not in a step's."""
    return name != own and skeleton(name) == skeleton(own) and _without_ranks(name) == _without_ranks(own)


def _without_ranks(name: str) -> str:
    return re.sub(r"_rank(_\d+)+", "", name)


def _sections(settings: list[ConfigSource]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Megatron's sizes are in `args`, and NeMo's a level below `hyper_parameters`."""
    for source in settings:
        yield source.origin, source.values
        for values in source.values.values():
            if isinstance(values, dict):
                yield source.origin, values


def _is_a_share(place: Place, top: dict[Any, Any], values: dict[str, Any], shapes: dict[str, Shape]) -> bool:
    """Whether a file whose settings speak of several ranks is one of them, and not a model that was merged since.

    What Megatron itself saved is a share unless its embedding proves otherwise. Any other file is whole unless its
    embedding or its layers fall short of its settings.
    """
    embeddings = [shape for name, shape in shapes.items() if len(shape) == 2 and _EMBEDDING.search(name)]
    rows, columns = max(embeddings, default=(None, None))
    from_megatron = (
        "checkpoint_version" in top
        or place.name == "model_optim_rng.pt"
        or RANK_NAME.search(place.parent.name)
        or any(map(_MEGATRON_NAME.search, shapes))
    )
    if from_megatron:
        # An embedding can prove only that tensor parallelism was undone.
        others = _count(values, "pipeline_model_parallel_size") > 1 or _count(values, "expert_model_parallel_size") > 1
        is_tensor_parallel = any(_count(values, key) > 1 for key in _TENSOR_PARALLEL)
        return others or not is_tensor_parallel or rows != _count(values, "padded_vocab_size")
    if (
        rows
        and columns
        and (
            rows < (_count(values, "vocab_size") or _count(values, "padded_vocab_size"))
            or columns < _count(values, "hidden_size")
        )
    ):
        return True
    layers = {found[1] for found in map(_LAYER.search, shapes) if found}
    return 0 < len(layers) < _count(values, "num_layers")


def _can_show_a_share(values: dict[str, Any], shapes: dict[str, Shape]) -> bool:
    """Whether the settings give the sizes that a rank would fall short of."""
    has_embedding = any(map(_EMBEDDING.search, shapes))
    if not has_embedding or not (_count(values, "vocab_size") or _count(values, "padded_vocab_size")):
        return False
    pipelined = _count(values, "pipeline_model_parallel_size") > 1
    return _count(values, "expert_model_parallel_size") <= 1 and (not pipelined or _count(values, "num_layers") > 0)


def _count(values: Mapping[Any, Any], key: str) -> int:
    """The value if it is an integer, and otherwise 0."""
    value = values.get(key)
    return value if isinstance(value, int) else 0

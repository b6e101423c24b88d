"""A tag folder as one model: its first model file gives the names, and the ranks give what that file lacks."""

import re
from typing import Any

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.notes import Note
from streamconv.errors import ReadOptionError, SourceError
from streamconv.formats.candidate import Candidate
from streamconv.formats.discovery.library import library_files
from streamconv.formats.discovery.subfolders import LATEST
from streamconv.formats.distributed.deepspeed import files, weights
from streamconv.formats.distributed.deepspeed.files import Tag
from streamconv.formats.distributed.rank_set import ONE_SAVE
from streamconv.formats.torch import file as torch_file
from streamconv.formats.torch import one_rank
from streamconv.formats.torch.objects import attributes
from streamconv.support.text import counted

_MODULE = "module"
_LONGEST_TAG = 256
_ADAPTER = re.compile(r"(?<![^.])lora_")
_EXCLUDED = (
    "A save with exclude_frozen_parameters lacks the weights that were not trained. "
    "Load such a checkpoint over the model that training began from, and save that."
)


def recognises(candidate: Candidate) -> bool:
    if not candidate.is_folder:
        return _is_a_pointer(candidate) or (
            files.is_own_name(candidate.place.name) and torch_file.recognises(candidate)
        )
    # Gathered weights in the same folder are preferred, but they are not the masters.
    return files.is_tag(candidate.place) and (candidate.options.master_weights or not library_files(candidate.place))


def _is_a_pointer(candidate: Candidate) -> bool:
    """Whether it is the file that names the newest tag. A link called `latest` may be a checkpoint itself."""
    return not candidate.is_folder and candidate.place.name == LATEST and candidate.file.size < _LONGEST_TAG


def read(candidate: Candidate) -> Checkpoint:
    """The whole model, whether the folder was named or any of its files."""
    folder = candidate.place if candidate.is_folder else candidate.place.parent
    if _is_a_pointer(candidate):
        raise SourceError(
            candidate.place, "holds only the name of DeepSpeed's newest step", f"Name its folder, {folder}"
        )
    tag, wants_masters = Tag(folder, folder.names()), candidate.options.master_weights
    files.refuse_other_forms(tag)
    stage_3 = candidate.place.name != files.WHOLE_MODEL and tag.is_stage_3()
    if (candidate.is_folder or stage_3 or wants_masters) and files.is_universal(folder):
        raise SourceError(folder, f"is {one_rank.UNIVERSAL}", one_rank.NAME_THE_ORIGINAL)
    name = files.model_name(0) if stage_3 else files.WHOLE_MODEL
    if not folder.has(name):
        cause = f"rank 0's model file, {name}, is missing, and only that says which weights *_optim_states.pt hold"
        raise SourceError(folder, cause, ONE_SAVE)
    archive = torch_file.open_archive((folder / name).open())
    top = attributes(archive.root)
    if not stage_3 and not wants_masters and not one_rank.is_deepspeeds(top):  # only its name is DeepSpeed's
        return torch_file.read_archive(replace(candidate, place=folder / name, is_folder=False), archive)

    one_rank.refuse_model_parallel(archive.file, top)
    if not stage_3:
        one_rank.refuse_stage_3(folder / name, top)
    if (stage_3 or wants_masters) and candidate.options.key not in (None, _MODULE):
        cause = f"keeps only the weights under `{_MODULE}` in its ranks, and --key names others"
        raise ReadOptionError(folder, cause, "Leave out --key. To discard some of the weights, give --drop.")
    model = torch_file.read_archive(replace(candidate, is_member=True), archive, usual_key=_MODULE)
    model = replace(
        model,
        place=folder,
        format=_title(top),
        nearby=files.nearby(folder),
        dropped={name: why for name, why in model.dropped.items() if name != "frozen_param_fragments"},
    )
    if stage_3:
        model = weights.from_slices(tag, archive, model, candidate.options)
    elif wants_masters:
        model = weights.with_masters(tag, archive, model)
    if top.get("frozen_param_shapes") is not None:  # so none was excluded
        return model
    if candidate.options.from_ != "none":
        _refuse_adapters_alone(model)
    return _with_exclusions(model, top)


def _title(top: dict[Any, Any]) -> str:
    world = top.get("dp_world_size")
    ranks = f", {counted(world, 'rank')}" if isinstance(world, int) else ""
    return f"DeepSpeed ZeRO stage {one_rank.zero_stage(top)}{ranks}"


def _refuse_adapters_alone(model: Checkpoint) -> None:
    """Refuse if a module has an adapter and nothing else."""
    found = next(filter(None, map(_ADAPTER.search, model.tensors)), None)
    if found is None:
        return
    module = found.string[: found.start()]
    if all(_ADAPTER.search(name) for name in model.tensors if name.startswith(module)):
        cause = "holds LoRA adapters alone (lora_*): the frozen weights of their base model were excluded from the save"
        advice = "Name the adapter's folder, which has adapter_config.json. --from none writes them as plain tensors."
        raise ReadOptionError(model.place, cause, advice)


def _with_exclusions(model: Checkpoint, top: dict[Any, Any]) -> Checkpoint:
    """The model, with the reason for any gap that exclude_frozen_parameters has left."""
    if one_rank.zero_stage(top) < 2 or "frozen_param_shapes" not in top:  # nothing says whether any were excluded
        return replace(model, if_missing=f"Check that the config is this run's. {_EXCLUDED}")
    note = "It was saved without its frozen weights, if it had any."
    return replace(model, if_missing=_EXCLUDED, trained_only=True, notes=[*model.notes, Note("source", note)])

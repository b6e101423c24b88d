"""Read a tag folder as one model. Rank 0's model file gives the names, and the ranks give what that file lacks."""

import re
from typing import Any

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.checksums import Checksums
from streamconv.core.dtypes import BF16, F16, F32, DType
from streamconv.core.notes import Note
from streamconv.core.prefixes import strip_wrappers
from streamconv.core.tensors import Check, Stored, copy_of, main_dtype
from streamconv.errors import ReadOptionError, SourceError
from streamconv.formats.candidate import Candidate
from streamconv.formats.discovery.library import library_files
from streamconv.formats.discovery.subfolders import LATEST
from streamconv.formats.distributed.deepspeed import partitions, states, tag_folder
from streamconv.formats.distributed.deepspeed.tag_folder import TagFolder
from streamconv.formats.distributed.rank_set import ONE_SAVE
from streamconv.formats.torch import file as torch_file
from streamconv.formats.torch import one_rank
from streamconv.formats.torch.archives import Archive
from streamconv.formats.torch.objects import attributes
from streamconv.options import Options
from streamconv.support.text import counted

_MODULE = "module"
_LONGEST_TAG = 256
_ADAPTER = re.compile(r"(?<![^.])lora_")
_EXCLUDED = (
    "A checkpoint saved with exclude_frozen_parameters lacks the frozen weights. "
    "Load it on top of the model that training started from, save the result, and convert that."
)

_PLACEHOLDER_SHAPES = ((0,), (1,))
_SWITCHES = {"bf16": BF16, "bfloat16": BF16, "fp16": F16}  # sections of ds_config
_STEPS = "global_steps"
_STEPPED_AT_THE_START = re.compile(r"0\.(\d|1[0-3])\.")  # these versions set the optimizer up by taking a step
_MASTERS = "Using the float32 master weights."


def recognises(candidate: Candidate) -> bool:
    """Tell whether the candidate is a DeepSpeed tag folder, one of its files, or the `latest` file that names it."""
    if not candidate.is_folder:
        return _is_a_pointer(candidate) or (
            tag_folder.is_own_name(candidate.place.name) and torch_file.recognises(candidate)
        )
    # Gathered weights in the same folder are preferred, but they are not the masters.
    return tag_folder.is_tag(candidate.place) and (
        candidate.options.master_weights or not library_files(candidate.place)
    )


def _is_a_pointer(candidate: Candidate) -> bool:
    """Whether it is the file that names the newest tag. A link called `latest` may be a checkpoint itself."""
    return not candidate.is_folder and candidate.place.name == LATEST and candidate.file.size < _LONGEST_TAG


def read(candidate: Candidate) -> Checkpoint:
    """Return the whole model, whether the tag folder or any of its files was named."""
    folder = candidate.place if candidate.is_folder else candidate.place.parent
    if _is_a_pointer(candidate):
        cause = "this file contains only the name of DeepSpeed's newest step, not weights"
        raise SourceError(candidate.place, cause, f"Pass its folder, {folder}, as the source.")
    tag, wants_masters = TagFolder(folder, folder.names()), candidate.options.master_weights
    tag_folder.refuse_other_forms(tag)
    stage_3 = candidate.place.name != tag_folder.WHOLE_MODEL and tag.is_stage_3()
    if (candidate.is_folder or stage_3 or wants_masters) and tag_folder.is_universal(folder):
        raise SourceError(
            folder, f"this is {one_rank.UNIVERSAL}, which streamconv does not read", one_rank.NAME_THE_ORIGINAL
        )
    name = tag_folder.FIRST_RANK if stage_3 else tag_folder.WHOLE_MODEL
    if not folder.has(name):
        cause = f"rank 0's model file, {name}, is missing, and only that file names the weights in *_optim_states.pt"
        raise SourceError(folder, cause, ONE_SAVE)
    archive = torch_file.open_archive((folder / name).open())
    top = attributes(archive.root)
    one_rank.refuse_model_parallel(archive.file, top)
    tag_folder.require_one_model(tag, top.get("mp_world_size"))
    if not stage_3 and not wants_masters and not one_rank.is_deepspeeds(top):  # only its name is DeepSpeed's
        return torch_file.read_archive(replace(candidate, place=folder / name, is_folder=False), archive)

    if not stage_3:
        one_rank.refuse_stage_3(folder / name, top)
    if (stage_3 or wants_masters) and candidate.options.key not in (None, _MODULE):
        cause = f"the ranks' files contain only the weights under `{_MODULE}`, but --key asks for a different key"
        raise ReadOptionError(folder, cause, "Leave out --key. To discard some of the weights, use --drop PATTERN.")
    model = torch_file.read_archive(replace(candidate, is_member=True), archive, usual_key=_MODULE)
    model = replace(
        model,
        place=folder,
        format=_title(top),
        nearby=tag_folder.nearby(folder),
        dropped={name: why for name, why in model.dropped.items() if name != "frozen_param_fragments"},
    )
    if stage_3:
        model = _from_slices(tag, archive, model, candidate.options)
    elif wants_masters:
        model = _with_masters(tag, archive, model)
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
        cause = (
            "the checkpoint contains only LoRA weights (lora_*), "
            "because the frozen base model was excluded from the save"
        )
        advice = (
            "Pass the adapter's folder, which has adapter_config.json, as the source. "
            "Or add --from none to write the LoRA weights as plain tensors."
        )
        raise ReadOptionError(model.place, cause, advice)


def _with_exclusions(model: Checkpoint, top: dict[Any, Any]) -> Checkpoint:
    """The model, with the reason for any gap that exclude_frozen_parameters has left."""
    if one_rank.zero_stage(top) < 2 or "frozen_param_shapes" not in top:  # nothing says whether any were excluded
        return replace(model, if_missing=f"Check that the config belongs to this run. {_EXCLUDED}")
    note = "The checkpoint was saved with exclude_frozen_parameters, so any frozen weights are not in it."
    return replace(model, if_missing=_EXCLUDED, trained_only=True, notes=[*model.notes, Note("source", note)])


def _from_slices(tag: TagFolder, archive: Archive, model: Checkpoint, options: Options) -> Checkpoint:
    """Stage 3, in which the model file has a placeholder for each parameter, of the dtype that it was trained in."""
    if tag.folder.has("offloaded_tensors"):
        raise states.nvme_refusal(tag.folder)
    top = attributes(archive.root)
    masters = partitions.gather_masters(tag, archive, stage_3=True)
    frozen = partitions.gather_frozen(tag, archive, len(masters.ranks))
    if _STEPS not in options.ignore_key:
        _require_one_step(tag, top, masters.step)
    trained = _by_own_names(model, top, masters.tensors)
    gathered = _by_own_names(model, top, frozen.tensors) | trained
    tensors, dropped, unreadable = model.tensors | gathered, dict(model.dropped), dict(model.unreadable)
    buffers = _buffers(model, top)
    for name, saved in model.tensors.items():
        if saved.shape in _PLACEHOLDER_SHAPES and name not in gathered and name not in buffers:
            del tensors[name]
            if original := _excluded_original(model, top, name):
                dropped[name] = f"tied to {original}, which was left out of the save"
            else:
                unreadable[name] = (
                    "an empty placeholder; no rank saved its values, because it was in no optimizer group"
                )
        elif saved.dtype.floating and not tensors[name].dtype.floating:
            del tensors[name]
            unreadable[name] = "quantized by ZeRO++, and saved without its scales"

    notes = list(model.notes)
    if options.master_weights:
        _require_float32(masters)
        dtypes = _widened(tensors)
        notes.append(Note("source", _MASTERS))
    else:
        dtypes = _training_dtypes(model, top, trained)
        if rounded := sorted({dtype.name for dtype in dtypes.values()}):
            notes.append(
                Note(
                    "source",
                    "ZeRO stage 3 saves only float32 master weights. They are rounded once, "
                    f"to {' and '.join(rounded)} as in training, unless you ask for another dtype.",
                )
            )
    return replace(
        model,
        format=f"DeepSpeed ZeRO stage 3, {counted(len(masters.ranks), 'rank')}",
        tensors=tensors,
        dtypes=dtypes,
        dropped=dropped,
        unreadable=unreadable,
        files=frozen.ranks.files + masters.ranks.files,
        checksums=Checksums(frozen.ranks.checksums, masters.ranks.checksums),
        notes=notes,
        parsing_memory=model.parsing_memory + frozen.memory + masters.memory,
    )


def _buffers(model: Checkpoint, top: dict[Any, Any]) -> frozenset[str]:
    listed = top.get("buffer_names")
    names = [name for name in listed if isinstance(name, str)] if isinstance(listed, list) else []
    return frozenset(_own_names(model, names).values())


def _excluded_original(model: Checkpoint, top: dict[Any, Any], name: str) -> str | None:
    """exclude_frozen_parameters removes only the first name of a tied weight, and leaves the others' placeholders."""
    original = attributes(top.get("shared_params")).get(model.wrapped.get(name, name))
    return original if isinstance(original, str) and original not in attributes(top.get("module")) else None


def _require_one_step(tag: TagFolder, top: dict[Any, Any], optimizer_step: float | None) -> None:
    """Refuse optimizer files that are all of another step than the model files, as a save over an old tag can leave."""
    steps, skipped = top.get(_STEPS), top.get("skipped_steps", 0)
    if optimizer_step is None or not isinstance(steps, int) or not isinstance(skipped, int):
        return
    expected = [steps - skipped]
    if _STEPPED_AT_THE_START.match(str(top.get("ds_version"))):
        expected.append(steps - skipped + 1)
    if optimizer_step not in expected:
        counts = (
            f"the optimizer files, which contain the weights, are at step {optimizer_step}, "
            f"but the model files are at step {expected[0]}"
        )
        advice = f"{ONE_SAVE} If the run was resumed with a fresh optimizer, add --ignore-key {_STEPS}"
        raise ReadOptionError(tag.folder, f"the folder contains files from different steps: {counts}", advice)


def _training_dtypes(model: Checkpoint, top: dict[Any, Any], trained: dict[str, Stored]) -> dict[str, DType]:
    """Where they differ from the masters'. The settings speak for a parameter that has no placeholder."""
    config = attributes(top.get("ds_config"))
    enabled = (dtype for key, dtype in _SWITCHES.items() if attributes(config.get(key)).get("enabled") is True)
    usual = next(enabled, F32)
    live = {name: model.tensors[name].dtype if name in model.tensors else usual for name in trained}
    return {name: dtype for name, dtype in live.items() if dtype.floating and dtype != trained[name].dtype}


def _with_masters(tag: TagFolder, archive: Archive, model: Checkpoint) -> Checkpoint:
    """Stages 0 to 2, in which the model file has every weight, so that the masters can be checked against it."""
    top = attributes(archive.root)
    if top.get("param_shapes") is None and not tag.optimizer_files:
        if main_dtype(model.tensors.values()) == F32:
            note = Note("source", "The model was trained in float32, so its weights already are the master weights.")
            return replace(model, notes=[*model.notes, note])
        cause = (
            "the checkpoint was saved without ZeRO (stage 0), "
            "so its master weights cannot be matched to parameter names"
        )
        raise ReadOptionError(archive.file, cause, "Leave out --master-weights.")
    masters = partitions.gather_masters(tag, archive, stage_3=False)
    _require_float32(masters)
    trained = _by_own_names(model, top, masters.tensors)
    checks: dict[tuple[Stored, int], Check] = {}  # one for all the names of a tied weight
    for name, master in trained.items():
        live = model.tensors.get(name)
        if live is None or live.shape != master.shape or not live.dtype.floating:
            cause = (
                f"the optimizer has a master weight for {name}, "
                f"but this file has no such weight of shape {list(master.shape)}"
            )
            raise ReadOptionError(archive.file, cause, "Leave out --master-weights.")
        checks.setdefault((live, id(master)), _rounds_to(name, live, master))
    # A tie that DeepSpeed did not record still shows in the storage.
    by_storage = {model.tensors[name]: master for name, master in trained.items()}
    tensors = {name: by_storage.get(live, live) for name, live in model.tensors.items()}
    return replace(
        model,
        tensors=tensors,
        dtypes=_widened(tensors),
        files=model.files + masters.ranks.files,
        checks=list(checks.values()),
        checksums=Checksums(model.checksums, masters.ranks.checksums),
        notes=[*model.notes, Note("source", _MASTERS)],
        parsing_memory=model.parsing_memory + masters.memory,
    )


def _rounds_to(name: str, live: Stored, master: Stored) -> Check:
    """Sizes cannot tell two runs or steps of one model apart, but the values can."""
    holders = list(dict.fromkeys(str(chunk.file).rpartition("/")[2] for chunk in master.chunks))
    among = " to ".join(dict.fromkeys(holders[:1] + holders[-1:]))
    cause = f"differs from its rounded master weight in {among}, so the files are from different steps or runs"
    rounded = replace(copy_of(name, master), dtype=live.dtype)
    return Check("equal", copy_of(name, live), rounded, cause=cause, advice=ONE_SAVE)


def _require_float32(masters: partitions.GatheredParameters) -> None:
    for tensor in masters.tensors.values():
        if tensor.dtype != F32:
            cause = (
                f"this run has no float32 master weights, because it kept 16-bit master weights in {tensor.dtype.name}"
            )
            raise ReadOptionError(masters.ranks.files[0], cause, "Leave out --master-weights.")


def _widened(tensors: dict[str, Stored]) -> dict[str, DType]:
    """Frozen weights and buffers have no masters. They join those in float32, as one model has one dtype."""
    return {name: F32 for name, tensor in tensors.items() if tensor.dtype in (BF16, F16)}


def _by_own_names(model: Checkpoint, top: dict[Any, Any], parameters: dict[str, Stored]) -> dict[str, Stored]:
    """The parameters under the model's names. A tied one is saved once, under any of its names."""
    names_of: dict[str, list[str]] = {}
    for alias, original in attributes(top.get("shared_params")).items():
        if isinstance(alias, str) and isinstance(original, str):
            names_of.setdefault(original, [original]).append(alias)
    tied: dict[str, Stored] = {}
    for names in names_of.values():
        if saved := next((name for name in names if name in parameters), None):
            tied |= dict.fromkeys(names, parameters[saved])
    own = _own_names(model, [*parameters, *tied])
    found = {own[name]: tensor for name, tensor in parameters.items()}
    return {own[name]: tensor for name, tensor in tied.items() if own[name] in model.tensors} | found


def _own_names(model: Checkpoint, names: list[str]) -> dict[str, str]:
    """Each name as the model has it. A state dict lacks some wrappers that the list of parameters has."""
    by_stored = {model.wrapped.get(name, name): name for name in model.tensors}
    plain, bare = strip_wrappers(names), strip_wrappers(names, inner=True)
    return {name: by_stored.get(name, bare[name] if bare[name] in model.tensors else plain[name]) for name in names}

"""Put what the ranks hold in its place among the model file's tensors."""

import re
from typing import Any

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.checksums import Checksums
from streamconv.core.dtypes import BF16, F16, F32, DType
from streamconv.core.notes import Note
from streamconv.core.tensors import Check, Stored, copy_of, main_dtype
from streamconv.errors import ReadOptionError
from streamconv.formats.distributed.deepspeed import ranks, states
from streamconv.formats.distributed.deepspeed.files import Tag
from streamconv.formats.distributed.rank_set import ONE_SAVE
from streamconv.formats.torch.archives import Archive
from streamconv.formats.torch.objects import attributes
from streamconv.formats.torch.state_dicts import unwrapped
from streamconv.options import Options
from streamconv.support.text import counted

_PLACEHOLDER_SHAPES = ((0,), (1,))
_SWITCHES = {"bf16": BF16, "bfloat16": BF16, "fp16": F16}  # sections of ds_config
_STEPS = "global_steps"
_STEPPED_AT_THE_START = re.compile(r"0\.(\d|1[0-3])\.")  # these versions set the optimizer up by taking a step
_MASTERS = "The weights are the float32 masters."


def from_slices(tag: Tag, archive: Archive, model: Checkpoint, options: Options) -> Checkpoint:
    """Stage 3, in which the model file has a placeholder for each parameter, of the dtype that it was trained in."""
    if tag.folder.has("offloaded_tensors"):
        raise states.nvme_refusal(tag.folder)
    top = attributes(archive.root)
    masters = ranks.masters(tag, archive, stage_3=True)
    frozen = ranks.frozen(tag, archive, len(masters.ranks))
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
                unreadable[name] = "an empty placeholder that no rank saved, as it was in no optimizer group"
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
                    f"Only float32 masters were saved. They are rounded once: to {' and '.join(rounded)}, "
                    "as in training, unless another dtype is asked for.",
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


def _require_one_step(tag: Tag, top: dict[Any, Any], optimizer_step: float | None) -> None:
    """Refuse optimizer files that are all of another step than the model files, as a save over an old tag can leave."""
    steps, skipped = top.get(_STEPS), top.get("skipped_steps", 0)
    if optimizer_step is None or not isinstance(steps, int) or not isinstance(skipped, int):
        return
    expected = [steps - skipped]
    if _STEPPED_AT_THE_START.match(str(top.get("ds_version"))):
        expected.append(steps - skipped + 1)
    if optimizer_step not in expected:
        counts = (
            f"the optimizer files, which hold the weights, count {optimizer_step}, and the model files {expected[0]}"
        )
        advice = f"{ONE_SAVE} If the run was resumed with a fresh optimizer, give --ignore-key {_STEPS}"
        raise ReadOptionError(tag.folder, f"holds files of different steps: {counts}", advice)


def _training_dtypes(model: Checkpoint, top: dict[Any, Any], trained: dict[str, Stored]) -> dict[str, DType]:
    """Where they differ from the masters'. The settings speak for a parameter that has no placeholder."""
    config = attributes(top.get("ds_config"))
    enabled = (dtype for key, dtype in _SWITCHES.items() if attributes(config.get(key)).get("enabled") is True)
    usual = next(enabled, F32)
    live = {name: model.tensors[name].dtype if name in model.tensors else usual for name in trained}
    return {name: dtype for name, dtype in live.items() if dtype.floating and dtype != trained[name].dtype}


def with_masters(tag: Tag, archive: Archive, model: Checkpoint) -> Checkpoint:
    """Stages 0 to 2, in which the model file has every weight, so that the masters can be checked against it."""
    top = attributes(archive.root)
    if top.get("param_shapes") is None and not tag.optimizer_files:
        if main_dtype(model.tensors.values()) == F32:
            note = Note("source", "It was trained in float32, so its weights are the masters.")
            return replace(model, notes=[*model.notes, note])
        cause = "was saved without ZeRO (stage 0), so nothing says which of its master weights is which"
        raise ReadOptionError(archive.file, cause, "Leave out --master-weights.")
    masters = ranks.masters(tag, archive, stage_3=False)
    _require_float32(masters)
    trained = _by_own_names(model, top, masters.tensors)
    checks: dict[tuple[Stored, int], Check] = {}  # one for all the names of a tied weight
    for name, master in trained.items():
        live = model.tensors.get(name)
        if live is None or live.shape != master.shape or not live.dtype.floating:
            cause = f"has a master weight for {name}, but no such weight of the shape {list(master.shape)}"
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
    cause = f"is not its master weight in {among}, rounded: the files are from different steps or runs"
    rounded = replace(copy_of(name, master), dtype=live.dtype)
    return Check("equal", copy_of(name, live), rounded, cause=cause, advice=ONE_SAVE)


def _require_float32(masters: ranks.Gathered) -> None:
    for tensor in masters.tensors.values():
        if tensor.dtype != F32:
            cause = f"has no float32 masters: this run kept 16-bit master weights, in {tensor.dtype.name}"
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
    plain, bare = unwrapped(names), unwrapped(names, inner=True)
    return {name: by_stored.get(name, bare[name] if bare[name] in model.tensors else plain[name]) for name in names}

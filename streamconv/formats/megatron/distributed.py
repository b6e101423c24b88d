"""Megatron's torch_dist folders: a distributed checkpoint with global shapes, and the arguments beside or inside it."""

import re
from typing import Any

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint, ConfigSource
from streamconv.core.files import File, Place
from streamconv.errors import SourceError
from streamconv.formats.candidate import Candidate
from streamconv.formats.megatron.arguments import as_config, recorded_arguments
from streamconv.formats.megatron.inexpressible import inexpressible
from streamconv.formats.torch import dcp
from streamconv.formats.torch.archives import ZipArchive
from streamconv.formats.torch.objects import attributes
from streamconv.storage.documents import read_document

_BACKENDS, _COMMON, _RUN_CONFIG = "metadata.json", "common.pt", "run_config.yaml"
_COMMON_ENTRY = "common_state/shard_0_1"  # where it is from Megatron-Core 0.19 on
_ITERATION = re.compile(r"iter_\d+|release")
_NO_ARGUMENTS = (
    "It records no arguments of Megatron. What the config does not say is taken to be as in Hugging Face's class, "
    "with RoPE not interleaved."
)


def recognises(candidate: Candidate) -> bool:
    folder = _folder(candidate)
    if candidate.is_folder and folder.has(_COMMON) and folder.has(_BACKENDS):
        return True
    if not dcp.recognises(candidate):
        return False
    return bool(_ITERATION.fullmatch(folder.name)) or folder.has(_COMMON) or folder.has(_BACKENDS)


def _folder(candidate: Candidate) -> Place:
    return candidate.place if candidate.is_folder else candidate.place.parent


def read(candidate: Candidate) -> Checkpoint:
    folder = _folder(candidate)
    _refuse_other_backends(folder)
    listing = dcp.Listing(folder)
    state, files = _common_state(folder, listing)
    args = recorded_arguments(state)
    checkpoint = listing.checkpoint(candidate.options.key)
    if args:
        configs, notes = [as_config(args, candidate.options)], []
    elif not any("decoder.layers." in name for name in checkpoint.tensors):  # another program's, by the same file names
        return checkpoint
    elif file := folder.find(_RUN_CONFIG):
        configs, notes, files = [_run_config(file)], [_NO_ARGUMENTS], [*files, file]
    else:
        configs, notes = [], [_NO_ARGUMENTS]
    return replace(
        checkpoint,
        format="Megatron distributed",
        files=[*checkpoint.files, *files],
        configs=configs,
        notes=[*checkpoint.notes, *notes],
    )


def _refuse_other_backends(folder: Place) -> None:
    if folder.has(dcp.METADATA):
        return
    backend = read_document((folder / _BACKENDS).open()).get("sharded_backend")
    if backend == "torch_dist":
        raise SourceError(folder, f"has no {dcp.METADATA} file", "The save did not finish, or a copy left it out.")
    advice = "Have Megatron save it again with --ckpt-format torch_dist."
    raise SourceError(folder, f"is in Megatron's {backend} format, which streamconv does not read", advice)


def _common_state(folder: Place, listing: dcp.Listing) -> tuple[Any, list[File]]:
    """The dict that holds `args`, and any file that was read for it."""
    if file := folder.find(_COMMON):
        return ZipArchive(file, 0, file.size).root, [file]
    match listing.saved_object(_COMMON_ENTRY):
        case [state]:
            return state, []
    return {"args": listing.saved_object("args")}, []  # the torch_dcp and fsdp_dtensor formats


def _run_config(file: File) -> ConfigSource:
    """What Megatron-Bridge's record rules out. It gives no values, since a provider class may change them in code."""
    model = attributes(read_document(file).get("model"))
    settings = {key: value for key, value in (model | attributes(model.get("transformer"))).items() if key != "spec"}
    activation = attributes(settings.get("activation_func")).get("_target_", "silu")
    args = settings | {
        "num_experts": settings.get("num_moe_experts"),
        "swiglu": settings.get("gated_linear_unit", True) and str(activation).endswith("silu"),
    }
    values = {"rotary_interleaved": bool(settings.get("rotary_interleaved"))}
    return ConfigSource(str(file), values, unread=inexpressible(args))

"""Read any distributed checkpoint (DCP), and add Megatron's arguments if its tensor names show that it has them."""

import re
from typing import Any

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.file_names import CONFIG, DCP_METADATA, MANIFEST
from streamconv.core.files import File, Place
from streamconv.core.notes import Note
from streamconv.errors import ReadOptionError, SourceError
from streamconv.formats.candidate import Candidate
from streamconv.formats.discovery.verl import VERLS_HF_FOLDER, is_verls, verls_settings
from streamconv.formats.distributed import dcp
from streamconv.formats.distributed.megatron.hybrid import as_gpt_model
from streamconv.formats.torch.archives import ZipArchive
from streamconv.formats.torch.objects import attributes
from streamconv.storage.documents import read_document

BACKENDS, COMMON = "metadata.json", "common.pt"
_COMMON_ENTRY = "common_state/shard_0_1"  # where it is from Megatron-Core 0.19 on
_TOKENIZER = "tokenizer"  # the folder in which Megatron-Bridge keeps it
_MEGATRONS_NAME = re.compile(r"\.self_attention\.linear_|(^|\.)embedding\.word_embeddings\.weight$")
_NO_ARGUMENTS = (
    "The checkpoint does not record Megatron's arguments, so anything that the config omits has transformers' default."
)


def recognises(candidate: Candidate) -> bool:
    """Tell whether the candidate is a DCP, or Megatron's distributed folder in a format that `read` refuses."""
    if dcp.recognises(candidate):
        return True
    return candidate.is_folder and candidate.place.has(COMMON) and candidate.place.has(BACKENDS)


def read(candidate: Candidate) -> Checkpoint:
    """Return the checkpoint's weights, with the config that Megatron, Megatron-Bridge or verl implies."""
    folder, options = candidate.place if candidate.is_folder else candidate.place.parent, candidate.options
    if not dcp.recognises(candidate):
        raise _no_metadata(folder)
    reader = dcp.DcpReader(folder, options.key)
    # One that we wrote has its own config, which says more than the arguments that it records for Megatron.
    if folder.has(MANIFEST) or not any(map(_MEGATRONS_NAME.search, reader.names)):
        return reader.checkpoint()

    # These are large, and every source would pay for them.
    from streamconv.formats.distributed.megatron import bridge
    from streamconv.formats.distributed.megatron.arguments import ORIGIN, as_config, recorded_arguments

    state, files = _common_state(folder, reader)
    config, nearby = None, []
    if args := recorded_arguments(state):
        config = as_config(args, ORIGIN, options)
    elif file := folder.find(bridge.RUN_CONFIG):
        config = bridge.read_run_config(file, options, has_hf_config=options.has_config or folder.has(CONFIG))
        files.append(file)
    elif is_verls(folder):
        if file := verls_settings(folder):
            files.append(file)
        config, nearby = bridge.read_verls_settings(folder, file, options), [folder.parent / VERLS_HF_FOLDER]
    checkpoint = as_gpt_model(reader.checkpoint(), options)
    return replace(
        checkpoint,
        format="Megatron distributed",
        files=[*checkpoint.files, *files],
        nearby=[*nearby, folder / _TOKENIZER],
        configs=[config] if config else [],
        notes=checkpoint.notes if config else [*checkpoint.notes, Note("source", _NO_ARGUMENTS)],
    )


def _no_metadata(folder: Place) -> SourceError:
    backend = read_document((folder / BACKENDS).open()).get("sharded_backend")
    if backend == "torch_dist":
        return SourceError(folder, f"this distributed checkpoint has no {DCP_METADATA} file", dcp.UNFINISHED)
    advice = "Save the checkpoint again from Megatron with --ckpt-format torch_dist, and convert that."
    return ReadOptionError(
        folder, f"the checkpoint is in Megatron's {backend} format, which streamconv does not read", advice
    )


def _common_state(folder: Place, reader: dcp.DcpReader) -> tuple[Any, list[File]]:
    """The dict that holds `args`, and any file that was read for it."""
    if file := folder.find(COMMON):
        return ZipArchive(file, 0, file.size).root, [file]
    match reader.saved_object(_COMMON_ENTRY):
        case [state]:
            return state, []
    if folder.has(BACKENDS):
        cause = f"{COMMON} is missing, and it contains the arguments that the model was trained with"
        raise SourceError(folder, cause, "Copy all the files of the iteration's folder.")
    args = reader.saved_object("args")  # as the torch_dcp and fsdp_dtensor formats have them
    return {"args": args if "ckpt_format" in attributes(args) else None}, []

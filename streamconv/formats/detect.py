"""Tell what a file or a folder is, by its content, and hand it to that format."""

import re

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.files import File, Place
from streamconv.errors import SourceError
from streamconv.formats import folders, index, llama2c, ranks, safetensors
from streamconv.formats.llmc import gpt2 as llmc_gpt2
from streamconv.formats.llmc import header as llmc
from streamconv.formats.llmc import llama as llmc_llama
from streamconv.formats.llmc import runs as llmc_run
from streamconv.formats.torch import dcp
from streamconv.formats.torch import file as torch_file
from streamconv.options import Options
from streamconv.storage.local import LocalPlace
from streamconv.support import limits

_OTHER_CONTENT = {
    b"version https://git-lfs": ("a Git LFS pointer, not the weights", "Run `git lfs pull` in its repository."),
    b"GGUF": ("a GGUF file, which streamconv does not read", "Convert from the checkpoint it was made from."),
    b"\x89HDF": ("an HDF5 file, which streamconv does not read", "Export the weights as safetensors first."),
    b"\x1f\x8b\x08": ("a gzip archive", "Unpack it first."),
    b"<!doctype html": ("a web page, not a checkpoint", "Download the raw file, signing in if the site asks."),
    b"<html": ("a web page, not a checkpoint", "Download the raw file, signing in if the site asks."),
}


def locate(source: str) -> Place:
    if re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", source):
        from streamconv.storage.remote import open_url

        return open_url(source)
    return LocalPlace(source)


def open_checkpoint(source: str, options: Options) -> Checkpoint:
    place = locate(source)
    place = place.parent if place.name == dcp.METADATA else place
    checkpoint = _open_folder(place, options) if place.is_folder() else _open_file(place, options)
    if options.step is not None and not checkpoint.steps:
        raise SourceError(place, "is not an llm.c run folder, so it has no steps", "Leave out --step.")
    if options.master_weights:
        checkpoint = llmc_run.master_weights(checkpoint)
    limits.enforce(place, "the tensor count", len(checkpoint.tensors), limits.TENSORS)
    longest = max(map(len, checkpoint.tensors), default=0)
    limits.enforce(place, "the length of a tensor's name", longest, limits.NAME_LENGTH)
    limits.enforce(
        place,
        "the size in bytes that its tensors expand to, through zero strides or shared storage,",
        sum(tensor.nbytes for tensor in checkpoint.tensors.values()),
        limits.GROWTH_FACTOR * sum(file.size for file in checkpoint.files) + limits.GROWTH_ALLOWANCE,
    )
    return checkpoint


def _open_folder(folder: Place, options: Options) -> Checkpoint:
    if folder.has(dcp.METADATA):
        return dcp.read(folder, options.key)
    names = folder.names()
    if llmc_run.is_run(names):
        return llmc_run.read(folder, options.step, lambda place: _open_file(place, options))
    return _open_file(folder / folders.weights_in(folder, names), options)


def _open_file(place: Place, options: Options) -> Checkpoint:
    if ranks.is_rank(place.name):
        return ranks.read(place, options, lambda rank: _read(rank, options))
    return _read(place, options)


def _read(place: Place, options: Options, *, listed: bool = False) -> Checkpoint:
    file = place.open()
    head = bytes(file.read(0, 64))
    if not head:
        raise SourceError(file, "the file is empty", "Its save or download did not finish. Make or fetch it again.")
    if torch_file.matches(head):
        return torch_file.read(place, file, options.key)
    if not listed and index.matches(head):
        return index.read(place, file, lambda shard: _read(shard, options, listed=True))
    checkpoint = _read_flat(place, file, head)
    if options.key is not None:
        raise SourceError(file, f"{checkpoint.format} has no nested keys to choose from", "Leave out --key.")
    return checkpoint


def _read_flat(place: Place, file: File, head: bytes) -> Checkpoint:
    if llmc.magic(head) == llmc.GPT2:
        return llmc_gpt2.read(place, file)
    if llmc.magic(head) == llmc.LLAMA:
        return llmc_llama.read(place, file)
    if llama2c.has_magic(head):
        return llama2c.read(place, file)
    llmc.refuse_other_files(file, head)
    for start, (what, advice) in _OTHER_CONTENT.items():
        if head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith(start.lower()) and b"\0\0\0\0{" not in head:
            raise SourceError(file, f"is {what}", advice)
    if llama2c.could_be_version_0(head):
        return llama2c.read(place, file)
    if safetensors.matches(head):
        return safetensors.read(place, file)
    advice = "streamconv reads llm.c, llama2.c, safetensors and PyTorch files. If this is one, it is cut or damaged."
    raise SourceError(file, f"is in no known format (it starts with {head[:8].hex(' ')})", advice)

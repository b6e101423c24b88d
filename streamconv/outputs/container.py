"""What DST's name asks for: a folder, one safetensors file or one PyTorch file."""

import os
import shlex
from collections.abc import Collection
from enum import Enum

from streamconv.core.file_names import is_pickled, library_weights
from streamconv.core.notes import Note
from streamconv.errors import DestinationError
from streamconv.mapping.rules import FOLDER, Layout


class Container(Enum):
    FOLDER = "folder"
    SAFETENSORS = "safetensors file"
    TORCH = "PyTorch file"
    FLAT = "llm.c file"


_BY_SUFFIX = {".safetensors": Container.SAFETENSORS, ".pt": Container.TORCH, ".pth": Container.TORCH}
_OF_FILES = (".bin", ".ckpt", ".onnx", ".npz", ".h5", ".pkl", ".zip", ".tar")  # that still name a folder


def named_by(name: str) -> Container | None:
    if is_pickled(name) and library_weights(name):  # pytorch_model.bin, but not llm.c's model.bin
        return Container.TORCH
    return _BY_SUFFIX.get(_suffix(name))


def container_of(destination: str | None, layout: Layout | None, *, verifying: bool) -> Container:
    """What is written. DST is a folder despite its suffix if it ends with a slash, or is one and is being verified."""
    name = os.path.basename(destination or "")
    named = named_by(name)
    if layout and layout.format != FOLDER:
        if named and not verifying:
            cause = f"names a {named.value}, and {layout.name} has a format of its own"
            raise DestinationError(destination, cause, "Name a file such as model.bin.")
        return Container.FLAT
    if named is None or (verifying and os.path.isdir(str(destination))):
        return Container.FOLDER
    return named


def refuse_gguf(source: object, tensors: Collection[str], destination: str | None) -> None:
    if not destination or _suffix(os.path.basename(destination)) != ".gguf":
        return
    folder = destination[: -len(".gguf")] + "-hf"
    to_hf = ["streamconv", "convert", str(source), folder]
    if _is_gpt2_with_masks(tensors):  # which a faithful copy would keep, and llama.cpp refuses
        to_hf += ["--to", "hf-gpt2"]
    to_gguf = ["python", "llama.cpp/convert_hf_to_gguf.py", folder, "--outfile", destination]
    cause = "streamconv does not write GGUF, but llama.cpp makes it from a Hugging Face folder:"
    advice = "Give the first command your other options, but not --to. llama.cpp has no tokenizer of characters."
    raise DestinationError(destination, cause, advice, [shlex.join(to_hf), shlex.join(to_gguf)])


def _is_gpt2_with_masks(tensors: Collection[str]) -> bool:
    return all(any(name.endswith(end) for name in tensors) for end in ("wpe.weight", "h.0.attn.bias"))


def notes_on_a_folder(destination: str | None, layout: Layout | None) -> list[Note]:
    """Where a folder of safetensors may not be what its user expects."""
    notes: list[Note] = []
    if (suffix := _suffix(os.path.basename(destination or ""))) in _OF_FILES:
        notes.append(Note("output", f"DST is a folder: {suffix} names no file here, as .safetensors, .pt and .pth do."))
    if layout and layout.saved.file:
        example = shlex.quote(os.path.join(destination or "DIR", layout.saved.file))
        notes.append(
            Note("output", f"{layout.name}'s own code does not open such a folder. For that, name DST {example}")
        )
    return notes


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()

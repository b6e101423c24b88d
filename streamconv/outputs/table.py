"""Every writer. To add one, write its file and give it a row here."""

import os

from streamconv.core.file_names import DCP_METADATA, INDEX, RELEASE
from streamconv.errors import DestinationError, UsageError
from streamconv.layout.schema import Layout
from streamconv.options import Options
from streamconv.outputs.dcp import DCP_FOLDER
from streamconv.outputs.gguf import GGUF_FILE
from streamconv.outputs.hf_folder import HF_FOLDER
from streamconv.outputs.llmc_file import LLMC_FILE
from streamconv.outputs.safetensors_file import SAFETENSORS_FILE
from streamconv.outputs.torch_file import TORCH_FILE
from streamconv.outputs.writer import Writer

# A destination that none of these claims is a folder.
WRITERS = [
    LLMC_FILE,
    SAFETENSORS_FILE,
    TORCH_FILE,
    GGUF_FILE,
]
FOLDERS = {"safetensors": HF_FOLDER, "dcp": DCP_FOLDER}  # by --format
_NO_OPTIONS = Options()
_EXPORT = "Convert to a Hugging Face folder, and export that with the format's own tools."
_ONE_FILE = "For one file, end DST with .safetensors, .pt, .pth or .gguf."
# The suffixes of files that no writer makes, each with the way out. Whoever names one does not expect a folder.
_NOT_WRITTEN = {
    ".onnx .ort .engine .plan .trt .mlmodel .mlpackage .mlmodelc .tflite .pb .pte .h5 .hdf5 .keras .msgpack": _EXPORT,
    ".npz .npy .pkl .pickle .ckpt .nemo .ggml .llamafile .zip .tar .gz .tgz .json": _ONE_FILE,
    ".bin": f"{_ONE_FILE} For llm.c's format, add --to llmc.",
}


def writer_for(
    destination: str | None, layout: Layout | None, options: Options = _NO_OPTIONS, *, verifying: bool = False
) -> Writer:
    """The writer of DST. It is a folder despite its suffix if it ends with a slash, or is one and is being verified.

    A folder that is being verified shows its own format.
    """
    name = "" if verifying and os.path.isdir(destination or "") else os.path.basename(destination or "")
    writer = _by_name(name, destination, layout, options, verifying=verifying)
    if options.format is None:
        if writer is HF_FOLDER and not verifying:
            _require_a_folders_name(name, destination or "")
        return DCP_FOLDER if verifying and writer is HF_FOLDER and _holds_a_dcp(destination or "") else writer
    if writer is not HF_FOLDER:
        cause = f"{options.format} is a folder format, but DST, --to or --quantize asks for a single {writer.name}"
        raise UsageError(
            "--format",
            cause,
            "Leave out --format to write that file. For a folder, name a DST without a file's suffix.",
        )
    if options.fp8 and FOLDERS[options.format] is not HF_FOLDER:
        cause = f"{options.fp8} is for inference servers, which cannot load a {FOLDERS[options.format].name}"
        raise UsageError("--quantize", cause, "Leave out --quantize or --format.")
    return FOLDERS[options.format]


def _require_a_folders_name(name: str, destination: str) -> None:
    suffix = os.path.splitext(name)[1].lower()
    advice = next((advice for suffixes, advice in _NOT_WRITTEN.items() if suffix in suffixes.split()), None)
    if suffix[1:].isalpha() and not advice:
        from difflib import get_close_matches

        advice = _ONE_FILE if get_close_matches(suffix, [".safetensors", ".gguf"], cutoff=0.8) else None  # a typo
    if advice and not os.path.isdir(destination):
        folder = f"For a folder of this name, end DST with a slash: {destination}{os.sep}"
        raise DestinationError(
            destination, f"streamconv cannot write this model as a {suffix} file", f"{advice} {folder}"
        )


def _holds_a_dcp(folder: str) -> bool:
    places = (os.path.join(folder, inner, DCP_METADATA) for inner in ("", RELEASE))
    return any(map(os.path.exists, places)) and not os.path.exists(os.path.join(folder, INDEX))


def _by_name(name: str, destination: str | None, layout: Layout | None, options: Options, *, verifying: bool) -> Writer:
    if options.quantize:
        if destination is not None and not GGUF_FILE.claims(name, None):
            advice = "Name a DST that ends with .gguf. For a quantized folder, use --quantize fp8."
            raise UsageError(
                "--quantize", f"{options.quantize} is a GGUF type, but {destination} does not end with .gguf", advice
            )
        return GGUF_FILE
    if options.fp8:
        if any(writer.claims(name, None) for writer in WRITERS):
            cause = (
                f"{options.fp8} needs a folder, whose config.json records the quantization, but {destination} is a file"
            )
            raise UsageError("--quantize", cause, "Name a folder as DST. For 8-bit GGUF, use --quantize q8_0.")
        return HF_FOLDER
    first, *others = [writer for writer in WRITERS if writer.claims(name, layout)] or [HF_FOLDER]
    if others and layout and not verifying:
        cause = f"this suffix asks for a {others[0].name}, but --to {layout.name} writes a {first.name}"
        raise DestinationError(destination, cause, "Name a DST such as model.bin.")
    return first


def writer_named(name: str) -> Writer:
    """The writer that a plan records."""
    return next(writer for writer in (*WRITERS, *FOLDERS.values()) if writer.name == name)

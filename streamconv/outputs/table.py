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


def writer_for(
    destination: str | None, layout: Layout | None, options: Options = _NO_OPTIONS, *, verifying: bool = False
) -> Writer:
    """The writer of DST. It is a folder despite its suffix if it ends with a slash, or is one and is being verified.

    A folder that is being verified shows its own format.
    """
    name = "" if verifying and os.path.isdir(destination or "") else os.path.basename(destination or "")
    writer = _by_name(name, destination, layout, options, verifying=verifying)
    if options.format is None:
        return DCP_FOLDER if verifying and writer is HF_FOLDER and _holds_a_dcp(destination or "") else writer
    if writer is not HF_FOLDER:
        cause = f"{options.format} is the format of a folder, and DST, --to or --quantize asks for one {writer.name}"
        raise UsageError("--format", cause, "Leave out --format, or whatever asks for that file.")
    if options.fp8 and FOLDERS[options.format] is not HF_FOLDER:
        cause = f"{options.fp8} is for servers, which load no {FOLDERS[options.format].name}"
        raise UsageError("--quantize", cause, "Leave out --quantize or --format.")
    return FOLDERS[options.format]


def _holds_a_dcp(folder: str) -> bool:
    places = (os.path.join(folder, inner, DCP_METADATA) for inner in ("", RELEASE))
    return any(map(os.path.exists, places)) and not os.path.exists(os.path.join(folder, INDEX))


def _by_name(name: str, destination: str | None, layout: Layout | None, options: Options, *, verifying: bool) -> Writer:
    if options.quantize:
        if destination is not None and not GGUF_FILE.claims(name, None):
            advice = "Name a DST that ends with .gguf. For a folder, give --quantize fp8."
            raise UsageError("--quantize", f"{options.quantize} writes GGUF, which {destination} is not", advice)
        return GGUF_FILE
    if options.fp8:
        if any(writer.claims(name, None) for writer in WRITERS):
            cause = f"{options.fp8} writes a folder, in whose config.json servers find it, and {destination} is a file"
            raise UsageError("--quantize", cause, "Name a folder as DST. For 8 bits in GGUF, give --quantize q8_0.")
        return HF_FOLDER
    first, *others = [writer for writer in WRITERS if writer.claims(name, layout)] or [HF_FOLDER]
    if others and layout and not verifying:
        cause = f"names a {others[0].name}, and {layout.name} has a format of its own"
        raise DestinationError(destination, cause, "Name a file such as model.bin.")
    return first


def writer_named(name: str) -> Writer:
    """The writer that a plan records."""
    return next(writer for writer in (*WRITERS, *FOLDERS.values()) if writer.name == name)

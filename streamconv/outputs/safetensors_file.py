"""One safetensors file, with the model's configs in its metadata."""

import os
from collections.abc import Iterable
from pathlib import Path

from streamconv.core.plans import WeightsFile
from streamconv.core.tensors import Recipe
from streamconv.errors import DataError, DestinationError, LayoutError
from streamconv.formats import safetensors
from streamconv.outputs.single_file import enclose, with_enclosure
from streamconv.outputs.writer import LaidOut, WriteJob, Writer, by_its_reader, suffix
from streamconv.support import limits


def safetensors_file(name: str, tensors: Iterable[Recipe], metadata: dict[str, str]) -> WeightsFile:
    """Lay these tensors out in one file, which may be a shard."""
    ordered = tuple(sorted(tensors, key=lambda tensor: -tensor.dtype.size))  # so that every tensor is aligned
    for tensor in ordered:
        if tensor.name == safetensors.METADATA:
            advice = "Rename the tensor with a layout file, or remove it with --drop."
            raise LayoutError(tensor.name, "safetensors reserves this name", advice)
        if tensor.dtype.block > 1:
            cause = f"{tensor.name} has dtype {tensor.dtype.name}, which safetensors cannot store"
            raise DestinationError(name, cause, "Set DST to a format that supports this dtype, such as a .gguf file.")
    return WeightsFile(name, safetensors.header(ordered, metadata), ordered)


def open_with_the_library(path: Path, file: WeightsFile) -> None:
    """Refuse a shard that the safetensors library, which loaders use, does not read as we meant it."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(os.fspath(path), "numpy") as shard:
            if set(shard.keys()) == {tensor.name for tensor in file.tensors}:
                return
        problem = "it reads different tensors from those that were written"
    except SafetensorError as error:
        problem = str(error)
    except (OSError, MemoryError, UnicodeError):
        return  # it maps the whole file, which a limit on address space or the file system may forbid
    advice = "Upgrade the library with: pip install -U safetensors"
    raise DataError(file.name, f"the safetensors library rejects this shard: {problem}", advice)


def _lay_out(job: WriteJob) -> LaidOut:
    enclosure = enclose(job)
    entries = enclosure.entries
    if 2 * sum(map(len, entries.values())) > limits.METADATA_BYTES:  # quotes and line ends are escaped
        advice = "Set DST to a folder."
        cause = "the config is too large for the metadata of a single safetensors file"
        raise DestinationError(job.file_name, cause, advice)
    metadata = enclosure.metadata | {key: data.decode(errors="replace") for key, data in entries.items()}
    file = safetensors_file(job.file_name, job.target.tensors.values(), metadata)
    return with_enclosure(job, file, enclosure, enclosure.notes_on_metadata)


SAFETENSORS_FILE = Writer("safetensors file", suffix(".safetensors"), _lay_out, by_its_reader, open_with_the_library)

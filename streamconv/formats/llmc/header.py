"""The header that all of llm.c's files share: 256 int32 slots, of which the first is a magic number."""

import re
import struct

from streamconv.core.checkpoint import ConfigSource
from streamconv.core.dtypes import BF16, F32, DType
from streamconv.core.files import File
from streamconv.errors import LayoutError, SourceError
from streamconv.formats.flat import wrong_size

HEADER = 1024
GPT2 = 20240326
LLAMA = 20240803
STATE = 20240527
TOKENIZER = 20240328
DTYPES = {3: F32, 5: BF16}
MODEL_FILE = re.compile(r"model_(\d{8})\.bin")

NAME_THE_MODEL = "Pass a model file, such as model_00005000.bin, or the run's folder as the source."
_OTHER_FILES = {
    20240327: ("a GPT-2 debug state (test inputs and gradients)", NAME_THE_MODEL),
    TOKENIZER: ("a tokenizer file", "Pass a model file as the source, and this file as --tokenizer."),
    20240520: ("a GPT-2 data shard (training tokens)", NAME_THE_MODEL),
    20240801: ("a Llama data shard (training tokens)", NAME_THE_MODEL),
    20240522: ("a multiple-choice evaluation data file", NAME_THE_MODEL),
    STATE: (
        "a training state file (optimizer and master weights)",
        "Pass the run's folder as the source. To export the float32 weights in this file, also add --master-weights.",
    ),
}


def magic(head: bytes) -> int:
    """Return the magic number in a file's first bytes."""
    return int.from_bytes(head[:4], "little")


def other_file_refusal(file: File, head: bytes) -> SourceError | None:
    """Return an error that says what the file is, if llm.c wrote it and it is not a readable model."""
    if magic(head) in _OTHER_FILES:
        what, advice = _OTHER_FILES[magic(head)]
        return SourceError(file, f"this is {what} from llm.c, not a model", advice)
    if int.from_bytes(head[:4], "big") in (GPT2, LLAMA):
        return SourceError(
            file,
            "this llm.c model is big-endian, which streamconv does not read",
            "Export it on a little-endian machine.",
        )
    return None


def settings_in(slots: tuple[int, ...], keys: tuple[str, ...]) -> ConfigSource:
    """Return the slots after the magic number and the version as config values, under these keys."""
    numbers = {key: number for number, key in enumerate(keys, 2)}
    return ConfigSource(
        "the header",
        values={key: slots[number] for key, number in numbers.items()},
        origins={key: f"header slot {number}" for key, number in numbers.items()},
    )


def read_slots(file: File) -> tuple[int, ...]:
    """Return the 256 slots of a file's header."""
    if file.size < HEADER:
        raise wrong_size(file, HEADER)
    return struct.unpack("<256i", file.read(0, HEADER))


def pack_slots(*slots: int) -> bytes:
    """Return a header that begins with these slots, and is padded with zeros."""
    if max(slots) >= 1 << 31:
        cause = f"{max(slots):,} is too large for the int32 fields of llm.c's header"
        raise LayoutError("--to llmc", cause, "Lower that config value with --set KEY=VALUE.")
    return struct.pack(f"<{len(slots)}i", *slots).ljust(HEADER, b"\0")


def version_for(dtypes: set[DType]) -> int:
    """Return the file version for tensors of these dtypes, which must be all bfloat16 or all float32."""
    for version, dtype in DTYPES.items():
        if dtypes == {dtype}:
            return version
    found = " and ".join(sorted(dtype.name for dtype in dtypes))
    cause = f"an llm.c file must be all bfloat16 or all float32, but this model would be {found}"
    advice = "Add --dtype float32, which loses no precision, or --dtype bfloat16."
    raise LayoutError("--to llmc", cause, advice, arguments=["--dtype", "float32"])

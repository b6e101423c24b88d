"""Limits on the sizes and counts in an input file, each above what real runs produce."""

from math import prod

from streamconv.errors import SourceError
from streamconv.support.text import MiB

HEADER_BYTES = 64 * MiB
INDEX_BYTES = 128 * MiB
METADATA_BYTES = 4 * MiB
ZIP_DIRECTORY_BYTES = 16 * MiB
PICKLE_BYTES = 4096 * MiB
PICKLE_MEMORY = 2048 * MiB
CONFIG_BYTES = 4 * MiB
CONFIG_VALUES = 400_000  # keys count too, and what a YAML alias stands for counts at each use
CONFIG_CHARACTERS = 2 * CONFIG_BYTES
NUMBER_LENGTH = 1024
KEY_PARTS = 32  # of a dotted key in TOML
TOKENIZER_BYTES = 128 * MiB
GGUF_SPLITS = 10_000
GGUF_KEYS = 10_000
GGUF_ARRAY_ITEMS = 4_000_000
GGUF_TEXT_BYTES = 16 * MiB  # of names and strings together, outside arrays
NESTING = 100
TENSORS = 200_000
SHARDED_TENSORS = 1_000_000  # a quantized matrix is up to four
DCP_ENTRIES = 2_000_000
DCP_CHUNKS = 16_000_000
DCP_FILES = 20_000  # that we write
LAYERS = 4096
CARRIED_FILES = 10_000
AXES = 16
NAME_LENGTH = 1024
ELEMENTS = 1 << 48
# Zero strides and shared storages let a small file describe a vast output.
GROWTH_FACTOR = 64
GROWTH_ALLOWANCE = 1024 * MiB


def enforce(where: object, what: str, amount: int, limit: int) -> None:
    """Refuse the file `where` if `amount` is over `limit`. `what` names the quantity in the error."""
    if amount > limit:
        advice = (
            "streamconv has this limit to guard against damaged files. Download the file again. "
            "If it is not damaged, save only the model's weights, and convert those."
        )
        raise SourceError(where, f"{what} is {amount:,}, which exceeds the limit of {limit:,}", advice)


def enforce_shape(where: object, name: str, shape: tuple[int, ...]) -> None:
    """Refuse a tensor's shape if it has too many axes or elements, or a negative dimension."""
    enforce(where, f"the number of dimensions of {name}", len(shape), AXES)
    if any(size < 0 for size in shape):
        raise SourceError(where, f"{name} has the impossible shape {list(shape)}", "Download or save the file again.")
    enforce(where, f"the product of the dimensions of {name}", prod(size or 1 for size in shape), ELEMENTS)

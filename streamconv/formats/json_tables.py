"""Read a JSON object of many entries a batch at a time, so that its entries are never all built at once."""

import re
from collections.abc import Iterable, Iterator
from typing import TypeVar

import msgspec

_Value = TypeVar("_Value")
_BATCH_BYTES = 1 << 16


def entries_of(blocks: Iterable[bytes | bytearray], kind: type[_Value], last: bytes) -> Iterator[tuple[str, _Value]]:
    """Each key and its value. The values are of this `kind`, and most end with the character `last`.

    A batch ends at a comma after that character. If the comma lies in a string or a nested value, the batch does not
    parse, and a longer one is tried.
    """
    decode = msgspec.json.Decoder(dict[str, kind]).decode  # type: ignore[valid-type]
    boundary = re.compile(re.escape(last) + rb'\s*,(?=\s*")')
    text, size = bytearray(), _BATCH_BYTES
    for block in blocks:
        text += block
        while cut := boundary.search(text, size):
            try:
                batch = decode(text[: cut.end() - 1] + b"}")
            except msgspec.DecodeError:
                size *= 2
                continue
            yield from batch.items()
            text[: cut.end()], size = b"{", _BATCH_BYTES
    yield from decode(text).items()

"""Read a JSON object of many entries a batch at a time, so that its entries are never all built at once."""

import re
from collections.abc import Iterator
from typing import TypeVar

import msgspec

_Value = TypeVar("_Value")
_BATCH_BYTES = 1 << 16
_OPENING = re.compile(rb"\s*\{")


def entries_of(text: memoryview, kind: type[_Value], last_character: bytes) -> Iterator[tuple[str, _Value]]:
    """Each key and its value. The values are of this `kind`, and most end with this character.

    A batch ends at a comma after that character. If the comma lies in a string or a nested value, the batch does not
    parse, and a longer one is tried.
    """
    decode = msgspec.json.Decoder(dict[str, kind]).decode  # type: ignore[valid-type]
    boundary = re.compile(re.escape(last_character) + rb'\s*,(?=\s*")')
    opening = _OPENING.match(text)
    if opening is None:
        raise msgspec.ValidationError("Expected `object`")
    start, size = opening.end(), _BATCH_BYTES
    while cut := boundary.search(text, start + size):
        try:
            batch = decode(b"".join([b"{", text[start : cut.end() - 1], b"}"]))
        except msgspec.DecodeError:
            size *= 2
            continue
        yield from batch.items()
        start, size = cut.end(), _BATCH_BYTES
    yield from decode(b"".join([b"{", text[start:]])).items()

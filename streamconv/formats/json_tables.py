"""Read a JSON object or array of many entries a batch at a time, so that its entries are never all built at once."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec

_Value = TypeVar("_Value")
_BATCH_BYTES = 1 << 16


def entries_of(blocks: Iterable[bytes | bytearray], kind: type[_Value], last: bytes) -> Iterator[tuple[str, _Value]]:
    """Yield each key and value of the JSON object whose text is `blocks`.

    Values are decoded as `kind`. `last` is the character that most values end with, after which a batch may be cut.
    """
    for batch in _batches(blocks, dict[str, kind], b"{}", re.escape(last) + rb'\s*,(?=\s*")'):  # type: ignore[valid-type]
        yield from batch.items()


def items_of(blocks: Iterable[bytes | bytearray], kind: type[_Value], last: bytes) -> Iterator[_Value]:
    """Yield each item of the JSON array whose text is `blocks`. The arguments are those of `entries_of`."""
    for batch in _batches(blocks, list[kind], b"[]", re.escape(last) + rb'\s*,(?=\s*["\[])'):  # type: ignore[valid-type]
        yield from batch


def _batches(blocks: Iterable[bytes | bytearray], kind: Any, brackets: bytes, ending: bytes) -> Iterator[Any]:
    """Cut batches at commas. A comma in a string or a nested value fails to parse, so a longer batch is tried."""
    decode, boundary = msgspec.json.Decoder(kind).decode, re.compile(ending)
    text, size = bytearray(), _BATCH_BYTES
    for block in blocks:
        text += block
        while cut := boundary.search(text, size):
            try:
                batch = decode(text[: cut.end() - 1] + brackets[1:])
            except msgspec.DecodeError:
                size *= 2
                continue
            yield batch
            text[: cut.end()], size = brackets[:1], _BATCH_BYTES
    yield decode(text)

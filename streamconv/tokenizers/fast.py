"""tokenizer.json, read without building its merges, which would take many times the file's size."""

import re
from typing import Any, NamedTuple

import msgspec

from streamconv.core.files import File
from streamconv.errors import ConfigError
from streamconv.support import limits

_STRING = rb'"((?:[^"\\]|\\.)*)"'
_PAIR = re.compile(rb"\[\s*" + _STRING + rb"\s*,\s*" + _STRING + rb"\s*\]")
_STARTS_WITH_A_PAIR = re.compile(rb"\[\s*\[")


class _Added(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _Document(msgspec.Struct):
    model: _Model
    added_tokens: list[_Added] | None = None


class Vocabulary(NamedTuple):
    ids: dict[str, int]
    special: dict[str, int]


def _decode(file: File, data: Any, kind: Any) -> Any:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        pointer = bytes(data[:19]) == b"version https://git"
        cause = "is a Git LFS pointer" if pointer else f"is not a tokenizer file: {error}"
        raise ConfigError(file, cause, "Fetch it again, give another --tokenizer, or --tokenizer none.") from None


def _content(file: File) -> memoryview:
    data = file.read_all(limits.TOKENIZER_BYTES)
    return memoryview(data)[3 if data.startswith(b"\xef\xbb\xbf") else 0 :]


def read_vocabulary(file: File) -> Vocabulary:
    document: _Document = _decode(file, _content(file), _Document)
    vocab, added = document.model.vocab, document.added_tokens or []
    ids = vocab if isinstance(vocab, dict) else {token: n for n, (token, _) in enumerate(vocab)}
    ids.update((token.content, token.id) for token in added)
    return Vocabulary(ids, {token.content: token.id for token in added if token.special})


def read_plain_vocabulary(file: File) -> Vocabulary:
    """A vocab.json."""
    return Vocabulary(_decode(file, _content(file), dict[str, int]), {})


def with_string_merges(file: File) -> bytes:
    """Merges as "a b", which every version of `tokenizers` reads, unless a token has a space of its own."""
    content = _content(file)
    document = _decode(file, content, dict[str, msgspec.Raw])
    model = _decode(file, document["model"], dict[str, msgspec.Raw])
    merges, joined = memoryview(model.get("merges", b"")), bytearray()
    for pair in _PAIR.finditer(merges) if _STARTS_WITH_A_PAIR.match(merges) else ():
        if any(b" " in token or rb"\u0020" in token for token in pair.groups()):
            return bytes(content)
        joined += b'%s"%s %s"' % (b"," if joined else b"[", pair[1], pair[2])
    if not joined:
        return bytes(content)
    joined += b"]"
    return msgspec.json.encode(document | {"model": model | {"merges": msgspec.Raw(joined)}})

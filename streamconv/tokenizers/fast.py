"""tokenizer.json, read without building its merges, which would take many times the file's size."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from streamconv.core.files import File
from streamconv.support import limits
from streamconv.tokenizers.vocabulary import BYTES_A_LOADED_TOKEN, Vocabulary, unreadable

_STRING = rb'"((?:[^"\\]|\\.)*)"'
_PAIR = re.compile(rb"\[\s*" + _STRING + rb"\s*,\s*" + _STRING + rb"\s*\]")
_STARTS_WITH_A_PAIR = re.compile(rb"\[\s*\[")
_BYTES_A_TOKEN, _BYTES_A_SCORE = 180, 100
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class _Added(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class Kind(msgspec.Struct, kw_only=True):
    """What tells one kind of a tokenizer.json's `model` from another."""

    merges: msgspec.Raw = msgspec.Raw()
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class _Model(Kind):
    vocab: dict[str, int] | list[tuple[str, float]]


class _Document(msgspec.Struct):
    model: _Model
    added_tokens: list[_Added] | None = None


def read_vocabulary(file: File) -> Vocabulary:
    document: _Document = _decode(file, _content(file), _Document)
    vocab, added = document.model.vocab, document.added_tokens or []
    ids = vocab if isinstance(vocab, dict) else {token: number for number, (token, _) in enumerate(vocab)}
    ids.update((token.content, token.id) for token in added)
    special = {token.content: token.id for token in added if token.special}
    memory = memory_for(file, len(ids))
    if isinstance(vocab, list):
        memory += _BYTES_A_SCORE * len(vocab)
    loading = 0 if can_be_thinned(document.model) else BYTES_A_LOADED_TOKEN * len(ids)
    return Vocabulary(ids=ids, special=special, memory=memory, loading_memory=loading)


def can_be_thinned(model: Kind) -> bool:
    """Whether a text's ids depend only on the tokens that occur in it, as they do with plain byte pairs."""
    return len(model.merges) > 0 and not model.continuing_subword_prefix and not model.end_of_word_suffix


def read_plain_vocabulary(file: File) -> Vocabulary:
    """A vocab.json."""
    ids = _decode(file, _content(file), dict[str, int])
    return Vocabulary(ids=ids, memory=memory_for(file, len(ids)))


def with_string_merges(file: File) -> bytearray:
    """The file with merges as "a b", which every version of `tokenizers` reads, unless a token holds a space."""
    content = _content(file)
    document = _decode(file, content, dict[str, msgspec.Raw])
    model = _decode(file, document["model"], dict[str, msgspec.Raw])
    merges = memoryview(model.get("merges", b""))
    if not _STARTS_WITH_A_PAIR.match(merges):
        return bytearray(content)
    # The merges are written in place, so that no third copy of them is held. A NUL, which JSON lacks, marks where.
    text = bytearray()
    msgspec.json.Encoder().encode_into(document | {"model": model | {"merges": msgspec.Raw(b"\0")}}, text)
    start = text.index(0)
    ending = text[start + 1 :]
    del text[start:]
    for pair in _PAIR.finditer(merges):
        if any(b" " in token or rb"\u0020" in token for token in pair.groups()):
            del text[start:]
            break
        text += b'%s"%s %s"' % (b"," if len(text) > start else b"[", pair[1], pair[2])
    if len(text) == start:
        text[:] = content
    else:
        text += b"]" + ending
    return text


def with_prefix_space(file: File) -> bytes:
    """The file as transformers changes it where tokenizer_config.json has `add_prefix_space`."""
    document = _decode(file, _content(file), dict[str, msgspec.Raw])
    splitter = _decode(file, document.get("pre_tokenizer", b"null"), dict[str, Any] | None)
    if splitter and splitter.get("type") == "ByteLevel":
        document["pre_tokenizer"] = splitter | {"add_prefix_space": True}
    return msgspec.json.encode(document)


def each_merge(merges: msgspec.Raw) -> Iterator[tuple[str, str]]:
    """The two tokens of each, however they are spelled, without building the list."""
    text = memoryview(merges)
    if _STARTS_WITH_A_PAIR.match(text):
        for pair in _PAIR.finditer(text):
            left, right = msgspec.json.decode(pair[0])
            yield left, right
    else:
        for merge in re.finditer(_STRING, text):
            left, _, right = msgspec.json.decode(merge[0]).partition(" ")
            yield left, right


def memory_for(file: File, tokens: int) -> int:
    """Reading it holds the file and its tokens, and rewriting it two files."""
    return file.size + max(file.size, _BYTES_A_TOKEN * tokens)


def _decode(file: File, data: Any, kind: Any) -> Any:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise unreadable(file, f"is not a tokenizer file: {error}") from None


def _content(file: File) -> memoryview:
    return without_byte_order_mark(file.read_all(limits.TOKENIZER_BYTES))


def without_byte_order_mark(data: bytearray) -> memoryview:
    start = len(_BYTE_ORDER_MARK) if data.startswith(_BYTE_ORDER_MARK) else 0
    return memoryview(data)[start:]

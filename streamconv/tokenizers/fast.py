"""tokenizer.json, read without building its merges, which would take many times the file's size."""

import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

import msgspec

from streamconv.core.compact import blocks_of
from streamconv.core.files import File
from streamconv.formats.json_tables import items_of
from streamconv.support import limits
from streamconv.tokenizers import parts
from streamconv.tokenizers.vocabulary import BYTES_A_LOADED_TOKEN, Vocabulary, unreadable

_STRING = rb'"((?:[^"\\]|\\.)*)"'
_PAIR = re.compile(rb"\[\s*" + _STRING + rb"\s*,\s*" + _STRING + rb"\s*\]")
_STARTS_WITH_A_PAIR = re.compile(rb"\[\s*\[")
_Id = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
_BYTES_A_TOKEN, _BYTES_A_SCORE = 180, 100
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class _Added(msgspec.Struct):
    id: _Id
    content: str
    special: bool = False


class Kind(msgspec.Struct, kw_only=True):
    """What tells one kind of a tokenizer.json's `model` from another."""

    merges: msgspec.Raw = msgspec.Raw()
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class _Step(msgspec.Struct):
    type: str


class _Model(Kind, kw_only=True):
    vocab: msgspec.Raw
    type: Literal["BPE", "Unigram", "WordPiece", "WordLevel"] | None = None


class _Document(msgspec.Struct):
    model: _Model
    added_tokens: list[_Added] | None = None
    normalizer: _Step | None = None
    pre_tokenizer: _Step | None = None
    post_processor: _Step | None = None
    decoder: _Step | None = None


def require_sound(file: File) -> None:
    """Refuse a file that is cut short or has parts of the wrong kind. That takes no more memory than its size."""
    _document(file)


def _document(file: File) -> _Document:
    document: _Document = _decode(file, _content(file), _Document)
    vocab, merges = (bytes(memoryview(part)[:1]) for part in (document.model.vocab, document.model.merges))
    if vocab not in (b"{", b"[") or (merges != b"[" and (merges or document.model.type == "BPE")):
        raise unreadable(file, "is not a tokenizer file: its model lacks a table of tokens or a list of merges")
    return document


def _require_known_merges(file: File, model: _Model, ids: dict[str, int]) -> None:
    start = len(model.continuing_subword_prefix or "")
    try:
        for left, right in each_merge(model.merges):
            if (left + right[start:] not in ids or left not in ids or right not in ids) and left != "#version:":
                raise unreadable(file, f"is damaged: it merges {left!r} and {right!r}, but lacks one of those tokens")
    except (ValueError, msgspec.MsgspecError) as error:
        raise unreadable(file, f"is damaged: its merges are not pairs of tokens: {error}") from None


def read_vocabulary(file: File) -> Vocabulary:
    document = _document(file)
    vocab = _decode(file, document.model.vocab, dict[str, _Id] | list[tuple[str, float]])
    added = document.added_tokens or []
    ids = vocab if isinstance(vocab, dict) else {token: number for number, (token, _) in enumerate(vocab)}
    _require_known_merges(file, document.model, ids)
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
        yield from items_of(blocks_of(text), tuple[str, str], b"]")
    elif text:
        for merge in items_of(blocks_of(text), str, b'"'):
            left, _, right = merge.partition(" ")
            yield left, right


def with_added_tokens(make: Callable[[File], bytes | bytearray] | None, tokens: dict[str, int], file: File) -> bytes:
    """What `make` gives, or else the file, with these special tokens too."""
    document = _decode(file, make(file) if make else _content(file), dict[str, msgspec.Raw])
    added = _decode(file, document.get("added_tokens", b"null"), list[Any] | None) or []
    return msgspec.json.encode(document | {"added_tokens": [*added, *parts.added_tokens(tokens)]})


def memory_for(file: File, tokens: int) -> int:
    """Reading it holds the file and its tokens, and rewriting it two files."""
    return file.size + max(file.size, _BYTES_A_TOKEN * tokens)


def _decode(file: File, data: Any, kind: Any) -> Any:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise unreadable(file, f"is not a tokenizer file: {error}") from None


def has_byte_order_mark(file: File) -> bool:
    return file.read(0, len(_BYTE_ORDER_MARK)) == _BYTE_ORDER_MARK


def unmarked(file: File) -> bytearray:
    """The content of a file that has a byte order mark, without it."""
    content = file.read_all(limits.TOKENIZER_BYTES)
    del content[: len(_BYTE_ORDER_MARK)]
    return content


def _content(file: File) -> memoryview:
    return without_byte_order_mark(file.read_all(limits.TOKENIZER_BYTES))


def without_byte_order_mark(data: bytearray) -> memoryview:
    start = len(_BYTE_ORDER_MARK) if data.startswith(_BYTE_ORDER_MARK) else 0
    return memoryview(data)[start:]

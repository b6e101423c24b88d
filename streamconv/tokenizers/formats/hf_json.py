"""Hugging Face's tokenizer.json, and its older form of vocab.json with merges.txt.

A file is read and edited without building its list of merges, which would take many times the file's size. The
functions from `added_tokens` on build the parts of a new tokenizer.json, for the other formats too.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import dropwhile, islice
from typing import Annotated, Any, Literal

import msgspec

from streamconv.core.compact import blocks_of
from streamconv.core.files import File
from streamconv.errors import ConfigError
from streamconv.formats.json_tables import items_of
from streamconv.memory import costs, guard
from streamconv.support import limits
from streamconv.tokenizers.contents import Vocabulary, unreadable
from streamconv.tokenizers.tokenizer_config import CLASS

_STRING = rb'"((?:[^"\\]|\\.)*)"'
_PAIR = re.compile(rb"\[\s*" + _STRING + rb"\s*,\s*" + _STRING + rb"\s*\]")
_STARTS_WITH_A_PAIR = re.compile(rb"\[\s*\[")
TokenId = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"

_MERGES_AT_ONCE = 4096

Part = dict[str, Any]
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]  # of byte fallback
LONGEST_TOKEN = 1024  # the work for a token grows with the square of its length
_NO_RANK: float = 1 << 128  # above every float32
_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_ALPHABET = {byte: 256 + number for number, byte in enumerate(_UNPRINTABLE)}
_GPT2, _QWEN2 = "GPT2Tokenizer", "Qwen2Tokenizer"
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _AddedToken(msgspec.Struct):
    id: TokenId
    content: str
    special: bool = False


class BpeOptions(msgspec.Struct, kw_only=True):
    """The fields of a tokenizer.json's `model` that tell plain BPE from other models."""

    merges: msgspec.Raw = msgspec.Raw()
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class _PipelineStep(msgspec.Struct):
    type: str
    pattern: Any = None  # of a Split
    pretokenizers: "list[_PipelineStep]" = []  # of a Sequence; Python 3.10 cannot resolve list["Name"]


class _TokenizerModel(BpeOptions, kw_only=True):
    vocab: msgspec.Raw
    type: Literal["BPE", "Unigram", "WordPiece", "WordLevel"] | None = None


class _TokenizerJson(msgspec.Struct):
    model: _TokenizerModel
    added_tokens: list[_AddedToken] | None = None
    normalizer: _PipelineStep | None = None
    pre_tokenizer: _PipelineStep | None = None
    post_processor: _PipelineStep | None = None
    decoder: _PipelineStep | None = None


class Framing(msgspec.Struct, frozen=True):
    """The special tokens that go before and after every text."""

    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()


def validate(file: File) -> None:
    """Refuse a tokenizer.json that is truncated or has the wrong structure. This takes only the file's size in RAM."""
    _document(file)


def _document(file: File) -> _TokenizerJson:
    document: _TokenizerJson = decode(file, _content(file), _TokenizerJson)
    vocab, merges = (bytes(memoryview(part)[:1]) for part in (document.model.vocab, document.model.merges))
    if vocab not in (b"{", b"[") or (merges != b"[" and (merges or document.model.type == "BPE")):
        raise unreadable(file, "the file is not a valid tokenizer: its `model` lacks a vocabulary or a list of merges")
    return document


def _require_known_merges(file: File, model: _TokenizerModel, ids: dict[str, int]) -> None:
    start = len(model.continuing_subword_prefix or "")
    for batch in merge_batches(file, model.merges):
        for left, right in batch:
            if left + right[start:] not in ids or left not in ids or right not in ids:
                raise unknown_merge(file, left, right)


def merge_batches(file: File, merges: msgspec.Raw) -> Iterator[list[tuple[str, str]]]:
    """Yield this file's merges a few thousand at a time, without the line that names the version of a merges.txt."""
    rest = dropwhile(lambda pair: pair[0] == "#version:", each_merge(merges))
    try:
        while batch := list(islice(rest, _MERGES_AT_ONCE)):
            yield batch
    except (ValueError, msgspec.MsgspecError) as error:
        raise unreadable(file, f"the file is damaged: its merges are not pairs of tokens: {error}") from None


def unknown_merge(file: File, left: str, right: str) -> ConfigError:
    """Return the error for a merge whose parts or result the vocabulary lacks."""
    return unreadable(
        file,
        "the file is damaged: "
        f"it merges {left!r} and {right!r}, but one of them or the result is not in the vocabulary",
    )


def read_vocabulary(file: File, *, to_embed: bool = False) -> Vocabulary:
    """Read the tokens of a tokenizer.json, with its added tokens, and check that its merges use only those.

    With `to_embed`, the merges are left to whoever packs them, and the model's table is kept so that it is parsed once.
    """
    document = _document(file)
    vocab = decode(file, document.model.vocab, dict[str, TokenId] | list[tuple[str, float]])
    added = document.added_tokens or []
    ids = vocab if isinstance(vocab, dict) else {token: number for number, (token, _) in enumerate(vocab)}
    if not to_embed:
        _require_known_merges(file, document.model, ids)
    special = {token.content: token.id for token in added if token.special}
    memory = memory_for(file, len(ids) + len(added))
    if isinstance(vocab, list):
        memory += costs.HF_TOKEN_SCORE * len(vocab)
    loading = 0 if can_be_pruned(document.model) else costs.LOADED_TOKEN * (len(ids) + len(added))
    del document  # and with it the file's bytes, before the table is copied
    table = dict(ids) if to_embed else None
    ids.update((token.content, token.id) for token in added)
    return Vocabulary(ids=ids, special=special, memory=memory, loading_memory=loading, table=table)


def read_added_tokens(file: File) -> set[str]:
    """Read only the added tokens of a tokenizer.json."""
    guard.require(file, file.size)
    return {token.content for token in _document(file).added_tokens or []}


def read_word_patterns(file: File) -> list[str]:
    """Read only the regular expressions by which a tokenizer.json splits a text into words."""
    guard.require(file, file.size)
    whole = _document(file).pre_tokenizer
    patterns = (step.pattern for step in (whole.pretokenizers or [whole] if whole else []))
    return [str(pattern.get("Regex")) for pattern in patterns if isinstance(pattern, dict)]


def can_be_pruned(model: BpeOptions) -> bool:
    """Return whether the tokens that do not occur in a text can be removed without changing the text's ids."""
    return len(model.merges) > 0 and not model.continuing_subword_prefix and not model.end_of_word_suffix


def read_plain_vocabulary(file: File) -> Vocabulary:
    """Read the tokens of a vocab.json."""
    ids = decode(file, _content(file), dict[str, int])
    return Vocabulary(ids=ids, memory=memory_for(file, len(ids)))


def with_string_merges(file: File) -> bytearray:
    """Return the file with each merge written as "a b", which every version of `tokenizers` reads.

    If a token in a merge contains a space, the file is returned unchanged.
    """
    content = _content(file)
    document = decode(file, content, dict[str, msgspec.Raw])
    model = decode(file, document["model"], dict[str, msgspec.Raw])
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
        merge = b'"%s %s"' % pair.groups()
        if merge.count(b" ") > 1 or rb"\u0020" in merge:
            del text[start:]
            break
        text += b"," if len(text) > start else b"["
        text += merge
    if len(text) == start:
        text[:] = content
    else:
        text += b"]" + ending
    return text


def with_prefix_space(file: File) -> bytes:
    """Return the file as transformers changes it when tokenizer_config.json sets `add_prefix_space`."""
    document = decode(file, _content(file), dict[str, msgspec.Raw])
    splitter = decode(file, document.get("pre_tokenizer", b"null"), dict[str, Any] | None)
    if splitter and splitter.get("type") == "ByteLevel":
        document["pre_tokenizer"] = splitter | {"add_prefix_space": True}
    return msgspec.json.encode(document)


def each_merge(merges: msgspec.Raw) -> Iterator[tuple[str, str]]:
    """Yield the two tokens of each merge, whether it is stored as "a b" or as a pair, without building the list."""
    text = memoryview(merges)
    if _STARTS_WITH_A_PAIR.match(text):
        yield from items_of(blocks_of(text), tuple[str, str], b"]")
    elif text:
        for merge in items_of(blocks_of(text), str, b'"'):
            left, _, right = merge.partition(" ")
            yield left, right


def made_content(make: Callable[[File], bytes | bytearray] | None, file: File) -> bytes | bytearray | memoryview:
    """Return `make(file)`, or the file itself if `make` is None."""
    return make(file) if make else _content(file)


def with_added_tokens(make: Callable[[File], bytes | bytearray] | None, tokens: dict[str, int], file: File) -> bytes:
    """Return the `made_content` with these special tokens added."""
    document = decode(file, made_content(make, file), dict[str, msgspec.Raw])
    added = decode(file, document.get("added_tokens", b"null"), list[Any] | None) or []
    return msgspec.json.encode(document | {"added_tokens": [*added, *added_tokens(tokens)]})


def memory_for(file: File, tokens: int) -> int:
    """Estimate the peak bytes. Reading holds the file and its tokens, and rewriting holds two copies of the file."""
    return file.size + max(file.size, costs.HF_TOKEN * tokens)


def decode(file: File, data: Any, kind: Any) -> Any:
    """Parse JSON from this file as `kind`, and refuse the file if it does not fit."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise unreadable(file, f"the file is not a valid tokenizer: {error}") from None


def has_byte_order_mark(file: File) -> bool:
    """Return whether the file starts with UTF-8's byte order mark."""
    return file.read(0, len(_BYTE_ORDER_MARK)) == _BYTE_ORDER_MARK


def read_without_byte_order_mark(file: File) -> bytearray:
    """Read a file that is known to have a byte order mark, and remove the mark."""
    content = file.read_all(limits.TOKENIZER_BYTES)
    del content[: len(_BYTE_ORDER_MARK)]
    return content


def _content(file: File) -> memoryview:
    return without_byte_order_mark(file.read_all(limits.TOKENIZER_BYTES))


def without_byte_order_mark(data: bytearray) -> memoryview:
    """Return a view of the data that skips any byte order mark."""
    start = len(_BYTE_ORDER_MARK) if data.startswith(_BYTE_ORDER_MARK) else 0
    return memoryview(data)[start:]


def knows_word_splitting(declared: dict[str, Any]) -> bool:
    """Return whether we know how the declared tokenizer class splits words, which vocab.json does not record."""
    return _class_of(declared) in (_GPT2, _QWEN2)


def from_vocab_and_merges(merges: File, declared: dict[str, Any], tokens: dict[str, str], vocabulary: File) -> bytes:
    """Convert vocab.json and merges.txt to a tokenizer.json that splits words as the declared class does."""
    ids = read_plain_vocabulary(vocabulary).ids
    lines = merges.read_all(limits.TOKENIZER_BYTES).decode("utf-8-sig").splitlines()
    special = {token: ids[token] for token in tokens.values() if token in ids}
    for number, added in declared.get("added_tokens_decoder", {}).items():
        special[added["content"]] = int(number)
    is_gpt2 = _class_of(declared) == _GPT2
    to_bytes = byte_level(splits_as_gpt2=is_gpt2) | {"add_prefix_space": bool(declared.get("add_prefix_space"))}
    splitters = [to_bytes] if is_gpt2 else [isolate(QWEN2_WORDS), to_bytes]
    framing = Framing(before=(tokens["bos"],) if declared.get("add_bos_token") and "bos" in tokens else ())
    document = {
        "added_tokens": added_tokens(special),
        "normalizer": None if is_gpt2 else {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "post_processor": post_processor(framing, special),
        "decoder": to_bytes,
        "model": {"type": "BPE", "vocab": ids, "merges": [line for line in lines if line and line[:8] != "#version"]},
    }
    return msgspec.json.encode(document)


def _class_of(declared: dict[str, Any]) -> str:
    return str(declared.get(CLASS) or _GPT2).removesuffix("Fast")


def added_tokens(special: dict[str, int]) -> list[Part]:
    """Return the `added_tokens` entries for these special tokens."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [{"id": number, "content": token, "special": True, **flags} for token, number in special.items()]


def byte_level(*, splits_as_gpt2: bool) -> Part:
    """Return a ByteLevel step, which serves as a pre-tokenizer, a post-processor or a decoder."""
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": splits_as_gpt2}


def isolate(pattern: str) -> Part:
    """Return a pre-tokenizer that encodes each match of the pattern, and each gap between matches, separately."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def post_processor(framing: Framing, ids: dict[str, int]) -> Part:
    """Return a post-processor that puts the `framing` tokens around a text, or around each text of a pair."""

    def framed(text: str, segment: int) -> list[Part]:
        before = [{"SpecialToken": {"id": token, "type_id": segment}} for token in framing.before]
        after = [{"SpecialToken": {"id": token, "type_id": segment}} for token in framing.after]
        return [*before, {"Sequence": {"id": text, "type_id": segment}}, *after]

    used = (*framing.before, *framing.after)
    return {
        "type": "TemplateProcessing",
        "single": framed("A", 0),
        "pair": framed("A", 0) + framed("B", 1),
        "special_tokens": {token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in used},
    }


def json_list(items: Iterable[Any]) -> msgspec.Raw:
    """Encode a JSON list one item at a time, which takes a fraction of the memory of building it first."""
    encoder, text = msgspec.json.Encoder(), bytearray(b"[")
    for number, item in enumerate(items):
        if number > 0:
            text += b","
        text += encoder.encode(item)
    text += b"]"
    return msgspec.Raw(text)


def spell_bytes(token: bytes) -> str:
    """Spell a token in GPT-2's byte-level alphabet, where an unprintable byte is a character from U+0100 up."""
    return token.decode("latin-1").translate(_ALPHABET)


def last_merge(token: str, ranks: Mapping[str, float]) -> str | None:
    """Return the merge that makes this token, as "left right", or None if merging never produces it.

    An encoder keeps joining the two neighbours whose result has the lowest rank, the leftmost first. With the ranks
    he=0, th=1 and the=2, it takes "the" from t,h,e to t,he, so the merge is "t he". What surrounds a token cannot
    change the order of the merges inside it, so this one merge for each token gives the same ids as the ranks do.
    """
    pieces = list(token)
    while len(pieces) > 2:
        best_rank, best_place = _NO_RANK, 0
        for place in range(1, len(pieces)):
            rank = ranks.get(pieces[place - 1] + pieces[place])
            if rank is not None and rank < best_rank:
                best_rank, best_place = rank, place
        if best_place == 0:
            return None
        pieces[best_place - 1] += pieces.pop(best_place)
    return " ".join(pieces) if len(pieces) == 2 else None

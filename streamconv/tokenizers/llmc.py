"""llm.c's gpt2_tokenizer.bin: only the tokens' bytes, from which the merges of a tokenizer.json can be rebuilt."""

import msgspec

from streamconv.core.files import File
from streamconv.errors import ConfigError
from streamconv.formats.llmc import header as llmc
from streamconv.support import limits
from streamconv.tokenizers.fast import Vocabulary

_GPT2_END_OF_TEXT = 50256  # which version 1 implies
_LONGEST_LIST = 1 << 19
_WAY_OUT = "Give another --tokenizer, or --tokenizer none."
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# GPT-2 spells each byte as one printable character: itself if it can, else the next from 256 up.
_ALPHABET = {byte: 256 + n for n, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)}


def matches(file: File) -> bool:
    return llmc.magic(bytes(file.read(0, 4))) == llmc.TOKENIZER


def _read_tokens(file: File) -> tuple[list[bytes], int]:
    """Every token, and the id of the one that ends a text."""
    _, version, count, end_of_text, *_ = llmc.read_slots(file)
    limits.enforce(file, "the token count", count, _LONGEST_LIST)
    end_of_text = _GPT2_END_OF_TEXT if version == 1 else end_of_text
    if version not in (1, 2) or not 0 <= end_of_text < count:
        raise ConfigError(file, f"has an impossible header: version {version}, {count} tokens", _WAY_OUT)
    data, position, tokens = bytes(file.read_all(limits.TOKENIZER_BYTES)), llmc.HEADER, list[bytes]()
    while position < len(data) and len(tokens) < count:
        start, position = position + 1, position + 1 + data[position]
        tokens.append(data[start:position])
    if len(tokens) != count or position != len(data):
        raise ConfigError(file, f"is truncated or oversized for its {count:,} tokens", _WAY_OUT)
    return tokens, end_of_text


def read_vocabulary(file: File) -> Vocabulary:
    tokens, end_of_text = _read_tokens(file)
    ids = {_spell(token): rank for rank, token in enumerate(tokens)}
    if len(ids) < len(tokens):
        raise ConfigError(file, "lists a token twice, so it is no byte-pair vocabulary", _WAY_OUT)
    return Vocabulary(ids, {_spell(tokens[end_of_text]): end_of_text})


def _spell(token: bytes) -> str:
    return token.decode("latin-1").translate(_ALPHABET)


def tokenizer_json(file: File) -> bytes:
    vocab, specials = read_vocabulary(file)
    ((special, end_of_text),) = specials.items()
    merges = [_merge(file, token, vocab) for token, rank in vocab.items() if len(token) > 1 and rank != end_of_text]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    return msgspec.json.encode(
        {
            "version": "1.0",
            "added_tokens": [{"id": end_of_text, "content": special, "special": True, **flags}],
            "pre_tokenizer": byte_level,
            "post_processor": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocab, "merges": merges},
        }
    )


def _merge(file: File, token: str, ranks: dict[str, int]) -> str:
    """An id is a merge's rank, so encoding a token with the merges before it leaves the two pieces of its own."""
    own, pieces = ranks[token], list(token)
    while len(pieces) > 2:
        best, at = own, 0
        for n in range(1, len(pieces)):
            rank = ranks.get(pieces[n - 1] + pieces[n], own)
            if rank < best:
                best, at = rank, n
        if not at:
            break
        pieces[at - 1] += pieces.pop(at)
    if len(pieces) > 2 or pieces[0] not in ranks or pieces[1] not in ranks:
        raise ConfigError(file, f"token {own} is no merge of earlier ones, so its merges cannot be rebuilt", _WAY_OUT)
    return " ".join(pieces)

"""Write llm.c's gpt2_tokenizer.bin: each token's bytes, by which its trainers print what they sample."""

from typing import NamedTuple

import msgspec

from streamconv.core.files import File
from streamconv.errors import ConfigError
from streamconv.formats.llmc import header
from streamconv.support import limits
from streamconv.tokenizers import fast, llmc
from streamconv.tokenizers.finding import FAST, LLMC, VOCABULARY, Found
from streamconv.tokenizers.merges import spell_bytes
from streamconv.tokenizers.vocabulary import Vocabulary

_VERSION = 2
_LONGEST = 255  # a token's length is one byte
_END_OF_TEXT = "<|endoftext|>"
_BYTES = {spell_bytes(bytes([byte])): byte for byte in range(256)}
_READERS = {FAST: fast.read_vocabulary, VOCABULARY: fast.read_plain_vocabulary, LLMC: llmc.read_vocabulary}


class Made(NamedTuple):
    data: bytes
    memory: int  # that making it takes


class _Added(msgspec.Struct):
    content: str


class _Spelling(msgspec.Struct):
    decoder: msgspec.Raw = msgspec.Raw()
    added_tokens: list[_Added] | None = None


def tokenizer_bin(found: Found, rows: int, stated_end: int | None, *, is_set: bool) -> Made:
    """The file for a model of so many `rows`. The tokenizer's own end of text outranks the config's, but not --set."""
    if found.main not in _READERS:
        raise _unfit(found, "it is no byte-level BPE")
    file = found.files[found.main]
    vocabulary = _READERS[found.main](file)
    if vocabulary.size > rows:
        raise _unfit(found, f"it has {vocabulary.size:,} tokens, and the model only {rows:,}")
    tokens = _tokens(found, vocabulary, _plain_texts(found, file) if found.main == FAST else set())

    own_end = next(iter(vocabulary.special.values())) if found.main == LLMC else vocabulary.ids.get(_END_OF_TEXT)
    end = stated_end if is_set or own_end is None else own_end
    if end is None or not 0 <= end < len(tokens):
        cause = f"none of its tokens is known to end a text, and {LLMC} must name one"
        raise ConfigError(found.origin, cause, "Give --set eos_token_id=N.")
    body = b"".join(bytes([len(token)]) + token for token in tokens)
    return Made(header.pack_slots(header.TOKENIZER, _VERSION, len(tokens), end) + body, vocabulary.memory)


def _plain_texts(found: Found, file: File) -> set[str]:
    """A tokenizer.json's added tokens, which are not spelled byte by byte as its others must be."""
    content = fast.without_byte_order_mark(file.read_all(limits.TOKENIZER_BYTES))
    spelling = msgspec.json.decode(content, type=_Spelling)
    if b'"ByteLevel"' not in bytes(spelling.decoder):
        raise _unfit(found, "it is no byte-level BPE")
    return {token.content for token in spelling.added_tokens or []}


def _tokens(found: Found, vocabulary: Vocabulary, plain: set[str]) -> list[bytes]:
    if sorted(vocabulary.ids.values()) != list(range(vocabulary.size)):
        raise _unfit(found, "its ids have gaps or repeats")
    tokens = [b""] * vocabulary.size
    for token, number in vocabulary.ids.items():
        if token in plain:
            tokens[number] = token.encode()
        elif all(character in _BYTES for character in token):
            tokens[number] = bytes(_BYTES[character] for character in token)
        else:
            raise _unfit(found, f"token {number} is not spelled as those of a byte-level BPE are")
        if not 0 < len(tokens[number]) <= _LONGEST:
            raise _unfit(found, f"token {number} is empty, or longer than {_LONGEST} bytes")
    return tokens


def _unfit(found: Found, cause: str) -> ConfigError:
    return ConfigError(
        found.origin, f"cannot become {LLMC}: {cause}", "Name the model's own, or leave out --tokenizer."
    )

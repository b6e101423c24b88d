"""Read and write llm.c's gpt2_tokenizer.bin, with which its trainers print their samples.

It holds only each token's bytes. The merges that a tokenizer.json needs are rebuilt from the tokens' order.
"""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from streamconv.core.config import PLACEHOLDER
from streamconv.core.files import File
from streamconv.errors import ConfigError
from streamconv.formats.llmc import header
from streamconv.memory import costs
from streamconv.support import limits
from streamconv.tokenizers.contents import (
    LLMC_TOKENIZER,
    TOKENIZER_JSON,
    VOCAB_JSON,
    TokenizerFiles,
    Vocabulary,
    unreadable,
)
from streamconv.tokenizers.formats import hf_json
from streamconv.tokenizers.formats.hf_json import last_merge, spell_bytes

GPT2_END_OF_TEXT = 50256  # which version 1 implies
_LONGEST_LIST = 1 << 19

_VERSION = 2
_LONGEST = 255  # a token's length is one byte
_END_OF_TEXT = "<|endoftext|>"
_BYTES = {spell_bytes(bytes([byte])): byte for byte in range(256)}


class LlmcTokenizerFile(NamedTuple):
    """The content of a gpt2_tokenizer.bin to write."""

    data: bytes
    memory: int  # the peak bytes for making it


class _AddedText(msgspec.Struct):
    content: str


class _DecoderFields(msgspec.Struct):
    decoder: msgspec.Raw = msgspec.Raw()
    added_tokens: list[_AddedText] | None = None


def matches(file: File) -> bool:
    """Return whether the file starts with the magic number of llm.c's tokenizer."""
    return header.magic(bytes(file.read(0, 4))) == header.TOKENIZER


def read_vocabulary(file: File) -> Vocabulary:
    """Read the tokens, spelled as in a byte-level BPE. The end-of-text token is the only special one."""
    tokens, end_of_text = _read_tokens(file)
    ids = {token: rank for rank, token in enumerate(tokens)}
    if len(ids) < len(tokens):
        raise unreadable(file, "the file lists a token twice, so it is not a BPE vocabulary")
    memory = costs.LLMC_FILE_COPIES * file.size + costs.LLMC_TOKEN * len(ids)
    return Vocabulary(ids=ids, special={tokens[end_of_text]: end_of_text}, memory=memory)


def tokenizer_json(file: File) -> bytes:
    """Convert a gpt2_tokenizer.bin to a tokenizer.json with GPT-2's word splitting."""
    vocabulary = read_vocabulary(file)
    byte_level = hf_json.byte_level(splits_as_gpt2=True)
    return msgspec.json.encode(
        {
            "version": "1.0",
            "added_tokens": hf_json.added_tokens(vocabulary.special),
            "pre_tokenizer": byte_level,
            "post_processor": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocabulary.ids, "merges": list(_merges(file, vocabulary))},
        }
    )


def tokenizer_bin(found: TokenizerFiles, rows: int, stated_end: int | None, *, is_set: bool) -> LlmcTokenizerFile:
    """Convert a byte-level BPE to a gpt2_tokenizer.bin, for a model whose embedding has this many `rows`.

    `stated_end` is the config's eos id. It is used if it came from --set (`is_set`), or if the tokenizer has no
    end-of-text token of its own.
    """
    readers = {
        TOKENIZER_JSON: hf_json.read_vocabulary,
        VOCAB_JSON: hf_json.read_plain_vocabulary,
        LLMC_TOKENIZER: read_vocabulary,
    }
    if found.main not in readers:
        raise _unsupported(found, "it is not a byte-level BPE tokenizer")
    file = found.files[found.main]
    vocabulary = readers[found.main](file)
    if vocabulary.size > rows:
        raise _unsupported(found, f"it has {vocabulary.size:,} tokens, but the model has only {rows:,}")
    tokens = _tokens(found, vocabulary, _plain_texts(found, file) if found.main == TOKENIZER_JSON else set())

    own_end = (
        next(iter(vocabulary.special.values())) if found.main == LLMC_TOKENIZER else vocabulary.ids.get(_END_OF_TEXT)
    )
    end = stated_end if is_set or own_end is None else own_end
    if end is None or not 0 <= end < len(tokens):
        cause = f"the tokenizer has no known end-of-text token, and {LLMC_TOKENIZER} needs one"
        advice = f"Add --set eos_token_id={PLACEHOLDER}, with the id of the token that ends a text."
        raise ConfigError(found.origin, cause, advice, arguments=("--set", f"eos_token_id={PLACEHOLDER}"))
    body = b"".join(bytes([len(token)]) + token for token in tokens)
    return LlmcTokenizerFile(header.pack_slots(header.TOKENIZER, _VERSION, len(tokens), end) + body, vocabulary.memory)


def _read_tokens(file: File) -> tuple[list[str], int]:
    """Return every token, and the id of the end-of-text token."""
    _, version, count, end_of_text, *_ = header.read_slots(file)
    limits.enforce(file, "the token count", count, _LONGEST_LIST)
    if version == 1:
        end_of_text = GPT2_END_OF_TEXT
    if version not in (1, 2) or not 0 <= end_of_text < count:
        raise unreadable(file, f"the file has an impossible header: version {version}, {count} tokens")
    data = bytes(file.read_all(limits.TOKENIZER_BYTES))
    position = header.HEADER
    tokens: list[str] = []
    while position < len(data) and len(tokens) < count:
        start = position + 1
        position = start + data[position]
        tokens.append(spell_bytes(data[start:position]))
    if len(tokens) != count or position != len(data):
        raise unreadable(file, f"the file is truncated or too long for its {count:,} tokens")
    return tokens, end_of_text


def _merges(file: File, vocabulary: Vocabulary) -> Iterator[str]:
    """Rebuild the merges. A token's id is the rank of the merge that makes it."""
    ranks = vocabulary.ids
    characters = {token for token in ranks if len(token) == 1}
    for token, rank in ranks.items():
        if len(token) < 2 or token in vocabulary.special:
            continue
        merge = last_merge(token, ranks)
        if merge is None or not characters.issuperset(token):
            raise unreadable(
                file, f"token {rank} is not a merge of earlier tokens, so the BPE merges cannot be rebuilt"
            )
        yield merge


def _plain_texts(found: TokenizerFiles, file: File) -> set[str]:
    """Return a tokenizer.json's added tokens, which are plain text and not in the byte-level alphabet."""
    content = hf_json.without_byte_order_mark(file.read_all(limits.TOKENIZER_BYTES))
    spelling = msgspec.json.decode(content, type=_DecoderFields)
    if b'"ByteLevel"' not in bytes(spelling.decoder):
        raise _unsupported(found, "it is not a byte-level BPE tokenizer")
    return {token.content for token in spelling.added_tokens or []}


def _tokens(found: TokenizerFiles, vocabulary: Vocabulary, plain: set[str]) -> list[bytes]:
    if sorted(vocabulary.ids.values()) != list(range(vocabulary.size)):
        raise _unsupported(found, "its token ids have gaps or duplicates")
    tokens = [b""] * vocabulary.size
    for token, number in vocabulary.ids.items():
        if token in plain:
            tokens[number] = token.encode()
        elif all(character in _BYTES for character in token):
            tokens[number] = bytes(_BYTES[character] for character in token)
        else:
            raise _unsupported(found, f"token {number} has characters outside the byte-level BPE alphabet")
        if not 0 < len(tokens[number]) <= _LONGEST:
            raise _unsupported(found, f"token {number} is empty, or longer than {_LONGEST} bytes")
    return tokens


def _unsupported(found: TokenizerFiles, cause: str) -> ConfigError:
    return ConfigError(
        found.origin,
        f"this tokenizer cannot be written as {LLMC_TOKENIZER}, because {cause}",
        "Pass the tokenizer that the model was trained with, or leave out --tokenizer.",
    )

"""llm.c's gpt2_tokenizer.bin: only the tokens' bytes, from which the merges of a tokenizer.json can be rebuilt."""

from collections.abc import Iterator

import msgspec

from streamconv.core.files import File
from streamconv.formats.llmc import header as llmc
from streamconv.support import limits
from streamconv.tokenizers import parts
from streamconv.tokenizers.merges import last_merge, spell_bytes
from streamconv.tokenizers.vocabulary import Vocabulary, unreadable

GPT2_END_OF_TEXT = 50256  # which version 1 implies
_LONGEST_LIST = 1 << 19
_BYTES_A_TOKEN = 400


def matches(file: File) -> bool:
    return llmc.magic(bytes(file.read(0, 4))) == llmc.TOKENIZER


def read_vocabulary(file: File) -> Vocabulary:
    tokens, end_of_text = _read_tokens(file)
    ids = {token: rank for rank, token in enumerate(tokens)}
    if len(ids) < len(tokens):
        raise unreadable(file, "lists a token twice, so it is no byte-pair vocabulary")
    memory = 2 * file.size + _BYTES_A_TOKEN * len(ids)
    return Vocabulary(ids=ids, special={tokens[end_of_text]: end_of_text}, memory=memory)


def tokenizer_json(file: File) -> bytes:
    vocabulary = read_vocabulary(file)
    byte_level = parts.byte_level(splits_as_gpt2=True)
    return msgspec.json.encode(
        {
            "version": "1.0",
            "added_tokens": parts.added_tokens(vocabulary.special),
            "pre_tokenizer": byte_level,
            "post_processor": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocabulary.ids, "merges": list(_merges(file, vocabulary))},
        }
    )


def _read_tokens(file: File) -> tuple[list[str], int]:
    """Every token, and the id of the one that ends a text."""
    _, version, count, end_of_text, *_ = llmc.read_slots(file)
    limits.enforce(file, "the token count", count, _LONGEST_LIST)
    if version == 1:
        end_of_text = GPT2_END_OF_TEXT
    if version not in (1, 2) or not 0 <= end_of_text < count:
        raise unreadable(file, f"has an impossible header: version {version}, {count} tokens")
    data = bytes(file.read_all(limits.TOKENIZER_BYTES))
    position = llmc.HEADER
    tokens: list[str] = []
    while position < len(data) and len(tokens) < count:
        start = position + 1
        position = start + data[position]
        tokens.append(spell_bytes(data[start:position]))
    if len(tokens) != count or position != len(data):
        raise unreadable(file, f"is truncated or oversized for its {count:,} tokens")
    return tokens, end_of_text


def _merges(file: File, vocabulary: Vocabulary) -> Iterator[str]:
    """An id is the rank of the merge that makes its token."""
    ranks = vocabulary.ids
    characters = {token for token in ranks if len(token) == 1}
    for token, rank in ranks.items():
        if len(token) < 2 or token in vocabulary.special:
            continue
        merge = last_merge(token, ranks)
        if merge is None or not characters.issuperset(token):
            raise unreadable(file, f"token {rank} is no merge of earlier ones, so its merges cannot be rebuilt")
        yield merge

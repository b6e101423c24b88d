"""Which tokens begin, end and pad a text."""

from collections.abc import Mapping
from typing import Any

from streamconv.tokenizers.vocabulary import Vocabulary

SPELLINGS = {
    "bos": ("<s>", "<|begin_of_text|>", "<bos>", "[bos]", "<|bos|>", "<|startoftext|>", "<|endoftext|>"),
    "eos": ("</s>", "<|end_of_text|>", "<eos>", "[eos]", "<|eos|>", "<|endoftext|>"),
    "pad": ("<pad>", "[pad]", "<|pad|>", "<|padding|>"),
    "unk": ("<unk>", "[unk]", "<|unk|>"),
}
_ALL_SPELLINGS = {spelling for spellings in SPELLINGS.values() for spelling in spellings}


def special_tokens(settings: dict[str, Any], vocabulary: Vocabulary, stated: Mapping[str, Any]) -> dict[str, str]:
    """The token for each role: by the tokenizer's settings, else by the model config's id, else as the file has it."""
    marked = vocabulary.special
    if not marked:
        marked = {token: number for token, number in vocabulary.ids.items() if token.lower() in _ALL_SPELLINGS}
    tokens = {}
    for role in SPELLINGS:
        token = _by_id(role, stated.get(f"{role}_token_id"), marked, vocabulary)
        if token is None:
            token = vocabulary.roles.get(role, _by_spelling(role, marked))
        declared = settings.get(f"{role}_token", token)
        if isinstance(declared, dict):
            declared = declared.get("content")
        if isinstance(declared, str) and declared in vocabulary.ids:
            tokens[role] = declared
    return tokens


def _by_id(role: str, number: Any, marked: dict[str, int], vocabulary: Vocabulary) -> str | None:
    """The special token with a config's id. That is often a library's default, so a token of another role is none."""
    token = next((token for token, own in marked.items() if own == number), None)
    if token is None:
        return None
    roles = {other for other, spellings in SPELLINGS.items() if token.lower() in spellings}
    roles |= {other for other, named in vocabulary.roles.items() if named == token}
    return token if role in roles or not roles else None


def _by_spelling(role: str, marked: dict[str, int]) -> str | None:
    by_spelling = {token.lower(): token for token in marked}
    return next((by_spelling[spelling] for spelling in SPELLINGS[role] if spelling in by_spelling), None)

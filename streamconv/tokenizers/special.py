"""Which tokens begin, end and pad a text."""

from typing import Any

from streamconv.tokenizers.fast import Vocabulary

SPELLINGS = {
    "bos": ("<s>", "<|begin_of_text|>", "<bos>", "[bos]", "<|bos|>", "<|startoftext|>", "<|endoftext|>"),
    "eos": ("</s>", "<|end_of_text|>", "<eos>", "[eos]", "<|eos|>", "<|endoftext|>"),
    "pad": ("<pad>", "[pad]", "<|pad|>", "<|padding|>"),
    "unk": ("<unk>", "[unk]", "<|unk|>"),
}


def special_tokens(settings: dict[str, Any], vocabulary: Vocabulary, stated: dict[str, Any]) -> dict[str, str]:
    """By the tokenizer's own settings; where they are silent, by the model config's ids or the usual spellings."""
    marked = vocabulary.special or {token: n for token, n in vocabulary.ids.items() if _roles(token)}
    by_id, by_spelling = {n: token for token, n in marked.items()}, {token.lower(): token for token in marked}
    tokens = {}
    for role, spellings in SPELLINGS.items():
        number = stated.get(f"{role}_token_id")
        token = by_id.get(number) if isinstance(number, int) else None
        # A config's id is often a library's default, so it loses to a spelling that says otherwise.
        if token is None or (_roles(token) and role not in _roles(token)):
            token = next((by_spelling[spelling] for spelling in spellings if spelling in by_spelling), None)
        declared = settings.get(f"{role}_token", token)
        declared = declared.get("content") if isinstance(declared, dict) else declared
        if isinstance(declared, str) and declared in vocabulary.ids:
            tokens[role] = declared
    return tokens


def _roles(token: str) -> list[str]:
    return [role for role, spellings in SPELLINGS.items() if token.lower() in spellings] if token[:1] in "<[" else []

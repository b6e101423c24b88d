"""Read and write tokenizer_config.json, and choose the special tokens that it names."""

from collections.abc import Mapping
from typing import Any

from streamconv.core.files import File
from streamconv.storage.documents import read_document
from streamconv.tokenizers.contents import SPECIAL_TOKENS, TOKENIZER_CONFIG, Vocabulary

SPELLINGS = {
    "bos": ("<s>", "<|begin_of_text|>", "<bos>", "[bos]", "<|bos|>", "<|startoftext|>", "<|endoftext|>"),
    "eos": ("</s>", "<|end_of_text|>", "<eos>", "[eos]", "<|eos|>", "<|endoftext|>"),
    "pad": ("<pad>", "[pad]", "<|pad|>", "<|padding|>"),
    "unk": ("<unk>", "[unk]", "<|unk|>"),
}
_ALL_SPELLINGS = {spelling for spellings in SPELLINGS.values() for spelling in spellings}

CLASS = "tokenizer_class"
# The one class that loads tokenizer.json unchanged in transformers 4 and 5. Others add or change tokens.
_GENERIC_CLASS = "PreTrainedTokenizerFast"
_INPUTS = {"model_input_names": ["input_ids", "attention_mask"]}  # token_type_ids would break generate() in 4


def special_tokens(settings: dict[str, Any], vocabulary: Vocabulary, stated: Mapping[str, Any]) -> dict[str, str]:
    """Return the token for each of the roles bos, eos, pad and unk that the tokenizer has.

    The tokenizer's own `settings` come first, then the id in the model's config (`stated`), then the role that the
    vocabulary file gives, and last the usual spellings.
    """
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
    """The special token with the config's id. That id is often a library's default, so ignore another role's token."""
    token = next((token for token, own in marked.items() if own == number), None)
    if token is None:
        return None
    roles = {other for other, spellings in SPELLINGS.items() if token.lower() in spellings}
    roles |= {other for other, named in vocabulary.roles.items() if named == token}
    return token if role in roles or not roles else None


def _by_spelling(role: str, marked: dict[str, int]) -> str | None:
    by_spelling = {token.lower(): token for token in marked}
    return next((by_spelling[spelling] for spelling in SPELLINGS[role] if spelling in by_spelling), None)


def portable(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings in a form that both transformers 4 and 5 load. Version 5 saves two that 4 cannot."""
    settings = dict(settings)
    if settings.get(CLASS) == "TokenizersBackend":
        settings = _INPUTS | settings | {CLASS: _GENERIC_CLASS}
    if isinstance(settings.get("extra_special_tokens"), list):
        extra = settings.pop("extra_special_tokens")
        if extra or "additional_special_tokens" not in settings:  # in 5, only an empty list yields to the old key
            settings["additional_special_tokens"] = extra
    return settings


def read_declared(files: dict[str, File]) -> dict[str, Any]:
    """Return the settings in tokenizer_config.json, merged over those in special_tokens_map.json."""
    declared = read_document(files[SPECIAL_TOKENS]) if SPECIAL_TOKENS in files else {}
    settings = portable(read_document(files[TOKENIZER_CONFIG])) if TOKENIZER_CONFIG in files else {}
    return declared | {key: value for key, value in settings.items() if value is not None or key not in declared}


def for_tokenizer_json(declared: dict[str, Any], tokens: dict[str, str]) -> dict[str, Any]:
    """Return the tokenizer_config.json to write with a tokenizer.json."""
    settings = _kept(declared)
    # Only a model's own class acts on these flags, so a tokenizer that relies on them keeps its class.
    relies_on_class = CLASS in settings and (settings.get("add_bos_token") or settings.get("add_eos_token"))
    if not relies_on_class:
        settings |= {CLASS: _GENERIC_CLASS} | _INPUTS
    return settings | {f"{role}_token": token for role, token in tokens.items()}


def for_vocab_json(declared: dict[str, Any], tokens: dict[str, str]) -> dict[str, Any]:
    """Return the tokenizer_config.json to write with a vocab.json and merges.txt.

    Every role is stated, if only as null. Otherwise GPT2Tokenizer would add <|endoftext|> past the vocabulary.
    """
    roles = {f"{role}_token": tokens.get(role) for role in SPELLINGS}
    return {CLASS: "GPT2Tokenizer"} | _kept(declared) | roles


def _kept(declared: dict[str, Any]) -> dict[str, Any]:
    rewritten = {"auto_map", *(f"{role}_token" for role in SPELLINGS)}
    kept = {key: value for key, value in declared.items() if key not in rewritten}
    return {"clean_up_tokenization_spaces": False} | kept

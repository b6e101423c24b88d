"""tokenizer_config.json, written so that transformers 4 and 5 read it alike."""

from typing import Any

from streamconv.core.files import File
from streamconv.storage.documents import read_document
from streamconv.tokenizers.finding import SETTINGS, SPECIAL_TOKENS
from streamconv.tokenizers.special import SPELLINGS

CLASS = "tokenizer_class"
# The one class that takes tokenizer.json at its word in transformers 4 and 5. Others add or change tokens.
_GENERIC_CLASS = "PreTrainedTokenizerFast"
_INPUTS = {"model_input_names": ["input_ids", "attention_mask"]}  # token_type_ids would break generate() in 4


def portable(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings with what transformers 5 saves and 4 cannot load spelled as both read it."""
    settings = dict(settings)
    if settings.get(CLASS) == "TokenizersBackend":
        settings = _INPUTS | settings | {CLASS: _GENERIC_CLASS}
    if isinstance(settings.get("extra_special_tokens"), list):
        extra = settings.pop("extra_special_tokens")
        if extra or "additional_special_tokens" not in settings:  # in 5, only an empty list yields to the old key
            settings["additional_special_tokens"] = extra
    return settings


def read_declared(files: dict[str, File]) -> dict[str, Any]:
    """What a tokenizer's companion files declare."""
    declared = read_document(files[SPECIAL_TOKENS]) if SPECIAL_TOKENS in files else {}
    settings = portable(read_document(files[SETTINGS])) if SETTINGS in files else {}
    return declared | {key: value for key, value in settings.items() if value is not None or key not in declared}


def for_tokenizer_json(declared: dict[str, Any], tokens: dict[str, str]) -> dict[str, Any]:
    settings = _kept(declared)
    # Only a model's own class acts on these flags, so a tokenizer that relies on them keeps its class.
    relies_on_class = CLASS in settings and (settings.get("add_bos_token") or settings.get("add_eos_token"))
    if not relies_on_class:
        settings |= {CLASS: _GENERIC_CLASS} | _INPUTS
    return settings | {f"{role}_token": token for role, token in tokens.items()}


def for_vocab_json(declared: dict[str, Any], tokens: dict[str, str]) -> dict[str, Any]:
    """Every role is stated, if only as null: the class would otherwise add <|endoftext|> past the vocabulary."""
    roles = {f"{role}_token": tokens.get(role) for role in SPELLINGS}
    return {CLASS: "GPT2Tokenizer"} | _kept(declared) | roles


def _kept(declared: dict[str, Any]) -> dict[str, Any]:
    rewritten = {"auto_map", *(f"{role}_token" for role in SPELLINGS)}
    kept = {key: value for key, value in declared.items() if key not in rewritten}
    return {"clean_up_tokenization_spaces": False} | kept

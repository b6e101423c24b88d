"""The names of a tokenizer's keys in a GGUF file, and their typed values."""

from collections.abc import Mapping
from typing import Any, TypeVar

from streamconv.core.notes import Note
from streamconv.errors import ConfigError
from streamconv.formats.gguf.header import KeyArray, Keys, ValueType
from streamconv.tokenizers.chat_templates import DEFAULT

MODEL = "tokenizer.ggml.model"
PRE = "tokenizer.ggml.pre"
TOKENS = "tokenizer.ggml.tokens"
TYPES = "tokenizer.ggml.token_type"  # numbered as SentencePiece's types of piece
SCORES = "tokenizer.ggml.scores"
MERGES = "tokenizer.ggml.merges"
ADDS_BOS = "tokenizer.ggml.add_bos_token"
ADDS_EOS = "tokenizer.ggml.add_eos_token"
ADDS_SPACE = "tokenizer.ggml.add_space_prefix"
PREPEND_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"
NFC = "tokenizer.ggml.normalizer.nfc"
TEMPLATE = "tokenizer.chat_template"  # a named template's key has a dot and its name after this
TEMPLATE_NAMES = "tokenizer.chat_templates"
IDS = {
    "bos": "tokenizer.ggml.bos_token_id",
    "eos": "tokenizer.ggml.eos_token_id",
    "pad": "tokenizer.ggml.padding_token_id",
    "unk": "tokenizer.ggml.unknown_token_id",
}
END_OF_TURN, END_OF_MESSAGE = "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"

# The values of MODEL. RWKV's tokenizer takes the longest token at each place, so it can look characters up. Unlike the
# others, it has no default end id, at which llama.cpp would stop.
BYTE_LEVEL, SENTENCEPIECE, LONGEST_MATCH = "gpt2", "llama", "rwkv"

_Value = TypeVar("_Value", bool, int, str)
_WORDS = {bool: "true or false", int: "an integer", str: "a string"}


class TokenizerKeys:
    """The `tokenizer.*` keys of a file. They are untrusted, so each is checked as it is asked for."""

    def __init__(self, where: object, keys: Mapping[str, Any]) -> None:
        self.where, self.origin, self._keys = where, str(where), keys
        self.notes: list[Note] = []  # on what was made of them

    def __contains__(self, key: str) -> bool:
        return key in self._keys

    def get(self, key: str, default: _Value) -> _Value:
        value: _Value = self._keys.get(key, default)
        if type(value) is not type(default):
            raise self.damaged(f"{key} is not {_WORDS[type(default)]}")
        return value

    def array(self, key: str, *item_types: ValueType, length: int | None = None) -> KeyArray:
        value = self._keys.get(key)
        if not isinstance(value, KeyArray) or value.item_type not in item_types:
            raise self.damaged(f"{key} is missing, or is not an array of type {item_types[0].name}")
        if length is not None and len(value) != length:
            raise self.damaged(f"{key} has {len(value):,} items for {length:,} tokens")
        return value

    def size(self) -> int | None:
        """Return the number of tokens, or None if the keys hold no tokenizer."""
        if self.get(MODEL, "" if TOKENS in self else "none") in ("none", "no_vocab"):
            return None
        return len(self.array(TOKENS, ValueType.STRING))

    def writable(self) -> Keys:
        """Return all the keys for another file, which has every integer as a u32."""
        for key, value in self._keys.items():
            if type(value) is int and not 0 <= value < 1 << 32:
                raise self.damaged(f"{key} is {value}, which is out of range")
        return dict(self._keys)

    def templates(self) -> dict[str, str]:
        """Return the chat templates by name."""
        names = {key: key[len(TEMPLATE) + 1 :] for key in self._keys if f"{key}.".startswith(f"{TEMPLATE}.")}
        return {name or DEFAULT: self.get(key, "") for key, name in names.items()}

    def damaged(self, cause: str) -> ConfigError:
        advice = "Download the file again, or pass the model's original tokenizer as --tokenizer."
        return ConfigError(self.where, f"the tokenizer in this GGUF file is damaged: {cause}", advice)

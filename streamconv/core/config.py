"""A model's config values under Hugging Face's keys, each with where it came from."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.compact import without
from streamconv.core.notes import Conflict, ConflictKind
from streamconv.errors import ConfigError
from streamconv.support.text import command_line, set_arguments

SET = "--set"  # the origin of the values that the user has set
PLACEHOLDER = "VALUE"  # in advice, for a value that only the user knows
TIED = "tie_word_embeddings"
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
LATENT_EPSILON = 1e-6  # transformers gives latent attention's norms this one, whatever the config says
NEARLY_LATENT_EPSILON = 1e-5  # the largest that we let stand for it. Some of Kimi's releases have this


class Basis(Enum):
    """How a config value came to be known."""

    SET = "set"  # by the user
    READ = "read"  # from a config, a header or a tokenizer
    DERIVED = "derived"  # from the tensors, or from other values
    ASSUMED = "assumed"  # the source does not record it


class Value(Struct, frozen=True):
    """One config value, and where it came from."""

    value: Any
    origin: str  # for people; code goes by `basis`
    basis: Basis = Basis.READ
    spelling: str | None = None  # the key that a config gave it under


def as_set(value: Any) -> Value:
    """A value that the user gave with --set."""
    return Value(value, SET, Basis.SET)


def as_ids(value: Any) -> list[Any]:
    """A token id's value, which may be absent, one id or several, as a list."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


class Config(Struct, frozen=True):
    """A model's values by key. Asking for one that nothing gives raises an error that says how to give it."""

    where: str
    entries: dict[str, Value] = {}
    spellings: dict[str, str] = {}  # the source layout's own keys, for messages
    hints: dict[str, str] = {}  # for the keys that the source layout asks for, what it says of each
    computing: tuple[str, ...] = ()  # the keys that change the output, and that nothing but a config can give
    is_given: bool = False  # whether --config has been read, so that advising it would not help

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def __getitem__(self, key: str) -> Any:
        if key not in self.entries:
            self.require(key)
        return self.entries[key].value

    def get(self, key: str) -> Any:
        return self.entries[key].value if key in self.entries else None

    def basis(self, key: str) -> Basis | None:
        return self.entries[key].basis if key in self.entries else None

    @property
    def values(self) -> dict[str, Any]:
        return {key: entry.value for key, entry in self.entries.items()}

    def with_values(self, entries: Mapping[str, Value]) -> Config:
        return replace(self, entries={**self.entries, **entries})

    def with_defaults(self, entries: Mapping[str, Value]) -> Config:
        return self.with_values({key: entry for key, entry in entries.items() if key not in self.entries})

    def without(self, key: str) -> Config:
        return replace(self, entries=without(self.entries, [key]))

    def describe(self, key: str) -> str:
        return f"{key} = {self.entries[key].value} ({self.entries[key].origin})"

    def conflict(self, text: str, *keys: str, kind: ConflictKind = "config") -> Conflict:
        """A contradiction in which these keys have a part."""
        return Conflict("set" if any(self.basis(key) is Basis.SET for key in keys) else kind, text)

    def require(self, *keys: str) -> None:
        """Raise if any of these keys has no value. The error asks for every other that is missing too."""
        if all(key in self.entries for key in keys):
            return
        missing = self.missing(*keys)
        hints = [f"hint for {key}: {self.hints[key]}" for key in missing if key in self.hints]
        cause = (
            f"no config sets {', '.join(map(self.label, missing))}, which cannot be inferred from the tensors' shapes"
        )
        arguments = set_arguments(dict.fromkeys(missing, PLACEHOLDER))
        advice = (
            "For a fine-tuned model, pass the base model's folder or URL as --config. Otherwise look up what the "
            f"training code used, and pass it in --config FILE or as {command_line(arguments)}"
        )
        if self.is_given:
            advice = f"Look up what the training code used, and add {command_line(arguments)}"
        error = MissingValuesError(self.where, cause + (":" if hints else ""), advice, hints, arguments)
        error.config = self
        raise error

    def missing(self, *keys: str) -> list[str]:
        """The keys that have no value, among these and those that a whole config needs."""
        return [key for key in dict.fromkeys((*keys, *self.computing, *self.hints)) if key not in self.entries]

    def label(self, key: str) -> str:
        """The key, and the source layout's own spelling of it."""
        return key if self.spellings.get(key, key) == key else f"{key} ({self.spellings[key]})"


class MissingValuesError(ConfigError):
    """No config gives values that the shapes cannot reveal. `config` has those that are known."""

    config: Config

"""Make a GGUF file's tokenizer keys: a token and a type for each row, the special ids, and the chat templates."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from streamconv.core.config import PLACEHOLDER
from streamconv.core.notes import Note
from streamconv.errors import ConfigError
from streamconv.formats.gguf.header import KeyArray, Keys, ValueType
from streamconv.support.text import listed
from streamconv.tokenizers.chat_templates import DEFAULT
from streamconv.tokenizers.contents import TOKENIZER_CONFIG, TOKENIZER_JSON, unreadable
from streamconv.tokenizers.formats.sentencepiece import PieceType
from streamconv.tokenizers.gguf import keys
from streamconv.tokenizers.gguf.algorithms import Encoding, encoding_of
from streamconv.tokenizers.gguf.loaded import AddedEntry, LoadedTokenizer

# llama.cpp takes these for special tokens and stops at them, whatever the keys say.
_STOPS_BY_SPELLING = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<end_of_turn>", "</s>", "<EOT>", "[EOT]", "[EOS]"),
)


class StatedIds(NamedTuple):
    """The token ids in a model's configs."""

    by_role: Mapping[str, list[list[Any]]]  # for "bos", "eos" and "pad", the ids that each config has
    by_user: frozenset[str]  # the roles that --set gave


class WrittenKeys(NamedTuple):
    """A tokenizer's keys, and notes on where llama.cpp differs from transformers."""

    keys: Keys
    notes: list[Note]


def tokenizer_keys(loaded: LoadedTokenizer, rows: int, stated: StatedIds, templates: Mapping[str, str]) -> WrittenKeys:
    """Return the keys for a model with this many embedding rows. Refuse what llama.cpp would encode differently."""
    tokens, types = _rows(loaded, rows)
    _check_matching(loaded, templates)
    encoding = encoding_of(loaded, tokens)
    for number, kind in encoding.types.items():
        if number < rows and not (kind is PieceType.USER_DEFINED and types[number] is PieceType.CONTROL):
            types[number] = kind
    if "\0" in "".join(tokens):
        raise loaded.refusal("one of the tokens contains a NUL character")
    ids = _ids(loaded, tokens, types, stated, encoding)
    arrays = {keys.TOKENS: KeyArray.of_strings(tokens), keys.TYPES: KeyArray.of_numbers(ValueType.I32, types)}
    written = encoding.keys | arrays | ids | _template_keys(loaded, templates)
    return WrittenKeys(written, [Note("tokenizer", note) for note in loaded.notes])


def _rows(loaded: LoadedTokenizer, rows: int) -> tuple[list[str], list[PieceType]]:
    """Each row's token and its type. A row that has no token gets a placeholder."""
    tokens, types, beyond = [""] * rows, [PieceType.NORMAL] * rows, 0
    for token, number in loaded.vocab.items():
        if number < rows:
            tokens[number] = token
        else:
            beyond += 1
    if rows - tokens.count("") + beyond + ("" in loaded.vocab) < len(loaded.vocab):
        raise unreadable(loaded.file, "two tokens in this file have the same id")
    added_texts = {entry.content for entry in loaded.added.values()}
    for number, entry in loaded.added.items():
        if tokens[number] not in ("", entry.content):
            cause = (
                f"the token ids have gaps, so transformers would assign {entry.content} the same id as {tokens[number]}"
            )
            raise unreadable(loaded.file, cause)
        tokens[number], types[number] = (
            entry.content,
            PieceType.CONTROL if _is_control(entry) else PieceType.USER_DEFINED,
        )
    for number in [number for number, token in enumerate(tokens) if not token]:
        tokens[number], types[number] = f"[PAD{number}]", PieceType.UNUSED
        while tokens[number] in loaded.vocab or tokens[number] in added_texts:  # llama.cpp rejects a repeated token
            tokens[number] += "_"
    return tokens, types


def _is_control(entry: AddedEntry) -> bool:
    return entry.special or (entry.content.startswith("<|") and entry.content.endswith("|>"))


def _check_matching(loaded: LoadedTokenizer, templates: Mapping[str, str]) -> None:
    """Check where special tokens are found in a text. llama.cpp takes each exactly as it is spelled."""
    texts = " ".join(templates.values())
    in_templates = {number for role, number in loaded.roles.items() if f"{role}_token" in texts}
    flagged = {n: entry for n, entry in loaded.added.items() if entry.lstrip or entry.rstrip or entry.single_word}
    if used := [e.content for n, e in flagged.items() if not e.special or n in in_templates or e.content in texts]:
        advice = (
            f"If the model works without those settings, set them to false in {TOKENIZER_JSON} and {TOKENIZER_CONFIG}."
        )
        raise loaded.refusal(
            f"llama.cpp ignores lstrip, rstrip and single_word, and one of them is set for {listed(used)}", advice
        )
    if flagged:
        loaded.notes.append(
            "Unlike transformers, llama.cpp keeps the spaces around these tokens: "
            f"{listed([e.content for e in flagged.values()])}"
        )
    special = {entry.content for entry in loaded.added.values() if _is_control(entry)}
    if ordinary := [each for each in _STOPS_BY_SPELLING if each in loaded.vocab and each not in special]:
        loaded.notes.append(
            f"llama.cpp stops generating at {listed(ordinary)}, which this tokenizer treats as ordinary text."
        )


def _ids(
    loaded: LoadedTokenizer, tokens: list[str], types: list[PieceType], stated: StatedIds, encoding: Encoding
) -> Keys:
    """The special ids. The tokens around a text come first, then --set, the tokenizer's own, and the configs'."""
    framing, candidates = loaded.framing(), {}
    if not all(0 <= number < len(tokens) for number in framing.values()):
        raise loaded.refusal("the tokenizer adds a special token to each text whose id is outside the embedding")
    for role in keys.IDS:
        own = [loaded.roles[role]] if role in loaded.roles and role not in stated.by_user else []
        found = [framing[role], *own] if role in framing else list(own)
        for ids in stated.by_role.get(role, ()):
            # A config's id is often a library's default, so an ordinary token counts only with the tokenizer's own.
            is_meant = role in stated.by_user or any(number in ids for number in own)
            valid = (number for number in ids if type(number) is int and 0 <= number < len(tokens))
            found += [number for number in valid if is_meant or number in loaded.added]
        candidates[role] = list(dict.fromkeys(found))
    if not candidates["eos"] and encoding.impossible is not None:
        candidates["eos"] = [_harmless_end(loaded, tokens, types, encoding.impossible)]
        loaded.notes.append(
            "No end-of-text token was found, so llama.cpp will not stop. If there is one, add --set eos_token_id=N."
        )
    written: Keys = {keys.IDS[role]: found[0] for role, found in candidates.items() if found}

    further = sorted(candidates["eos"][1:], key=lambda number: tokens[number] in _STOPS_BY_SPELLING)
    if missed := [tokens[number] for number in further[2:] if tokens[number] not in _STOPS_BY_SPELLING]:
        loaded.notes.append(f"GGUF can record only three stop tokens, so llama.cpp will not stop at {listed(missed)}")
    turn_first = sorted(further[:2], key=lambda number: tokens[number] == "<|eom_id|>")
    written |= dict(zip((keys.END_OF_TURN, keys.END_OF_MESSAGE), turn_first, strict=False))
    return written | {keys.ADDS_BOS: "bos" in framing, keys.ADDS_EOS: "eos" in framing}


def _harmless_end(loaded: LoadedTokenizer, tokens: list[str], types: list[PieceType], impossible: str) -> int:
    """An end id that no text has. Without one, llama.cpp would stop at an ordinary token."""
    if impossible in tokens:
        return tokens.index(impossible)
    if PieceType.UNUSED in types:
        return types.index(PieceType.UNUSED)
    cause = "the tokenizer has no end-of-text token, and llama.cpp needs one"
    advice = f"Add --set eos_token_id={PLACEHOLDER}, with the id of the token that ends a text."
    raise ConfigError(loaded.origin, cause, advice, arguments=("--set", f"eos_token_id={PLACEHOLDER}"))


def _template_keys(loaded: LoadedTokenizer, templates: Mapping[str, str]) -> Keys:
    named = {re.sub(r"[^0-9A-Za-z]", "_", name): text for name, text in templates.items() if name != DEFAULT}
    if len(named) < len(templates.keys() - {DEFAULT}) or "" in named:
        cause = (
            "GGUF keeps only the letters and digits of a chat template's name, which leaves one empty or two the same"
        )
        raise ConfigError(loaded.origin, cause, "Rename the chat templates.")
    written: Keys = {f"{keys.TEMPLATE}.{name}": text for name, text in named.items()}
    if named:
        written[keys.TEMPLATE_NAMES] = KeyArray.of_strings(named)
    if DEFAULT in templates:
        written[keys.TEMPLATE] = templates[DEFAULT]
    return written

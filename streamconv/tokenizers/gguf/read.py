"""Rebuild tokenizer.json, tokenizer_config.json and the chat templates from a GGUF file's keys."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from streamconv.core.files import File
from streamconv.core.notes import Note
from streamconv.formats.embedded_configs import EmbeddedFile
from streamconv.formats.gguf.header import KeyArray, ValueType
from streamconv.memory import costs, guard
from streamconv.storage.documents import json_bytes
from streamconv.tokenizers import chat_templates, tokenizer_config
from streamconv.tokenizers.contents import TOKENIZER_CONFIG, TOKENIZER_JSON, TokenizerFiles
from streamconv.tokenizers.formats import hf_json, sentencepiece
from streamconv.tokenizers.formats.hf_json import LONGEST_TOKEN, Framing, Part
from streamconv.tokenizers.formats.sentencepiece import SPACE, PieceType, SentencePiece
from streamconv.tokenizers.gguf import keys, pre_tokenizers
from streamconv.tokenizers.gguf.keys import TokenizerKeys

_PROMPT = "The"
_ADDED = (PieceType.UNKNOWN, PieceType.CONTROL, PieceType.USER_DEFINED)
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}  # llama.cpp's defaults
_ESCAPE = re.compile(rb"\\(?:x([0-9a-f]{2})|(.))", re.DOTALL)
_ESCAPED = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}


class _CannotRebuildError(Exception):
    """The keys are sound, but no tokenizer.json that we can make gives their ids."""


def read_tokenizer(file: File, values: Mapping[str, Any]) -> TokenizerFiles:
    """Return the files of the tokenizer in these keys of a GGUF file, or say why there are none."""
    given = TokenizerKeys(file, values)
    if given.size() is None:
        return TokenizerFiles(f"{file} contains none", {})
    try:
        contents, memory = _contents(given)
    except _CannotRebuildError as obstacle:
        return TokenizerFiles(given.origin, {}, obstacle=str(obstacle))
    files: dict[str, File] = {name: EmbeddedFile(file, name, data) for name, data in contents.items()}
    return TokenizerFiles(given.origin, files, rebuilding_memory=memory, notes=given.notes)


def example_prompt(values: Mapping[str, Any]) -> str:
    """Return a short text that these keys can encode. A vocabulary of characters may lack any."""
    if values.get(keys.MODEL) != keys.LONGEST_MATCH:
        return _PROMPT
    with suppress(_CannotRebuildError):
        characters = [token for token in map(_unescaped, values[keys.TOKENS]) if len(token) == 1]
        if not set(_PROMPT).issubset(characters):
            return next(filter(str.isalnum, characters), "".join(characters[:1]))
    return _PROMPT


def _contents(given: TokenizerKeys) -> tuple[dict[str, bytes], int]:
    """Each file's bytes, and the peak memory for making them."""
    model = given.get(keys.MODEL, "")
    if model not in _BUILDERS:
        raise _CannotRebuildError(f"{keys.MODEL} is {model!r}, which streamconv cannot convert to a tokenizer.json")
    packed = given.array(keys.TOKENS, ValueType.STRING)
    merges = given.array(keys.MERGES, ValueType.STRING).nbytes if model == keys.BYTE_LEVEL else 0
    each = costs.SENTENCEPIECE_TOKEN if model == keys.SENTENCEPIECE else costs.HF_TOKEN
    memory = each * len(packed) + costs.GGUF_ARRAY_COPIES * (packed.nbytes + merges)
    guard.require(given.where, memory)
    ids, types = _tokens(given, packed, is_escaped=model == keys.LONGEST_MATCH)

    defaults = _SENTENCEPIECE_IDS if model == keys.SENTENCEPIECE else {}
    numbers = {role: given.get(key, defaults.get(role, -1)) for role, key in keys.IDS.items()}
    tokens = {number: token for token, number in ids.items() if number in numbers.values()}
    named = {role: tokens[number] for role, number in numbers.items() if number in tokens}
    parts, adds_bos = _BUILDERS[model](given, ids, types)
    if given.get(keys.NFC, False):
        parts["normalizer"] = [{"type": "NFC"}, *parts.get("normalizer", ())]
    if "normalizer" in parts:
        parts["normalizer"] = {"type": "Sequence", "normalizers": parts["normalizer"]}
    added = {token: number for token, number in ids.items() if types[number] in _ADDED}
    entries = hf_json.added_tokens(added)
    document = {
        "version": "1.0",
        "added_tokens": [entry | {"special": types[entry["id"]] != PieceType.USER_DEFINED} for entry in entries],
        "post_processor": hf_json.post_processor(_framing(given, named, adds_bos=adds_bos), ids),
        **parts,
    }
    # An ordinary token has no role here, since transformers would then look for its spelling in every text.
    roles = {f"{role}_token": named[role] if named.get(role) in added else None for role in keys.IDS}
    settings = tokenizer_config.for_tokenizer_json({}, {}) | roles
    contents = {TOKENIZER_JSON: msgspec.json.encode(document), TOKENIZER_CONFIG: json_bytes(settings)}
    for name, text in given.templates().items():
        if not re.fullmatch(r"[\w-]{1,100}", name, re.ASCII):
            raise given.damaged(f"the chat template name {name!r} cannot be used as a file name")
        contents[chat_templates.file_name(name)] = text.encode()
    return contents, memory


def _tokens(given: TokenizerKeys, packed: KeyArray, *, is_escaped: bool) -> tuple[dict[str, int], list[int]]:
    """The id of each token, and the type of each row."""
    tokens, types = list(packed), [int(PieceType.NORMAL)] * len(packed)
    if keys.TYPES in given:
        types = list(given.array(keys.TYPES, ValueType.I32, length=len(tokens)))
    if is_escaped:
        tokens = [token if kind in _ADDED else _unescaped(token) for token, kind in zip(tokens, types, strict=True)]
    # A placeholder below another token stays, because the tokenizers package numbers a new token by the count.
    while tokens and tokens[-1].rstrip("_") == f"[PAD{len(tokens) - 1}]":
        tokens.pop()
    ids: dict[str, int] = {}
    for number, token in enumerate(tokens):
        if token and ids.setdefault(token, number) != number:
            raise given.damaged(f"it lists the token {token!r} twice")
    if not ids:
        raise given.damaged("it has no tokens")
    return ids, types


def _framing(given: TokenizerKeys, named: dict[str, str], *, adds_bos: bool) -> Framing:
    sides = {"bos": given.get(keys.ADDS_BOS, adds_bos), "eos": given.get(keys.ADDS_EOS, False)}
    if lacking := [role for role, is_added in sides.items() if is_added and role not in named]:
        raise given.damaged(
            f"it adds a {lacking[0]} token to each text, but {keys.IDS[lacking[0]]} is not a valid token id"
        )
    return Framing(*((named[role],) if is_added else () for role, is_added in sides.items()))


def _byte_level(given: TokenizerKeys, ids: dict[str, int], types: list[int]) -> tuple[Part, bool]:
    name = given.get(keys.PRE, "default")
    pre = pre_tokenizers.BY_NAME.get(name)
    if pre is None:
        raise _CannotRebuildError(f"{keys.PRE} is {name!r}, which is a pre-tokenizer that streamconv does not know")
    as_gpt2 = pre.patterns[-1] == pre_tokenizers.GPT2_WORDS
    to_bytes = hf_json.byte_level(splits_as_gpt2=as_gpt2)
    steps = [*map(hf_json.isolate, pre.patterns[: -1 if as_gpt2 else None]), to_bytes]
    merges = hf_json.json_list(given.array(keys.MERGES, ValueType.STRING))
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps} if len(steps) > 1 else to_bytes,
        "decoder": to_bytes,
        "model": {"type": "BPE", "ignore_merges": pre.ignores_merges, "vocab": ids, "merges": merges},
    }, pre.adds_bos


def _sentencepiece(given: TokenizerKeys, ids: dict[str, int], types: list[int]) -> tuple[Part, bool]:
    scores = list(given.array(keys.SCORES, ValueType.F32, ValueType.I32, length=len(types)))
    if not all(map(math.isfinite, scores)) or max(map(len, ids)) > LONGEST_TOKEN:
        raise given.damaged(f"a score is not finite, or a token has more than {LONGEST_TOKEN:,} characters")
    normal = {token: number for token, number in ids.items() if types[number] == PieceType.NORMAL}
    if len({scores[number] for number in normal.values()}) == 1:  # as llama.cpp's converter leaves a tokenizer.json
        scores = [-number for number in range(len(scores))]
        note = "has the same score for every token, so the rebuilt tokenizer merges them in id order, unlike llama.cpp."
        given.notes.append(Note("tokenizer", f"{given.where} {note}"))
    pieces = [SentencePiece(token, scores[number], PieceType.NORMAL) for token, number in normal.items()]
    if obstacle := sentencepiece.merging_obstacle(pieces, ids):
        raise _CannotRebuildError(obstacle)
    unknown = next((token for token, number in ids.items() if types[number] == PieceType.UNKNOWN), None)
    adds_space = given.get(keys.ADDS_SPACE, True)
    parts: Part = {
        "decoder": sentencepiece.decoder(adds_space=adds_space),
        "model": sentencepiece.bpe_model(pieces, ids) | {"unk_token": unknown, "byte_fallback": True},
    }
    if adds_space and given.get(keys.PREPEND_SCHEME, "") == "first":
        parts["pre_tokenizer"] = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "first", "split": False}
    else:
        parts["normalizer"] = sentencepiece.space_markers(adds_space=adds_space)
    return parts, True


def _characters(given: TokenizerKeys, ids: dict[str, int], types: list[int]) -> tuple[Part, bool]:
    if any(len(token) > 1 and types[number] == PieceType.NORMAL for token, number in ids.items()):
        raise _CannotRebuildError(f"{keys.MODEL} is {keys.LONGEST_MATCH!r}, and its tokens are not single characters")
    return {"decoder": {"type": "Fuse"}, "model": {"type": "BPE", "vocab": ids, "merges": []}}, False


def _unescaped(token: str) -> str:
    def byte(escape: re.Match[bytes]) -> bytes:
        return bytes([int(escape[1], 16)]) if escape[1] else _ESCAPED.get(escape[2], escape[2])

    try:
        return _ESCAPE.sub(byte, token.encode()).decode()
    except UnicodeDecodeError:
        raise _CannotRebuildError(f"{keys.MODEL} is {keys.LONGEST_MATCH!r}, and its tokens are not text") from None


# Each returns its parts of tokenizer.json, and whether llama.cpp adds a bos token if no key says.
_BUILDERS = {keys.BYTE_LEVEL: _byte_level, keys.SENTENCEPIECE: _sentencepiece, keys.LONGEST_MATCH: _characters}

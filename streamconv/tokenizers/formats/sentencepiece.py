"""Parse SentencePiece's tokenizer.model, a protocol buffer, and convert it to a tokenizer.json with the same ids.

transformers' own conversion differs between its versions, and from SentencePiece, in the bos token, in leading and
repeated spaces, and around user-defined pieces.
"""

import base64
import itertools
import math
import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from streamconv.core.files import File
from streamconv.memory import costs
from streamconv.support import limits
from streamconv.tokenizers.contents import Vocabulary, unreadable
from streamconv.tokenizers.formats import hf_json
from streamconv.tokenizers.formats.hf_json import LONGEST_TOKEN, Part, last_merge

_Value = TypeVar("_Value", int, bytes)

# The field numbers are those of sentencepiece_model.proto.
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5  # wire types
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3  # the model's fields
_TEXT, _SCORE, _KIND = 1, 2, 3  # a piece's
_ALGORITHM, _SPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35  # the trainer's
_ROLE_FIELDS = {"bos": (46, b"<s>"), "eos": (47, b"</s>"), "pad": (48, b"<pad>")}  # likewise, with their defaults
_RULE_NAME, _RULES, _ADDS_SPACE, _TRIMS_SPACES, _ESCAPES_SPACES = 1, 2, 3, 4, 5  # the normalizer's

SPACE = "▁"
_EXTRA_SPACES = rf"\A +|[ {SPACE}]+\z|(?<= ) +"
TRIMMING_PATTERNS = (_EXTRA_SPACES, " {2,}")  # ours, and transformers'
_NFKC_RULES = ("nmt_nfkc", "nfkc", "nmt_nfkc_cf", "nfkc_cf")  # the last two also fold case
_PRIVATE_CHARACTERS = range(0x100000, 0x10FFFE)
_BARRIER = "\U000e0000"  # unassigned, and nothing combines with it or across it
_BETWEEN_MARKS = r"(?<=\p{M})(?=\p{M})(?![\x{300}-\x{36f}])"  # but for the accents that compose in pairs
_INSIDE_A_CLUSTER = r"(?<=\r)(?=\n)|(?<=.)(?=[\p{M}\p{Cf}\x{e33}\x{eb3}\x{ff9e}\x{ff9f}])"
# A look-up would otherwise take the text "<0x41>" for the piece that stands for that byte.
_BYTE_NAME_SPLITTER = hf_json.isolate(r"(?<=<0x[0-9A-F]{2})>") | {"behavior": "MergedWithNext"}


class Algorithm(IntEnum):
    """The model types of SentencePiece, numbered as in the file."""

    UNIGRAM = 1
    BPE = 2
    WORD = 3
    CHAR = 4


class PieceType(IntEnum):
    """The types of piece, numbered as in the file."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class SentencePiece(Struct, frozen=True, gc=False):
    """One token of the vocabulary, with its score and type."""

    text: str
    score: float
    kind: PieceType


class SentencePieceModel(Struct, frozen=True, kw_only=True):
    """The pieces of a tokenizer.model, and the settings that affect encoding."""

    pieces: list[SentencePiece]  # by id
    algorithm: Algorithm
    roles: dict[str, str]  # the spellings of "bos", "eos" and "pad", which need not be among the pieces
    byte_fallback: bool
    rule_name: str
    rules: bytes  # the compiled table of characters to replace
    adds_space: bool
    trims_spaces: bool
    escapes_spaces: bool
    space_as_suffix: bool

    def of_kind(self, *kinds: PieceType) -> Iterator[SentencePiece]:
        return (piece for piece in self.pieces if piece.kind in kinds)


def memory_for(file: File, pieces: int) -> int:
    """Estimate the peak bytes for reading and converting a model with this many pieces."""
    return costs.SENTENCEPIECE_FILE_COPIES * file.size + costs.SENTENCEPIECE_TOKEN * pieces


def read_vocabulary(file: File) -> Vocabulary:
    """Read the pieces and special tokens, and find out whether a tokenizer.json can give the same ids."""
    model = _read_model(file)
    ids = _ids(file, model)
    controls = {piece.text for piece in model.of_kind(PieceType.CONTROL)}
    roles = {role: token if token in controls else None for role, token in model.roles.items()}
    return Vocabulary(
        ids=ids,
        special=_special(model, ids),
        roles=roles | {"unk": _unknown(model)},
        obstacle=_obstacle(model, ids),
        memory=memory_for(file, len(ids)),
        loading_memory=0 if model.algorithm is Algorithm.BPE else costs.LOADED_TOKEN * len(ids),
    )


def tokenizer_json(file: File, *, framing: hf_json.Framing) -> bytes:
    """Convert the model to a tokenizer.json that puts the `framing` tokens around each text."""
    model = _read_model(file)
    ids = _ids(file, model)
    is_bpe = model.algorithm is Algorithm.BPE
    return msgspec.json.encode(
        {
            "version": "1.0",
            "added_tokens": hf_json.added_tokens(_special(model, ids)),
            "normalizer": {"type": "Sequence", "normalizers": _normalizers(model)},
            "pre_tokenizer": _user_piece_splitter(model) if is_bpe else _BYTE_NAME_SPLITTER,
            "post_processor": hf_json.post_processor(framing, ids),
            "decoder": decoder(adds_space=model.adds_space),
            "model": _bpe(model, ids) if is_bpe else _unigram(model, ids),
        }
    )


def read_pieces(file: File) -> list[SentencePiece]:
    """Read the pieces, in the order of their ids."""
    return _read_model(file).pieces


def _read_model(file: File) -> SentencePieceModel:
    try:
        model = _model(bytes(file.read_all(limits.TOKENIZER_BYTES)))
    except (ValueError, struct.error) as error:
        raise unreadable(file, f"the file is neither a SentencePiece model nor a tiktoken file: {error}") from None
    limits.enforce(file, "the length of a token", max(len(piece.text) for piece in model.pieces), LONGEST_TOKEN)
    return model


def _model(data: bytes) -> SentencePieceModel:
    pieces = []
    specs: dict[int, dict[int, Any]] = {}
    for number, value in _fields(data):
        if number == _PIECE:
            pieces.append(_piece(_message(value)))
        elif number in (_TRAINER, _NORMALIZER):
            specs.setdefault(number, {}).update(_message(value))
    # These two follow the pieces, so a file that was cut between two pieces lacks them.
    if specs.keys() != {_TRAINER, _NORMALIZER}:
        raise ValueError("it ends before the trainer and normalizer settings")
    if sum(1 for piece in pieces if piece.kind is PieceType.UNKNOWN) != 1:
        raise ValueError("it does not have exactly one unknown token (<unk>)")
    trainer, normalizer = specs[_TRAINER], specs[_NORMALIZER]
    return SentencePieceModel(
        pieces=pieces,
        algorithm=Algorithm(_get(trainer, _ALGORITHM, 1)),
        roles={role: _get(trainer, number, usual).decode() for role, (number, usual) in _ROLE_FIELDS.items()},
        byte_fallback=bool(_get(trainer, _BYTE_FALLBACK, 0)),
        rule_name=_get(normalizer, _RULE_NAME, b"").decode(),
        rules=_get(normalizer, _RULES, b""),
        adds_space=bool(_get(normalizer, _ADDS_SPACE, 1)),
        trims_spaces=bool(_get(normalizer, _TRIMS_SPACES, 1)),
        escapes_spaces=bool(_get(normalizer, _ESCAPES_SPACES, 1)),
        space_as_suffix=bool(_get(trainer, _SPACE_AS_SUFFIX, 0)),
    )


def _piece(fields: dict[int, Any]) -> SentencePiece:
    text = _get(fields, _TEXT, b"").decode()
    (score,) = struct.unpack("<f", _get(fields, _SCORE, bytes(4)))
    if not text or not math.isfinite(score):
        raise ValueError("a piece lacks its text or a finite score")
    return SentencePiece(text, score, PieceType(_get(fields, _KIND, 1)))


def _get(fields: dict[int, Any], number: int, default: _Value) -> _Value:
    value = fields.get(number, default)
    if not isinstance(value, type(default)):
        raise ValueError(f"field {number} has the wrong type")
    return value


def _message(value: int | bytes) -> dict[int, Any]:
    if isinstance(value, int):
        raise ValueError("a number was found in place of a message")
    return dict(_fields(value))


def _fields(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    """Each field's number and value: an integer for a varint, else its bytes."""
    position = 0
    while position < len(data):
        tag, position = _varint(data, position)
        number, storage = divmod(tag, 8)
        if storage == _VARINT:
            value, position = _varint(data, position)
            yield number, value
            continue
        if storage == _SIZED:
            length, position = _varint(data, position)
        elif storage in (_FIXED_32, _FIXED_64):
            length = 4 if storage == _FIXED_32 else 8
        else:
            raise ValueError("it is not a protocol buffer")
        if position + length > len(data):
            raise ValueError("it is truncated")
        yield number, data[position : position + length]
        position += length


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """An integer of up to ten bytes, of seven bits each, and the position after it."""
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("it is truncated")


def _ids(file: File, model: SentencePieceModel) -> dict[str, int]:
    ids = {piece.text: number for number, piece in enumerate(model.pieces)}
    if len(ids) < len(model.pieces):
        raise unreadable(file, "the file lists the same piece twice")
    return ids


def _special(model: SentencePieceModel, ids: dict[str, int]) -> dict[str, int]:
    return {piece.text: ids[piece.text] for piece in model.of_kind(PieceType.UNKNOWN, PieceType.CONTROL)}


def _unknown(model: SentencePieceModel) -> str:
    return next(model.of_kind(PieceType.UNKNOWN)).text


def _user_pieces(model: SentencePieceModel) -> list[str]:
    """The user-defined pieces, longest first, because SentencePiece prefers the longest."""
    return sorted((piece.text for piece in model.of_kind(PieceType.USER_DEFINED)), key=len, reverse=True)


def _obstacle(model: SentencePieceModel, ids: dict[str, int]) -> str | None:
    """Name a feature of the model that tokenizer.json cannot express, or return None."""
    if model.algorithm not in (Algorithm.BPE, Algorithm.UNIGRAM):
        return f"tokenizer.json cannot express a SentencePiece model of type {model.algorithm.name.lower()}"
    if model.space_as_suffix or not model.escapes_spaces:
        return f"the SentencePiece model does not mark spaces with {SPACE} at the start of a word"
    if any(model.of_kind(PieceType.UNUSED)):
        return "the SentencePiece model has pieces that are marked as unused"
    if any(len(piece.text) == 1 for piece in model.of_kind(PieceType.CONTROL)):
        return "the SentencePiece model has a control piece that is a single character"
    if model.rules and model.rule_name not in _NFKC_RULES:
        return "the SentencePiece model has custom normalization rules"
    if model.rules and len(_user_pieces(model)) > len(_PRIVATE_CHARACTERS):
        return "the SentencePiece model has too many user-defined pieces"
    return None if model.algorithm is Algorithm.UNIGRAM else merging_obstacle(model.pieces, ids)


def merging_obstacle(pieces: list[SentencePiece], ids: dict[str, int]) -> str | None:
    """Say why no list of merges does what the scores of these pieces do, or return None."""
    merged = _merged_pieces(pieces)
    if not all(character in ids for piece in merged for character in piece.text):
        return "some SentencePiece pieces contain characters that are not in the vocabulary"
    for _, group in itertools.groupby(merged, key=lambda piece: piece.score):
        if not _can_be_ordered([piece.text for piece in group]):
            return "several SentencePiece merges have the same score, so their order is ambiguous"
    return None


def _merged_pieces(pieces: list[SentencePiece]) -> list[SentencePiece]:
    """The pieces that BPE makes by merging, in order of priority."""
    merged = (each for each in pieces if each.kind is PieceType.NORMAL and len(each.text) > 1 and " " not in each.text)
    return sorted(merged, key=lambda piece: (-piece.score, -len(piece.text)))


def _can_be_ordered(tied: list[str]) -> bool:
    """Whether preferring the longest of these pieces of one score is the same as preferring the leftmost.

    SentencePiece does the latter, and a tokenizer.json can say only the former. They agree on runs of one character
    that include the run of two, such as Llama's and Mistral's spaces: those grow from the left, so a pair that is
    further left is never shorter.
    """
    return len(tied) == 1 or (len(set("".join(tied))) == 1 and len(tied[-1]) == 2)


def bpe_model(pieces: list[SentencePiece], ids: dict[str, int]) -> Part:
    """Return the `model` of a tokenizer.json, with merges that do what the scores of these pieces do."""
    ranks = {piece.text: -piece.score for piece in _merged_pieces(pieces)}
    merges = hf_json.json_list(merge for token in ranks if (merge := last_merge(token, ranks)))
    return {"type": "BPE", "fuse_unk": True, "vocab": ids, "merges": merges}


def _bpe(model: SentencePieceModel, ids: dict[str, int]) -> Part:
    return bpe_model(model.pieces, ids) | {
        "unk_token": _unknown(model),
        "byte_fallback": model.byte_fallback,
        "ignore_merges": bool(_user_pieces(model)),  # no merge makes them, so they are looked up whole
    }


def _user_piece_splitter(model: SentencePieceModel) -> Part | None:
    """Keeps user-defined pieces whole. As added tokens, each would give the text after it a leading space."""
    escaped = ("".join(f"\\x{{{ord(character):x}}}" for character in piece) for piece in _user_pieces(model))
    pattern = "|".join(escaped)
    if not pattern:
        return None
    return {"type": "Sequence", "pretokenizers": [hf_json.isolate(pattern), _BYTE_NAME_SPLITTER]}


def _unigram(model: SentencePieceModel, ids: dict[str, int]) -> Part:
    lowest = min((piece.score for piece in model.of_kind(PieceType.NORMAL)), default=0.0)

    def score(piece: SentencePiece) -> float:
        if piece.kind is PieceType.NORMAL:
            return piece.score
        if piece.kind is PieceType.USER_DEFINED:
            return 0.1 * (len(piece.text.encode()) - 1)  # SentencePiece's bonus, by which it beats any other spelling
        return lowest  # unknown text is scored from the lowest, so these must not go below it

    return {
        "type": "Unigram",
        "unk_id": ids[_unknown(model)],
        "byte_fallback": model.byte_fallback,
        "vocab": hf_json.json_list((piece.text, score(piece)) for piece in model.pieces),
    }


def space_markers(*, adds_space: bool) -> list[Part]:
    """Return the normalizers that put a space first, if one is wanted, and then mark every space."""
    prefix = [{"type": "Prepend", "prepend": SPACE}] if adds_space else []
    return [*prefix, _replace({"String": " "}, SPACE)]


def _normalizers(model: SentencePieceModel) -> list[Part]:
    steps = _replacing_steps(model) if model.rules else []
    *prefix, escape = space_markers(adds_space=model.adds_space)
    if not model.trims_spaces:
        return [*prefix, *steps, escape]
    trim = _replace({"Regex": _EXTRA_SPACES}, "")
    return [*steps, trim, *prefix, escape]


def _replacing_steps(model: SentencePieceModel) -> list[Part]:
    """The model's table of replacements. User-defined pieces are exempt, so they hide behind private characters."""
    exposed = [piece for piece in _user_pieces(model) if not _survives_rules(piece, model.rule_name)]
    disguises = {piece: chr(code) for piece, code in zip(exposed, _PRIVATE_CHARACTERS, strict=False)}
    hide = [_replace({"String": piece}, disguise) for piece, disguise in disguises.items()]
    reveal = [_replace({"String": disguise}, piece) for piece, disguise in disguises.items()]
    table = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(model.rules).decode()}
    # `tokenizers` replaces a whole cluster by the rule for its first character, and misses the rules that compose
    # characters. So the table is shown one character at a time, and NFC composes, kept from reordering marks.
    return [
        *hide,
        _replace({"Regex": _BETWEEN_MARKS}, _BARRIER),
        {"type": "NFC"},
        _replace({"Regex": _INSIDE_A_CLUSTER}, _BARRIER),
        table,
        _replace({"Regex": _BARRIER + r"(?=[\x{3099}\x{309a}])"}, ""),  # half-width kana compose once they are wide
        {"type": "NFC"},
        _replace({"String": _BARRIER}, ""),
        *reveal,
    ]


def _survives_rules(piece: str, rule_name: str) -> bool:
    if not piece.isascii() or not piece.isprintable():
        return False
    return piece == piece.lower() or not rule_name.endswith("_cf")


def decoder(*, adds_space: bool) -> Part:
    """Return the decoder of a tokenizer.json with SentencePiece's spaces and byte fallback."""
    steps: list[Part] = [_replace({"String": SPACE}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if adds_space:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


def _replace(pattern: dict[str, str], content: str) -> Part:
    return {"type": "Replace", "pattern": pattern, "content": content}

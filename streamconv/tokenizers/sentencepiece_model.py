"""SentencePiece's tokenizer.model, a protocol buffer. The field numbers are those of sentencepiece_model.proto."""

import math
import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, TypeVar

from msgspec import Struct

from streamconv.core.files import File
from streamconv.support import limits
from streamconv.tokenizers.merges import LONGEST_TOKEN
from streamconv.tokenizers.vocabulary import unreadable

_Value = TypeVar("_Value", int, bytes)

_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5  # how a field is stored
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3  # the model's fields
_TEXT, _SCORE, _KIND = 1, 2, 3  # a piece's
_ALGORITHM, _SPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35  # the trainer's
_ROLE_FIELDS = {"bos": (46, b"<s>"), "eos": (47, b"</s>"), "pad": (48, b"<pad>")}  # likewise, with their defaults
_RULE_NAME, _RULES, _ADDS_SPACE, _TRIMS_SPACES, _ESCAPES_SPACES = 1, 2, 3, 4, 5  # the normalizer's


class Algorithm(IntEnum):
    UNIGRAM = 1
    BPE = 2
    WORD = 3
    CHAR = 4


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Piece(Struct, frozen=True, gc=False):
    text: str
    score: float
    kind: Kind


class PieceModel(Struct, frozen=True, kw_only=True):
    pieces: list[Piece]  # by id
    algorithm: Algorithm
    roles: dict[str, str]  # the spellings of "bos", "eos" and "pad", which need not be among the pieces
    byte_fallback: bool
    rule_name: str
    rules: bytes  # the compiled table of characters to replace
    adds_space: bool
    trims_spaces: bool
    escapes_spaces: bool
    space_as_suffix: bool

    def of_kind(self, *kinds: Kind) -> Iterator[Piece]:
        return (piece for piece in self.pieces if piece.kind in kinds)


def read_model(file: File) -> PieceModel:
    try:
        model = _model(bytes(file.read_all(limits.TOKENIZER_BYTES)))
    except (ValueError, struct.error) as error:
        raise unreadable(file, f"is neither a SentencePiece model nor a tiktoken table: {error}") from None
    limits.enforce(file, "the length of a token", max(len(piece.text) for piece in model.pieces), LONGEST_TOKEN)
    return model


def _model(data: bytes) -> PieceModel:
    pieces = []
    specs: dict[int, dict[int, Any]] = {}
    for number, value in _fields(data):
        if number == _PIECE:
            pieces.append(_piece(_message(value)))
        elif number in (_TRAINER, _NORMALIZER):
            specs.setdefault(number, {}).update(_message(value))
    # These two follow the pieces, so a file that was cut between two pieces lacks them.
    if specs.keys() != {_TRAINER, _NORMALIZER}:
        raise ValueError("it ends before its settings")
    if sum(1 for piece in pieces if piece.kind is Kind.UNKNOWN) != 1:
        raise ValueError("it needs exactly one piece for unknown text")
    trainer, normalizer = specs[_TRAINER], specs[_NORMALIZER]
    return PieceModel(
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


def _piece(fields: dict[int, Any]) -> Piece:
    text = _get(fields, _TEXT, b"").decode()
    (score,) = struct.unpack("<f", _get(fields, _SCORE, bytes(4)))
    if not text or not math.isfinite(score):
        raise ValueError("a piece lacks its text or a finite score")
    return Piece(text, score, Kind(_get(fields, _KIND, 1)))


def _get(fields: dict[int, Any], number: int, default: _Value) -> _Value:
    value = fields.get(number, default)
    if not isinstance(value, type(default)):
        raise ValueError(f"field {number} has the wrong type")
    return value


def _message(value: int | bytes) -> dict[int, Any]:
    if isinstance(value, int):
        raise ValueError("a number stands where a message belongs")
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
            raise ValueError("it is no protocol buffer")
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

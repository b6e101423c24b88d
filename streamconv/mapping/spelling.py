"""A rule as a layout file says it."""

import json
from typing import Any

from msgspec.structs import asdict

from streamconv.mapping.rules import Piece, Rule


def entry_of(rule: Rule) -> str | dict[str, Any]:
    """Its value under [tensors], with only the keys that it needs."""
    entry: dict[str, Any] = {}
    if len(rule.pieces) == 1:
        entry = _piece(rule.pieces[0])
    elif rule.pieces:
        entry = {"concat": [_shortest(_piece(piece)) for piece in rule.pieces]}
    plain = asdict(Rule(rule.stored, rule.pieces))
    entry |= {key: value for key, value in asdict(rule).items() if value != plain[key]}
    if rule.tied_to:
        entry["tied_to"] = rule.tied_to.text
    return _shortest(entry)


def line_of(rule: Rule) -> str:
    return f"{_toml(rule.stored.text)} = {_toml(entry_of(rule))}"


def _piece(piece: Piece) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": piece.name.text}
    if piece.parts > 1:
        entry["part"] = [piece.part + 1, piece.parts]
    if piece.interleave:
        entry["interleave"] = piece.interleave
    return entry


def _shortest(entry: dict[str, Any]) -> str | dict[str, Any]:
    return str(entry["name"]) if list(entry) == ["name"] else entry


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)

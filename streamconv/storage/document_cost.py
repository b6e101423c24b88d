"""Count the time and memory that a JSON, YAML or TOML document will take, before it is parsed or used.

A file's size bounds neither: four bytes can be a list, and a YAML alias can stand for any amount.
"""

import sys
from collections.abc import Iterable
from itertools import chain
from typing import Any

from streamconv.memory import costs, guard
from streamconv.support import limits

_INDENT = 2
_SHARED_KEYS = 1000


class LimitError(ValueError):
    """The document may be valid, but it is beyond one of our limits."""


def enforce(what: str, amount: int, limit: int) -> None:
    """Raise `LimitError` if `amount` is above `limit`. `what` names the amount in the message."""
    if amount > limit:
        raise LimitError(f"{what} exceeds the limit of {limit:,}")


def _enforce_size(values: int, characters: int) -> None:
    enforce("the number of keys and values in the file", values, limits.CONFIG_VALUES)
    enforce(
        "the file's size in characters, once indented and with aliases expanded,", characters, limits.CONFIG_CHARACTERS
    )


class ParsingCost:
    """A running count of a file's keys and values, which raises as soon as it passes a limit."""

    def __init__(self, where: object, size: int) -> None:
        self._where, self._size = where, size
        self.values = self._characters = 0

    def add(self, values: int = 1, characters: int = 0) -> None:
        self.values += values
        self._characters += characters
        _enforce_size(self.values, self._characters)

    def require_room(self) -> None:
        """Refuse a --max-memory that is too small to parse what has been counted. The advice allows for any rest."""
        memory = costs.DOCUMENT_VALUE * self.values + costs.DOCUMENT_BYTE * self._size
        guard.require(self._where, memory, later=costs.DOCUMENT_VALUE * limits.CONFIG_VALUES + memory)


def require_affordable(where: object, document: object, copies: int) -> None:
    """Refuse a parsed document that is beyond the limits, or of which the budget cannot hold this many `copies`.

    It is measured as it would be written: indented, and with aliases expanded.
    """
    values = characters = memory = longest = 0
    keys: set[int] = set()  # a parser makes one object of a key that recurs

    def measure(members: Iterable[Any], depth: int) -> None:
        nonlocal values, characters, memory, longest
        for member in members:
            length = _length(member)
            values, characters, longest = values + 1, characters + _INDENT * depth + length, max(longest, length)
            enforce("the file's nesting depth", depth, limits.NESTING)
            _enforce_size(values, characters)
            if not (member is None or isinstance(member, bool) or id(member) in keys):
                memory += sys.getsizeof(member)
            if isinstance(member, dict):
                measure(chain.from_iterable(member.items()), depth + 1)
                if len(keys) + len(member) <= _SHARED_KEYS:
                    keys.update(map(id, member))
            elif isinstance(member, list):
                measure(member, depth + 1)

    measure([document], 1)
    guard.require_for_document(
        where, copies * memory + costs.DOCUMENT_CHARACTER * characters + costs.DOCUMENT_BYTE * longest
    )


def _length(value: object) -> int:
    if isinstance(value, int):
        return value.bit_length() // 3
    return len(value) if isinstance(value, str | bytes) else 0

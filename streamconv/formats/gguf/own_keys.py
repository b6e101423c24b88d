"""A header's keys that begin with its architecture's name. They are untrusted, so each is checked as it is read."""

import math
import struct
from typing import Any

from streamconv.formats.gguf.header import KeyArray, Keys, ValueType

_WHOLE = (ValueType.I32, ValueType.U32, ValueType.BOOL)
MOST_LAYERS = 512  # that llama.cpp loads, and so the longest array that is kept as a list


class OwnKeys:
    """Those keys without that prefix. Each getter raises `ValueError` for a wrong value, or for a missing one."""

    def __init__(self, name: object, keys: Keys) -> None:
        self.prefix = f"{name}."
        self._keys = {key.removeprefix(self.prefix): each for key, each in keys.items() if key.startswith(self.prefix)}
        self._read: set[str] = set()

    def get(self, key: str) -> Any:
        """Return the unchecked value, or None."""
        self._read.add(key)
        return plain(self._keys.get(key))

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._required(key, default)
        if type(value) is not int or value < least:
            raise self.wrong(key, f"it must be a single {'positive ' if least else ''}integer")
        return value

    def real(self, key: str, default: float | None = None) -> float:
        return positive(self.prefix + key, self._required(key, default))

    def numbers(self, key: str) -> list[int] | None:
        """Return a short array of integers or flags, or None if the key is not one."""
        array = self._keys.get(key)
        if not isinstance(array, KeyArray) or array.item_type not in _WHOLE or len(array) > MOST_LAYERS:
            return None
        self._read.add(key)
        return list(array)

    def require(self, key: str, value: Any, default: Any = None) -> None:
        """Check a key that can have only one value."""
        if self._required(key, default) != value:
            raise self.wrong(key, f"streamconv reads only models in which it is {value}")

    def unread(self) -> dict[str, Any]:
        """Return the keys that nothing has asked for."""
        return {key: plain(self._keys[key]) for key in sorted(self._keys.keys() - self._read)}

    def wrong(self, key: str, rule: str) -> ValueError:
        return ValueError(f"{self.prefix}{key} is {self.get(key)!r}, but {rule}")

    def _required(self, key: str, default: Any) -> Any:
        if key not in self._keys and default is None:
            raise ValueError(f"the GGUF header lacks {self.prefix}{key}")
        return self.get(key) if key in self._keys else default


def plain(value: Any) -> Any:
    """Return a key's value for a config. A float is the shortest decimal that rounds to it, so 1e-5 stays 1e-5."""
    if isinstance(value, KeyArray):
        return f"an array of {len(value):,}"
    if not isinstance(value, float) or not abs(value) < 1e38:
        return value
    decimals = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next((each for each in decimals if struct.pack("f", each) == struct.pack("f", value)), value)


def positive(what: str, value: Any) -> float:
    """Return the value, or raise `ValueError` unless it is a finite number above zero."""
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"{what} is {value!r}, but it must be a single positive number")
    number: float = value
    return number

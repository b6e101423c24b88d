"""Numbers as people type them in a config. transformers rejects "48" and 48.0 where it expects 48."""

import re
from typing import Any

from streamconv.mapping.values import as_number

_WHOLE = re.compile(r"^(num|n|d)_|_(size|layers?|heads?|dim|embeddings|positions|window|token_id)$")
_REAL = re.compile(r"(^|_)(eps|epsilon|theta|dropout|pdrop|prob|range|factor)$")


def with_plain_numbers(document: dict[str, Any]) -> dict[str, Any]:
    """The config, with a number wherever a key's name says that one is meant. Nested tables too."""
    return {key: _plain(key, value) for key, value in document.items()}


def _plain(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return with_plain_numbers(value)
    number = as_number(value)
    if type(number) not in (int, float) or not abs(number) < 1e30:
        return value
    if _WHOLE.search(key) and number == int(number):
        return int(number)
    return float(number) if _REAL.search(key) and isinstance(value, str) else value

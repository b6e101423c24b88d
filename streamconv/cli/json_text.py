"""Strict JSON without credentials. It comes in pieces, since the text for a large model would outgrow the budget."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from math import isfinite

from streamconv.support.text import public


def json_pieces(value: object, margin: str = "\n") -> Iterator[str]:
    """What `json.dumps(value, indent=2)` gives, with null for NaN and infinity.

    Any mapping counts as an object, and any other iterable as a list.
    """
    if (text := _scalar(value)) is not None:
        yield text
        return
    assert isinstance(value, Iterable)
    if isinstance(value, Mapping):
        members = ((f"{_string(k if isinstance(k, str) else json.dumps(k))}: ", item) for k, item in value.items())
    else:
        members = (("", item) for item in value)
    opening, closing = "{}" if isinstance(value, Mapping) else "[]"
    inner, separator = f"{margin}  ", opening
    for label, item in members:
        text = _scalar(item)
        yield f"{separator}{inner}{label}{text or ''}"
        if text is None:
            yield from json_pieces(item, inner)
        separator = ","
    yield (margin if separator == "," else opening) + closing


def _scalar(value: object) -> str | None:
    """Its text, unless it has members."""
    if isinstance(value, str):
        return _string(value)
    if type(value) is int:  # the commonest, for which this is much faster
        return str(value)
    if isinstance(value, float) and not isfinite(value):
        return "null"
    return json.dumps(value) if value is None or isinstance(value, int | float) else None


@lru_cache(maxsize=256)
def _string(text: str) -> str:
    """A file name that is not UTF-8 has lone surrogates, which strict parsers refuse, so they are spelled out."""
    return json.dumps(public(text).encode(errors="backslashreplace").decode())

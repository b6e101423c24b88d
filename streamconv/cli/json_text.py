"""JSON in pieces, since the whole text for a large model's tensors would outgrow the budget."""

import json
from collections.abc import Iterator, Mapping

_LONG = 100  # items, from which a list is printed one at a time
_encode = json.JSONEncoder(indent=2, default=list).encode


def json_pieces(value: object, margin: str = "\n") -> Iterator[str]:
    """What `json.dumps(value, indent=2)` gives. An iterator counts as a list, and any mapping as an object."""
    inner = f"{margin}  "
    if isinstance(value, Mapping) and value:
        opening = "{"
        for key, item in value.items():
            yield f"{opening}{inner}{json.dumps(key if isinstance(key, str) else json.dumps(key))}: "
            yield from json_pieces(item, inner)
            opening = ","
        yield f"{margin}}}"
    elif isinstance(value, Iterator) or (isinstance(value, list) and len(value) >= _LONG):
        opening = "["
        for item in value:
            yield opening + inner + _encode(item).replace("\n", inner)
            opening = ","
        yield "[]" if opening == "[" else f"{margin}]"
    else:
        yield "{}" if isinstance(value, Mapping) else _encode(value).replace("\n", margin)

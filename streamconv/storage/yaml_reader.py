"""YAML into plain values, straight from the parser's events.

`yaml.load` first builds a node for every value, at ten times the memory, and expands merge keys without a bound.
"""

from typing import Any

import yaml

from streamconv.storage.document_cost import ParsingCost, enforce
from streamconv.support import limits

_STANDARD = "tag:yaml.org,2002:"
_TYPED = {_STANDARD + name for name in ("null", "bool", "int", "float", "binary", "timestamp")}
_TEXT, _MERGE = f"{_STANDARD}str", f"<{_STANDARD}merge>"
_BETWEEN_CHECKS = 1000  # values, for which the memory allowed is not looked at
_LISTS = {None, "!", *(_STANDARD + name for name in ("seq", "omap", "pairs"))}


def parse_yaml(data: bytes, cost: ParsingCost) -> Any:
    """Parse one YAML document into plain values, counting each in `cost`. Raise ValueError if it is invalid."""
    try:
        return _YamlReader(data, cost).document()
    # A misused tag, such as `!!bool x`, gives one of the last two.
    except (yaml.YAMLError, AttributeError, LookupError) as error:
        raise ValueError(str(error).replace('in "<byte string>", ', "at ")) from None


class _YamlReader:
    """Trainers dump whole Python objects. A mapping keeps its fields whatever its tag, and nothing is built from a tag.

    Any other value under such a tag becomes a placeholder, and so does an alias of a value that it is itself inside.
    """

    def __init__(self, data: bytes, cost: ParsingCost) -> None:
        self._loader: Any = yaml.CSafeLoader(data)
        self._cost, self._next_check = cost, 0
        self._anchors: dict[str, Any] = {}

    def document(self) -> Any:
        documents: list[Any] = []
        while event := self._loader.get_event():
            if isinstance(event, yaml.DocumentStartEvent):
                if documents:
                    raise _fault("a second document starts", event)
                documents.append(self._value(self._loader.get_event(), depth=1))
        return documents[0] if documents else None

    def _value(self, event: Any, depth: int) -> Any:
        enforce("the file's nesting depth", depth, limits.NESTING)
        if self._cost.values >= self._next_check:
            self._cost.require_room()
            self._next_check = self._cost.values + _BETWEEN_CHECKS
        if isinstance(event, yaml.AliasEvent):
            self._cost.add()
            if event.anchor not in self._anchors:
                raise _fault("a value that begins with * is an alias, and there is no anchor for the alias", event)
            return self._anchors[event.anchor]
        self._cost.add(characters=len(event.tag or ""))
        if event.anchor:
            self._anchors[event.anchor] = f"<*{event.anchor}>"
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event)
        elif isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(depth + 1)
        else:
            items = self._items(depth + 1)
            value = items if event.tag in _LISTS else f"<{event.tag}>"
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _scalar(self, event: Any) -> Any:
        if len(event.value) > limits.NUMBER_LENGTH:  # as a number, it would take time that grows with its square
            return event.value
        tag = (
            self._loader.resolve(yaml.ScalarNode, event.value, event.implicit)
            if event.tag in (None, "!")
            else event.tag
        )
        if tag in _TYPED:
            return self._loader.yaml_constructors[tag](self._loader, yaml.ScalarNode(tag, event.value))
        return event.value if tag == _TEXT else f"<{tag}>"

    def _items(self, depth: int) -> list[Any]:
        items = []
        while not isinstance(event := self._loader.get_event(), yaml.SequenceEndEvent):
            items.append(self._value(event, depth))
        return items

    def _mapping(self, depth: int) -> dict[Any, Any]:
        """Its own keys outrank merged ones, and of a list of merged mappings the first wins."""
        own: dict[Any, Any] = {}
        merged: dict[Any, Any] = {}
        while not isinstance(event := self._loader.get_event(), yaml.MappingEndEvent):
            key, value = self._value(event, depth), self._value(self._loader.get_event(), depth)
            if _is_collection(key):
                raise _fault("a key is a list or a mapping", event)
            if key == _MERGE:
                for base in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(base, dict):
                        raise _fault("<< merges something that is not a complete mapping", event)
                    self._cost.add(1 + len(base))
                    merged |= base
                continue
            earlier = own.get(key, value)
            if earlier is not value and not (_is_collection(earlier) or _is_collection(value)) and earlier != value:
                raise _fault(f"{key} appears twice, with different values,", event)
            own[key] = value
        return merged | own if merged else own


def _is_collection(value: object) -> bool:
    return isinstance(value, list | dict)


def _fault(cause: str, event: Any) -> ValueError:
    return ValueError(f"{cause} at line {event.start_mark.line + 1}")

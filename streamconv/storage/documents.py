"""JSON, YAML and TOML files as people save them."""

import json
from collections.abc import Iterable
from typing import Any

from streamconv.core.files import File
from streamconv.errors import ConfigError
from streamconv.support import limits


def read_document(file: File) -> dict[str, Any]:
    """The keys and values in a file: JSON or TOML by its suffix, and otherwise YAML."""
    data = file.read_all(limits.CONFIG_BYTES)
    suffix = file.label.lower().rpartition(".")[2]
    kind = {"json": "JSON", "toml": "TOML"}.get(suffix, "YAML")
    try:
        document = {"JSON": _json, "TOML": parse_toml, "YAML": _yaml}[kind](data)
    except (ValueError, RecursionError) as error:
        reason = " ".join(str(error).split())
        raise ConfigError(file, f"is not valid {kind}: {reason}", "Mend the file, and save it as UTF-8.") from None
    if not isinstance(document, dict):
        raise ConfigError(file, "holds no keys and values", "Mend the file, or name another.")
    return document


def parse_toml(data: bytes | bytearray) -> Any:
    from msgspec import toml

    return toml.decode(data.decode("utf-8-sig"))


def json_bytes(document: object) -> bytes:
    return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def document_bytes(name: str, document: dict[str, Any]) -> bytes:
    if name.endswith(".json"):
        return json_bytes(document)
    import yaml

    return yaml.safe_dump(document, sort_keys=False).encode()


def _unambiguous(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """The pairs as a dict. Parsers disagree on which of two values for a key wins, so that is an error."""
    found: dict[Any, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"{key} is given twice, with different values")
        found[key] = value
    return found


def _json(data: bytearray) -> Any:
    document = json.loads(data, object_pairs_hook=_unambiguous)
    level = [document]
    for _ in range(limits.NESTING):
        level = [member for item in level for member in _members(item)]
    if level:
        raise ValueError(f"it is nested beyond the limit of {limits.NESTING}")
    return document


def _members(item: Any) -> Iterable[Any]:
    if isinstance(item, dict):
        return item.values()
    return item if isinstance(item, list) else ()


def _yaml(data: bytearray) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            node = super().compose_mapping_node(anchor)
            _unambiguous((k.value, v.value) for k, v in node.value if type(k) is type(v) is yaml.ScalarNode)
            return node

    def untagged(loader: yaml.SafeLoader, tag: str, node: yaml.Node) -> Any:
        # Trainers dump dataclasses and paths under Python tags: keep their fields and build nothing.
        return loader.construct_mapping(node) if isinstance(node, yaml.MappingNode) else f"<{tag}>"

    Loader.add_multi_constructor("", untagged)
    try:
        return yaml.load(bytes(data), Loader)
    # A misused tag, such as `!!bool x`, gives one of the last two.
    except (yaml.YAMLError, AttributeError, LookupError) as error:
        raise ValueError(str(error).replace('in "<byte string>", ', "at ")) from None

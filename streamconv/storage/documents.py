"""Read and write JSON, YAML and TOML files, within limits on their size and memory."""

import json
import re
from collections.abc import Iterable
from typing import Any

from streamconv.core.files import File
from streamconv.errors import ConfigError
from streamconv.memory import costs
from streamconv.storage.document_cost import LimitError, ParsingCost, enforce, require_affordable
from streamconv.support import limits

# These parsers cannot be stopped midway, so their keys and values are counted first. Escapes have been taken out.
_JSON_TOKEN = re.compile(rb""""[^"]*"|[\w.+-]+|[\[{]""")
_TOML_TOKEN = re.compile(rb""""{3}.*?"{3,5}|'{3}.*?'{3,5}|"[^"\n]*"|'[^'\n]*'|#[^\n]*|([\w+-]+)|[.\[{]""", re.DOTALL)
_OUR_LIMIT = (
    "streamconv limits the size of config files. Remove the entries that do not describe the model, and try again."
)
_MOST_DIRECTIVES = 1000  # libyaml compares each with all before it


def read_document(file: File) -> dict[str, Any]:
    """Return the keys and values in a file, which is JSON or TOML by its suffix, and otherwise YAML."""
    data = file.read_all(limits.CONFIG_BYTES)
    suffix = file.label.lower().rpartition(".")[2]
    kind = {"json": "JSON", "toml": "TOML"}.get(suffix, "YAML")
    try:
        document = {"JSON": parse_json, "TOML": parse_toml, "YAML": parse_yaml}[kind](data, file)
    except LimitError as error:
        raise ConfigError(file, str(error), _OUR_LIMIT) from None
    except (ValueError, RecursionError) as error:
        reason = " ".join(str(error).split())
        raise ConfigError(
            file, f"the file is not valid {kind}: {reason}", "Fix the file, and save it as UTF-8."
        ) from None
    if not isinstance(document, dict):
        raise ConfigError(
            file, "the file does not contain a mapping of keys to values", "Fix the file, or pass a different one."
        )
    return document


def parse_json(data: bytes | bytearray, where: object) -> Any:
    """Parse JSON. Raise ValueError or RecursionError if it is invalid or beyond a limit."""
    text, cost = data.decode(json.detect_encoding(data), "surrogatepass"), ParsingCost(where, len(data))
    for _ in _JSON_TOKEN.finditer(_without_escapes(text)):
        cost.add()
    cost.require_room()
    document = json.loads(text, object_pairs_hook=_unambiguous)
    require_affordable(where, document, costs.JSON_COPIES)
    return document


def parse_toml(data: bytes | bytearray, where: object = "the TOML file") -> Any:
    """Parse TOML. Raise ValueError or RecursionError if it is invalid or beyond a limit."""
    from msgspec import toml

    # Windows PowerShell's `>` saves a printed layout as UTF-16, with a byte order mark.
    text, cost = data.decode(json.detect_encoding(data)), ParsingCost(where, len(data))
    parts, follows_a_dot = 0, False
    for token in _TOML_TOKEN.finditer(_without_escapes(text)):
        cost.add(costs.TOML_TABLE_VALUES if token[0] in (b".", b"[", b"{") else 1)
        if token[0] != b".":
            parts = parts + 1 if follows_a_dot else 1
            enforce("the number of parts in a dotted key", parts, limits.KEY_PARTS)
            enforce("the length of a number or an unquoted key", len(token[1] or b""), limits.NUMBER_LENGTH)
        follows_a_dot = token[0] == b"."
    cost.require_room()
    document = toml.decode(text)
    require_affordable(where, document, costs.DOCUMENT_COPIES)
    return document


def parse_yaml(data: bytes | bytearray, where: object) -> Any:
    """Parse YAML, building no Python objects from its tags. Raise ValueError if it is invalid or beyond a limit."""
    from streamconv.storage import yaml_reader

    enforce("the number of %TAG directives in the file", data.count(b"%TAG"), _MOST_DIRECTIVES)
    document = yaml_reader.parse_yaml(bytes(data), ParsingCost(where, len(data)))
    require_affordable(where, document, costs.DOCUMENT_COPIES)
    return document


def _without_escapes(text: str) -> bytes:
    """The text at a byte a character, in which every remaining quote opens or closes a string."""
    return text.encode("ascii", "replace").replace(b"\\\\", b"_").replace(b'\\"', b"_")


def require_writable(name: str, document: object) -> None:
    """Refuse to write a document that would be beyond `read_document`'s limits once it is indented."""
    try:
        require_affordable(name, document, costs.DOCUMENT_COPIES)
    except LimitError as error:
        raise ConfigError(name, str(error), _OUR_LIMIT) from None


def json_bytes(document: object) -> bytes:
    """Return a document as indented JSON in UTF-8."""
    return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def document_bytes(name: str, document: dict[str, Any]) -> bytes:
    """Return a document as JSON if `name` ends in .json, and otherwise as YAML."""
    if name.endswith(".json"):
        return json_bytes(document)
    import yaml

    return yaml.safe_dump(document, sort_keys=False).encode()


def _unambiguous(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """The pairs as a dict. Parsers disagree on which of two values for a key wins, so that is an error."""
    found: dict[Any, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"{key} appears twice, with different values")
        found[key] = value
    return found

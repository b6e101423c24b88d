"""streamconv.json, which lies beside weights in any layout but Hugging Face's, so that they need no options to read."""

from typing import Any, NamedTuple

import msgspec

from streamconv.core.checkpoint import ConfigSource
from streamconv.core.file_names import MANIFEST
from streamconv.core.plans import SideFile
from streamconv.errors import ConfigError
from streamconv.mapping import parsing
from streamconv.mapping.rules import Layout, Renaming
from streamconv.storage.documents import json_bytes

_VERSION = 1


class _Document(msgspec.Struct):
    version: int
    layout: dict[str, Any]  # its TOML, parsed
    config: dict[str, Any]  # under Hugging Face's keys, for what the layout's own config cannot record


class Manifest(NamedTuple):
    layout: Layout | Renaming
    config: ConfigSource


def manifest_file(layout: Layout | Renaming, config: dict[str, Any]) -> SideFile:
    table = {key: value for key, value in layout.table.items() if key != "description"}
    return SideFile(MANIFEST, json_bytes(msgspec.to_builtins(_Document(_VERSION, table, config))))


def parse_manifest(found: ConfigSource) -> Manifest:
    if found.values.get("version") != _VERSION:
        raise ConfigError(found.origin, "is of a version that this streamconv does not know", "Upgrade streamconv.")
    try:
        saved = msgspec.convert(found.values, _Document)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ConfigError(found.origin, f"is damaged: {error}", "Remove it, and give --from.") from None
    return Manifest(parsing.from_table(saved.layout, found.origin), msgspec.structs.replace(found, values=saved.config))

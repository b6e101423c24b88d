"""streamconv.json, which is written with weights in any layout but Hugging Face's, so that they need no options."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from streamconv.core.checkpoint import ConfigSource
from streamconv.core.file_names import MANIFEST
from streamconv.core.names import skeleton
from streamconv.core.plans import SideFile
from streamconv.errors import ConfigError
from streamconv.layout import toml_format
from streamconv.layout.schema import Layout, Renaming
from streamconv.storage.documents import json_bytes

_VERSION = 1


class _Document(msgspec.Struct):
    version: int
    layout: dict[str, Any]  # its TOML, parsed
    config: dict[str, Any]  # under Hugging Face's keys, for what the layout's own config cannot record


class Manifest(NamedTuple):
    """What a streamconv.json records."""

    layout: Layout | Renaming
    config: ConfigSource


def manifest_file(layout: Layout | Renaming, config: dict[str, Any]) -> SideFile:
    """The streamconv.json for weights in this layout, with the values that the layout's own config cannot record."""
    table = {key: value for key, value in layout.table.items() if key != "description"}
    return SideFile(MANIFEST, json_bytes(msgspec.to_builtins(_Document(_VERSION, table, config))))


def parse_manifest(found: ConfigSource) -> Manifest:
    """Check a streamconv.json's version, and parse the layout in it."""
    if found.values.get("version") != _VERSION:
        advice = "Upgrade streamconv."
        cause = "this file has a format version that this release of streamconv cannot read"
        raise ConfigError(found.origin, cause, advice)
    try:
        saved = msgspec.convert(found.values, _Document)
    except (msgspec.ValidationError, UnicodeError) as error:
        advice = "Delete the file, and specify the checkpoint's layout with --from."
        raise ConfigError(found.origin, f"this file is damaged: {error}", advice) from None
    return Manifest(
        toml_format.from_table(saved.layout, found.origin), msgspec.structs.replace(found, values=saved.config)
    )


def has_the_same_rules(recorded: Layout, planned: Layout, names: Iterable[str]) -> bool:
    """Whether two layouts read these stored tensors alike. A layout's rules for other tensors do not count."""
    kinds = set(map(skeleton, names))
    used = [{rule for rule in each.all_rules if rule.stored.skeleton in kinds} for each in (recorded, planned)]
    return used[0] == used[1]

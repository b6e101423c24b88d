"""--set: values that the user gives, by their dotted keys."""

from collections.abc import Collection, Mapping
from typing import Any

from streamconv.errors import ConfigError
from streamconv.support.text import suggestion


def overridden(current: Mapping[str, Any], overrides: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The top-level values that change. `rope_scaling.factor=32` changes one entry of a table."""
    changed: dict[str, Any] = {}
    for path, value in overrides.items():
        if path in known:
            changed[path] = value
            continue
        key, _, inner = path.partition(".")
        if key not in known:
            advice = suggestion(key, known) + "`inspect` shows the keys."
            raise ConfigError("--set", f"{key} is not a key of this model's config", advice)
        table = changed.get(key, current.get(key))
        if not isinstance(table, dict):
            advice = f"Give the whole table as JSON: --set '{key}={{\"{inner}\": ...}}'"
            raise ConfigError("--set", f"{key} is not a table in this model's config", advice)
        changed[key] = table | overridden(table, {inner: value}, table)
    return changed

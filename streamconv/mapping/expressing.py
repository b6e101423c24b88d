"""A model's config in a layout's keys, and what those keys cannot express."""

import json
from typing import Any

from msgspec import UNSET

from streamconv.architectures.base import Config
from streamconv.errors import LayoutError
from streamconv.mapping.rules import Layout, Setting


def write_settings(layout: Layout, config: Config) -> dict[str, Any]:
    """The model's config under the layout's keys."""
    config.require(*(key for key, setting in layout.config.items() if setting.key and _is_needed(layout, key)))
    document: dict[str, Any] = {}
    for key, setting in layout.config.items():
        value = config.get(key)
        if setting.key and value is not None:
            value = True if setting.when_true is not None else value
            if document.setdefault(setting.key, value) != value and "drop" not in key:  # dropouts may differ
                sharing = " and ".join(key for key, other in layout.config.items() if other.key == setting.key)
                cause = f"has one key, {setting.key}, for {sharing}, which differ in this model"
                raise LayoutError(
                    layout.name, cause, "Choose another target, or give each a key in a copy of the layout."
                )
    return document | {rule.optional: True for rule in layout.rules if isinstance(rule.optional, str)}


def _is_needed(layout: Layout, key: str) -> bool:
    field = layout.model.fields.get(key)
    return field is not None and field.computes and key != "head_dim" and not layout.config[key].optional


def inexpressible(layout: Layout, config: Config) -> dict[str, Any]:
    """The keys on which the layout's code would compute something else, and the values that it would use."""
    found = {}
    for key, field in layout.model.fields.items():
        setting = layout.config.get(key, Setting())
        if not field.computes or key not in config or layout.is_hf:
            continue
        fixed: Any
        if setting.when_true is not None and config[key] is not None:
            fixed = setting.when_true
        elif setting.key:
            continue
        else:
            fixed = setting.default if setting.default is not UNSET else layout.model.usual(config, key)
        if fixed is not UNSET and fixed != config[key]:
            found[key] = fixed
    return found


def require_expressible(layout: Layout, config: Config) -> None:
    if changes := inexpressible(layout, config):
        details = [f"{config.describe(key)}, but {layout.name} fixes it at {value}" for key, value in changes.items()]
        flags = " ".join(f"--set {_as_typed(key, value)}" for key, value in changes.items())
        advice = "Choose another target." if "head_dim" in changes else f"To accept the change, give {flags}"
        raise LayoutError(config.where, f"{layout.name} cannot express this model:", advice, details)


def _as_typed(key: str, value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    return f"'{key}={text}'" if isinstance(value, dict) else f"{key}={text}"

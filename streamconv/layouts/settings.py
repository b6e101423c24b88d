"""Between a layout's config keys and Hugging Face's."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import UNSET

from streamconv.architectures.base import Config, Count
from streamconv.errors import ConfigError, LayoutError
from streamconv.layouts.rules import Layout, Setting
from streamconv.tensors import Settings
from streamconv.text import suggestion

OVERRIDE = "--set"
_SECTIONS = ("model", "model_args", "model_config", "config")


def read_settings(where: object, layout: Layout, sources: Sequence[Settings], overrides: dict[str, Any]) -> Config:
    """Every value that is stated or implied, before the tensors have their say. Earlier sources win."""
    architecture, config = layout.model, Config(where)
    sections = [Settings(s.origin, architecture.normalised(s.values), s.origins) for s in _sections(sources)]
    config.spellings = {key: setting.key for key, setting in layout.config.items() if setting.key}
    for key in layout.unsupported:
        for section in sections:
            if section.values.get(key):
                cause = f"sets {key}, which the {layout.name} layout has no equal for in {architecture.model_class}"
                raise ConfigError(section.origin, cause, "Give --from none to keep the tensors' own names.")
    # A key's default says what the trainer does when its config omits the key. With no config, it says nothing.
    own_keys = {spelling for key, spelling in config.spellings.items() if spelling != key}
    has_config = any(own_keys & section.values.keys() for section in sections)
    from_transformers = any(section.values.get("model_type") == architecture.name for section in sections)
    for key, field in architecture.fields.items():
        setting = layout.config.get(key, Setting())
        for value, origin in _stated(
            key, setting, sections, unset=(None, -1, "-1") if field.type is Count else (None,)
        ):
            config.put(key, checked(key, value, field.type, origin), origin)
            break
        if setting.default is not UNSET and not setting.key:
            config.default(key, checked(key, setting.default, field.type, layout.name), f"fixed by {layout.name}")
        if setting.default is not UNSET and has_config:
            config.default(key, checked(key, setting.default, field.type, layout.name), f"the default of {layout.name}")
        if field.transformers is not UNSET and from_transformers:
            config.default(key, field.transformers, "the default of transformers")
        if field.usual is not UNSET:
            config.default(key, field.usual, f"usual for {architecture.name}")
    for key, value in architecture.normalised(overridden(config.values, overrides, [*architecture.fields])).items():
        config.put(key, checked(key, value, architecture.fields[key].type, OVERRIDE), OVERRIDE)
    return config


def stated_flag(sources: Sequence[Settings], key: str) -> tuple[bool, str] | None:
    for value, origin in _stated(key, Setting(), list(_sections(sources)), unset=(None,)):
        return checked(key, value, bool, origin), origin
    return None


def _sections(sources: Sequence[Settings]) -> Iterator[Settings]:
    for source in sources:
        for section in _SECTIONS:
            if isinstance(values := source.values.get(section), dict):
                yield Settings(f"{source.origin}, under {section}", values)
        yield source


def _stated(key: str, setting: Setting, sections: list[Settings], unset: tuple[Any, ...]) -> Iterator[tuple[Any, str]]:
    for section in sections:
        for spelling in filter(None, (setting.key, *setting.also, key)):
            value = section.values.get(spelling)
            origin = section.origins.get(spelling, section.origin + (f", {spelling}" if spelling != key else ""))
            if value in unset:
                continue
            if setting.when_true is not None and spelling == setting.key:
                value = setting.when_true if checked(spelling, value, bool, origin) else None
            yield value, origin


def checked(key: str, value: Any, kind: Any, origin: str) -> Any:
    """Lenient about spelling, since YAML reads 5e5 as text, but never about meaning."""
    try:
        if isinstance(value, dict):  # at most a table of scalars and lists of numbers
            scalar = bool | int | float | str | None
            value = {k: _number(v) for k, v in msgspec.convert(value, dict[str, scalar | list[float]]).items()}
        return msgspec.convert(value.strip() if isinstance(value, str) else value, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        shown = f" = {value!r}" if isinstance(value, str | int | float) else ""
        raise ConfigError(origin, f"{key}{shown} is not valid: {error}", "Mend the value.") from None


def _number(value: Any) -> Any:
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def overridden(current: dict[str, Any], overrides: dict[str, Any], known: Sequence[str]) -> dict[str, Any]:
    """The top-level values that --set gives. `rope_scaling.factor=32` changes one entry of a table."""
    changed: dict[str, Any] = {}
    for path, value in overrides.items():
        key, dot, inner = path.partition(".")
        if key not in known:
            raise ConfigError(
                OVERRIDE,
                f"{key} is not a key of this model's config",
                suggestion(key, known) + "`inspect` shows the keys.",
            )
        if dot:
            table = changed.get(key, current.get(key))
            if not isinstance(table, dict):
                advice = f"Give the whole table as JSON: --set '{key}={{\"{inner}\": ...}}'"
                raise ConfigError(OVERRIDE, f"{key} is not a table in this model's config", advice)
            value = table | overridden(table, {inner: value}, [*table])
        changed[key] = value
    return changed


def write_settings(layout: Layout, config: Config) -> dict[str, Any]:
    """The model's config under the layout's keys."""
    config.require(*(key for key, setting in layout.config.items() if setting.key and _is_needed(layout, key)))
    document: dict[str, Any] = {}
    for key, setting in layout.config.items():
        value = config.get(key)
        if setting.key and value is not None:
            value = True if setting.when_true is not None else value
            if document.setdefault(setting.key, value) != value and isinstance(value, bool):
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

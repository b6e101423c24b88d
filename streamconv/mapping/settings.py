"""From configs in a layout's keys to values under Hugging Face's."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from streamconv.architectures.base import Config, Count, Field
from streamconv.core.checkpoint import ConfigSource
from streamconv.errors import ConfigError
from streamconv.mapping.rules import Layout, Setting
from streamconv.support.text import suggestion

OVERRIDE = "--set"
_SECTIONS = ("model", "model_args", "model_config", "config")


def read_settings(where: object, layout: Layout, sources: Sequence[ConfigSource], overrides: dict[str, Any]) -> Config:
    """Every value that is stated or implied, before the tensors have their say. Earlier sources win."""
    architecture, config = layout.model, Config(where)
    sections = [replace(section, values=architecture.normalised(section.values)) for section in _sections(sources)]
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
        if key not in overrides:
            _read_value(config, key, field, setting, sections)
        stated = key in config or key in overrides
        if setting.default is not UNSET and not setting.key:
            config.default(key, checked(key, setting.default, field.type, layout.name), f"fixed by {layout.name}")
        if setting.default is not UNSET and has_config:
            config.default(key, checked(key, setting.default, field.type, layout.name), f"the default of {layout.name}")
        if field.transformers is not UNSET and from_transformers:
            config.default(key, field.transformers, "the default of transformers")
        if field.usual is not UNSET:
            config.default(key, field.usual, f"usual for {architecture.name}")
        if field.lookalike and key in config and not stated and not from_transformers:
            _refuse_lookalikes(config, key, field.lookalike, sources)
    for key, value in architecture.normalised(overridden(config.values, overrides, [*architecture.fields])).items():
        config.put(key, checked(key, value, architecture.fields[key].type, OVERRIDE), OVERRIDE)
    return config


def _read_value(config: Config, key: str, field: Field, setting: Setting, sections: list[ConfigSource]) -> None:
    unset = (None, -1, "-1") if field.type is Count else (None,)
    for beside in (False, True):
        own = [section for section in sections if section.beside == beside]
        for value, origin in islice(_stated(key, setting, own, unset), 1 if field.computes or key not in config else 0):
            value = checked(key, value, field.type, origin)
            if key in config and config[key] != value:
                cause = f"two configs disagree: {config.describe(key)}, but {value} ({origin})"
                raise ConfigError(config.where, cause, f"Choose with --set {key}=VALUE, or name one with --config.")
            config.default(key, value, origin)


def _refuse_lookalikes(config: Config, key: str, pattern: str, sources: Sequence[ConfigSource]) -> None:
    """A default must not stand in for a value that a config gives under a key we do not know."""
    for source in sources:
        level = list(source.values.items())
        for _ in range(4):
            for name, value in level:
                number = _number(value)
                if isinstance(number, int | float) and number != config[key] and re.search(pattern, str(name)):
                    cause = f"has {name} = {value}, which is unread, so {config.describe(key)} would be a guess"
                    raise ConfigError(source.origin, cause, f"Choose with --set {key}=VALUE")
            nested = (
                (f"{name}.{inner}", v) for name, table in level if isinstance(table, dict) for inner, v in table.items()
            )
            level = list(islice(nested, 10_000))


def stated_flag(sources: Sequence[ConfigSource], key: str) -> tuple[bool, str] | None:
    for value, origin in _stated(key, Setting(), list(_sections(sources)), unset=(None,)):
        return checked(key, value, bool, origin), origin
    return None


def _sections(sources: Sequence[ConfigSource]) -> Iterator[ConfigSource]:
    for source in sources:
        for section in _SECTIONS:
            if isinstance(values := source.values.get(section), dict):
                yield ConfigSource(f"{source.origin}, under {section}", values, beside=source.beside)
        yield source


def _stated(
    key: str, setting: Setting, sections: list[ConfigSource], unset: tuple[Any, ...]
) -> Iterator[tuple[Any, str]]:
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
        raise ConfigError(
            origin, f"{key}{shown} is not valid: {error}", f"Mend it, or give --set {key}=VALUE"
        ) from None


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

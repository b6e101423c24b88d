"""--set: values that the user gives by dotted keys, which may be Hugging Face's or the layout's."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from msgspec import UNSET

from streamconv.errors import ConfigError
from streamconv.layout.config.value_forms import coerce, in_hf_form
from streamconv.layout.schema import KeyRule, Layout
from streamconv.support.text import set_flags, suggestion


def overridden(
    current: Mapping[str, Any], overrides: Mapping[str, Any], known: Collection[str], of: str = "this model's config"
) -> dict[str, Any]:
    """Return the top-level values that the overrides change. `rope_scaling.factor=32` changes one entry of a table."""
    changed: dict[str, Any] = {}
    for path, value in overrides.items():
        if path in known:
            changed[path] = value
            continue
        key, _, inner = path.partition(".")
        if key not in known:
            nested = [f"{name}.{key}" for name, table in current.items() if isinstance(table, dict) and key in table]
            advice = (
                f"Did you mean {' or '.join(nested)}? " if nested else suggestion(key, known)
            ) + "`streamconv inspect SRC -v` lists the config's keys."
            raise ConfigError("--set", f"{key} is not a key of {of}", advice)
        table = changed.get(key, current.get(key))
        if not isinstance(table, dict):
            advice = "Set the whole dict as JSON: " + set_flags({key: f'{{"{inner}": ...}}'})
            cause = f"{key} is not a dict in {of}, so one of its entries cannot be set"
            raise ConfigError("--set", cause, advice)
        changed[key] = table | overridden(table, {inner: value}, table, of)
    return changed


def with_hf_keys(layout: Layout, overrides: Mapping[str, Any], taken: Collection[str] = ()) -> dict[str, Any]:
    """Return the overrides with the layout's keys replaced by Hugging Face's. A key in `taken` is not replaced."""
    renamed: dict[str, Any] = {}
    given_as: dict[str, str] = {}
    for path, value in overrides.items():
        meanings = []
        if path.partition(".")[0] not in (*layout.architecture.fields, *layout.keys, *taken):
            meanings = [each for key, rule in layout.keys.items() for each in _meanings(key, rule, path, value)]
        for hf_path, hf_value in meanings or [(path, value)]:
            if hf_path in renamed and renamed[hf_path] != hf_value:
                cause = (
                    f"{given_as[hf_path]} and {path} are two names for the same setting, but were set to different "
                    "values"
                )
                raise ConfigError("--set", cause, "Set only one of them.")
            renamed[hf_path], given_as[hf_path] = hf_value, path
    return renamed


def _meanings(key: str, rule: KeyRule, path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What the path says of this key of Hugging Face's, or of its entries."""
    if path in (rule.key, f"{rule.within}.{rule.key}"):
        yield key, _in_hf_form(key, rule, path, value)
    elif path in rule.also:
        yield key, value
    for entry, spellings in rule.entries.items():
        if path in spellings:
            yield f"{key}.{entry}", value
    for form in rule.forms:
        for entry, own in form.entries.items():
            if path == f"{rule.key}.{own}":
                yield f"{key}.{entry}", value


def _in_hf_form(key: str, rule: KeyRule, path: str, value: Any) -> Any:
    if rule.when_true is not None:
        return rule.when_true if coerce(path, value, bool, "--set") else None
    converted = in_hf_form(rule, value)
    if converted is UNSET:
        advice = "Correct the value, or set transformers' key directly."
        raise ConfigError("--set", f"{path} = {value} cannot be expressed as a value of transformers' {key}", advice)
    return converted

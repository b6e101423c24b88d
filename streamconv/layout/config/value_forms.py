"""Convert one config value: to its field's type, and between a layout's form and Hugging Face's."""

from typing import Any, Literal, get_args, get_origin

import msgspec
from msgspec import UNSET

from streamconv.architectures.key_words import as_number
from streamconv.core.config import SET
from streamconv.errors import ConfigError
from streamconv.layout.schema import KeyRule
from streamconv.support import limits


def in_hf_form(rule: KeyRule, value: Any) -> Any:
    """Return the value of a layout's key as Hugging Face's key has it, or UNSET if it has no such form."""
    if rule.leading:
        return list(range(value)) if isinstance(value, int) and value <= limits.LAYERS else UNSET
    if not rule.forms:
        return value
    if not value:
        return None
    for form in rule.forms:
        if isinstance(value, dict) and value.keys() == set(form.entries.values()):
            return form.implies | {entry: value[own] for entry, own in form.entries.items()}
    return UNSET


def in_own_form(rule: KeyRule, value: Any) -> Any:
    """Return Hugging Face's value as the layout's key has it: None to leave the key out, UNSET if it has no form."""
    if value is None:
        return None
    if rule.leading:
        return (len(value) or None) if value == list(range(len(value))) else UNSET
    if not rule.forms:
        return value
    for form in rule.forms:
        if value.keys() == {*form.implies, *form.entries} and value | form.implies == value:
            return {own: value[entry] for entry, own in form.entries.items()}
    return UNSET


def coerce(key: str, value: Any, kind: Any, origin: str) -> Any:
    """Convert a value to the type `kind`, or raise. A number may be a string, since YAML reads 5e5 as one."""
    try:
        if isinstance(value, dict):  # at most a table of scalars and lists of numbers
            scalar = bool | int | float | str | None
            value = {k: as_number(v) for k, v in msgspec.convert(value, dict[str, scalar | list[float]]).items()}
        return msgspec.convert(value.strip() if isinstance(value, str) else value, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        shown = f" = {value!r}" if isinstance(value, str | int | float) else ""
        advice = f"The choices are {', '.join(map(str, get_args(kind)))}. " if get_origin(kind) is Literal else ""
        advice += "Correct it." if origin == SET else f"Correct the value, or override it with --set {key}=VALUE"
        raise ConfigError(origin, f"{key}{shown} is not valid: {error}", advice) from None

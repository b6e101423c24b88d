"""Find a tokenizer's chat templates in each of the places where transformers keeps them."""

import io
from collections.abc import Mapping
from typing import Any

import msgspec

from streamconv.core.file_names import TEMPLATES
from streamconv.core.files import File
from streamconv.errors import ConfigError
from streamconv.storage.documents import read_document
from streamconv.support import limits

DEFAULT = "default"
KEY = "chat_template"  # in tokenizer_config.json
OWN_FILE, PROCESSORS_FILE = "chat_template.jinja", "chat_template.json"
_FIX = "Fix the file, and save it as UTF-8."


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


def file_name(name: str) -> str:
    """Return the name of the file for the template of this name."""
    return OWN_FILE if name == DEFAULT else f"{TEMPLATES}/{name}.jinja"


def read_templates(where: object, files: Mapping[str, File], declared: Mapping[str, Any]) -> dict[str, str]:
    """Return the templates by name. Any .jinja file hides all that are `declared`, and a processor's come last."""
    names = {name: name.removeprefix(f"{TEMPLATES}/").removesuffix(".jinja") for name in files} | {OWN_FILE: DEFAULT}
    templates = {names[name]: _text(file) for name, file in files.items() if name.endswith(".jinja")}
    templates = templates or by_name(where, declared.get(KEY))
    if not templates and (file := files.get(PROCESSORS_FILE)):
        return by_name(file, read_document(file).get(KEY))
    return templates


def by_name(where: object, value: object) -> dict[str, str]:
    """Return the templates in a config's `chat_template`, which is one text, a table, or a list of named ones."""
    try:
        given = msgspec.convert(value or {}, str | dict[str, str] | list[_NamedTemplate])
    except msgspec.ValidationError as error:
        raise ConfigError(where, f"{KEY} is neither a template nor a list of named templates: {error}", _FIX) from None
    if isinstance(given, list):
        return {each.name: each.template for each in given}
    return {DEFAULT: given} if isinstance(given, str) else dict(given)


def _text(file: File) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(file.read_all(limits.CONFIG_BYTES)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ConfigError(file, f"the chat template is not valid UTF-8 text: {error}", _FIX) from None

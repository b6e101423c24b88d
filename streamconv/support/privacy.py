"""Find what is private in a config: its credentials, and the paths of the user's machine."""

import json
import re
from collections.abc import Iterator
from typing import Any

from streamconv.support import limits
from streamconv.support.credentials import (
    REMOVED,
    SERVICE,
    CredentialKind,
    Rigor,
    can_be,
    is_a_placeholder,
    kind_of_name,
    masked,
)

_LONGEST_TABLE = 1 << 18
_LONGEST_NAME = 200  # of a dotted key. A file chooses its keys, and each is part of the names of all below it
# These hold the model's own text, in which a word such as `password`, or something like a path, is content.
_CONTENT_TABLE = re.compile(
    r"^(?:id2\w+|\w+2id|labels?|label_names|classes|prompts|chat_template|added_tokens_decoder|vocab(?:ulary)?|tensors)$"
    r"|_tokens?$"
)
_CONTENT_TEXT = re.compile("prompt|prefix|instruction|vocab")  # though a table under such a key is more settings

_ROOTS = (
    "home|Users|root|mnt|media|Volumes|tmp|var|opt|srv|data|scratch|work|workspace|content|kaggle|nfs|lustre|gpfs|fsx"
)
_DRIVE = r"[A-Za-z]:(?:/\w|\\(?![nrt])|\\\w\w+(?![\w:]))"  # but not the end of a prompt, as in `Q:\n`
_PATH = re.compile(rf"^/[^/\s]+/|^\\\\\w|(?<![\w./])(?:/(?:{_ROOTS})\d*/|~/\w|{_DRIVE})|file://")
_ONLY_A_PATH = re.compile(rf"(?:/(?:{_ROOTS})\d*/|{_DRIVE})\S*")
_HOME_PATH = re.compile(r"/(?<![\w./]/)(?:home\d*|Users)/\w|:[/\\]{1,2}Users[/\\]{1,2}\w")
_SAVERS_PATH_KEYS = ("_name_or_path", "name_or_path")  # loaders overwrite these, so nothing needs them


def without_secrets(document: Any, *, is_a_record: bool = False) -> tuple[Any, list[str]]:
    """Remove credentials and a local `_name_or_path` from a JSON value. Return it, and the dotted keys removed.

    Set `is_a_record` for a file that is only scanned and never edited. It may keep that path, and placeholder values.
    """
    removed: dict[str, None] = {}

    def clean(value: Any, path: str, rigor: Rigor, depth: int) -> Any:
        if depth > limits.NESTING:  # so it cannot be checked
            removed[path] = None
            return REMOVED
        if isinstance(value, str) and rigor is Rigor.SETTINGS and (inner := _held_as_text(value)) is not None:
            cleaned = clean(inner, path, rigor, depth + 1)
            return value if cleaned is inner else json.dumps(cleaned)
        kept: Any = value
        if isinstance(value, str):
            kept = masked(value, rigor)
            if kept != value:
                removed[path] = None
        elif isinstance(value, list):
            kept = []
            for previous, item in zip([None, *value], value, strict=False):
                if rigor is Rigor.SETTINGS and _is_a_secret_argument(previous, item):
                    item, removed[path] = REMOVED, None
                kept.append(clean(item, path, rigor, depth + 1))
        elif isinstance(value, dict):
            kept = {}
            for key, item in value.items():
                name = masked(str(key), Rigor.SHAPES)
                own = _joined(path, name)[-_LONGEST_NAME:]
                is_private = _names_a_secret(_full_name(path, name, value), item, is_a_record=is_a_record) or (
                    not is_a_record and _is_the_origin(name, item)
                )
                if name != str(key) or _is_a_token(item) or (rigor is Rigor.SETTINGS and is_private):
                    removed[own] = None
                else:
                    kept[key] = clean(item, own, Rigor.SHAPES if _is_content(name, item) else rigor, depth + 1)
        return value if kept == value else kept  # so that a large config is not held twice

    return clean(document, "", Rigor.SETTINGS, 0), list(removed)


def shown_value(key: str, value: Any) -> Any:
    """Return a config's value with its credentials removed, for printing."""
    return without_secrets({key: value}, is_a_record=True)[0].get(key, REMOVED)


def absolute_paths(document: Any, path: str = "") -> Iterator[str]:
    """Yield the dotted keys that hold an absolute path. A list counts as one value, as does a table keyed by paths."""
    if isinstance(document, dict) and not any(map(has_absolute_path, document)):
        for key, value in document.items():
            if not _is_content(key, value) or (isinstance(value, str) and _ONLY_A_PATH.fullmatch(value)):
                yield from absolute_paths(value, _joined(path, key))
    elif _holds_a_path(document):
        yield path


def _is_content(key: str, value: Any) -> bool:
    return bool(_CONTENT_TABLE.search(key) or (_CONTENT_TEXT.search(key) and not isinstance(value, dict)))


def _holds_a_path(value: Any) -> bool:
    if isinstance(value, dict):
        return any(has_absolute_path(key) or _holds_a_path(item) for key, item in value.items())
    if isinstance(value, list):
        return any(map(_holds_a_path, value))
    return isinstance(value, str) and has_absolute_path(value)


def has_absolute_path(text: str) -> bool:
    """Return whether the text contains an absolute Unix or Windows path, `~/` or a file URL."""
    return bool(_PATH.search(text))


def has_home_path(text: str) -> bool:
    """Return whether the text contains a path in a home folder, which reveals the user's name."""
    return bool(_HOME_PATH.search(text))


def _held_as_text(text: str) -> Any:
    """Parse a string that holds a JSON object or list, as safetensors metadata does. None for any other string."""
    try:
        return json.loads(text) if text.startswith(("{", "[")) and len(text) < _LONGEST_TABLE else None
    except (ValueError, RecursionError):
        return None


def _full_name(path: str, key: str, table: dict[str, Any]) -> str:
    """The key, with what its neighbours add: `wandb: {key: ...}`, or `{name: HF_TOKEN, value: ...}`."""
    parent = path.rpartition(".")[2]
    if key == "value" and isinstance(table.get("name"), str):
        return str(table["name"])
    return f"{parent}_key" if key == "key" and SERVICE.fullmatch(parent) else key


def _is_a_token(value: Any) -> bool:
    """Whether the whole value has the shape of a credential."""
    return isinstance(value, str) and masked(value.strip(), Rigor.SHAPES) == REMOVED != value.strip()


def _is_the_origin(key: str, value: Any) -> bool:
    is_a_path = isinstance(value, str) and (has_absolute_path(value) or value.startswith(("/", "./", "../")))
    return key in _SAVERS_PATH_KEYS and is_a_path


def _is_a_secret_argument(flag: Any, value: Any) -> bool:
    is_a_flag = isinstance(flag, str) and flag.startswith("--")
    return is_a_flag and not str(value).startswith("--") and value != REMOVED and _names_a_secret(flag, value)


def _names_a_secret(key: str, value: Any, *, is_a_record: bool = False) -> bool:
    kind = kind_of_name(key[-_LONGEST_NAME:])
    if kind is None or not value or value is True:
        return False
    if isinstance(value, str):
        return can_be(kind, value) and not (is_a_record and is_a_placeholder(value))
    if not isinstance(value, list | dict):  # a count, a score or an id is short
        return isinstance(value, int) and abs(value) >= (10**3 if "pass" in key.lower() else 10**15)
    if kind is CredentialKind.PASSWORD and not is_a_record:
        return True
    # A tokenizer saves a special token as a table with its `content`, and plain `tokens` are pieces of text.
    members = value.values() if isinstance(value, dict) else value
    is_a_tokenizers = kind is not CredentialKind.PASSWORD and ("content" in value or key in ("token", "tokens"))
    return not is_a_tokenizers and any(_names_a_secret(key, member, is_a_record=is_a_record) for member in members)


def _joined(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key

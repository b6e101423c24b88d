"""Keep a user's folders and secrets out of what we write and print."""

import re
from typing import Any

_ROOTS = (
    "home|Users|root|mnt|media|Volumes|tmp|var|opt|srv|data|scratch|work|workspace|content|kaggle|nfs|lustre|gpfs|fsx"
)
_PATH_INSIDE = re.compile(rf"(?<![\w./])(/({_ROOTS})\d*/|~/\w|[A-Za-z]:(\\|/\w))|file://")
_ABSOLUTE = re.compile(r"/[^/\s]+/")
_PATH_KEY = re.compile(r"(path|dir|file|folder)s?$")
_PRIVATE_KEY = re.compile(r"name_or_path$|(^|_)((hf|hub|auth|access|api)_(token|key)|secret|password)$")
# These hold the model's own text, in which something like a path is content.
_CONTENT_KEY = re.compile(r"^(id2label|label2id|chat_template|added_tokens_decoder)$|_tokens?$|prompt")


def scrubbed(document: dict[str, Any]) -> dict[str, Any]:
    """Without the entries that hold local paths or credentials, which libraries and trainers like to record."""
    kept = {}
    for key, value in document.items():
        if _PRIVATE_KEY.search(key) or _PATH_INSIDE.search(key):
            continue
        if isinstance(value, dict) and not _CONTENT_KEY.search(key):
            kept[key] = scrubbed(value)
        elif _CONTENT_KEY.search(key) or not _has_a_path(value, bool(_PATH_KEY.search(key))):
            kept[key] = value
    return kept


def _has_a_path(value: Any, expected: bool) -> bool:
    if isinstance(value, list | dict):
        return any(_has_a_path(item, expected) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_PATH_INSIDE.search(value) or (expected and _ABSOLUTE.match(value)))


def without_credentials(text: str) -> str:
    """A URL without its user, password and query. Anything else is returned as it is."""
    url = re.match(r"(\w+://)(?:[^/?#]*@)?([^?#]*)", text)
    return url[1] + url[2] if url else text

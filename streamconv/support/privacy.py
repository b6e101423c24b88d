"""Keep a user's secrets out of what we write, and find the paths of their machine."""

import json
import re
from collections.abc import Iterator
from typing import Any

REMOVED = "<removed>"
_LONGEST_TABLE = 1 << 18

_OWNERS = "hf|hub|huggingface|face|auth|access|api|bearer|session|refresh|secret|private|personal|read|write|sas"
_SERVICES = "github|gh|gitlab|wandb|neptune|comet|mlflow|slack|kaggle|openai|anthropic|aws|azure|bot|telegram|discord"
_SECRET_NAMES = (
    rf"(?:{_OWNERS}|{_SERVICES})_?(?:token|key)s?|access_key_id|account_key"
    r"|secrets?|pass(?:word|wd|phrase)|credentials?|authorization|cookies?|connection_string"
)
_SECRET_KEY = re.compile(rf"^tokens?$|(?:^|[_.])(?:{_SECRET_NAMES})$|\.token$")
_SERVICE = re.compile(rf"hf|hub|huggingface|{_SERVICES}", re.IGNORECASE)
_SECRET_VALUE = re.compile(
    r"(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{20,}|api_org_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}"
    r"|glpat-[\w-]{20,}|sk-(?:ant-|proj-)[\w-]{20,}|sk-[A-Za-z0-9]{20,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}"
    r"|xox[abeprs]-[\w-]{10,}|wandb_v1_\w{20,}|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]{10,}|Bearer [\w.~+/=-]{16,})"
    r"|(?<=hooks.slack.com/services/)[\w/]+|(?<=wandb login )[0-9a-f]{40}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*(?:-----END [A-Z ]*PRIVATE KEY-----)?"
)
_NAMES_IN_TEXT = _SECRET_NAMES.replace("_", "[_-]")
_FLAG = re.compile(rf"--(?:token|[\w-]{{0,40}}?(?:{_NAMES_IN_TEXT}))", re.IGNORECASE)
# A secret after its name: in a command line, an environment, YAML, or JSON that is held as text.
_NAMED = rf"""(?:(?<![A-Za-z0-9])(?:{_NAMES_IN_TEXT})|(?<![\w-])token)["']?[ \t]*[:=][ \t]*"""
_NO_SECRET = r"""(?:["']?(?:(?:null|none|true|false|yes|no|~|[0-9]{1,3})(?![^\s"',}])|--|[<\[{$#|>]|\s|$)|["']{2})"""
_ASSIGNED = re.compile(
    rf"""({_FLAG.pattern}[ =]|{_NAMED})(?!{_NO_SECRET})("[^"\n]*"|'[^'\n]*'|(?:(?:basic|bearer) )?[^\s"',}}]+)""",
    re.IGNORECASE,
)
# A line of YAML or INI, whose value runs to its end, or over the indented lines after `|` or `>`.
_LINE = re.compile(
    rf"""^(([ \t]*)[\w.-]{{0,40}}?{_NAMED})(?:(?!{_NO_SECRET}|["'])[^\r\n]+|[|>][+-]?(?:\r?\n\2[ \t]+[^\r\n]*)+)""",
    re.IGNORECASE | re.MULTILINE,
)
_HEX_KEY = re.compile(r"""^([ \t]*key[ \t]*[:=][ \t]*["']?)[0-9a-f]{32,}""", re.MULTILINE)
_URL = re.compile(r"""(?<!\w)(\w{1,20}://)([^/?#\s"']*@)?([^?#\s"']*)(\?[^#\s"']*)?""")
_SIGNED = re.compile(r"[?&][\w-]*(?:sig|signature|token|key|credential|secret|password|auth)=", re.IGNORECASE)
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]", re.DOTALL)
# These hold the model's own text, in which a word such as `password`, or something like a path, is content.
_CONTENT_KEY = re.compile(
    r"^(?:id2label|label2id|labels?|label_names|classes|chat_template|added_tokens_decoder|vocab\w*)$|_tokens?$|prompt|prefix|instruction"
)

_ROOTS = (
    "home|Users|root|mnt|media|Volumes|tmp|var|opt|srv|data|scratch|work|workspace|content|kaggle|nfs|lustre|gpfs|fsx"
)
_PATH = re.compile(rf"^/[^/\s]+/|^\\\\\w|(?<![\w./])(?:/(?:{_ROOTS})\d*/|~/\w|[A-Za-z]:(?:\\|/\w))|file://")
_SAVERS_PATH_KEYS = ("_name_or_path", "name_or_path")  # loaders overwrite these, so nothing needs them


def without_secrets(document: Any) -> tuple[Any, list[str]]:
    """The JSON value without credentials or the path that it was saved from, and the dotted keys that held them."""
    removed: list[str] = []

    def clean(value: Any, path: str, content: bool) -> Any:
        if isinstance(value, str) and not content and (inner := _held_as_text(value)) is not None:
            cleaned = clean(inner, path, content)
            return value if cleaned == inner else json.dumps(cleaned)
        if isinstance(value, str):
            kept = _SECRET_VALUE.sub(REMOVED, value) if content else text_without_secrets(value)
            if kept != value:
                removed.append(path)
            return kept
        if isinstance(value, list):
            items = list(value)
            for n in range(1, len(items)):
                follows_a_flag = isinstance(items[n - 1], str) and _FLAG.fullmatch(items[n - 1])
                if follows_a_flag and not content and not str(items[n]).startswith("--"):
                    items[n] = REMOVED
                    removed.append(path)
            return [clean(item, path, content) for item in items]
        if not isinstance(value, dict):
            return value
        table = {}
        for key, item in value.items():
            own = _joined(path, _SECRET_VALUE.sub(REMOVED, key))
            named = not content and _names_a_secret(_full_name(path, key, value), item)
            if named or _SECRET_VALUE.search(key) or _is_secret(item):
                removed.append(own)
            else:
                table[key] = clean(item, own, content or bool(_CONTENT_KEY.search(key)))
        return table

    return clean(document, "", False), list(dict.fromkeys(removed))


def text_without_secrets(text: str) -> str:
    """The text, with `REMOVED` for each credential, and with URLs that let nobody in."""
    text = _URL.sub(_public_url, text)
    return _ASSIGNED.sub(_without_value, _SECRET_VALUE.sub(REMOVED, text))


def without_tokens(text: str) -> str:
    """Any text, with `REMOVED` for what has the very shape of a credential."""
    return _SECRET_VALUE.sub(REMOVED, text)


def file_without_secrets(text: str) -> str:
    """A YAML, TOML or INI file, with `REMOVED` for each credential."""
    return text_without_secrets(_HEX_KEY.sub(rf"\1{REMOVED}", _LINE.sub(rf"\1{REMOVED}", text)))


def absolute_paths(document: Any, path: str = "") -> Iterator[str]:
    """The dotted keys that hold an absolute path. A list counts as one value, and so does a table keyed by paths."""
    if isinstance(document, dict) and not any(map(has_absolute_path, document)):
        for key, value in document.items():
            if not _CONTENT_KEY.search(key):
                yield from absolute_paths(value, _joined(path, key))
    elif _holds_a_path(document):
        yield path


def _holds_a_path(value: Any) -> bool:
    if isinstance(value, dict):
        return any(has_absolute_path(key) or _holds_a_path(item) for key, item in value.items())
    if isinstance(value, list):
        return any(map(_holds_a_path, value))
    return isinstance(value, str) and has_absolute_path(value)


def has_absolute_path(text: str) -> bool:
    return bool(_PATH.search(text))


def _without_value(assignment: re.Match[str]) -> str:
    name, value = assignment.groups()
    quote = value[0] if value[0] in "\"'" else ""
    return f"{name}{quote}{REMOVED}{quote}"


def _public_url(url: re.Match[str]) -> str:
    scheme, user, address, query = url.groups("")
    if ":" in user or scheme.lower().startswith("http"):  # elsewhere `a@b` is a revision, or a name that is no secret
        user = ""
    return scheme + user + address + ("" if _SIGNED.search(query) else query)


def _held_as_text(text: str) -> dict[str, Any] | None:
    """The table that a string spells as JSON, which is how metadata holds one."""
    try:
        return json.loads(text) if text.startswith("{") and len(text) < _LONGEST_TABLE else None
    except (ValueError, RecursionError):
        return None


def _full_name(path: str, key: str, table: dict[str, Any]) -> str:
    """The key, with what its neighbours add: `wandb: {key: ...}`, or `{name: HF_TOKEN, value: ...}`."""
    parent = path.rpartition(".")[2]
    if key == "value" and isinstance(table.get("name"), str):
        return str(table["name"])
    return f"{parent}_key" if key == "key" and _SERVICE.fullmatch(parent) else key


def _is_secret(value: Any) -> bool:
    return isinstance(value, str) and bool(_SECRET_VALUE.fullmatch(value.strip()))


def _names_a_secret(key: str, value: Any) -> bool:
    if key in _SAVERS_PATH_KEYS:
        return isinstance(value, str) and (has_absolute_path(value) or value.startswith(("/", "./", "../")))
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", key).lower()
    if not _SECRET_KEY.search(words) or not value or value is True:
        return False
    if words in ("token", "tokens"):  # which may also be pieces of text, or a count
        return isinstance(value, str) and not _SPECIAL_TOKEN.fullmatch(value)
    return isinstance(value, str | list | dict) or ("pass" in words and len(str(value)) > 3)


def _joined(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key

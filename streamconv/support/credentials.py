"""Recognize credentials in text: by a token's shape, in a URL, and as the value of a credential's name.

Each search begins with a literal, which `re` finds quickly. It then either consumes what it has read or reads a bounded
stretch, so the time is linear in any text.
"""

import re
import string
from collections.abc import Iterator
from enum import Enum, IntEnum
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

REMOVED = "<removed>"


class Rigor(IntEnum):
    """How aggressively to search for credentials. Each level includes those before it."""

    SHAPES = 1  # tokens and a URL's password: for a model's own text, in which `password` is only a word
    TEXT = 2  # a named value that is neither code nor an example: for programs, prose and logs
    SETTINGS = 3  # any named value but a placeholder: for configs and messages


class CredentialKind(Enum):
    """The kind of credential that a key's name suggests for its value."""

    PASSWORD = "password"  # any text may be one
    TOKEN = "token"  # a credential, unless it is a tokenizer's token
    AMBIGUOUS = "ambiguous"  # more often a tokenizer's token


class Credential(NamedTuple):
    """The position of a credential in a text, and the text that replaces it."""

    start: int
    end: int
    replacement: str = REMOVED


def _starting_a_word(prefix: str, rest: str, *, or_of_usual_length: bool = False) -> str:
    """A token whose prefix is so short that it occurs by chance inside base64, or inside a word.

    An escape such as `\\n`, `%3D` or a terminal's color code also ends the word before. `or_of_usual_length`: a token
    of 30 to 40 characters counts anywhere.
    """
    after = (r"(?<![\w-]{})", r"(?<=\\[nrt]{})", r"(?<=%3D{})", r"(?<=[\[;]\dm{})", r"(?<=[\[;]\d\dm{})")
    anywhere = "|[A-Za-z0-9]{30,40}(?![A-Za-z0-9])" if or_of_usual_length else ""
    return f"{prefix}(?:(?:{'|'.join(each.format(prefix) for each in after)}){rest}{anywhere})"


_SHAPES = {  # by a literal that each contains
    "hf_": _starting_a_word("hf_", r"(?=[A-Za-z]{30}|[A-Za-z]{0,29}\d)[A-Za-z0-9]{20,}", or_of_usual_length=True),
    "api_org_": r"api_org_[A-Za-z0-9]{20,}",
    "gh": _starting_a_word("gh[pousr]_", "[A-Za-z0-9]{20,}", or_of_usual_length=True),
    "github_pat_": r"github_pat_\w{20,}",
    "glpat-": r"glpat-[\w-]{20,}",
    "sk-": _starting_a_word("sk-", r"(?:(?:ant|proj)-[\w-]{20,}|[A-Za-z0-9]{20,})"),
    "IA": _starting_a_word("A[KS]IA", r"[A-Z0-9]{16}(?![A-Za-z0-9+])"),
    "AIza": _starting_a_word("AIza", r"[\w-]{35}(?![\w+])"),
    "xox": r"xox[abeprs]-[\w-]{10,}",
    "wandb_v1_": r"wandb_v1_\w{20,}",
    "wandb login ": r"wandb login (?:--\w{1,20} )?(?P<secret>[0-9a-f]{40})",
    "eyJ": _starting_a_word("eyJ", r"[\w-]{10,}\.[\w-]{10,}(?:\.[\w-]+)?"),
    "Bearer ": r"Bearer (?=[A-Za-z._-]{0,30}\d|[A-Za-z]{20})[\w.~+/=-]{16,}",
    "hooks.slack.com/services/": r"hooks\.slack\.com/services/(?P<secret>[\w/]+)",
    "PRIVATE KEY": r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----(?:\s|\\[nr]){0,80}\w[^-]*",
}
_BLANKED = re.compile(r"x{6}|your.{0,16}(?:token|key)", re.IGNORECASE)
# The hub signs a model card's results with a JWT, which is public.
_SIGNED_RESULT = re.compile(r"""verifyToken["']?:[\s>|"'-]*eyJ[\w.-]*\Z""")

_LOGIN = re.compile(
    r""":/(?<=\w\w:/)/?(?P<login>(?P<user>[^\s/?#:"'@\\,)\]]{0,256})"""
    r"""(?:(?:@[\w.-]{1,64})?:(?!\d{1,5}(?:[/?,]|\s))(?P<password>(?:(?!://)[^\s"\\]){1,256}))?@)(?=[\w\[])(?!sha256:)"""
)
_QUERY = re.compile(r"""\?[\w.%-]{1,64}=[^\s"'#<>]*""")
_SIGNATURE = re.compile(
    r"[?&][\w-]{0,40}?(?:(sig|signature)|token|(?<!resource)key|credential|secret|password|auth)=([^&]+)", re.IGNORECASE
)

_OWNERS = "hf|hub|hugging_?face|auth|access|api|bearer|session|refresh|secret|private|personal|read|write|sas"
_SERVICES = (
    "github|gh|gitlab|modelscope|wandb|neptune|comet|mlflow|slack|kaggle|openai|anthropic|aws|azure|telegram|discord"
)
SERVICE = re.compile(rf"hf|hub|huggingface|{_SERVICES}", re.IGNORECASE)
_NAMES = {
    CredentialKind.PASSWORD: re.compile(
        rf"(?:(?:^|[_.])(?:(?:{_OWNERS}|{_SERVICES}|account|bot)_?keys?|access_key_id|secrets?|credentials?"
        r"|authorization|cookies?|connection_string)|pass(?:word|wd|phrase)"
        r"|(?:^|[_.])(?:db|database|mysql|postgres|pg|mongo|redis|smtp|ftp|proxy|admin)_?(?:pass|pwd))$"
    ),
    CredentialKind.TOKEN: re.compile(rf"(?:^|\.)token$|(?:^|[_.])(?:{_OWNERS}|{_SERVICES})_?(?:bot_)?tokens?$"),
    CredentialKind.AMBIGUOUS: re.compile(r"^tokens$|(?:^|[_.])bot_?tokens?$"),
}
_ENDINGS = {  # of those names, after a literal
    "token": "s?",
    "key": "(?:s|[_-]?id)?",
    "secret": "s?",
    "pass": "(?:word|wd|phrase)?",
    "pwd": "",
    "credential": "s?",
    "authorization": "",
    "cookie": "s?",
    "connection": "[_-]?string",
}
_SIGN = r"""\\?["']?\]?[ \t]{0,80}(?::[\w\[\]| ]{1,24}= ?(?=["'])|[:=](?![:=]))[ \t]{0,80}"""
# A long key needs no sign, as in `ENV API_KEY 3f9a…` and `getenv("API_KEY", "3f9a…")`.
_GAP = r"""(?:[\s"',.\\=-]|\x1b\[[\d;]{0,8}m|default|type=str){1,80}(?=[a-z/+]{0,31}\d)(?=[a-z\d][a-z\d/+]{31})"""
_ASSIGNS = f"(?P<sign>{_SIGN}|(?P<gap>{_GAP}))"
_NO_COUNT = r"(?![\s]|\d[\d.,]{0,20}(?![\w:-]))"  # logs are full of `tokens: 4096`
_ASSIGNMENTS = {
    literal: literal + ending + _ASSIGNS + ("" if literal == "pass" else _NO_COUNT)
    for literal, ending in _ENDINGS.items()
} | {"--": rf"""--(?=[a-z])[\w-]{{0,40}}?(?:{"|".join(map("".join, _ENDINGS.items()))})(?P<sign>["'],\s{{0,80}}| )"""}
_LONGEST_VALUE = 128
_VALUE = re.compile(
    r"""(?:[|>][+-]?\s{1,80})?(?:[bfr]?\\?(?P<quote>["']))?(?P<scheme>(?i:basic|bearer|token) )?"""
    rf"""(?P<value>(?(quote)(?:(?!\\?(?P=quote)).)|[^\s"',)}}\\]){{1,{_LONGEST_VALUE}}})"""
)
# Only the start of a value is judged, but all of it is removed.
_REST_OF_A_WORD, _REST_OF_A_STRING = re.compile(r"""[^\s"',)}\\]*"""), re.compile(r"""[^"'\\\n]*""")
_END_OF_A_LINE = re.compile(r"[ \t]{0,80}(?:[\r\n]|\Z)|[ \t]{1,80}#")
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.-"
_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)

_PLACEHOLDER = re.compile(
    r"^(?:null|none|nil|empty|default|true|false|yes|no|str|bool|(?:b?float|u?int)\d*|\d{1,3}|\W+|(?-i:[A-Z_]+_(?:KEY|TOKEN|SECRET)))$"
    r"|^(?:[<\[{]|--|\$[{(]|\$[a-z_][\w:]*$|%[s(]|%\w+%|[!*][a-z_]+$|[~.]*/[a-z_.]+/|(?-i:[a-z_]+(?:\.\w+)*|[A-Z][A-Za-z]+)[(\[])"
    r"|xxxxx|(?<![a-z0-9])(?:xxx|your|change_?me|placeholder|redacted)|[_ -]here$|\*\*\*|\.\.\.",
    re.IGNORECASE,
)
_EXAMPLE = re.compile(
    r"(?:key|token|pass|password|passwd|pwd?|credentials?)\d?$|^secret$|abc123$|dummy|example|required|needed|optional"
    r"|^(?-i:(?:[A-Z][a-z]+)+)$",  # a type, or a sentence's first word
    re.IGNORECASE,
)
_COMMON_WORDS = ("token", "tokens", "credentials", "secrets", "cookie", "cookies")
_WORDS = re.compile(r"[a-z]+(?:[_-][a-z]+)+")  # as in `session_key="session_id"` and `api_key="not-used"`
_IDENTIFIER = re.compile(r"[a-z]+\d{0,2}(?:[_.][a-z]*\d{0,2})+")
_FILE = re.compile(r"[\w./-]+\.(?:txt|json|model)")
_TOKEN_CHARACTERS = re.compile(r"(?![<\[{#|])[!-~]{6,}(?<![:>|])")


def find_credentials(text: str, rigor: Rigor) -> Iterator[Credential]:
    """Yield each credential in the text. They come in no particular order, and may overlap."""
    yield from _shaped(text)
    if "@" in text:
        yield from _logins(text, rigor)
    if rigor > Rigor.SHAPES:
        yield from _signed_queries(text, rigor)
        yield from _named(text, rigor)


def masked(text: str, rigor: Rigor = Rigor.SETTINGS) -> str:
    """Return the text with each credential replaced by `REMOVED`, and without URLs' logins and signed queries."""
    pieces, position = [], 0
    for start, end, replacement in sorted(find_credentials(text, rigor)):
        if start >= position:
            pieces += [text[position:start], replacement]
        position = max(position, end)
    return "".join(pieces) + text[position:]


@lru_cache(maxsize=256)
def kind_of_name(name: str) -> CredentialKind | None:
    """Return the kind of credential that a name suggests, in any spelling: `HF_TOKEN`, `wandbApiKey`, `--token`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", name.lstrip("-")).lower()
    return next((kind for kind, pattern in _NAMES.items() if pattern.search(words)), None)


def can_be(kind: CredentialKind, value: str) -> bool:
    """Return whether this value could be a credential of this kind. Special tokens such as `<|bot|>` cannot."""
    if kind is CredentialKind.PASSWORD:
        return bool(value)
    if _FILE.fullmatch(value):
        return False
    is_a_token = bool(_TOKEN_CHARACTERS.fullmatch(value.strip().removeprefix("Bearer ")))
    return is_a_token and (kind is CredentialKind.TOKEN or _looks_generated(value))


def is_a_placeholder(value: str) -> bool:
    """Return whether the value only stands for a credential, as `null`, `${KEY}` and `<your key>` do."""
    return bool(_PLACEHOLDER.search(value[:_LONGEST_VALUE]))


def _looks_generated(value: str, shortest: int = 6) -> bool:
    """Whether it is one word that mixes letters with digits, or a long one that mixes cases."""
    if len(value) < shortest or " " in value or _IDENTIFIER.fullmatch(value) or not re.search("[A-Za-z]", value):
        return False
    return bool(re.search(r"\d", value)) or (len(value) >= 20 and len(re.findall("[a-z][A-Z]", value)) >= 5)


def _matches(patterns: dict[str, str], text: str) -> Iterator[Iterator[re.Match[str]]]:
    """The matches of each pattern whose literal is in the text. Ruling out one of its characters is far quicker."""
    for literal, pattern in patterns.items():
        if (len(text) < 1000 or all(character in text for character in literal)) and literal in text:
            yield re.finditer(pattern, text, re.ASCII)


def _shaped(text: str) -> Iterator[Credential]:
    for match in chain.from_iterable(_matches(_SHAPES, text)):
        start, end = match.span(match.lastgroup or 0)
        is_public = _SIGNED_RESULT.search(text, max(0, start - 600), start + 3)
        if not is_public and not _BLANKED.search(text, start, min(end, start + 60)):
            yield Credential(start, end)


def _logins(text: str, rigor: Rigor) -> Iterator[Credential]:
    for match in _LOGIN.finditer(text):
        secret = match["password"] or match["user"]
        if match["password"]:
            counts = rigor is Rigor.SETTINGS or not _EXAMPLE.search(secret)
        else:  # elsewhere `a@b` is a revision, or a name that is no secret
            is_http = text[max(0, match.start() - 5) : match.start()].lower().endswith(("http", "https"))
            counts = is_http and secret != "git" and (rigor is Rigor.SETTINGS or _looks_generated(secret, 16))
        if counts and not _PLACEHOLDER.search(secret):
            yield Credential(*match.span("login"), "")


def _signed_queries(text: str, rigor: Rigor) -> Iterator[Credential]:
    for query in _QUERY.finditer(text) if "?" in text else ():
        if any(
            not is_a_placeholder(value) and (is_signature or rigor is Rigor.SETTINGS or len(value) >= 16)
            for is_signature, value in map(re.Match.groups, _SIGNATURE.finditer(query[0]))
        ):
            yield Credential(*query.span(), "")


def _named(text: str, rigor: Rigor) -> Iterator[Credential]:
    """The values after credentials' names: in a command line, an environment, YAML, JSON or code."""
    for assignments in _matches(_ASSIGNMENTS, text.translate(_LOWER_CASE)):
        end = 0
        for assignment in assignments:
            value = _VALUE.match(text, assignment.end()) if assignment.start() >= end else None
            if value and _is_a_credential(text, assignment, value, rigor):
                start, end = value.span("value")
                if rest := (_REST_OF_A_STRING if value["quote"] else _REST_OF_A_WORD).match(text, end):
                    end = rest.end()
                yield Credential(start, end)
            elif value and len(value["value"]) == _LONGEST_VALUE:  # or `token=token=…` would be judged at each name
                end = value.end()


def _is_a_credential(text: str, assignment: re.Match[str], match: re.Match[str], rigor: Rigor) -> bool:
    sign, value, is_quoted = assignment["sign"], match["value"], bool(match["quote"])
    line = text[max(0, assignment.start("sign") - 64) : assignment.start("sign")]
    before = line.rstrip(_NAME_CHARACTERS)
    name = line[len(before) + before.endswith("\\") :]  # without the letter of an escape such as \n
    if assignment.groupdict().get("gap"):
        return name not in _COMMON_WORDS and kind_of_name(name) is not None and not is_a_placeholder(value)
    if name == "key":  # as wandb has it
        return bool(re.fullmatch("[0-9a-f]{32,}" if rigor is Rigor.SETTINGS else "[0-9a-f]{40}", value))
    kind = kind_of_name(name)
    if kind is None or not can_be(kind, value) or _PLACEHOLDER.search(value):
        return False
    is_prose = sign == ": " and not is_quoted and before[-2:-1].isalpha() and before.endswith(" ")
    if rigor is Rigor.SETTINGS and not is_prose:
        return kind is CredentialKind.PASSWORD or not ("." in value and _IDENTIFIER.fullmatch(value))  # a tensor's name
    if _EXAMPLE.search(value):
        return False
    is_of_words = "pass" not in name.lower() and _WORDS.fullmatch(value)
    is_a_variable = sign == " = " and not is_quoted
    if name in _COMMON_WORDS or is_of_words or is_a_variable:
        return _looks_generated(value, 16)
    is_a_setting = sign.strip() == ":" or (sign == "=" and (name.isupper() or name.startswith("--")))
    ends_a_setting = is_a_setting and not is_prose and _END_OF_A_LINE.match(text, match.end())
    is_a_literal = is_quoted or match["scheme"] or ends_a_setting  # as opposed to a variable
    is_one_word = " " not in value or "pass" in name.lower()
    return _looks_generated(value) or bool(is_a_literal and is_one_word and len(value) >= 8)

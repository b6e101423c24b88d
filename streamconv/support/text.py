"""Sizes and names as people read and type them."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping

MiB = 1 << 20
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_LONGEST_LINE = 1000


def parse_size(text: str) -> int | None:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([a-z]*)", text.strip().lower())
    return int(float(match[1]) * _UNITS[match[2]]) if match and match[2] in _UNITS else None


def file_size(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("KB", 1e3)):
        if count >= size:
            return f"{count / size:,.2f} {unit}"
    return f"{count:.0f} B"


def memory_size(count: int) -> str:
    return f"{-(-count // MiB)} MiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_typed(value: object) -> str:
    """A config value as people would give it to --set."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def set_flags(values: Mapping[str, object]) -> str:
    """The options that give these values, quoted for a shell."""
    return " ".join("--set " + shlex.quote(f"{key}={as_typed(value)}") for key, value in values.items())


def printable(line: str) -> str:
    """Spell out control codes, so that text from a file cannot drive the terminal."""
    if len(line) > _LONGEST_LINE:
        line = f"{line[: _LONGEST_LINE // 2]} ... {line[-_LONGEST_LINE // 2 :]}"
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def without_credentials(text: str) -> str:
    """A URL without its user, password and query. Anything else is returned as it is."""
    url = re.match(r"(\w+://)(?:[^/?#]*@)?([^?#]*)", text)
    return url[1] + url[2] if url else text


def nearest(name: str, known: Iterable[str]) -> str | None:
    from difflib import get_close_matches
    from itertools import islice

    # The search is quadratic in length, and a file chooses these names.
    short = (candidate for candidate in known if len(candidate) < 200)
    return next(iter(get_close_matches(name[:200], list(islice(short, 2000)), n=1, cutoff=0.3)), None)


def suggestion(name: str, known: Iterable[str]) -> str:
    match = nearest(name, known)
    return f"The nearest is {match}. " if match else ""

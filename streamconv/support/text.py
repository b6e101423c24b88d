"""Parse and format sizes, names and values, and make text safe to print."""

import json
import re
import shlex
import sys
from collections.abc import Iterable, Mapping

from streamconv.support.credentials import Rigor, masked

MiB = 1 << 20
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_LONGEST_LINE = 1000
_URL = re.compile(r"""(:/[^\s?"]*)(?:\?\w[^\s"']*[^\s"':,.)])?""")  # with any query
_LOGIN = re.compile(r"""(?:(?<![^\s"'(=])|(?<=://))[\w.-]{1,64}:[^\s/@"']{1,256}@(?=\w)""")
_MOST_NAMED = 24


def parse_size(text: str) -> int | None:
    """Return the bytes in a size such as `5GB` or `128MiB`, or None if the text is not a size."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([a-z]*)", text.strip().lower())
    return int(float(match[1]) * _UNITS[match[2]]) if match and match[2] in _UNITS else None


def file_size(count: float) -> str:
    """Format a number of bytes in decimal units, such as `3.12 GB`."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("KB", 1e3)):
        if count >= size:
            return f"{count / size:,.2f} {unit}"
    return f"{count:.0f} B"


def memory_size(count: int) -> str:
    """Format a number of bytes in MiB, rounded up."""
    return f"{-(-count // MiB)} MiB"


def counted(count: int, noun: str) -> str:
    """Format a count with its noun, such as `1 file` or `1,024 files`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: list[str]) -> str:
    """Join names with commas. A long list is cut short, and says how many more there are."""
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f", and {rest:,} more" if rest > 0 else "")


def as_typed(value: object) -> str:
    """Format a config value as a user would type it after --set."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def flag_for_each(flag: str, values: Iterable[str]) -> tuple[str, ...]:
    """Return the arguments that give an option once for each of these values."""
    return tuple(argument for value in values for argument in (flag, value))


def set_arguments(values: Mapping[str, object]) -> tuple[str, ...]:
    """Return the --set options that give these values, as a command's arguments."""
    return flag_for_each("--set", (f"{key}={as_typed(value)}" for key, value in values.items()))


def set_flags(values: Mapping[str, object]) -> str:
    """Return the --set options that give these values, quoted for a shell."""
    return command_line(set_arguments(values))


def drop_flags(patterns: Iterable[str]) -> str:
    """Return a --drop option for each distinct pattern, quoted for a shell."""
    return command_line(flag_for_each("--drop", dict.fromkeys(patterns)))


def command_line(words: Iterable[str]) -> str:
    """Return a command as it is typed in this system's shell."""
    if sys.platform != "win32":
        return shlex.join(words)
    from subprocess import list2cmdline

    return list2cmdline(words)


def public(text: str) -> str:
    """Return the text without credentials, and without its URLs' queries, which may hold credentials."""
    text = masked(text)
    if "?" in text:
        text = _URL.sub(r"\1", text)
    return _LOGIN.sub("", text) if "@" in text else text


def escaped(text: str) -> str:
    """Escape control codes, so that text from a file cannot control the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable(line: str) -> str:
    """Make a line of a summary or an error safe to print: no credentials, no control codes, and not too long."""
    line = public(line)
    if len(line) > _LONGEST_LINE:
        line = f"{line[: _LONGEST_LINE // 2]} ... {line[-_LONGEST_LINE // 2 :]}"
    return escaped(line)


def without_credentials(text: str) -> str:
    """Return a URL without its user, password and query. Any other text is returned unchanged."""
    url = re.match(r"(\w+://)(?:[^/?#]*@)?([^?#]*)", masked(text, Rigor.SHAPES))
    return url[1] + url[2] if url else text


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that is most like this one, or None if none is close."""
    from difflib import get_close_matches
    from itertools import islice

    # The search is quadratic in length, and a file chooses these names.
    short = (candidate for candidate in known if len(candidate) < 200)
    return next(iter(get_close_matches(name[:200], list(islice(short, 2000)), n=1, cutoff=0.3)), None)


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest known name, or "" if none is close."""
    match = nearest(name, known)
    return f"Did you mean {match}? " if match else ""

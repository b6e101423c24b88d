"""Wrap text at words, but never inside something that its reader may copy."""

import re
import shutil
import textwrap
from collections.abc import Iterable

_WIDTH_WHEN_PIPED, _NARROWEST = 100, 40
_GLUE = "\0"  # in place of a space. It cannot be in the text, whose control codes have been escaped
_QUOTED = r"""(?:'[^']*'|"[^"]*")"""
_UNBREAKABLE = "|".join(
    (
        r"`[^`]+`",  # a command
        r"pip install \S+",
        r"HTTP [0-9]+",
        rf"(?<![\w-])--[a-z][\w-]*(?<![.,;:]) (?!--)(?:{_QUOTED}|\S+)",  # a flag and its value
        r"\S+ = \S+",
        r"\[[0-9, ]+\]",  # a shape
        r"[0-9] (?:[KMGT]i?)?B\b",
    )
)


def screen_width() -> int:
    """The terminal's width, or COLUMNS. Output that is piped has a fixed one."""
    return max(_NARROWEST, shutil.get_terminal_size((_WIDTH_WHEN_PIPED, 0)).columns)


def wrapped(text: str, width: int, first: str = "", rest: str = "", paths: Iterable[str] = ()) -> list[str]:
    """The lines of a printable text, after these indents. Each of `paths` stays on one line, despite any spaces."""
    if len(first) + len(text) <= width:
        return [first + text]
    for path in paths:
        text = text.replace(path, path.replace(" ", _GLUE))
    text = re.sub(_UNBREAKABLE, lambda found: found[0].replace(" ", _GLUE), text)
    lines = textwrap.wrap(
        text, width, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )
    return [line.replace(_GLUE, " ") for line in lines]

"""Lay out a summary's sections: whole for -v, and otherwise cut to fit one screen."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Literal, NamedTuple

from streamconv.support.text import escaped, printable, public
from streamconv.support.wrapping import wrapped

SCREEN = 24  # lines
_MARGIN = 11
_MOST_ENTRIES = 10  # of an essential section, which bounds the summary where those alone outgrow the screen
_TALLEST_ENTRY, _TALLEST_FLAGS = 6, 24  # lines
_MORE = "-v shows all"


class Section(NamedTuple):
    """A title, and the entries in its column. An entry that begins with spaces keeps that indent."""

    title: str
    entries: Iterable[str]
    essential: bool = True  # it bears on whether the result is right, so it is never cut just to fit the screen
    # Prose is wrapped. So are flags, which are the user's to copy and may be long. A command or code is never wrapped.
    form: Literal["prose", "flags", "code"] = "prose"
    paths: Sequence[str] = ()  # in its entries, which must not be wrapped at their spaces
    condensed: bool = False  # -v says more about it


def in_full(sections: Iterable[Section], width: int) -> Iterator[str]:
    """Every entry. They are made as they are printed, since a large model's would outgrow the memory budget."""
    for section in sections:
        yield from _titled(section.title, (line for each in section.entries for line in _lines(section, each, width)))


def on_one_screen(sections: Iterable[Section], width: int) -> Iterator[str]:
    """As much as fits. The tallest section that is not essential loses its last entry, until there is room."""
    blocks = [block for section in sections if (block := _CutSection(section, width)).shown]
    is_condensed = any(block.section.condensed for block in blocks)
    while sum(len(block.lines()) for block in blocks) + is_condensed > SCREEN:
        if not (optional := [block for block in blocks if block.can_shrink()]):
            break
        max(optional, key=lambda block: len(block.lines())).shrink()
    for block in blocks:
        yield from _titled(block.section.title, block.lines())
    if is_condensed:
        yield from _titled("More", [f"{_MORE} details (in Python, summary(verbose=True))"])


class _CutSection:
    """The entries of a section that are shown, each as its lines, and the count of the others."""

    def __init__(self, section: Section, width: int) -> None:
        entries = iter(section.entries)
        most = _TALLEST_FLAGS if section.form == "flags" else _TALLEST_ENTRY
        self.section, self.shown = section, list[list[str]]()
        for entry in islice(entries, _MOST_ENTRIES if section.essential and section.form != "code" else SCREEN):
            lines = _lines(section, entry, width)
            self.shown.append(lines if len(lines) <= most else [*lines[: most - 1], f"  ... ({_MORE})"])
        self.hidden = sum(1 for _ in entries)

    def can_shrink(self) -> bool:
        """Whether cutting saves a line. The first entry stays unless it is taller than the line that would count it."""
        fewest = 1 if self.shown and len(self.shown[0]) > 1 else 2
        return not self.section.essential and len(self.lines()) > fewest

    def shrink(self) -> None:
        self.shown.pop()
        self.hidden += 1

    def lines(self) -> list[str]:
        count = f"and {self.hidden:,} more" if self.shown else f"{self.hidden:,} not shown"
        return [line for entry in self.shown for line in entry] + ([f"{count} ({_MORE})"] if self.hidden else [])


def _lines(section: Section, entry: str, width: int) -> list[str]:
    text = printable(entry) if section.form == "prose" else escaped(public(entry))
    if section.form == "code":
        return [text]
    indent = " " * (len(text) - len(text.lstrip(" ")))
    hanging = "" if section.form == "flags" else f"{indent}  "
    return wrapped(text.lstrip(" "), width - _MARGIN, indent, hanging, section.paths)


def _titled(title: str, lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines):
        yield f"{'' if number else title:<{_MARGIN}}{line}".rstrip()

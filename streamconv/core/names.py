"""Tensor names with indices in them, such as `layers.{i}.experts.{e}.weight`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase, translate
from functools import cached_property
from itertools import product
from typing import TypeVar

from msgspec import Struct

Indices = Mapping[str, int | str]
_T = TypeVar("_T", int, str)
LAYER = "i"
MTP = "m"  # the index of a multi-token prediction layer. It stands for the layer that many after the last ordinary one
IN_A_STACK = re.compile(r"(?P<stack>(?:[^.]+\.)+?)(?P<layer>[0-9]{1,9})(?P<rest>\..+)")  # split at its first number

PLACEHOLDERS = re.compile(r"\{(\w+|[ijk] ?\+ ?[0-9]{1,9})\}")
_NUMBER = "[0-9]{1,9}(?![0-9])"  # all of the digits, so that matching never has to try fewer
_DIGITS = re.compile("[0-9]+")
_FIRST_INDEX = re.compile(r"(?<![^._])(0|[1-9][0-9]{0,8})(?![^._])")
_LATER_INDEX = re.compile(r"(?<=\.)(0|[1-9][0-9]{0,8})(?![^.])")  # not the 1 in `ln_1`
_RUN = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")
_MOST_FOLDED = 3
_FOLDED = re.compile(r"\{ *[0-9][-0-9, ]*\}")
_STAND_IN, _FOLDED_STAND_IN = "\ue000", "\ue001"  # private-use characters, which fnmatch leaves as they are


class Template(Struct, frozen=True, dict=True):
    """A name with placeholders. Each stands for a number, except those in `free`, which stand for any text.

    `{i+1}` is the index i in a name that numbers from 1.
    """

    text: str
    free: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return self.text

    @cached_property
    def _pieces(self) -> list[str]:
        """Literal text and placeholders, in turn."""
        return PLACEHOLDERS.split(self.text)

    @cached_property
    def indices(self) -> tuple[str, ...]:
        return tuple(piece.partition("+")[0].strip() for piece in self._pieces[1::2])

    @cached_property
    def offsets(self) -> dict[str, int]:
        """The number from which the name counts, for each index that has a `+`."""
        terms = (piece.partition("+") for piece in self._pieces[1::2])
        return {index.strip(): int(offset) for index, _, offset in terms if offset}

    @cached_property
    def skeleton(self) -> str:
        """The `skeleton` of every name that it matches, so long as no placeholder is free."""
        return skeleton(self.format(dict.fromkeys(self.indices, 0)))

    @cached_property
    def _body(self) -> str:
        """Its placeholders are the groups p0, p1 and so on.

        Free text ends where the rest, up to the next free placeholder, first fits. Nothing is gained by trying a later
        place, so a lookahead commits to that one, and the time does not grow with the number of placeholders.
        """
        runs = [re.escape(self._pieces[0])]  # each of the others begins with a free placeholder
        for n, (index, literal) in enumerate(zip(self.indices, self._pieces[2::2], strict=True)):
            if index in self.free:
                runs.append("")
            runs[-1] += f"(?P<p{n}>{'.+?' if index in self.free else _NUMBER}){re.escape(literal)}"
        runs[1:-1] = [f"(?=(?P<r{n}>{run}))(?P=r{n})" for n, run in enumerate(runs[1:-1])]
        return "".join(runs)

    @cached_property
    def _whole(self) -> re.Pattern[str]:
        return re.compile(self._body)

    @cached_property
    def _exact(self) -> re.Pattern[str]:
        return re.compile("(0|[1-9][0-9]{0,8})".join(map(re.escape, self._pieces[::2])))

    @cached_property
    def wildcard(self) -> re.Pattern[str]:
        marked = self._percent_form % dict.fromkeys(self.indices, _STAND_IN)
        return re.compile(translate(marked).replace(_STAND_IN, _NUMBER))

    @cached_property
    def _percent_form(self) -> str:
        pieces = [piece.replace("%", "%%") for piece in self._pieces]
        pieces[1::2] = [f"%({index})s" for index in self.indices]
        return "".join(pieces)

    def format(self, indices: Indices) -> str:
        if self.offsets:
            indices = {**indices, **{index: int(indices[index]) + offset for index, offset in self.offsets.items()}}
        return self._percent_form % indices

    def match(self, name: str) -> dict[str, str] | None:
        """What each placeholder stands for in `name`, as it is spelled there."""
        found = self._whole.fullmatch(name)
        return self._from_zero({index: found[f"p{n}"] for n, index in enumerate(self.indices)}, str) if found else None

    def numbers_in(self, name: str) -> dict[str, int] | None:
        """The numbers with which it gives exactly this name. So none of them may have a leading zero."""
        found = self._exact.fullmatch(name)
        return self._from_zero(dict(zip(self.indices, map(int, found.groups()), strict=True)), int) if found else None

    def _from_zero(self, values: dict[str, _T], convert: Callable[[int], _T]) -> dict[str, _T] | None:
        """Subtract the offsets from the numbers in a name. Return None if a number is below its offset."""
        for index, offset in self.offsets.items():
            if int(values[index]) < offset:
                return None
            values[index] = convert(int(values[index]) - offset)
        return values

    def covers(self, name: str) -> bool:
        """Whether it matches as a pattern, in which `*`, `?` and `[...]` mean what they do in a shell."""
        return bool(self.wildcard.match(name))

    def each(self, counts: Mapping[str, int]) -> Iterator[dict[str, int]]:
        """Every value of its indices, given how many there are of each."""
        return every_index(self.indices, counts)


def every_index(indices: Sequence[str], counts: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Yield every combination of values for these indices, given how many values each has."""
    for numbers in product(*(range(counts[index]) for index in indices)):
        yield dict(zip(indices, numbers, strict=True))


def skeleton(name: str) -> str:
    """Return the name with `#` for each run of digits. Grouping by that avoids trying every template on every name."""
    return _DIGITS.sub("#", name)


def with_wildcards(name: str) -> str:
    """Return a pattern for this tensor in every layer: `h.*.attn.bias` for `h.3.attn.bias`."""
    return _LATER_INDEX.sub("*", name)


def is_matched(name: str, patterns: Iterable[str]) -> bool:
    """Return whether any of these patterns, in which * stands for anything, matches a name or a config key."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def covering(patterns: Iterable[Template], name: str) -> Template | None:
    """Return the first pattern that matches the name, or None."""
    return next((pattern for pattern in patterns if pattern.covers(name)), None)


def covered(pattern: str, names: Sequence[str]) -> list[str]:
    """Return the names that a user's pattern matches. As in what `fold` prints, `{0-3,7}` is any of those numbers."""
    regex = Template(_FOLDED.sub(_FOLDED_STAND_IN, pattern)).wildcard.pattern
    for folded in _FOLDED.findall(pattern):
        runs, present = parse_runs(folded), {number for name in names for number in _DIGITS.findall(name)}
        numbers = (number for number in present if any(int(number) in run for run in runs))
        regex = regex.replace(_FOLDED_STAND_IN, f"(?<![0-9])(?:{'|'.join(numbers) or '(?!)'})(?![0-9])", 1)
    matches = re.compile(regex).match
    return [name for name in names if name == pattern or matches(name)]


def fold(entries: Iterable[tuple[str, str]]) -> list[str]:
    """Return a line for each (name, remark), with runs of numbers folded: `layers.{0-3,7}.experts.{0-7}.w1: remark`."""
    groups: dict[tuple[Template, str], list[tuple[int, ...]]] = {}
    for name, remark in entries:
        template, numbers = _abstract(name)
        groups.setdefault((template, remark), []).append(numbers)
    lines = []
    for (template, remark), points in groups.items():
        for runs in _products(points):
            name = template.format(dict(zip(template.indices, runs, strict=True))).replace(_STAND_IN, "{")
            lines.append(f"{name}: {remark}" if remark else name)
    return lines


def kinds(names: Iterable[str]) -> list[list[str]]:
    """Group the names that differ only in their numbers, as `fold` does."""
    groups: dict[Template, list[str]] = {}
    for name in names:
        groups.setdefault(_abstract(name)[0], []).append(name)
    return list(groups.values())


def _abstract(name: str) -> tuple[Template, tuple[int, ...]]:
    """A template that gives this name, and the numbers that it takes."""
    name = name.replace("{", _STAND_IN)
    text, numbers, position = "", list[int](), 0
    found = _FIRST_INDEX.search(name)
    while found and len(numbers) < _MOST_FOLDED:
        text += f"{name[position : found.start()]}{{{len(numbers)}}}"
        numbers.append(int(found[0]))
        position = found.end()
        found = _LATER_INDEX.search(name, position)
    return Template(text + name[position:]), tuple(numbers)


def _products(points: list[tuple[int, ...]]) -> list[tuple[str, ...]]:
    """The points as products of runs: (0, 0), (0, 1), (1, 0) and (1, 1) give ("{0-1}", "{0-1}")."""
    if not points[0]:
        return [()]
    rests: dict[int, list[tuple[int, ...]]] = {}
    for point in points:
        rests.setdefault(point[0], []).append(point[1:])
    firsts: dict[tuple[str, ...], list[int]] = {}
    for first, rest in rests.items():
        for runs in _products(rest):
            firsts.setdefault(runs, []).append(first)
    return [(_runs(numbers), *runs) for runs, numbers in firsts.items()]


def parse_runs(text: str) -> list[range]:
    """Read numbers as `fold` prints them, such as `0-3,7`, with or without the braces. Raises `ValueError`."""
    runs = []
    for item in text.strip().strip("{}[]").split(","):
        found = _RUN.fullmatch(item)
        if found is None:
            raise ValueError(f"{item.strip()!r} is neither a number from 0 up nor a range such as 2-5")
        runs.append(range(int(found[1]), int(found[2] or found[1]) + 1))
        if not runs[-1]:
            raise ValueError(f"the range {item.strip()} runs backwards")
    return runs


def _runs(numbers: list[int]) -> str:
    present = set(numbers)
    firsts = sorted(n for n in present if n - 1 not in present)
    lasts = sorted(n for n in present if n + 1 not in present)
    text = ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
    return f"{{{text}}}" if len(present) > 1 else text

"""Results as text for people. Each file has the sections of one verb's result, with the verdict first."""

from collections.abc import Iterator
from importlib import import_module

from streamconv.core.result import Result
from streamconv.summaries.screen import Section, in_full, on_one_screen
from streamconv.support.text import printable
from streamconv.support.wrapping import screen_width

# For each class of result, the function that takes it and `verbose`. Printing a plan must not import the other verbs.
_SECTIONS = {
    "Inspection": "inspect:of_inspection",
    "Plan": "plan:of_plan",
    "Conversion": "plan:of_conversion",
    "Verification": "verify:of_verification",
    "Difference": "diff:of_difference",
    "Sample": "sample:of_sample",
    "Draft": "draft:of_draft",
    "LoadReport": "load_into:of_load_report",
}
_LONGEST_HEADLINE = 160


def lines_of(result: Result, verbose: bool) -> Iterator[str]:
    """The lines of a result's summary, without credentials or control codes."""
    return lines_in(_sections(result, verbose), verbose)


def lines_in(sections: Iterator[Section], verbose: bool) -> Iterator[str]:
    """The lines of these sections."""
    return (in_full if verbose else on_one_screen)(sections, screen_width())


def headline_of(result: Result) -> str:
    """A result's verdict, in one short line."""
    entries = ((section.title, entry) for section in _sections(result, verbose=False) for entry in section.entries)
    title, entry = next(entries)
    line = printable(entry if title in ("Result", "Verdict", "Verified") else f"{title.lower()} {entry}")
    return line if len(line) <= _LONGEST_HEADLINE else f"{line[:_LONGEST_HEADLINE]}..."


def _sections(result: Result, verbose: bool) -> Iterator[Section]:
    module, function = _SECTIONS[type(result).__name__].split(":")
    sections: Iterator[Section] = getattr(import_module(f"{__name__}.{module}"), function)(result, verbose)
    return sections

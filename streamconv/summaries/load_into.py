"""The summary of `load_into`."""

from collections.abc import Iterator

from streamconv.summaries import shared
from streamconv.summaries.screen import Section
from streamconv.support.text import counted
from streamconv.verbs.load_into import LoadReport


def of_load_report(report: LoadReport, verbose: bool) -> Iterator[Section]:
    """What was loaded, and what the module and the source do not share."""
    faults = {"missing": report.missing, "unexpected": report.unexpected, "of the wrong shape": report.mismatched}
    counts = [f"{len(names):,} {fault}" for fault, names in faults.items() if names]
    yield Section("Result", [", ".join([f"{counted(len(report.loaded), 'tensor')} loaded", *counts])])
    yield shared.tensor_list("Missing", dict.fromkeys(report.missing, "not in the source"), verbose)
    yield shared.tensor_list("Unexpected", dict.fromkeys(report.unexpected, "not in the module"), verbose)
    shapes = {name: f"{list(a)} in the source, {list(b)} in the module" for name, (a, b) in report.mismatched.items()}
    yield shared.tensor_list("Shapes", shapes, verbose)
    yield from shared.notes(report.notes)

"""The summary of `diff`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import UNSET

from streamconv.core.names import fold, kinds
from streamconv.hf.config_diff import spoken
from streamconv.summaries import shared
from streamconv.summaries.screen import Section
from streamconv.support.text import counted
from streamconv.verbs.diff import Compared, Difference, TensorDifference

_LONGEST_VALUE = 80


def of_difference(found: Difference, verbose: bool) -> Iterator[Section]:
    """The verdict, which counts every kind of difference, and then the differences."""

    def listed(title: str, entries: Mapping[str, str]) -> Section:
        lines = (f"{name}: {remark}" if remark else name for name, remark in entries.items())
        return Section(title, lines if verbose else fold(entries.items()), essential=False)

    tensors = found.tensors
    yield Section("Result", [found.verdict])
    yield from _source("A", found.a)
    yield from _source("B", found.b)
    yield from _config(found, verbose)
    yield listed("Only in A", dict.fromkeys(found.only_in_a, ""))
    yield listed("Only in B", dict.fromkeys(found.only_in_b, ""))
    yield listed("Shapes", {name: _shapes(each) for name, each in tensors.items() if each.shapes[0] != each.shapes[1]})
    yield Section("Dtypes", _dtypes(tensors), essential=False)
    differing = [name for name, tensor in tensors.items() if tensor.differing]
    if verbose:
        yield Section("Values", (f"{name}: {_values([tensors[name]])}" for name in differing))
    elif found.rounded:
        everything = _values([tensors[name] for name in differing])
        yield Section("Values", [f"in {counted(len(differing), 'tensor')}: {everything}"], condensed=True)
    else:
        worst_first = sorted(kinds(differing), key=lambda names: -max(_severity(tensors[name]) for name in names))
        remarks = ((names, _values([tensors[name] for name in names])) for names in worst_first)
        yield Section("Values", _folded(remarks), essential=False)
    equal = {name: tensor.compared or 0 for name, tensor in tensors.items() if tensor.same}
    totals = f"{len(equal):,} of the {counted(len(tensors), 'tensor')} in both, with {sum(equal.values()):,} parameters"
    yield Section("Equal", [totals, *(equal if verbose else ())])
    non_finite = {name: f"{t.shared_non_finite:,} in both" for name, t in tensors.items() if t.shared_non_finite}
    yield listed("Not finite", non_finite)
    yield from shared.notes(found.notes, [found.a.source, found.b.source])
    yield shared.done(found.seconds, found.peak_rss)


def _source(label: str, side: Compared) -> Iterator[Section]:
    facts = shared.in_brackets(side.format, side.architecture or side.kind, layout=side.layout)
    yield Section(label, [f"{side.source} {facts}"], paths=[side.source])
    if side.faults:
        yield Section("", [f"{label}'s tensors do not match its config, so they are compared by their stored names:"])
        yield Section("", (f"  {fault}" for fault in side.faults), essential=False)


def _config(found: Difference, verbose: bool) -> Iterator[Section]:
    lines = {
        key: f"{spoken(key)}: {_value(c.a, c.default, verbose)} in A, {_value(c.b, c.default, verbose)} in B"
        for key, c in found.config.items()
    }
    yield Section("Config", (line for key, line in lines.items() if found.config[key].matters), essential=False)
    harmless = [key for key, change in found.config.items() if not change.matters]
    if verbose:
        yield Section("Harmless", (lines[key] for key in harmless))
    elif harmless:
        keys = ", ".join(map(spoken, harmless))
        what = keys if len(keys) < _LONGEST_VALUE else counted(len(harmless), "config value")
        yield Section("Harmless", [f"differences in {what}"], condensed=True)


def _value(value: Any, default: Any, verbose: bool) -> str:
    if value is UNSET:
        return "absent" if default is UNSET else f"absent (default {_value(default, UNSET, verbose)})"
    return shared.as_json(value, verbose, _LONGEST_VALUE)


def _severity(tensor: TensorDifference) -> float:
    return float("inf") if tensor.non_finite else tensor.relative or 0


def _shapes(tensor: TensorDifference) -> str:
    text = f"{list(tensor.shapes[0])} in A, {list(tensor.shapes[1])} in B"
    return f"{text}; the overlapping part is equal" if tensor.compared and not tensor.differing else text


def _dtypes(tensors: Mapping[str, TensorDifference]) -> Iterator[str]:
    counts = Counter(tensor.dtypes for tensor in tensors.values() if tensor.dtypes[0] != tensor.dtypes[1])
    return (f"{ours} in A, {theirs} in B: {counted(count, 'tensor')}" for (ours, theirs), count in counts.items())


def _folded(groups: Iterator[tuple[list[str], str]]) -> Iterator[str]:
    for names, remark in groups:
        yield from fold((name, remark) for name in names)


def _values(tensors: list[TensorDifference]) -> str:
    """How some tensors of one kind differ. Each figure is the worst among them."""
    differing, compared = sum(t.differing for t in tensors), sum(t.compared or 0 for t in tensors)
    figures = []
    if largest := max(t.largest or 0 for t in tensors):
        figures += [f"largest difference {largest:.3g}", f"relative {max(t.relative or 0 for t in tensors):.3g}"]
    figures.append(f"{differing:,} of {compared:,} differ")
    if non_finite := sum(t.non_finite for t in tensors):
        figures.append(f"{non_finite:,} of them NaN or infinite")
    if len(tensors) == 1 and tensors[0].at:
        figures[0] += f" at {list(tensors[0].at)}"
    return ", ".join(figures)

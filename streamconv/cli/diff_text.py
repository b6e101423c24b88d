"""The result of `diff`, as lines for people."""

from __future__ import annotations

import json
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from msgspec import UNSET

from streamconv.cli.as_text import section
from streamconv.core.names import fold, kinds
from streamconv.hf.config_diff import spoken
from streamconv.support.text import counted, memory_size

if TYPE_CHECKING:
    from streamconv.verbs.diff import Compared, Difference, TensorDifference

_LONGEST_VALUE = 80


def of_difference(found: Difference, verbose: bool) -> Iterator[str]:
    """The lines that `diff` prints."""

    def listed(entries: Mapping[str, str]) -> list[str]:
        if verbose:
            return [f"{name}: {remark}" if remark else name for name, remark in entries.items()]
        return fold(entries.items())

    tensors = found.tensors
    yield from section("A", _source(found.a))
    yield from section("B", _source(found.b))
    yield from _config(found, verbose)
    yield from section("Only in A", listed(dict.fromkeys(found.only_in_a, "")))
    yield from section("Only in B", listed(dict.fromkeys(found.only_in_b, "")))
    yield from section("Shapes", listed({n: _shapes(t) for n, t in tensors.items() if t.shapes[0] != t.shapes[1]}))
    yield from section("Dtypes", _dtypes(tensors))
    differing = [name for name, tensor in tensors.items() if tensor.differing]
    if verbose:
        yield from section("Values", (f"{name}: {_values([tensors[name]])}" for name in differing))
    else:
        remarks = ((names, _values([tensors[name] for name in names])) for names in kinds(differing))
        yield from section("Values", _folded(remarks))
    equal = {name: tensor.compared or 0 for name, tensor in tensors.items() if tensor.same}
    totals = f"{len(equal):,} of {counted(len(tensors), 'tensor')} in both, with {sum(equal.values()):,} elements"
    yield from section("Equal", [totals, *(equal if verbose else ())])
    shared = {name: f"{t.shared_non_finite:,} in both" for name, t in tensors.items() if t.shared_non_finite}
    yield from section("Not finite", listed(shared))
    yield from section("Notes", found.notes)
    yield from section("Result", [found.verdict])
    yield from section("Done", [f"{found.seconds:.2f} s, peak RSS {memory_size(found.peak_rss)}"])


def _source(side: Compared) -> Iterator[str]:
    yield f"{side.source} ({side.format}; {side.architecture or side.kind}; layout {side.layout})"
    if side.faults:
        yield "It does not fit its config, so it is compared under its own names:"
        yield from (f"  {fault}" for fault in side.faults)


def _config(found: Difference, verbose: bool) -> Iterator[str]:
    lines = {
        key: f"{spoken(key)}: {_value(c.a, c.default, verbose)} in A, {_value(c.b, c.default, verbose)} in B"
        for key, c in found.config.items()
    }
    yield from section("Config", (line for key, line in lines.items() if found.config[key].matters))
    harmless = [key for key, change in found.config.items() if not change.matters]
    if verbose:
        yield from section("Harmless", (lines[key] for key in harmless))
    else:
        yield from section("Harmless", textwrap.wrap(", ".join(map(spoken, harmless)), 108, break_long_words=False))


def _value(value: Any, default: Any, verbose: bool) -> str:
    if value is UNSET:
        return "absent" if default is UNSET else f"absent, so {_value(default, UNSET, verbose)},"
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if verbose or len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def _shapes(tensor: TensorDifference) -> str:
    text = f"{list(tensor.shapes[0])} in A, {list(tensor.shapes[1])} in B"
    return f"{text}; the part that both have is equal" if tensor.compared and not tensor.differing else text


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
        figures += [f"largest {largest:.3g}", f"relative {max(t.relative or 0 for t in tensors):.3g}"]
    figures.append(f"{differing:,} of {compared:,} differ")
    if non_finite := sum(t.non_finite for t in tensors):
        figures.append(f"{non_finite:,} of them NaN or infinite")
    if len(tensors) == 1 and tensors[0].at:
        figures[0] += f" at {list(tensors[0].at)}"
    return ", ".join(figures)

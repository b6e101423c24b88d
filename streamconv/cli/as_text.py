"""Results as lines for people."""

from __future__ import annotations

import json
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from math import prod
from typing import TYPE_CHECKING

from streamconv.cli.as_data import part_of
from streamconv.core.checkpoint import Checkpoint
from streamconv.core.config import Basis, Value
from streamconv.core.names import fold
from streamconv.core.plans import Plan
from streamconv.core.report import Report
from streamconv.core.tensors import Recipe, Tensor, shown_shape
from streamconv.support.text import counted, file_size, memory_size

if TYPE_CHECKING:  # the verbs import numpy, which printing a plan must not wait for
    from streamconv.verbs.convert import Conversion
    from streamconv.verbs.inspect import Inspection
    from streamconv.verbs.verify import Verification

_LONGEST_VALUE = 160  # enough for RoPE's scaling


def of_inspection(found: Inspection, verbose: bool) -> Iterator[str]:
    """The lines that `inspect` prints."""
    source = found.source
    yield from _source(source, found.layout)
    if source.tensors or not source.steps:
        yield from section("Model", [_model(found.architecture, source.tensors.values())])
    yield from section("Dtypes", _dtypes(found))
    yield from section("Steps", (f"{step}: {state}" for step, state in source.steps.items()))
    yield from _config(found.config, verbose)
    shapes = ((name, f"{tensor.dtype.name} {list(shown_shape(tensor))}") for name, tensor in source.tensors.items())
    yield from section("Tensors", (": ".join(entry) for entry in shapes) if verbose else fold(shapes))
    yield from _accounts(found.report or Report())
    yield from section("Notes", source.notes)
    yield from section("Obstacle", (found.obstacle or "").splitlines())


def of_plan(plan: Plan, verbose: bool) -> Iterator[str]:
    """The lines that `plan` prints."""
    yield from _outline(plan, verbose, in_full=True)
    budget = plan.budget
    tiles = f"{counted(budget.workers, 'worker')}, tiles of {file_size(budget.tile)}"
    yield from section(
        "Memory", [f"projected peak {memory_size(budget.peak)} of {memory_size(budget.limit)} ({tiles})"]
    )
    short = ": too little" if plan.disk_free is not None and plan.disk_free < plan.disk_needed else ""
    yield from section("Disk", [f"{file_size(plan.disk_needed)} needed, {file_size(plan.disk_free or 0)} free{short}"])
    yield from section("Notes", plan.notes)


def of_conversion(result: Conversion, verbose: bool) -> Iterator[str]:
    """The lines that `convert` prints."""
    yield from _outline(result.plan, verbose, in_full=verbose)
    yield from section("Notes", result.plan.notes)
    if result.bytes_resumed:
        yield from section("Resumed", [f"{file_size(result.bytes_resumed)} were written before"])
    yield from section("Uploaded", filter(None, [result.url]))
    written, seconds = result.bytes_written, result.seconds
    speed = f"{file_size(written)} in {seconds:.2f} s, {file_size(written / seconds)}/s"
    yield from section("Done", [f"{speed}, peak RSS {memory_size(result.peak_rss)}"])
    yield from section("Run", filter(None, [result.plan.run]))


def of_verification(result: Verification) -> Iterator[str]:
    """The lines that `verify` prints."""
    plan, values = result.plan, result.values
    tensors = plan.tensors
    equal = (
        f"all {sum(prod(shown_shape(tensor)) for tensor in tensors):,} elements of {counted(len(tensors), 'tensor')}"
    )
    rest = ", and so do the index and the side files" if plan.is_folder else ", and so does the header"
    if plan.side_files and not plan.is_folder:
        rest = ", and so do the header and the files beside it"
    yield from section("Verified", [f"{plan.destination}: {equal} match {plan.source.place}{rest}"])
    if plan.source.checksums:
        yield from section("Checksums", [f"{len(plan.source.checksums):,} of the source's hold"])
    for title, field in (("NaN", "nan"), ("Infinite", "infinite")):
        counts = [(name, f"{getattr(found, field):,}") for name, found in values.items() if getattr(found, field)]
        yield from section(title, fold(counts) or ["none"])
    if any(part.tensor.dtype != tensor.dtype for tensor in tensors for part in tensor.parts) and not result.quantized:
        error, name = max(((found.largest_error, name) for name, found in values.items()), default=(0.0, ""))
        flushed = counted(sum(found.flushed_to_zero for found in values.values()), "value")
        where = f" in {name}" if error else ""
        yield from section("Cast", [f"largest error {error:.6g}{where}; {flushed} flushed to zero"])
    yield from section("Quantized", _quantization_errors(result))
    yield from section("Notes", result.notes)
    yield from section("Done", [f"{result.seconds:.2f} s, peak RSS {memory_size(result.peak_rss)}"])


def _quantization_errors(result: Verification) -> Iterator[str]:
    types = {tensor.name: tensor.dtype.name for tensor in result.plan.tensors if tensor.name in result.quantized}
    width = max(map(len, types), default=0)
    for name, error in result.quantized.items():
        yield f"{name:<{width}}  {types[name]}  RMS error {error.relative:.2%} of its RMS, largest {error.largest:.3g}"


def section(title: str, lines: Iterable[str]) -> Iterator[str]:
    """These lines in a column, with the title before the first."""
    for n, line in enumerate(lines):
        yield f"{'' if n else title:<11}{line}"


def _source(source: Checkpoint, layout: str) -> Iterator[str]:
    size = file_size(sum(file.size for file in source.files))
    return section("Source", [f"{source.place} ({source.format}; {size}; layout {layout})"])


def _model(architecture: str | None, tensors: Iterable[Tensor | Recipe]) -> str:
    elements: Counter[str] = Counter()
    for tensor in tensors:
        elements[tensor.dtype.name] += prod(shown_shape(tensor))
    dtypes = ", ".join(name for name, _ in elements.most_common())
    return f"{architecture or 'of no known architecture'}, {elements.total():,} elements, {dtypes}"


def _dtypes(found: Inspection) -> Iterator[str]:
    for name, amount in found.dtypes.items():
        parameters, tensors = counted(amount.parameters, "parameter"), counted(amount.tensors, "tensor")
        yield f"{name}: {parameters}, {file_size(amount.bytes)}, in {tensors}"


def _config(config: Mapping[str, Value], verbose: bool) -> Iterator[str]:
    lines = []
    for key, found in config.items():
        value = json.dumps(found.value, ensure_ascii=False)
        if len(value) > _LONGEST_VALUE and not verbose:
            value = f"{value[:_LONGEST_VALUE]}..."
        setting = f"{key} = {value}"
        lines.append(f"{setting:<43} {found.origin}")
    return section("Config", lines)


def _assumed(config: Mapping[str, Value]) -> Iterator[str]:
    by_origin: dict[str, list[str]] = {}
    for key, found in config.items():
        if found.basis is Basis.ASSUMED:
            by_origin.setdefault(found.origin, []).append(f"{key} = {json.dumps(found.value, ensure_ascii=False)}")
    return (f"{', '.join(values)} ({origin})" for origin, values in by_origin.items())


def _accounts(report: Report) -> Iterator[str]:
    yield from section("Tied", fold((name, f"to {original}") for name, original in report.tied.items()))
    yield from section("Dropped", fold(report.dropped.items()))
    yield from section("Zeros", fold(report.zeroed.items()))


def _outline(plan: Plan, verbose: bool, *, in_full: bool) -> Iterator[str]:
    tensors = plan.tensors
    yield from _source(plan.source, plan.from_layout)
    yield from section("Model", [_model(plan.architecture, tensors)])
    if in_full:
        yield from _config(plan.config, verbose)
    yield from section("Assumed", _assumed(plan.config))
    yield from section("Mapped", [f"{counted(len(plan.report.mapped), 'tensor')} to {len(tensors):,}"])
    yield from _accounts(plan.report)
    if verbose:
        yield from section("Tensors", _transforms(plan))
        yield from section("Files", _input_files(plan))
    elif in_full and any(tensor.dtype.block > 1 for tensor in tensors):
        yield from section("Types", fold((tensor.name, tensor.dtype.name) for tensor in tensors))
    files = [f"{plan.destination or 'DST'} (layout {plan.to_layout}; {file_size(plan.size)})"]
    if (plan.is_folder and (in_full or len(plan.files) < 10)) or plan.is_split:
        files += [f"  {file.name}  {file_size(file.size)}, {file.contents()}" for file in plan.files]
    elif plan.is_folder:
        files.append(f"  {len(plan.files)} shards")
    files += [f"  {line}" for line in fold((name, f"shares {first}") for name, first in plan.files[0].shared.items())]
    if plan.enclosed:
        files.append(f"  in it: {', '.join(plan.enclosed)}")
    if plan.side_files:
        names = ("" if plan.is_folder else "beside it: ") + ", ".join(file.name for file in plan.side_files)
        files += [f"  {line}" for line in _wrapped(names)]
    yield from section("Output", files)
    yield from section("Result", plan.result)
    yield from section("Tokenizer", filter(None, [plan.tokenizer]))
    yield from section("Settings", (line for setting in plan.settings for line in _wrapped(setting)))


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, 106, break_long_words=False, break_on_hyphens=False)


def _input_files(plan: Plan) -> Iterator[str]:
    for path, file in plan.input_files.items():
        yield f"{path}: {file.status}" + (f", as {file.reason}" if file.reason else "")


def _transforms(plan: Plan) -> Iterator[str]:
    for file in plan.files:
        for tensor, offset in file.placed():
            yield f"{tensor.name} {tensor.dtype.name} {list(shown_shape(tensor))} at {file.name}+{offset}"
            for part in tensor.parts:
                found = part_of(tensor, part)
                line = "  {transform}: {name} at {file}+{offset}" if found["file"] else "  {transform}"
                yield line.format_map(found)
            if tensor.zeros:
                yield f"  {tensor.zeros:,} zeros"

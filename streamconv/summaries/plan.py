"""The summaries of `plan` and `convert`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from streamconv.architectures import ARCHITECTURES
from streamconv.core.config import Basis
from streamconv.core.file_names import CONFIG
from streamconv.core.names import fold
from streamconv.core.plans import Plan
from streamconv.core.tensors import shown_shape
from streamconv.layout.registry import HF, NO_LAYOUT
from streamconv.summaries import shared
from streamconv.summaries.parts import part_of
from streamconv.summaries.screen import Section
from streamconv.support.text import counted, file_size, memory_size

if TYPE_CHECKING:  # that verb imports numpy, which printing a plan must not wait for
    from streamconv.verbs.convert import Conversion

_MOST_FILES_NAMED = 3


def of_plan(plan: Plan, verbose: bool) -> Iterator[Section]:
    """What `convert` would write, and the memory and disk that it would take."""
    yield from _outline(plan, verbose, with_config=True)
    budget = plan.budget
    workers = counted(budget.workers, "worker") + (f", tiles of {file_size(budget.tile)}" if verbose else "")
    limit = f"buffers are sized to stay within the limit of {memory_size(budget.limit)}"
    yield Section("Memory", [f"projected peak at most {memory_size(budget.peak)} ({workers}); {limit}"])
    short = ": NOT ENOUGH" if plan.disk_free is not None and plan.disk_free < plan.disk_needed else ""
    yield Section("Disk", [f"{file_size(plan.disk_needed)} needed, {file_size(plan.disk_free or 0)} free{short}"])
    yield from shared.notes(plan.notes, _paths(plan))
    yield _next(plan)


def of_conversion(result: Conversion, verbose: bool) -> Iterator[Section]:
    """What `convert` wrote, and the command that runs it."""
    plan, written, seconds = result.plan, result.bytes_written, result.seconds
    yield from _outline(plan, verbose, with_config=verbose)
    yield from shared.notes(plan.notes, _paths(plan))
    if result.bytes_resumed:
        yield Section("Resumed", [f"an earlier run had written {file_size(result.bytes_resumed)}"])
    yield Section("Uploaded", filter(None, [result.url]))
    speed = f"{file_size(written)} in {seconds:.2f} s, {file_size(written / seconds)}/s"
    yield Section("Done", [f"{speed}, peak RSS {memory_size(result.peak_rss)}"])
    yield Section("Run", filter(None, [plan.run]), form="code")
    yield _next(plan)


def _outline(plan: Plan, verbose: bool, *, with_config: bool) -> Iterator[Section]:
    tensors, paths = plan.tensors, _paths(plan)
    yield Section("Result", plan.result, paths=paths)
    yield Section("Model", [shared.model(plan.architecture, tensors)])
    yield shared.source(plan.source, plan.from_layout)
    is_cut = len(plan.files) > 1 or len(plan.side_files) > _MOST_FILES_NAMED
    yield Section("Output", _every_file(plan) if verbose else [_files(plan)], paths=paths, condensed=is_cut)
    yield Section("Tokenizer", filter(None, [plan.tokenizer]), paths=paths)
    if with_config:
        yield shared.config(plan.config, verbose)
    yield Section("Assumed", _assumed(plan, verbose))
    yield from shared.statuses(plan.report, verbose)
    if verbose:
        yield Section("Mapped", [f"{counted(len(plan.report.mapped), 'tensor')} of the source to {len(tensors):,}"])
        yield Section("Tensors", _transforms(plan), form="code")
        yield Section("Files", _input_files(plan), form="code")
    yield Section("Settings", plan.settings, form="flags")


def _paths(plan: Plan) -> list[str]:
    return [str(plan.named), *filter(None, [plan.destination, plan.tokenizer])]


def _next(plan: Plan) -> Section:
    is_unknown = plan.kind == "plain tensors" and plan.architecture is None
    return shared.drafting(plan.named, plan.source.tensors.values() if is_unknown else ())


def _assumed(plan: Plan, verbose: bool) -> Iterator[str]:
    """The values that the source does not record. In short, only those that could be wrong and change the outputs.

    What a Hugging Face config.json omits, transformers assumes too.
    """
    has_hf_names = plan.from_layout in (NO_LAYOUT, f"{HF}-{plan.architecture}")
    configs = (*plan.source.enclosed, *(os.path.basename(str(file)) for file in plan.sources.other_files))
    is_stock = has_hf_names and CONFIG in configs
    fields = ARCHITECTURES[plan.architecture].fields if plan.architecture in ARCHITECTURES else {}
    by_origin: dict[str, list[str]] = {}
    for key, found in plan.config.items():
        is_certain = key in fields and (is_stock or fields[key].training_only)
        if found.basis is Basis.ASSUMED and (verbose or not is_certain):
            by_origin.setdefault(found.origin, []).append(f"{key} = {shared.as_json(found.value, verbose)}")
    return (f"{', '.join(values)} ({origin})" for origin, values in by_origin.items())


def _destination(plan: Plan) -> str:
    return f"{plan.destination or 'DST'} {shared.in_brackets(file_size(plan.size), layout=plan.to_layout)}"


def _files(plan: Plan) -> str:
    """The destination and its files, in one entry."""
    others = [file.name for file in plan.side_files]
    if len(others) > _MOST_FILES_NAMED:
        others = [counted(len(others), "other file")]
    if not plan.is_folder and not plan.is_split:
        return _destination(plan) + (f", and in the same folder {', '.join(others)}" if others else "")
    weights = plan.files[0].name
    if len(plan.files) > 1:
        weights = f"{len(plan.files):,} weights files of up to {file_size(max(file.size for file in plan.files))}"
    return f"{_destination(plan)}: {', '.join([weights, *others])}"


def _every_file(plan: Plan) -> Iterator[str]:
    yield _destination(plan)
    if plan.is_folder or plan.is_split:
        yield from (f"  {file.name}  {file_size(file.size)}, {file.contents()}" for file in plan.files)
    yield from (f"  {line}" for line in fold((name, f"shares {first}") for name, first in plan.files[0].shared.items()))
    if plan.enclosed:
        yield f"  inside the file: {', '.join(plan.enclosed)}"
    where = "" if plan.is_folder else "in the same folder: "
    yield from (f"  {where}{file.name}" for file in plan.side_files)


def _input_files(plan: Plan) -> Iterator[str]:
    for path, file in plan.input_files.items():
        yield f"{path}: {file.status}" + (f" ({file.reason})" if file.reason else "")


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

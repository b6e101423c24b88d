"""Results as JSON."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, Any

import msgspec

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.compact import Derived
from streamconv.core.plans import Plan
from streamconv.core.report import Report, TensorStatus
from streamconv.core.tensors import Stored, shown_shape
from streamconv.summaries.parts import part_of

if TYPE_CHECKING:  # the verbs import numpy, which printing a plan must not wait for
    from streamconv.inference.sampling import Sample
    from streamconv.verbs.convert import Conversion
    from streamconv.verbs.diff import Difference
    from streamconv.verbs.draft import Draft
    from streamconv.verbs.inspect import Inspection
    from streamconv.verbs.verify import Verification


def _report(report: Report) -> dict[str, Any]:
    by_status = {
        status.name.lower(): report.with_status(status) for status in TensorStatus if status is not TensorStatus.MAPPED
    }
    return {"mapped": report.mapped, **by_status, "conflicts": report.conflicts}


def of_inspection(found: Inspection) -> dict[str, Any]:
    """The result of `inspect`, as --json prints it."""
    return _source(found.source) | {
        "kind": found.kind,
        "layout": found.layout,
        "architecture": found.architecture,
        "dtypes": msgspec.to_builtins(found.dtypes),
        "config": msgspec.to_builtins(found.config),
        "report": _report(found.report) if found.report else None,
        "obstacle": found.obstacle,
        "notes": found.source.notes,
        "tensors": Derived(found.source.tensors, lambda name: _tensor(found.source.tensors[name])),
    }


def of_plan(plan: Plan) -> dict[str, Any]:
    """The result of `plan`, as --json prints it."""
    return _outline(plan) | {
        "tensors": (
            {
                "name": tensor.name,
                "dtype": tensor.dtype.name,
                "shape": shown_shape(tensor),
                "file": file.name,
                "offset": offset,
                "zeros": tensor.zeros,
                "sources": [part_of(tensor, part) for part in tensor.parts],
            }
            for file in plan.files
            for tensor, offset in file.placed()
        )
    }


def of_conversion(result: Conversion) -> dict[str, Any]:
    """The result of `convert`, as --json prints it."""
    figures = {key: value for key, value in msgspec.structs.asdict(result).items() if key != "plan"}
    return _outline(result.plan) | figures | {"bytes_per_second": result.bytes_written / result.seconds}


def of_verification(result: Verification) -> dict[str, Any]:
    """The result of `verify`, as --json prints it."""
    tensors = result.plan.tensors
    return {
        key: msgspec.to_builtins(value) for key, value in msgspec.structs.asdict(result).items() if key != "plan"
    } | {
        "tensors": len(tensors),
        "elements": sum(prod(shown_shape(tensor)) for tensor in tensors),
        "checksums": len(result.plan.source.checksums),
        "projected_peak_rss": result.plan.budget.peak,
    }


def of_difference(result: Difference) -> dict[str, Any]:
    """The result of `diff`, as --json prints it."""
    data: dict[str, Any] = msgspec.to_builtins(result, enc_hook=str)
    return data


def of_sample(result: Sample) -> dict[str, Any]:
    """The result of `sample`, as --json prints it."""
    data: dict[str, Any] = msgspec.to_builtins(result, enc_hook=str)  # a `Note` is its text
    return data | {"passed": result.passed}


def of_draft(result: Draft) -> object:
    """The result of `layouts --draft`, as --json prints it."""
    return msgspec.to_builtins(result, enc_hook=str)


def _source(checkpoint: Checkpoint) -> dict[str, Any]:
    return {"source": str(checkpoint.place), "format": checkpoint.format, "steps": checkpoint.steps}


def _tensor(tensor: Stored) -> dict[str, Any]:
    """Its chunks are described only as they are printed."""
    chunks = (
        {"file": str(c.file), "offset": c.offset, "shape": c.shape, "strides": c.strides, "origin": c.origin}
        for c in tensor.chunks
    )
    return {"dtype": tensor.dtype.name, "shape": shown_shape(tensor), "chunks": chunks}


def _outline(plan: Plan) -> dict[str, Any]:
    return _source(plan.source) | {
        "destination": plan.destination,
        "kind": plan.kind,
        "result": plan.result,
        "architecture": plan.architecture,
        "from": plan.from_layout,
        "to": plan.to_layout,
        "config": msgspec.to_builtins(plan.config),
        "report": _report(plan.report),
        "shards": [{"name": file.name, "size": file.size, "tensors": len(file.tensors)} for file in plan.files],
        "side_files": [file.name for file in plan.side_files],
        "input_files": msgspec.to_builtins(plan.input_files),
        "is_folder": plan.is_folder,
        "enclosed": plan.enclosed,
        "shared": plan.files[0].shared,
        "tokenizer": plan.tokenizer,
        "run": plan.run,
        "settings": plan.settings,
        "max_memory": plan.budget.limit,
        "projected_peak_rss": plan.budget.peak,
        "workers": plan.budget.workers,
        "disk_needed": plan.disk_needed,
        "disk_free": plan.disk_free,
        "notes": plan.notes,
    }

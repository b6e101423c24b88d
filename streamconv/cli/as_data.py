"""Results as JSON."""

from functools import singledispatch
from math import prod
from typing import Any

import msgspec

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.plans import Plan, is_transposed
from streamconv.core.tensors import Part, Recipe, Stored
from streamconv.core.views import clip
from streamconv.verbs.convert import Conversion
from streamconv.verbs.inspect import Inspection
from streamconv.verbs.verify import Verification


@singledispatch
def describe(result: object) -> Any:
    return msgspec.to_builtins(result)


@describe.register
def _inspection(found: Inspection) -> dict[str, Any]:
    return _source(found.source) | {
        "layout": found.layout,
        "architecture": found.architecture,
        "config": describe(found.config),
        "report": describe(found.report),
        "obstacle": found.obstacle,
        "notes": found.source.notes,
        "tensors": {name: _tensor(tensor) for name, tensor in found.source.tensors.items()},
    }


@describe.register
def _plan(plan: Plan) -> dict[str, Any]:
    return _outline(plan) | {
        "tensors": [
            {
                "name": tensor.name,
                "dtype": tensor.dtype.name,
                "shape": tensor.shape,
                "file": file.name,
                "offset": offset,
            }
            | {"zeros": tensor.zeros, "sources": [part_of(tensor, part) for part in tensor.parts]}
            for file in plan.files
            for tensor, offset in file.placed()
        ]
    }


@describe.register
def _conversion(result: Conversion) -> dict[str, Any]:
    figures = {key: value for key, value in msgspec.structs.asdict(result).items() if key != "plan"}
    return _outline(result.plan) | figures | {"bytes_per_second": result.bytes_written / result.seconds}


@describe.register
def _verification(result: Verification) -> dict[str, Any]:
    tensors = result.plan.tensors
    return {key: describe(value) for key, value in msgspec.structs.asdict(result).items() if key != "plan"} | {
        "tensors": len(tensors),
        "elements": sum(prod(tensor.shape) for tensor in tensors),
        "checksums": len(result.plan.source.checksums),
        "projected_peak_rss": result.plan.budget.peak,
    }


def _source(checkpoint: Checkpoint) -> dict[str, Any]:
    return {"source": str(checkpoint.place), "format": checkpoint.format, "steps": checkpoint.steps}


def _tensor(tensor: Stored) -> dict[str, Any]:
    chunks = [
        {"file": str(c.file), "offset": c.offset, "shape": c.shape, "strides": c.strides, "origin": c.origin}
        for c in tensor.chunks
    ]
    return {"dtype": tensor.dtype.name, "shape": tensor.shape, "chunks": chunks}


def _outline(plan: Plan) -> dict[str, Any]:
    return _source(plan.source) | {
        "destination": plan.destination,
        "architecture": plan.architecture,
        "from": plan.from_layout,
        "to": plan.to_layout,
        "config": describe(plan.config),
        "report": describe(plan.report),
        "shards": [{"name": file.name, "size": file.size, "tensors": len(file.tensors)} for file in plan.files],
        "side_files": [file.name for file in plan.side_files],
        "tokenizer": plan.tokenizer,
        "max_memory": plan.budget.limit,
        "projected_peak_rss": plan.budget.peak,
        "workers": plan.budget.workers,
        "disk_needed": plan.disk_needed,
        "disk_free": plan.disk_free,
        "notes": plan.notes,
    }


def part_of(recipe: Recipe, part: Part) -> dict[str, Any]:
    """Where a part starts in its source, and what is done to it."""
    tensor, pair = part.tensor, part.pair
    chunks = tensor.chunks if isinstance(tensor, Stored) else ()
    starts = (
        (str(chunk.file), chunk.offset + inside.source.within(chunk.origin, chunk.strides)[0] * tensor.dtype.size)
        for chunk in chunks
        for inside in clip(pair, chunk.box)
    )
    file, offset = next(starts, (None, None))
    by_target, by_source = (
        sorted(
            (n for n, axis in enumerate(view.axes) if axis.size > 1),
            key=lambda n: (view.axes[n].base, -view.axes[n].step),
        )
        for view in (pair.target, pair.source)
    )
    steps = {
        f"join {len(chunks)} chunks": len(chunks) > 1,
        "slice": pair.size < prod(tensor.shape),
        "transpose": is_transposed(part),
        "permute": by_target != by_source and not is_transposed(part),
        f"cast from {tensor.dtype.name}": tensor.dtype != recipe.dtype,
    }
    transform = ", ".join(step for step, applies in steps.items() if applies) or "copy"
    return {"name": part.name, "file": file, "offset": offset, "transform": transform}

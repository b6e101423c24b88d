"""The summary of `verify`."""

from collections.abc import Iterator
from math import prod

from streamconv.core.names import fold
from streamconv.core.tensors import shown_shape
from streamconv.summaries import shared
from streamconv.summaries.screen import Section
from streamconv.support.text import counted
from streamconv.verbs.verify import Verification


def of_verification(result: Verification, verbose: bool) -> Iterator[Section]:
    """That the destination matches, and what its values show."""
    plan, values = result.plan, result.values
    tensors, paths = plan.tensors, [str(plan.destination), str(plan.source.place)]
    parameters = counted(sum(prod(shown_shape(tensor)) for tensor in tensors), "parameter")
    rest = "the other files" if plan.is_folder else "the header" + (" and the other files" if plan.side_files else "")
    compared = f"{parameters} in {counted(len(tensors), 'tensor')}, and {rest}"
    yield Section("Verified", [f"{plan.destination} matches {plan.source.place}: {compared}"], paths=paths)
    if plan.source.checksums:
        yield Section("Checksums", [f"all {len(plan.source.checksums):,} in the source are correct"])
    for title, field in (("NaN", "nan"), ("Infinite", "infinite")):
        counts = {name: getattr(found, field) for name, found in values.items() if getattr(found, field)}
        lines = fold((name, counted(count, "value")) for name, count in counts.items())
        total = f"{counted(sum(counts.values()), 'value')} in {counted(len(counts), 'tensor')}:"
        yield Section(title, [total, *lines] if len(lines) > 1 else lines or ["none"], essential=False)
    if any(part.tensor.dtype != tensor.dtype for tensor in tensors for part in tensor.parts) and not result.quantized:
        error, name = max(((found.largest_error, name) for name, found in values.items()), default=(0.0, ""))
        flushed = counted(sum(found.flushed_to_zero for found in values.values()), "value")
        where = f" in {name}" if error else ""
        yield Section("Cast", [f"largest rounding error {error:.6g}{where}; {flushed} rounded to zero"])
    yield Section("Quantized", _quantization_errors(result, verbose), condensed=True)
    yield from shared.notes(result.notes, paths)
    yield shared.done(result.seconds, result.peak_rss)


def _quantization_errors(result: Verification, verbose: bool) -> Iterator[str]:
    """For each type, the median and the worst of its tensors' errors."""
    types = {tensor.name: tensor.dtype.name for tensor in result.plan.tensors if tensor.name in result.quantized}
    for kind in dict.fromkeys(types.values()):
        errors = sorted((error.relative, name) for name, error in result.quantized.items() if types.get(name) == kind)
        (median, _), (worst, name) = errors[len(errors) // 2], errors[-1]
        figures = f"median {median:.2%}, worst {worst:.2%} in {name}"
        yield f"{counted(len(errors), 'tensor')} in {kind}, relative RMS error: {figures}"
    for name, error in result.quantized.items() if verbose else ():
        yield f"{name}: {types[name]}, relative RMS error {error.relative:.2%}, largest error {error.largest:.3g}"

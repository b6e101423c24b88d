"""The summary of `inspect`."""

from collections import Counter
from collections.abc import Iterator

from streamconv.core.names import fold
from streamconv.core.report import Report
from streamconv.core.tensors import shown_shape
from streamconv.layout.registry import NO_LAYOUT
from streamconv.model.quantization import KEY
from streamconv.summaries import shared
from streamconv.summaries.screen import Section
from streamconv.support.text import command_line, counted, file_size
from streamconv.verbs.inspect import Inspection

_MOST_DETAILS = 3


def of_inspection(found: Inspection, verbose: bool) -> Iterator[Section]:
    """What the source is, whether it can be converted, and its config and tensors."""
    source = found.source
    yield _verdict(found)
    yield shared.source(source, found.layout)
    yield _obstacle(found, verbose)
    if len(found.dtypes) > 1 or verbose:
        yield Section("Dtypes", _dtypes(found), essential=False)
    yield Section("Steps", (f"{step}: {source.steps[step]}" for step in reversed(source.steps)), essential=False)
    yield shared.config(found.config, verbose)
    shapes = ((name, f"{tensor.dtype.name} {list(shown_shape(tensor))}") for name, tensor in source.tensors.items())
    yield Section("Tensors", map(": ".join, shapes) if verbose else fold(shapes), essential=False)
    report = found.report or Report()
    # The zeros of a match that failed would never be written.
    yield from (each for each in shared.statuses(report, verbose) if each.title != "Zeros" or not found.refusal)
    yield from shared.notes(source.notes)
    has_unknown_names = found.layout == NO_LAYOUT or bool(report.missing and report.unexpected)
    if found.adapter_base is not None:
        command = command_line(["streamconv", "convert", "BASE", "DST", "--lora", str(source.folder)])
        entries = ["Merge it into the model that it was trained on (for QLoRA, the quantized one):", f"  {command}"]
        yield Section("Next", entries, form="code")
    elif has_unknown_names and found.architecture is None and found.kind in (None, "plain tensors"):
        yield shared.drafting(source.place, source.tensors.values())


def _verdict(found: Inspection) -> Section:
    amounts = found.dtypes
    sizes = Counter({name: amount.parameters for name, amount in amounts.items()})
    subject = found.architecture
    if found.adapter_base is not None:
        subject = f"a PEFT adapter for {found.adapter_base or 'an unnamed base model'}"
    what = shared.described(subject, sizes, sum(amount.tensors for amount in amounts.values()))
    if found.source.steps and not found.source.tensors:
        what = f"a training run with {counted(len(found.source.steps), 'step')}"
    return Section("Result", [what, *_quantization(found)])


def _quantization(found: Inspection) -> Iterator[str]:
    if found.quantization:
        settings = found.config[KEY].value if KEY in found.config else None
        bits = (f" to {n} bits" for n in (4, 8) if isinstance(settings, dict) and settings.get(f"load_in_{n}bit"))
        yield f"quantized{next(bits, '')} ({found.quantization})"


def _obstacle(found: Inspection, verbose: bool) -> Section:
    if found.refusal is None:
        return Section("Obstacle", [])
    cause, *rest = found.refusal.lines(None if verbose else _MOST_DETAILS, "-v shows all")
    return Section("Obstacle", [f"convert would refuse: {cause}", *rest], paths=[found.refusal.where])


def _dtypes(found: Inspection) -> Iterator[str]:
    for name, amount in found.dtypes.items():
        parameters, tensors = counted(amount.parameters, "parameter"), counted(amount.tensors, "tensor")
        yield f"{name}: {parameters}, {file_size(amount.bytes)}, in {tensors}"

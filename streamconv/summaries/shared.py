"""The sections that several verbs' summaries have."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.config import Basis, Value
from streamconv.core.names import fold
from streamconv.core.notes import Note
from streamconv.core.report import Report
from streamconv.core.tensors import Recipe, Tensor, shown_shape
from streamconv.layout.registry import GGUF, HF, NO_LAYOUT
from streamconv.summaries.screen import Section
from streamconv.support.text import command_line, counted, file_size, memory_size

_LONGEST_VALUE = 160  # enough for RoPE's scaling
_CONFIG_CHARACTERS = 200
_INCIDENTAL_NOTES = ("files", "memory")
_MATRICES_IN_A_LAYER = 4  # at least: two in the attention, and two in the MLP


def in_brackets(*facts: str | None, layout: str) -> str:
    """Facts about a source or a destination. Its layout is one only if the format does not imply it."""
    is_implied = layout.partition("-")[0] in (HF, GGUF, NO_LAYOUT) and not layout.endswith(".toml")
    return f"({', '.join(filter(None, [*facts, None if is_implied else f'layout {layout}']))})"


def source(checkpoint: Checkpoint, layout: str) -> Section:
    """Where the weights are, and in which format."""
    place, size = str(checkpoint.place), file_size(sum(file.size for file in checkpoint.files))
    return Section("Source", [f"{place} {in_brackets(checkpoint.format, size, layout=layout)}"], paths=[place])


def model(architecture: str | None, tensors: Iterable[Tensor | Recipe]) -> str:
    """The architecture, the size and the dtypes of these tensors."""
    sizes, count = Counter[str](), 0
    for tensor in tensors:
        sizes[tensor.dtype.name] += prod(shown_shape(tensor))
        count += 1
    return described(architecture, sizes, count)


def described(architecture: str | None, sizes: Counter[str], tensors: int) -> str:
    """The same, from the number of values in each dtype. An integer may be several packed parameters."""
    dtypes = [name for name, _ in sizes.most_common()]
    noun = "stored value" if dtypes and "int" in dtypes[0] else "parameter"
    amount = f"{counted(sizes.total(), noun)} in {counted(tensors, 'tensor')}"
    return ", ".join([architecture or "unknown architecture", amount, *dtypes])


def as_json(value: object, verbose: bool = False, longest: int = _LONGEST_VALUE) -> str:
    """A config value. Unless it is `verbose`, a long one is cut."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if verbose or len(text) <= longest else f"{text[:longest]}..."


def config(values: Mapping[str, Value], verbose: bool) -> Section:
    """Each value with its origin; or in short, what the user has set and then some others, numbers first."""
    if verbose:
        lines = (f"{f'{key} = {as_json(each.value, verbose)}':<43} {each.origin}" for key, each in values.items())
        return Section("Config", lines, form="code")

    def rank(key: str) -> int:
        is_a_size = type(values[key].value) in (int, float) and not key.endswith("_id")
        return 0 if values[key].basis is Basis.SET else 1 if is_a_size else 2

    shown, room = list[str](), _CONFIG_CHARACTERS
    for key in sorted((key for key, each in values.items() if each.basis is not Basis.ASSUMED), key=rank):
        setting = f"{key} = {as_json(values[key].value)}"
        if (room := room - len(setting)) < 0 and shown:
            break
        shown.append(setting)
    if shown and (rest := len(values) - len(shown)):
        shown.append(f"and {rest:,} more")
    return Section("Config", [", ".join(shown)] if shown else [], essential=False, condensed=bool(values))


def tensor_list(title: str, remarks: Mapping[str, str], verbose: bool) -> Section:
    """Tensors with their remarks. In short, many that share a remark become one entry, so that no remark is lost."""
    if verbose:
        return Section(title, fold(remarks.items()))
    by_remark: dict[str, list[str]] = {}
    for name, remark in remarks.items():
        by_remark.setdefault(remark, []).append(name)
    entries, is_condensed = [], False
    for remark, names in by_remark.items():
        folded = fold((name, "") for name in names)
        subject = " and ".join(folded)
        if len(folded) > 2:
            subject, is_condensed = f"{counted(len(names), 'tensor')}, such as {folded[0]} and {folded[-1]}", True
        entries.append(f"{subject}: {remark}" if remark else subject)
    return Section(title, entries, condensed=is_condensed)


def statuses(report: Report, verbose: bool) -> Iterator[Section]:
    """The tensors that are not simply copied or rearranged."""
    ties = fold((name, f"shares the weights of {original}") for name, original in report.tied.items())
    yield Section("Tied", ties, essential=False)
    yield tensor_list("Dropped", report.dropped, verbose)
    yield tensor_list("Zeros", report.zeroed, verbose)


def notes(given: Sequence[Note], paths: Sequence[str] = ()) -> Iterator[Section]:
    """The notes that bear on the result, and then those on other files and on memory, which may be cut."""
    main = [note for note in given if note.kind not in _INCIDENTAL_NOTES]
    yield Section("Notes", main, paths=paths)
    rest = (note for note in given if note.kind in _INCIDENTAL_NOTES)
    yield Section("" if main else "Notes", rest, essential=False, paths=paths)


def done(seconds: float, peak_rss: int) -> Section:
    """The time and the memory that a verb took."""
    return Section("Done", [f"{seconds:.2f} s, peak RSS {memory_size(peak_rss)}"])


def drafting(where: object, tensors: Iterable[Tensor]) -> Section:
    """How to give unknown names a layout, if these tensors could be a language model.

    Such a model is mostly matrices, and its embedding and every layer's projections share one size: its width.
    """
    sizes, balance = Counter[int](), 0
    for tensor in tensors:
        shape = shown_shape(tensor)
        if len(shape) == 2:
            sizes.update(set(shape))
        balance += (len(shape) == 2) - (len(shape) > 3)
    if balance <= 0 or max(sizes.values()) <= _MATRICES_IN_A_LAYER:
        return Section("Next", [])
    entries = [
        "If this is a language model, draft a layout, then convert with --from mine.toml:",
        f"  {command_line(['streamconv', 'layouts', '--draft', str(where)])} > mine.toml",
    ]
    return Section("Next", entries, form="code")

"""Which tensor of one side is which of the other's, where they name or arrange the same weights differently."""

from collections import Counter
from collections.abc import Mapping
from math import prod
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from streamconv.architectures.tables import HEAD
from streamconv.core.names import fold
from streamconv.core.notes import Note
from streamconv.core.tensors import Recipe, copy_of
from streamconv.diffing.sides import Side, is_known, own_tensors, quantizer
from streamconv.hf import catalogue
from streamconv.hf.catalogue.in_memory import as_in_memory
from streamconv.model.kinds import HeldWeights, Model
from streamconv.model.quantization.pairing import FOR_ACTIVATIONS


class Table(Struct, kw_only=True):
    """One side's tensors of one model or component, as they are brought to the other's names."""

    label: str
    model: Model
    tensors: dict[str, Recipe]
    prefix: str = ""  # that its names were given
    ties: dict[str, str] = {}  # the names that it was given because the other has them, and their originals
    zeros: list[str] = []  # biases that it lacks, and was given as zeros
    notes: list[Note] = []

    def beyond(self, other: "Table") -> list[str]:
        return [name for name in self.tensors if name not in other.tensors]


class Meeting(Struct, frozen=True):
    """Both sides' tensors under common names. A component's have its folder in front."""

    a: dict[str, Recipe] = {}
    b: dict[str, Recipe] = {}
    untied: set[str] = set()  # the folders in which one side's tied weights stand against the other's copies
    zeros: dict[str, str] = {}  # name: the side that has no such bias, and so computes with zeros
    notes: list[Note] = []


def meet(a: Side, b: Side) -> Meeting:
    meeting = Meeting()
    for folder in a.parts | b.parts:
        tables = {
            side.label: Table(label=side.label, model=part, tensors=own_tensors(part))
            for side in (a, b)
            if (part := side.parts.get(folder))
        }
        if len(tables) == 2:
            _add_activation_scales(*tables.values())
            _align(*tables.values())
        for label, table in tables.items():
            own = meeting.a if label == a.label else meeting.b
            own.update({folder + name: recipe for name, recipe in table.tensors.items()})
            meeting.zeros.update({folder + name: label for name in table.zeros})
            meeting.notes.extend(note.about(folder) for note in table.notes)
            if table.ties:
                meeting.untied.add(folder)
                ties = fold((folder + name, f"to {folder}{original}") for name, original in table.ties.items())
                meeting.notes.extend(
                    Note("names", f"Tied in {label}, and stored apart in the other: {line}") for line in ties
                )
    return meeting


def _add_activation_scales(a: Table, b: Table) -> None:
    """Dequantizing drops them, but two quantized models that differ in them compute differently."""
    if not (quantizer(a.model) and quantizer(b.model)):
        return
    for table in (a, b):
        source = table.model.source
        scales = (name for name, fate in source.report.fates.items() if fate == FOR_ACTIVATIONS)
        table.tensors.update({name: copy_of(name, source.checkpoint.tensors[name]) for name in scales})


def _align(a: Table, b: Table) -> None:
    """Each step is tried both ways round, and only while some names have no counterpart."""
    both_are_known = is_known(a.model) and is_known(b.model)
    steps = [_add_prefix, _drop_buffers, _rename_as_in_memory, _add_ties]
    for step in [_add_ties, _add_zero_biases] if both_are_known else steps:
        for table, other in ((b, a), (a, b)):
            if table.tensors.keys() != other.tensors.keys():
                step(table, other)


def _add_prefix(table: Table, other: Table) -> None:
    """Give it a prefix, such as `transformer.`, that it lacks throughout and with which most names are the other's."""
    own, counts = set(table.beyond(other)), Counter[str]()
    for name in other.beyond(table):
        ends = (at + 1 for at, letter in enumerate(name[:200]) if letter == ".")
        counts.update(name[:end] for end in ends if name[end:] in own)
    for prefix, count in counts.most_common(1):
        if 2 * count > len(table.tensors) and not any(name.startswith(prefix) for name in table.tensors):
            table.tensors = {prefix + name if name in own else name: recipe for name, recipe in table.tensors.items()}
            table.prefix = prefix
            table.notes.append(
                Note("names", f"{table.label}'s names are given the prefix `{prefix}`, which {other.label}'s have.")
            )


def _class_config(table: Table, other: Table) -> dict[str, Any] | None:
    """The config that names its class. Plain tensors borrow the other side's."""
    for model in (table.model, other.model):
        document = model.document if isinstance(model, HeldWeights) else model.source.document
        if document is not None:
            return None if "auto_map" in document else document
    return None


def _fit(document: dict[str, Any] | None, tensors: Mapping[str, Recipe], *, library: bool) -> catalogue.Fit | None:
    shapes = {name: recipe.shape for name, recipe in tensors.items()}
    return catalogue.fit(document, shapes, library=library, quantized=False) if document else None


def _drop_buffers(table: Table, other: Table) -> None:
    """Leave out what the class computes for itself and older files store, such as BERT's `position_ids`."""
    extras = table.beyond(other)
    fit = _fit(_class_config(table, other), table.tensors, library=False) if extras else None
    buffers = [name for name in extras if fit and name in fit.dropped]
    for name in buffers:
        del table.tensors[name]
    lines = fold((name, "") for name in buffers)
    table.notes += [
        Note("names", f"Left out of {table.label}, as a buffer that the model computes: {line}") for line in lines
    ]


def _rename_as_in_memory(table: Table, other: Table) -> None:
    """Match what transformers renames or fuses as it loads: `gamma` and `weight`, or experts apart and stacked."""
    ours, theirs = (_in_memory(one, another) for one, another in ((table, other), (other, table)))
    common = ours.keys() & theirs.keys()
    for side, landed in ((table, ours), (other, theirs)):
        used = {source for name in common for source in landed[name][1]}
        side.tensors = {name: recipe for name, recipe in side.tensors.items() if name not in used}
        # Every share of a tensor that is split takes its place, whether or not the other side has that share.
        side.tensors.update({name: recipe for name, (recipe, sources) in landed.items() if sources[0] in used})
    if common:
        table.notes.append(
            Note("names", "Tensors that they name or fuse differently meet as transformers holds them in memory.")
        )


def _in_memory(table: Table, other: Table) -> dict[str, tuple[Recipe, list[str]]]:
    document, extras = _class_config(table, other), table.beyond(other)
    fit = _fit(document, table.tensors, library=True) if extras and other.beyond(table) else None
    if document is None or fit is None:
        return {}
    landed = as_in_memory(fit.model_class, document, {name: table.tensors[name] for name in extras})
    takes_anothers_name = any(name in table.tensors and name not in sources for name, (_, sources) in landed.items())
    return {} if takes_anothers_name else landed


def _add_ties(table: Table, other: Table) -> None:
    """Give it each tied weight that it stores once, under every name by which the other has it."""
    for copy, original in _ties(table, other).items():
        for absent, stored in ((copy, original), (original, copy)):  # either one of a pair may be the stored one
            if absent in other.tensors and absent not in table.tensors and stored in table.tensors:
                table.tensors[absent] = table.tensors[stored]
                table.ties[absent] = stored


def _ties(table: Table, other: Table) -> Mapping[str, str]:
    if is_known(table.model) and table.model.layout:
        return {HEAD: table.model.layout.architecture.embedding}  # a known model lacks its head only if that is tied
    if not other.beyond(table):
        return {}
    metadata = table.model.source.checkpoint.metadata  # where safetensors' save_model names what it left out
    recorded = {table.prefix + copy: table.prefix + original for copy, original in metadata.items()}
    fit = _fit(_class_config(table, other), other.tensors | table.tensors, library=True)
    return {**recorded, **(fit.ties if fit else {})}


def _add_zero_biases(table: Table, other: Table) -> None:
    """A layer without a bias computes as one with zeros, so a Qwen2 may be the same model as a Llama with biases."""
    for name in other.beyond(table):
        if name.endswith(".bias") and name.removesuffix("bias") + "weight" in table.tensors:
            bias = other.tensors[name]
            table.tensors[name] = replace(bias, parts=(), zeros=prod(bias.shape))
            table.zeros.append(name)

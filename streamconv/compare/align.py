"""Which tensor of one side is which of the other's, where they name or arrange the same weights differently."""

import re
from collections.abc import Collection, Mapping
from itertools import permutations
from math import prod

from msgspec import Struct
from msgspec.structs import replace

from streamconv.architectures.base import HEAD
from streamconv.compare.sides import Side, fits_its_class, own_tensors
from streamconv.core.names import fold
from streamconv.core.notes import Note
from streamconv.core.prefixes import find_prefix
from streamconv.core.tensors import Recipe, copy_of, shapes_of
from streamconv.hf import catalogue
from streamconv.model.model import Model
from streamconv.transforms.dequantize.find_scales import FOR_ACTIVATIONS

# Published folders may lack these, and loading then makes random ones. Inference reads none: they serve training, and
# a decoder attends to its encoder's states and not to their pooling. Heads for pretraining do read the first two.
_IDLE = re.compile(
    r"(^|\.)(masked_spec_embed$|mask_token$|auxiliary_head\.|denoising_class_embed\.)|^encoder\.pooler\."
)
_MASKING_HEADS = ("PreTraining", "MaskedImageModeling")
_LOGITS_BIAS = "final_logits_bias"  # of BART and its relatives, which start it at zero


class _Tensors(Struct, kw_only=True):
    """One side's tensors of one model or component, as they are brought to the other's names."""

    label: str
    model: Model
    tensors: dict[str, Recipe]
    prefix: str = ""  # that its names were given
    ties: dict[str, str] = {}  # the names that it was given because the other has them, and their originals
    zeros: list[str] = []  # biases that it lacks, and was given as zeros
    notes: list[Note] = []

    def beyond(self, other: "_Tensors") -> list[str]:
        return [name for name in self.tensors if name not in other.tensors]

    def leave_out(self, names: Collection[str], reason: str) -> None:
        for name in names:
            del self.tensors[name]
        lines = fold((name, "") for name in names)
        self.notes.extend(Note("names", f"Left out of {self.label}, {reason}: {line}") for line in lines)


class Alignment(Struct, frozen=True):
    """Both sides' tensors under common names. A component's have its folder in front."""

    a: dict[str, Recipe] = {}
    b: dict[str, Recipe] = {}
    untied: set[str] = set()  # the folders in which one side's tied weights stand against the other's copies
    zeros: dict[str, str] = {}  # name: the side that has no such bias, and so computes with zeros
    notes: list[Note] = []


def align(a: Side, b: Side) -> Alignment:
    """Bring both sides' tensors under common names."""
    aligned = Alignment()
    for folder in a.model.parts | b.model.parts:
        tables = {
            side.label: _Tensors(label=side.label, model=part, tensors=own_tensors(part))
            for side in (a, b)
            if (part := side.model.parts.get(folder))
        }
        if len(tables) == 2:
            _add_activation_scales(*tables.values())
            for table, other in permutations(tables.values()):
                _drop_unused(table, other)
            _align(*tables.values())
        for label, table in tables.items():
            own = aligned.a if label == a.label else aligned.b
            own.update({folder + name: recipe for name, recipe in table.tensors.items()})
            aligned.zeros.update({folder + name: label for name in table.zeros})
            aligned.notes.extend(note.about(folder) for note in table.notes)
            if table.ties:
                aligned.untied.add(folder)
                ties = fold((folder + name, f"to {folder}{original}") for name, original in table.ties.items())
                aligned.notes.extend(
                    Note("names", f"Tied in {label}, and stored apart in the other: {line}") for line in ties
                )
    return aligned


def _add_activation_scales(a: _Tensors, b: _Tensors) -> None:
    """Dequantizing drops them, but two quantized models that differ in them compute differently."""
    if not (a.model.source.quantizer and b.model.source.quantizer):
        return
    for table in (a, b):
        source = table.model.source
        scales = (name for name, status in source.report.statuses.items() if status == FOR_ACTIVATIONS)
        table.tensors.update({name: copy_of(name, source.checkpoint.tensors[name]) for name in scales})


def _drop_unused(table: _Tensors, other: _Tensors) -> None:
    """Leave out what its class never uses: a pooler, another task's head, layers for multi-token prediction."""
    model = table.model
    is_as_stored = model.source.quantized or model.source.keeps_names
    if not fits_its_class(model) or is_as_stored or table.tensors.keys() <= model.weight_names.keys():
        return
    # Where no config names the class, another might use every tensor.
    named = (each.model_class for each in (model, other.model) if each.hf_config and each.hf_config.model_class)
    model_class = next(named, None)
    if model_class is None or model.hf_config is None or model.model_type != other.model.model_type:
        return
    binding = catalogue.Binding(model_class, model.hf_config, shapes_of(table.tensors))
    table.leave_out(binding.ignored, f"as {model_class} does not use it")


def _align(a: _Tensors, b: _Tensors) -> None:
    """Each step is tried both ways round, and only while some names have no counterpart."""
    both_are_known = a.model.architecture and b.model.architecture
    steps = [_add_prefix, _add_zero_biases, _drop_buffers, _rename_as_in_memory, _add_ties, _drop_idle_weights]
    for step in [_add_ties, _add_zero_biases] if both_are_known else steps:
        for table, other in ((b, a), (a, b)):
            if table.tensors.keys() != other.tensors.keys():
                step(table, other)


def _add_prefix(table: _Tensors, other: _Tensors) -> None:
    """Give it a prefix, such as `transformer.`, that it lacks throughout and with which most names are the other's."""
    own = set(table.beyond(other))
    prefix, count = find_prefix(other.beyond(table), own.__contains__)
    if 2 * count > len(table.tensors) and not any(name.startswith(prefix) for name in table.tensors):
        table.tensors = {prefix + name if name in own else name: recipe for name, recipe in table.tensors.items()}
        table.prefix = prefix
        note = f"{table.label}'s names are given the prefix `{prefix}`, which {other.label}'s have."
        table.notes.append(Note("names", note))


def _binding(table: _Tensors, other: _Tensors, tensors: Mapping[str, Recipe]) -> catalogue.Binding:
    """These tensors, bound to the side's class. Plain tensors borrow the other side's."""
    for model in (table.model, other.model):
        if config := model.hf_config or model.source.hf_config:
            if config.has_custom_code:
                break
            model_class = catalogue.bind(model.model_class, config, shapes_of(table.tensors)).model_class
            return catalogue.Binding(model_class, config, shapes_of(tensors))
    return catalogue.Binding(None, {}, {})


def _drop_buffers(table: _Tensors, other: _Tensors) -> None:
    """Leave out what the class computes for itself and older files store, such as BERT's `position_ids`."""
    extras = set(table.beyond(other))
    buffers = [name for name in _binding(table, other, table.tensors).buffers if name in extras] if extras else []
    table.leave_out(buffers, "as a buffer that the model computes")


def _drop_idle_weights(table: _Tensors, other: _Tensors) -> None:
    if fits_its_class(other.model) and not str(other.model.model_class).endswith(_MASKING_HEADS):
        table.leave_out(list(filter(_IDLE.search, table.beyond(other))), "as inference does not use it")


def _rename_as_in_memory(table: _Tensors, other: _Tensors) -> None:
    """Match what transformers renames or fuses as it loads: `gamma` and `weight`, or experts apart and stacked."""
    ours, theirs = (_in_memory(one, another) for one, another in ((table, other), (other, table)))
    common = ours.keys() & theirs.keys()
    for side, loaded in ((table, ours), (other, theirs)):
        used = {source for name in common for source in loaded[name][1]}
        side.tensors = {name: recipe for name, recipe in side.tensors.items() if name not in used}
        # Every share of a tensor that is split takes its place, whether or not the other side has that share.
        side.tensors.update({name: recipe for name, (recipe, sources) in loaded.items() if sources[0] in used})
    if common:
        note = "Tensors that they name or fuse differently are compared as transformers holds them in memory."
        table.notes.append(Note("names", note))


def _in_memory(table: _Tensors, other: _Tensors) -> dict[str, tuple[Recipe, list[str]]]:
    extras = {name: table.tensors[name] for name in table.beyond(other)}
    loaded = _binding(table, other, extras).in_memory(extras) if extras and other.beyond(table) else {}
    takes_anothers_name = any(name in table.tensors and name not in sources for name, (_, sources) in loaded.items())
    return {} if takes_anothers_name else loaded


def _add_ties(table: _Tensors, other: _Tensors) -> None:
    """Give it each tied weight that it stores once, under every name by which the other has it."""
    for copy, original in _ties(table, other).items():
        for absent, stored in ((copy, original), (original, copy)):  # either one of a pair may be the stored one
            if absent in other.tensors and absent not in table.tensors and stored in table.tensors:
                table.tensors[absent] = table.tensors[stored]
                table.ties[absent] = stored


def _ties(table: _Tensors, other: _Tensors) -> Mapping[str, str]:
    if table.model.architecture:
        return {HEAD: table.model.architecture.embedding}  # a known model lacks its head only if that is tied
    if not other.beyond(table):
        return {}
    metadata = table.model.source.checkpoint.metadata  # where safetensors' save_model names what it left out
    recorded = {table.prefix + copy: table.prefix + original for copy, original in metadata.items()}
    return recorded | _binding(table, other, other.tensors | table.tensors).stored_ties


def _add_zero_biases(table: _Tensors, other: _Tensors) -> None:
    """A layer without a bias computes as one with zeros, so a Qwen2 may be the same model as a Llama with biases."""
    both_are_known = table.model.architecture and other.model.architecture  # other classes start a bias at random
    for name in other.beyond(table):
        is_of_a_layer = name.endswith(".bias") and name.removesuffix("bias") + "weight" in table.tensors
        if name == _LOGITS_BIAS or (both_are_known and is_of_a_layer):
            bias = other.tensors[name]
            table.tensors[name] = replace(bias, parts=(), zeros=prod(bias.shape))
            table.zeros.append(name)

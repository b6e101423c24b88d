"""Which tensor of one side is which of the other's, where they name or arrange the same weights differently."""

from collections.abc import Collection, Mapping
from itertools import permutations
from math import prod

from msgspec import Struct
from msgspec.structs import replace

from streamconv.architectures.base import HEAD
from streamconv.compare.computed_tables import Implied, computed_table
from streamconv.compare.sides import Side, fits_its_class, own_tensors
from streamconv.core import reshape
from streamconv.core.names import fold
from streamconv.core.notes import Note
from streamconv.core.prefixes import find_prefix
from streamconv.core.tensors import Recipe, copy_of, shapes_of
from streamconv.hf import catalogue
from streamconv.hf.quirks import LOGITS_BIAS, TRAINING_ONLY
from streamconv.model.model import Model
from streamconv.model.quantization import FOR_ACTIVATIONS

_ENCODERS_POOLER = "encoder.pooler."  # a decoder attends to its encoder's states, and not to their pooling
_MASKING_HEADS = ("PreTraining", "MaskedImageModeling")
_A_BUFFER = "because the model computes this buffer"


class _Tensors(Struct, kw_only=True):
    """One side's tensors of one model or component, as they are brought to the other's names."""

    label: str
    model: Model
    tensors: dict[str, Recipe]
    prefix: str = ""  # that its names were given
    ties: dict[str, str] = {}  # the names that it was given because the other has them, and their originals
    implied: dict[str, Implied] = {}  # what it computes with, for tensors that only the other stores
    unchecked: list[str] = []  # tables that only it stores, and whose formula is not known
    unused: dict[str, str] = {}  # what its class does not use, each with that class
    notes: list[Note] = []

    def beyond(self, other: "_Tensors") -> list[str]:
        return [name for name in self.tensors if name not in other.tensors and name not in other.implied]

    def leave_out(self, names: Collection[str], reason: str) -> None:
        for name in names:
            del self.tensors[name]
        lines = fold((name, "") for name in names)
        self.notes.extend(Note("names", f"Not compared in {self.label}, {reason}: {line}") for line in lines)


class Alignment(Struct, frozen=True):
    """Both sides' tensors under common names. A component's have its folder in front."""

    a: dict[str, Recipe] = {}
    b: dict[str, Recipe] = {}
    untied: set[str] = set()  # the folders in which one side's tied weights stand against the other's copies
    implied: dict[str, Implied] = {}  # for a tensor that one side stores, what the other computes with
    unchecked: set[str] = set()  # tables that one side stores, and that the other computes in an unknown way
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
                _find_unused(table, other)
            _align(*tables.values())
        for label, table in tables.items():
            own = aligned.a if label == a.label else aligned.b
            own.update({folder + name: recipe for name, recipe in table.tensors.items()})
            aligned.implied.update({folder + name: each for name, each in table.implied.items()})
            aligned.unchecked.update(folder + name for name in table.unchecked)
            aligned.notes.extend(note.about(folder) for note in table.notes)
            if table.ties:
                aligned.untied.add(folder)
                ties = fold((folder + name, f"to {folder}{original}") for name, original in table.ties.items())
                aligned.notes.extend(
                    Note("names", f"Tied in {label}, but stored separately in the other model: {line}") for line in ties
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


def _find_unused(table: _Tensors, other: _Tensors) -> None:
    """Find what its class never uses: a pooler, another task's head, layers for multi-token prediction."""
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
    table.unused = dict.fromkeys(binding.ignored, model_class)
    table.leave_out([name for name in binding.buffers if name in table.unused], _A_BUFFER)


def _align(a: _Tensors, b: _Tensors) -> None:
    """Each step is tried both ways round, and only while some names have no counterpart."""
    if a.model.architecture and b.model.architecture:
        steps = [_drop_unused, _add_ties, _add_zero_biases]
    else:
        steps = [_add_prefix, _drop_unused, _add_zero_biases, _match_buffers, _rename_as_in_memory, _add_ties]
        steps.append(_drop_idle_weights)
    for step in steps:
        for table, other in ((b, a), (a, b)):
            if table.tensors.keys() != other.tensors.keys():
                step(table, other)
    _transpose_experts(b, a)


def _add_prefix(table: _Tensors, other: _Tensors) -> None:
    """Give it a prefix, such as `transformer.`, that it lacks throughout and with which most names are the other's."""
    own, used = set(table.beyond(other)), [name for name in table.tensors if name not in table.unused]
    prefix, count = find_prefix(other.beyond(table), own.__contains__)
    if 2 * count > len(used) and not any(name.startswith(prefix) for name in table.tensors):
        table.tensors = {prefix + name if name in own else name: recipe for name, recipe in table.tensors.items()}
        table.prefix = prefix
        note = f"The prefix `{prefix}` is added to {table.label}'s tensor names, to match {other.label}'s."
        table.notes.append(Note("names", note))


def _drop_unused(table: _Tensors, other: _Tensors) -> None:
    """Only if the other lacks them. Another class may load both folders, and compute with what both store."""
    if names := [name for name in table.beyond(other) if name.removeprefix(table.prefix) in table.unused]:
        table.leave_out(names, f"because {next(iter(table.unused.values()))} does not use it")


def _binding(table: _Tensors, other: _Tensors, tensors: Mapping[str, Recipe]) -> catalogue.Binding:
    """These tensors, bound to the side's class. Plain tensors borrow the other side's."""
    for model in (table.model, other.model):
        if config := model.hf_config or model.source.hf_config:
            if config.has_custom_code:
                break
            model_class = catalogue.bind(model.model_class, config, shapes_of(table.tensors)).model_class
            return catalogue.Binding(model_class, config, shapes_of(tensors))
    return catalogue.Binding(None, {}, {})


def _match_buffers(table: _Tensors, other: _Tensors) -> None:
    """Of the tensors that a class can compute, leave out those that it does not load, such as BERT's `position_ids`.

    One that it loads must be what the other has: its own copy under another name, or else what it computes.
    """
    if not (extras := set(table.beyond(other))):
        return
    binding = _binding(table, other, table.tensors)
    if not (buffers := [name for name in binding.buffers if name in extras]):
        return
    ignored = {*binding.ignored, *filter(TRAINING_ONLY.search, buffers)}
    theirs = _binding(other, table, other.tensors)
    table.leave_out([name for name in buffers if name in ignored], _A_BUFFER)
    copies = {theirs.name_of(name): name for name in reversed(theirs.buffers)}
    config = other.model.hf_config or table.model.hf_config
    for name in (name for name in buffers if name not in ignored):
        if copy := copies.get(binding.name_of(name)):  # transformers 4 stored ESM's `inv_freq` in every layer
            other.tensors[name] = other.tensors[copy]
        elif config and (implied := computed_table(config, name, table.tensors[name])):
            other.implied[name] = implied
        else:
            table.unchecked.append(name)


def _drop_idle_weights(table: _Tensors, other: _Tensors) -> None:
    """Published folders may lack these, and loading then makes random ones."""
    if fits_its_class(other.model) and not str(other.model.model_class).endswith(_MASKING_HEADS):
        idle = [name for name in table.beyond(other) if TRAINING_ONLY.search(name) or name.startswith(_ENCODERS_POOLER)]
        table.leave_out(idle, "because inference does not use it")


def _transpose_experts(table: _Tensors, other: _Tensors) -> None:
    """Turn the stacks of experts that the class loads either way round, as Qwen3-VL's, to the other's shape."""
    turned = []
    for name, ours in table.tensors.items():
        shape = other.tensors[name].shape if name in other.tensors else ()
        is_turned = len(shape) == 3 and shape != ours.shape == (shape[0], shape[2], shape[1])
        if is_turned and not ours.dtype.is_packed and _binding(table, other, {name: ours}).may_be_transposed(name):
            table.tensors[name] = reshape.each_transposed(ours)
            turned.append((name, ""))
    table.notes.extend(
        Note("names", f"Transposed in {table.label}, as transformers does on loading: {line}") for line in fold(turned)
    )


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
        note = (
            "Tensors that A and B name or fuse differently are compared in the form that transformers loads them into."
        )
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
        if name == LOGITS_BIAS or (both_are_known and is_of_a_layer):
            bias = other.tensors[name]
            table.implied[name] = Implied(replace(bias, parts=(), zeros=prod(bias.shape)))

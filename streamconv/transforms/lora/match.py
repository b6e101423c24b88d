"""Find a place in the base for every tensor of an adapter."""

from __future__ import annotations

import re
from math import prod

from msgspec.structs import replace

from streamconv.architectures.base import HEAD
from streamconv.core import reshape
from streamconv.core.dtypes import CAST_TARGETS, DType
from streamconv.core.ops.lora import HIGHEST_RANK
from streamconv.core.report import Report, Statuses, TensorStatus, marked
from streamconv.core.views import Shape
from streamconv.errors import MismatchError
from streamconv.hf.catalogue import Slot
from streamconv.hf.linear_layers import CONV1D_NAME, is_conv1d, unsloth_expert
from streamconv.hf.quirks import Quirk
from streamconv.model.adapter.keys import PREFIX, Factors, SavedTensor, TrainedTokens
from streamconv.model.adapter.open_adapter import Adapter
from streamconv.model.model import Model
from streamconv.transforms.lora.base import LoraBase, is_in_a_layer
from streamconv.transforms.lora.edits import LoraProduct, TensorEdit

_BEFORE_PEFT_0_19 = re.compile(r"$|0\.([0-9]|1[0-8])\.")  # which took every stack for (experts, in, out)
_BORROWED = "this layer reuses the keys and values of an earlier layer"
_UNSCALED = (
    "this embedding is scaled, which PEFT takes into account only since 0.18, and the adapter's config has no "
    "peft_version"
)


def best_match(model: Model, adapter: Adapter, *, converts_any_dtype: bool) -> AdapterMatch:
    """Match the adapter with the whole model, or else with the one language model inside it that it fits.

    If it fits none, the result is the match that found the most of its tensors, whose faults say the most.
    """
    whole = AdapterMatch(LoraBase(model, adapter), adapter, converts_any_dtype=converts_any_dtype)
    if not whole.report.unexpected:
        return whole
    bases = (LoraBase(model, adapter, submodel) for submodel in whole.base.submodels)
    matches = [AdapterMatch(base, adapter, converts_any_dtype=converts_any_dtype) for base in bases]
    fitting = {frozenset(each.edits): each for each in matches if not each.report.problems()}
    if len(fitting) > 1:
        modules = " and ".join(each.base.submodel.removesuffix(".") for each in fitting.values())
        cause = (
            f"the adapter matches both {modules} in {model.source.where}, and streamconv cannot tell which one it was "
            "trained on"
        )
        advice = (
            f"Rename the adapter's tensors: replace the `model` that follows `{PREFIX}` with the path of the right "
            "module."
        )
        raise MismatchError(adapter.checkpoint.place, cause, advice)
    return min(fitting.values() or [whole, *matches], key=lambda each: len(each.report.unexpected))


class AdapterMatch:
    """Matches an adapter's tensors with the base's.

    `edits` are by name in memory, and `report` by the adapter's keys. Faults are in the report, and are not raised.
    """

    def __init__(self, base: LoraBase, adapter: Adapter, *, converts_any_dtype: bool) -> None:
        self.base, self._settings, self._converts_any_dtype = base, adapter.settings, converts_any_dtype
        self._quirks = base.config.quirks
        self.edits: dict[str, TensorEdit] = {}
        self._statuses: Statuses = (
            marked(TensorStatus.MAPPED, adapter.checkpoint.tensors.keys()) | adapter.contents.statuses
        )
        for saved in adapter.contents.saved:
            self._place_saved(saved)
        for tokens in adapter.contents.tokens:
            self._place_tokens(tokens)
        placed = [(each, *found) for each in adapter.contents.factors if (found := self._weight_for(each))]
        self._stacks = [
            (factors, self._shape(name))
            for factors, name, _ in placed
            if self._is_stack(factors, name) and not base.binding.may_be_transposed(name)
        ]
        for factors, name, path in placed:
            self._place_factors(factors, name, path)
        self.report = Report(self._statuses)

    def _find(self, given: str, keys: list[str], replacement: DType | None = None) -> str | None:
        """The name in memory, if the base has the tensor, and stores it so that it can be changed.

        `replacement` is the dtype of the tensor that takes its place whole, if one does.
        """
        name = self.base.name_of(given)
        slot = self.base.slot(name) if name else None
        if name and slot is None and self.base.binding.is_borrowed(name):
            self._statuses |= marked(TensorStatus.DROPPED, dict.fromkeys(keys, _BORROWED))
        elif slot is None:
            self._statuses |= marked(TensorStatus.UNEXPECTED, dict.fromkeys(keys, "the base model has no such tensor"))
        elif why := self._why_unchangeable(slot, replacement):
            self._statuses |= marked(TensorStatus.UNREADABLE, dict.fromkeys(keys, why))
        else:
            return name
        return None

    def _why_unchangeable(self, slot: Slot, replacement: DType | None) -> str | None:
        stored = [slot.stored] if slot.stored else [share.stored for share in slot.shares]
        if not stored:
            return (
                "transformers rearranges the base model's tensor on loading, in a way that streamconv does not support"
            )
        for dtype in {self.base.model.tensors[name].dtype for name in stored} - {replacement}:
            if replacement and not (dtype.floating and replacement.floating):
                return f"has dtype {replacement.name}, but the base model's tensor has {dtype.name}"
            if not dtype.floating:
                return f"the base model's tensor has dtype {dtype.name}, so it is probably quantized"
            if dtype not in CAST_TARGETS.values() and not self._converts_any_dtype:
                return f"the base model's tensor has dtype {dtype.name}, so merging needs --dtype"
        return None

    def _change(self, name: str, **changes: object) -> None:
        self.edits[name] = replace(self.edits.get(name, TensorEdit()), **changes)

    def _stored_shape(self, name: str) -> Shape:
        slot = self.base.slot(name)
        assert slot is not None
        return slot.shape

    def _shape(self, name: str) -> Shape:
        """Once it is replaced, or a tensor that it is tied to is."""
        edits = [self.edits[each] for each in self.base.tied_with(name) if each in self.edits]
        shared = next((edit.shared for edit in edits if edit.shared), None)
        tokens = next((edit.tokens for edit in edits if edit.tokens), None)
        own = self.edits[name].own if name in self.edits else None
        return TensorEdit(shared=shared, own=own, tokens=tokens).shape(self._stored_shape(name))

    def _may_grow(self, name: str) -> bool:
        """Whether its rows are the vocabulary's."""
        slot, size = self.base.slot(name), self.base.vocabulary_size
        if slot is None or slot.stored is None or len(slot.shape) not in (1, 2) or is_in_a_layer(name):
            return False
        return slot.shape[0] - self.base.spare_rows(slot.stored) == size or self.base.model.is_plain

    def _place_saved(self, saved: SavedTensor) -> None:
        values, key = saved.values, saved.values.name
        name = self._find(saved.name, [key], values.dtype)
        if name is None:
            return
        before = self._stored_shape(name)
        if self.base.binding.may_be_transposed(name) and before != values.shape == (before[0], *before[:0:-1]):
            values = reshape.each_transposed(values)
        shape = values.shape
        if shape != before and not (self._may_grow(name) and len(shape) == len(before) and shape[1:] == before[1:]):
            self._statuses[key] = (
                TensorStatus.WRONG_SHAPE,
                f"has shape {list(shape)}, but the base model's tensor has {list(before)}",
            )
        elif saved.is_own:
            self._change(name, own=values)
        else:
            self._change(name, shared=values)

    def _place_tokens(self, tokens: TrainedTokens) -> None:
        key = tokens.values.name
        name = self._find(f"{tokens.module}.weight", [key])
        if name is None:
            return
        edit, slot = self.edits.get(name), self.base.slot(name)
        shared = (self.edits[each].shared for each in self.base.tied_with(name) if each in self.edits)
        replacement = (edit and edit.own) or next(filter(None, shared), None)
        shape = replacement.shape if replacement else self._stored_shape(name)
        wanted = (len(tokens.rows), *shape[1:])
        beyond = sorted(row for row in tokens.rows if shape and row >= shape[0])
        if tokens.values.shape != wanted or len(shape) != 2 or not (slot and slot.stored):
            why = (
                f"has shape {list(tokens.values.shape)}, but trainable_token_indices and the base model imply "
                f"{list(wanted)}"
            )
            self._statuses[key] = TensorStatus.WRONG_SHAPE, why
        elif self._may_have_been_unscaled(name) and name != HEAD:
            self._statuses[key] = TensorStatus.UNREADABLE, _UNSCALED
        elif len(set(tokens.rows)) != len(tokens.rows):
            self._statuses[key] = TensorStatus.UNREADABLE, "trainable_token_indices lists a row twice"
        elif beyond and not (self._may_grow(name) and beyond[-1] + 1 == shape[0] + len(beyond)):
            why = (
                f"sets row {beyond[-1]:,}, but the base model has {shape[0]:,} rows, and the rows in between were not "
                "saved"
            )
            self._statuses[key] = TensorStatus.WRONG_SHAPE, why
        else:
            self._change(name, tokens=tokens)

    def _weight_for(self, factors: Factors) -> tuple[str, str] | None:
        """The name in memory of the weight that they adapt, and the path by which PEFT chose their rank."""
        module, name_of = factors.module, self.base.name_of
        if parameters := self._parameters_of(module):
            # PEFT wraps the module once for each, in the module's own order, and its keys do not name them.
            downs = [path for path in parameters if "down" in path.rpartition(".")[2]]
            if len(parameters) > 1 and (len(parameters), len(downs)) != (2, 1):
                why = f"its name does not show which of the module's {len(parameters)} target parameters it adapts"
                self._statuses |= marked(TensorStatus.UNREADABLE, dict.fromkeys(factors.keys, why))
                return None
            outermost_first = sorted(parameters, key=lambda path: path not in downs)
            path = given = outermost_first[factors.depth] if factors.depth < len(parameters) else module
        elif expert := unsloth_expert(module, self._quirks):
            path, given = module, expert.stack
        else:
            path, given = module, f"{module}.weight"
            if name_of(given) is None and name_of(f"{module}.in_proj_weight"):
                given = f"{module}.in_proj_weight"  # of torch's MultiheadAttention
        name = self._find(given, factors.keys)
        return (name, path) if name else None

    def _parameters_of(self, module: str) -> list[str]:
        """Those of the module's tensors that target_parameters selects."""
        leaves = dict.fromkeys(target.rpartition(".")[2] for target in self._settings.target_parameters)
        paths = (f"{module}.{leaf}" for leaf in leaves)
        return [path for path in paths if self._settings.targets_parameter(path) and self.base.name_of(path)]

    def _is_stack(self, factors: Factors, name: str) -> bool:
        """Whether the factors are those of all of a stack's experts."""
        is_of_one = unsloth_expert(factors.module, self._quirks) is not None
        return len(self._shape(name)) == 3 and len(factors.a.shape) == 2 and not is_of_one

    def _is_transposed_stack(self, factors: Factors, shape: Shape) -> bool:
        """Whether the product lies across the stored experts. Its shapes show it, or those of other stacks do.

        Loading never transposes a square stack, so those that it may transpose show nothing about one.
        """
        for each, (_, rows, columns) in [(factors, shape), *self._stacks]:
            if rows != columns:
                return each.a.shape[1] == rows
        is_old = _BEFORE_PEFT_0_19.match(self._settings.peft_version)
        return bool(is_old) or Quirk.TRANSPOSED_EXPERTS in self._quirks

    def _is_transposed(self, factors: Factors, name: str) -> bool:
        """Whether the weight is (in, out). PEFT goes by the layer's class, and its fan_in_fan_out may say otherwise."""
        shape = self._shape(name)
        if self._is_stack(factors, name):
            return self._is_transposed_stack(factors, shape)
        if factors.of_embedding or len(shape) != 2:
            return factors.of_embedding
        if self.base.binding.knows_class:
            return is_conv1d(name, self._quirks)
        if shape[0] != shape[1]:
            return factors.a.shape[1] == shape[0]
        return self._has_conv1d() if CONV1D_NAME.search(name) else False

    def _has_conv1d(self) -> bool:
        """For a class that the catalogue lacks. A layer that widens has more outputs than inputs."""
        for name, recipe in self.base.model.tensors.items():
            if name.endswith(("c_attn.weight", "c_fc.weight")) and len(set(recipe.shape)) == 2:
                return recipe.shape[0] < recipe.shape[1]
        return self._settings.fan_in_fan_out

    def _place_factors(self, factors: Factors, name: str, path: str) -> None:
        shape, rank = self._shape(name), self._settings.rank(path)
        experts = shape[0] if self._is_stack(factors, name) else None
        expert = unsloth_expert(factors.module, self._quirks)
        transposed = expert is not None or self._is_transposed(factors, name)
        product = LoraProduct(
            factors=factors,
            target=path,
            rank=rank,
            scale=self._settings.scale(path),
            transposed=transposed,
            experts=experts,
            grouped=bool(experts) and self._settings.groups_by_expert(path),
        )
        if fault := self._obstacle(product, name):
            self._statuses |= marked(TensorStatus.UNREADABLE, dict.fromkeys(factors.keys, fault))
        elif expert and expert.number >= shape[0]:
            self._statuses |= marked(
                TensorStatus.UNEXPECTED, dict.fromkeys(factors.keys, "the base model has fewer experts")
            )
        elif faults := _wrong_shapes(product, shape[1:] if expert else shape):
            self._statuses |= marked(TensorStatus.WRONG_SHAPE, faults)
        else:
            if expert:
                self._change(name, by_expert=self.edits.get(name, TensorEdit()).by_expert | {expert.number: product})
            else:
                self._change(name, product=product)
            self._place_bias(product)

    def _obstacle(self, product: LoraProduct, name: str) -> str | None:
        slot = self.base.slot(name)
        assert slot is not None
        if name in self.edits and (self.edits[name].product or (product.experts and self.edits[name].by_expert)):
            return f"the adapter has a second LoRA for {name}"
        if product.rank > HIGHEST_RANK:
            return f"its rank is above streamconv's limit of {HIGHEST_RANK:,}"
        if product.factors.magnitudes and (product.experts or (product.transposed and slot.shares)):
            return "DoRA's norms would span several stored tensors, which is not supported"
        if product.factors.of_embedding and self._may_have_been_unscaled(name):
            return _UNSCALED
        return None

    def _may_have_been_unscaled(self, name: str) -> bool:
        """Whether the embedding is scaled, and the adapter's PEFT too old to scale what it adds."""
        if self._settings.peft_version:
            return False
        is_asked = Quirk.MAY_SCALE_EMBEDDING in self._quirks and self.base.config.get("scale_embedding")
        return bool(is_asked or Quirk.SCALES_EMBEDDING in self._quirks) and "position" not in name

    def _place_bias(self, product: LoraProduct) -> None:
        addend = product.factors.bias
        if addend is None:
            return
        name = self._find(f"{product.factors.module}.bias", [addend.name])
        if name is None:
            self._statuses[addend.name] = TensorStatus.UNREADABLE, "the base model's layer has no bias to add it to"
        elif addend.shape == self._shape(name) and len(addend.shape) == 1:
            self._change(name, addend=(addend, product.scale))
        else:
            why = f"has shape {list(addend.shape)}, but the base model's bias has {list(self._shape(name))}"
            self._statuses[addend.name] = TensorStatus.WRONG_SHAPE, why


def _wrong_shapes(product: LoraProduct, weight: Shape) -> dict[str, str]:
    factors, matrix = product.factors, weight[1:] if product.experts else weight
    if len(matrix) < 2:
        return dict.fromkeys(factors.keys, f"the base model's weight has shape {list(weight)}, so it is not a matrix")
    outputs, *inputs = matrix[::-1] if product.transposed else matrix
    inner = product.rank * (product.experts or 1)
    columns = [inner, *[1] * (len(inputs) - 1)]
    if product.grouped and len(factors.b.shape) == 3:  # as Unsloth saves it, so that PEFT refuses it
        columns = [weight[0], product.rank]
    wanted = ((factors.a, (inner, *inputs)), (factors.b, (outputs, *columns)))
    reason = f"for rank {product.rank} and a weight of shape {list(weight)}"
    faults = {
        recipe.name: f"has shape {list(recipe.shape)}, expected {list(shape)} {reason}"
        for recipe, shape in wanted
        if recipe.shape != shape
    }
    magnitudes = factors.magnitudes
    if magnitudes and not (prod(magnitudes.shape) == outputs and outputs in magnitudes.shape):
        faults[magnitudes.name] = f"has shape {list(magnitudes.shape)}, expected [{outputs}]"
    return faults

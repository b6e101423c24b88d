"""The entries that Megatron's load asks for: those of Transformer Engine's modules, which serve the local ones too."""

import re
from collections.abc import Container, Iterator
from functools import partial
from itertools import product
from math import prod

from msgspec.structs import replace

from streamconv.core.config import Config
from streamconv.core.names import LAYER
from streamconv.core.tensors import Check, Recipe
from streamconv.core.views import Shape
from streamconv.formats.distributed.dcp.save import SavedObjects
from streamconv.formats.torch.save import saved_value
from streamconv.layout import registry
from streamconv.layout.matcher import match
from streamconv.layout.schema import Layout
from streamconv.model.megatron import ALL_BIASES, arguments_for
from streamconv.model.model import Model
from streamconv.outputs.target import Target, make_target

# A norm's name depends on the module after it: the layout's first name, a tensor in its layer, and its name then.
_NORMS = (
    ("mlp.linear_fc1.layer_norm_weight", "mlp.router.weight", "pre_mlp_layernorm.weight"),
    ("in_proj.layer_norm_weight", "linear_qkv.weight", "linear_qkv.layer_norm_weight"),
)
_HAS_A_BIAS = re.compile(r".*\.(linear_(qkv|proj|fc1|fc2)|router)(?=\.weight$)")
_HAS_EXTRA_STATE = re.compile(r"(.*\.(linear_\w+|\w*norm|in_proj|out_proj|eh_proj|core_attention))\.(weight|softmax_)")


def target_of(model: Model, layouts: list[Layout]) -> Target:
    """Return the tensors as the model that our arguments build names them."""
    serving = registry.serving(layouts, model.architecture) if model.is_mapped and model.architecture else []
    if not serving:
        return make_target(model, layouts)
    args, _ = arguments_for(serving[0].architecture, model.config)
    is_stacked = "moe_layer_freq" not in args and args.get("linear_attention_freq", 1) == 1
    target = make_target(model, layouts, _stacks(serving[0], model.config) if is_stacked else ())
    tensors = [_under_its_module(tensor, target.tensors) for tensor in target.tensors.values()]
    target = replace(target, tensors={tensor.name: tensor for tensor in tensors})
    return _with_all_biases(target) if args[ALL_BIASES] else _without_output_biases(target)


def _stacks(layout: Layout, config: Config) -> set[str]:
    """The names of the stacks of layers, which Megatron makes unless an argument tells the layers apart."""
    rules = (rule for rule in layout.rules if LAYER in rule.stack and not rule.stored.indices)
    return {rule.stored.text for rule in rules if not layout.weight(rule.pieces[0]).is_empty(config)}


def _under_its_module(tensor: Recipe, names: Container[str]) -> Recipe:
    for usual, mark, own in _NORMS:
        layer = tensor.name.removesuffix(usual)
        if layer != tensor.name and layer + mark in names:
            return replace(tensor, name=layer + own)
    return tensor


def _with_all_biases(target: Target) -> Target:
    """With zeros for the biases that the model lacks. The recorded layout lists them, so reading drops them again."""
    zeros = {}
    for name, weight in target.tensors.items():
        if (module := _HAS_A_BIAS.match(name)) and (bias := f"{module[0]}.bias") not in target.tensors:
            zeros[bias] = Recipe(bias, weight.dtype, weight.shape[:-1], parts=(), zeros=prod(weight.shape[:-1]))
    if not zeros or target.layout is None:
        return target
    endings, table = tuple(sorted({".".join(name.split(".")[-2:]) for name in zeros})), target.layout.table
    rules = {name: rule for name, rule in table["tensors"].items() if not name.endswith(endings)}
    table = table | {"tensors": rules, "zeros": [*table.get("zeros", ()), *(f"*.{ending}" for ending in endings)]}
    return replace(target, tensors=target.tensors | zeros, layout=replace(target.layout, table=table))


def _without_output_biases(target: Target) -> Target:
    """Megatron then has none on attention's output, so the model's must be zero."""
    biases = {name: bias for name, bias in target.tensors.items() if name.endswith(".linear_proj.bias")}
    cause = "is not zero, but Megatron has no bias on the attention output for this kind of model"
    checks = [Check("zero", bias, None, cause, "Choose another layout with --to.") for bias in biases.values()]
    kept = {name: tensor for name, tensor in target.tensors.items() if name not in biases}
    return replace(target, tensors=kept, checks=target.checks + checks)


def extra_states(target: Target) -> SavedObjects:
    """Return the entries in which Transformer Engine's modules keep their FP8 scales, each without any."""
    assert target.layout
    stacks = {}
    for name, (rule, _) in match(target.layout, target.tensors).rules.items():
        if module := _HAS_EXTRA_STATE.match(name):
            stacks[module[1]] = target.tensors[name].shape[: len(rule.stack)] or (1,)
    return SavedObjects(partial(_extra_state_names, stacks), saved_value([None]))


def _extra_state_names(stacks: dict[str, Shape]) -> Iterator[str]:
    """Each layer and expert of a stack has its own, such as `shard_2.5_4.8` for expert 5 of 8 in layer 2 of 4."""
    for module, shape in stacks.items():
        size = ".".join(map(str, shape))
        for place in product(*map(range, shape)):
            yield f"{module}._extra_state/shard_{'.'.join(map(str, place))}_{size}"

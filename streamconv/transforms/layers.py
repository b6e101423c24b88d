"""--layers: keep some of a model's layers, in a given order, and number them from 0."""

import json
import re
from collections.abc import Sequence

from msgspec.structs import replace

from streamconv.core.config import Basis, Value
from streamconv.core.file_names import Role, names_of
from streamconv.core.names import IN_A_STACK
from streamconv.core.notes import Note
from streamconv.core.tensors import Recipe
from streamconv.errors import ConfigError, ReadOptionError
from streamconv.hf.config import TEXT_CONFIG, HfConfig
from streamconv.hf.layer_keys import CutConfig, LayerRoleError, keeping_layers, layer_count
from streamconv.hf.quirks import LANGUAGE_MODEL
from streamconv.model.model import Model
from streamconv.model.quantization import KEY
from streamconv.model.resolve_again import resolve_again, without_tensors
from streamconv.support.text import counted, listed
from streamconv.transforms.context import TransformContext


def keep_layers(model: Model, context: TransformContext) -> Model:
    """The model with the layers that --layers lists, and with a config under which each computes what it did."""
    kept, where = context.options.for_transforms["layers"], model.source.where
    config = _config_of(model, context)
    count = layer_count(config.text or config)
    if count is None or config.get("is_encoder_decoder"):
        cause = f"{model.model_class} does not have a single stack of layers for --layers to choose from"
        raise ReadOptionError(where, cause, "Remove --layers.")
    if max(kept) >= count:
        advice = f"Use numbers from 0 to {count - 1} in --layers."
        raise ReadOptionError(where, f"the model has no layer {max(kept)}", advice)
    if list(kept) == list(range(count)):
        return model
    stack = _stack_of(model, count, in_a_part=config.text is not None or bool(config.submodels()))
    _require_no_layer_in_quantization(model, config, kept)
    _require_room_for_images(model, config, kept)
    tensors = _renumbered(model.tensors, stack, count, kept)
    try:
        changes, overruled = _cut_config(config, count, kept, context.options.ignore_key)
    except LayerRoleError as error:
        raise ConfigError(where, f"these layers cannot be kept: {error}", error.advice) from None

    notes = [
        Note(
            "config",
            f"{key} cannot describe the kept layers. transformers uses {other} instead, but other programs may not.",
        )
        for key, other in overruled.items()
    ]
    if repeated := sorted({str(layer) for layer in kept if kept.count(layer) > 1}):
        notes.append(Note("output", f"Repeated by --layers: layer {listed(repeated)}"))
    change = f"with {counted(len(kept), 'layer')} taken from the {count} in {stack.removesuffix('.')}"
    model = replace(without_tensors(model, tensors, "--layers").with_notes(notes), changes=[*model.changes, change])
    if not (model.is_mapped and model.architecture):
        return resolve_again(model, tensors, config | changes, context.purpose, context.options.to, "--layers")
    cut = model.with_config({key: Value(value, "--layers", Basis.SET) for key, value in changes.items()})
    return replace(cut, tensors=tensors, config=model.architecture.complete(cut.config)[0])


def _config_of(model: Model, context: TransformContext) -> HfConfig:
    """Its transformers config, if we know how its class reads that."""
    config = model.class_config
    if config is None:
        cause = "--layers needs a config that names the model's class, and none was found"
        raise ReadOptionError(model.source.where, cause, "Add --config, or select tensors by name with --keep.")
    if model.unchecked and not context.options.unchecked:
        cause = (
            "--layers renumbers the layers, and streamconv cannot check whether that changes what they compute, "
            f"because {model.unchecked}"
        )
        advice = "If no layer's behaviour depends on its index, add --unchecked."
        raise ReadOptionError(model.source.where, cause, advice, arguments=["--unchecked"])
    return config.with_plain_numbers()


def _cut_config(config: HfConfig, count: int, kept: Sequence[int], ignored: Sequence[str]) -> CutConfig:
    """Some multimodal configs state their language model's keys at the top too."""
    if config.text is None:
        return keeping_layers(config, count, kept, ignored)
    inner = keeping_layers(config.text, count, kept, ignored)
    repeated = {
        key: value for key, value in inner.changes.items() if key in config and config[key] == config.text.get(key)
    }
    return inner._replace(changes=repeated | {TEXT_CONFIG: config.text | inner.changes})


def _stack_of(model: Model, count: int, *, in_a_part: bool) -> str:
    """What comes before a layer's number in the names of the stack that has `count` layers."""
    layers: dict[str, set[int]] = {}
    examples = {}
    for found in filter(None, map(IN_A_STACK.fullmatch, model.tensors)):
        layers.setdefault(found["stack"], set()).add(int(found["layer"]))
        if found["layer"] == "0" and found["stack"] not in examples and (loaded := model.binding.name_of(found[0])):
            examples[found["stack"]] = loaded
    stacks = [stack for stack, numbers in layers.items() if numbers >= set(range(count))]
    if in_a_part and len(stacks) > 1:
        stacks = [stack for stack in stacks if LANGUAGE_MODEL.match(examples.get(stack, stack))] or stacks
    if len(stacks) > 1:
        stacks = [stack for stack in stacks if len(layers[stack]) == count and stack in examples]
    if len(stacks) != 1:
        cause = (
            f"the config says that there are {count} layers, but the tensors have "
            f"{'several stacks' if stacks else 'no stack'} of that many"
        )
        raise ReadOptionError(model.source.where, cause, "Remove --layers, or select tensors by name with --keep.")
    return stacks[0]


def _renumbered(tensors: dict[str, Recipe], stack: str, count: int, kept: Sequence[int]) -> dict[str, Recipe]:
    """The tensors, with the kept layers in the stack's place. Layers for multi-token prediction follow them."""
    before: dict[str, Recipe] = {}
    layers: dict[int, dict[str, Recipe]] = {}
    after: dict[str, Recipe] = {}
    for name, recipe in tensors.items():
        if name.startswith(stack) and (found := IN_A_STACK.fullmatch(name)) and found["stack"] == stack:
            layers.setdefault(int(found["layer"]), {})[found["rest"]] = recipe
        else:
            (after if layers else before)[name] = recipe
    for new, old in enumerate([*kept, *sorted(layer for layer in layers if layer >= count)]):
        before |= {f"{stack}{new}{rest}": recipe for rest, recipe in layers[old].items()}
    return {name: each if each.name == name else replace(each, name=name) for name, each in (before | after).items()}


def _require_no_layer_in_quantization(model: Model, config: HfConfig, kept: Sequence[int]) -> None:
    """A quantizer's settings may name the modules that it left alone, which would then be other layers'."""
    scheme, checkpoint = model.source.quantized, model.source.checkpoint
    if scheme is None or list(kept) == list(range(len(kept))):
        return
    settings = json.dumps([each.get(KEY) for _, each in config.walk()])
    if re.search(r"\.[(\[]?[0-9]+[^0-9,e}]", settings) or any(map(checkpoint.config_file, names_of(Role.QUANTIZER))):
        cause = (
            f"the model is quantized ({scheme.name}), and its quantization config may refer to layers by index, which "
            "--layers would change"
        )
        advice = "Add --dtype bf16 to dequantize the model, or keep only the first layers, in order."
        raise ReadOptionError(model.source.where, cause, advice)


def _require_room_for_images(model: Model, config: HfConfig, kept: Sequence[int]) -> None:
    """With DeepStack, as in Qwen3-VL, each of the first layers gets the features of another level of an image."""
    lists = (value for _, each in config.walk() for key, value in each.items() if key.startswith("deepstack"))
    depth = max((len(value) for value in lists if isinstance(value, list)), default=0)
    if list(kept[:depth]) != list(range(depth)) or not set(kept[depth:]).isdisjoint(range(depth)):
        cause = (
            f"the model adds image features to its first {depth} layers by index (DeepStack), so those layers must "
            "stay in place"
        )
        advice = f"Start --layers with 0-{depth - 1}, and do not repeat those layers."
        raise ReadOptionError(model.source.where, cause, advice)

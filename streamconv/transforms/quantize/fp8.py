"""--quantize fp8 and fp8-block: a model's linear layers as FP8 codes with scales, in the forms that servers load.

The rules for vLLM come from reading the source of vLLM 0.36, which has not been run.
"""

from collections.abc import Iterable
from itertools import compress
from math import prod
from typing import Any

from msgspec.structs import replace

from streamconv.core.dtypes import CAST_TARGETS, F32, DType
from streamconv.core.names import fold
from streamconv.core.notes import Note
from streamconv.core.ops.fp8 import codes_and_scales, rounded
from streamconv.core.tensors import Recipe, Tensor, copy_of, main_dtype
from streamconv.errors import ReadOptionError
from streamconv.hf.config import HfConfig
from streamconv.hf.quirks import quirks_of
from streamconv.model.model import Model
from streamconv.model.quantization import KEY
from streamconv.transforms.context import TransformContext
from streamconv.transforms.dequantize.stack_experts import stacked
from streamconv.transforms.quantize import fp8_config
from streamconv.transforms.quantize.linear_layers import LinearModule, in_layers, linear_groups, modules_of
from streamconv.transforms.quantize.split_experts import with_experts_apart

_SIDES = (128, 64, 32)  # of a block: DeepSeek's, and smaller ones for a model whose sizes that does not divide
_BY_CHANNEL = "Use --quantize fp8, which has one scale per output channel."
# Why transformers does not load some model types in FP8, although their layers have the usual names.
_OBSTACLES = {
    "its layers quantize themselves": "ibert",
    "its layers share their weights": "zamba zamba2",
    "it splits some weights on loading": (
        "dinov2 dinov2_with_registers ernie4_5_vl_moe gradium_phonon_tts hrm_text inkling_mm_model molmo2 molmo2_text "
        "molmo3 molmo3_text nemo_speechlm qianfan_ocr sapiens2 tipsv2_text_model tipsv2_vision_model unlimited_ocr"
    ),
}
# On a GPU, transformers gives no block scales to Falcon's subclass of nn.Linear, and misreads PI05's ignore list.
_ONLY_BY_CHANNEL = {"falcon", "pi05"}


def to_fp8(model: Model, context: TransformContext) -> Model:
    """The model with codes and scales. For a verb that writes nothing, it has the values that those dequantize to."""
    has_blocks = context.options.fp8 == "fp8-block"
    _require_suitable(model, has_blocks)
    dtype = _dtype_of(model)
    model = with_experts_apart(model, has_blocks=has_blocks)
    modules = modules_of(model)
    groups = linear_groups(model, in_layers(modules))
    if not groups:
        cause = "streamconv found no linear layers in this model that transformers can load in FP8"
        advice = "Remove --quantize."
        if model.architecture:  # GPT-2, whose layers are Conv1D
            advice = "For 8-bit weights, use --quantize q8_0 with a DST that ends with .gguf."
        raise ReadOptionError(model.source.where, cause, advice)
    side = None
    if has_blocks:
        side, groups = _whole_blocks(model, groups)
    quantized = [module for group in groups for module in group]
    weights = {name for module in quantized for name in module.weights}
    others = [module for module in modules if weights.isdisjoint(module.weights)]
    tensors = _quantized(model, weights, side, dtype, writes=context.writes)
    form = f"in blocks of {side} x {side}" if side else "per channel"
    share = _size(model, weights) / _size(model, model.tensors)
    changes = [*model.changes, f"quantized to FP8 {form}: {len(weights):,} matrices, {share:.0%} of its parameters"]
    model = replace(model.with_notes(_notes(model, side, weights, modules)), tensors=tensors, changes=changes)
    if not context.writes:
        return model
    settings = fp8_config.by_block(side, quantized, others) if side else fp8_config.by_channel(quantized, others)
    return _with_settings(model, settings, dtype)


def _quantized(model: Model, weights: set[str], side: int | None, dtype: DType, *, writes: bool) -> dict[str, Recipe]:
    """The model's tensors, with these `weights` quantized by channel or in blocks with this `side`."""
    tensors, values = dict[str, Recipe](), dict[str, Tensor]()
    for name, recipe in model.tensors.items():
        if name not in weights:
            # Dequantized values have no dtype of their own.
            takes_dtype = model.source.dequantized_from and recipe.is_computed and not model.dtype
            tensors[name] = replace(recipe, dtype=dtype) if takes_dtype else recipe
            continue
        matrix = recipe if recipe.name == name else replace(recipe, name=name)
        if side:
            codes, scales = codes_and_scales(matrix, (side, side), F32, f"{name}_scale_inv")
        else:  # transformers rounds these scales to the model's dtype
            codes, scales = codes_and_scales(matrix, (1, matrix.shape[1]), dtype, f"{name}_scale")
        if writes:
            tensors |= {name: codes, scales.name: scales}
        else:
            values[name] = rounded(codes)
    values, _ = stacked(values, quirks_of(model.model_type))  # Llama 4's experts, as dequantizing gives them
    return tensors | {name: copy_of(name, each) for name, each in values.items()}


def _require_suitable(model: Model, has_blocks: bool) -> None:
    """Refuse what no server would load."""
    model.source.refuse_if_quantized()
    config = model.class_config
    if config is None or not model.tensors:
        cause = (
            "FP8 output needs a transformers model, because the scales are declared in its config.json, and this "
            "source has no such config"
        )
        advice = "If this is a transformers model, add --config. For a pipeline, set SRC to the text encoder's folder."
        raise ReadOptionError(model.source.where, cause, advice)
    for why, model_types in _OBSTACLES.items():
        if found := config.model_types.intersection(model_types.split()):
            cause = f"transformers cannot load {min(found)} in FP8, because {why}"
            raise ReadOptionError(model.source.where, cause, "Remove --quantize.")
    if has_blocks and (found := config.model_types & _ONLY_BY_CHANNEL):
        cause = f"transformers cannot run {min(found)} with block-wise FP8"
        raise ReadOptionError(model.source.where, cause, _BY_CHANNEL)


def _dtype_of(model: Model) -> DType:
    """The dtype that the model will be loaded in."""
    recipes = model.tensors.values()
    dtype = model.dtype or main_dtype(
        each for each in recipes if not (model.source.dequantized_from and each.is_computed)
    )
    return dtype if dtype in CAST_TARGETS.values() else F32


def _whole_blocks(model: Model, groups: list[list[LinearModule]]) -> tuple[int, list[list[LinearModule]]]:
    """The largest side of a block that suits most of the weights, and the groups that it suits.

    A matrix may not end in a partial block. vLLM could not join it with another, and transformers on a CPU takes a
    block's size to be the matrix's over the number of scales. So it fails, or silently applies the wrong scales.
    """
    weights = [[name for module in group for name in module.weights] for group in groups]
    total = sum(_size(model, names) for names in weights)
    for side in _SIDES:
        fits = [
            all(size < side or size % side == 0 for name in names for size in model.tensors[name].shape)
            for names in weights
        ]
        if 2 * sum(_size(model, names) for names in compress(weights, fits)) > total:
            return side, list(compress(groups, fits))
    cause = f"most of the model's matrices cannot be divided into whole blocks, even of {_SIDES[-1]} x {_SIDES[-1]}"
    raise ReadOptionError(model.source.where, cause, _BY_CHANNEL)


def _size(model: Model, names: Iterable[str]) -> int:
    return sum(prod(model.tensors[name].shape) for name in names)


def _notes(model: Model, side: int | None, weights: set[str], modules: list[LinearModule]) -> list[Note]:
    """Where the result is not what the option leads one to expect."""
    left = (module for module in in_layers(modules) if weights.isdisjoint(module.weights))
    notes = [f"Not quantized: {line}" for line in fold((name, "") for each in left for name in each.stored_names)]
    if side and side != _SIDES[0]:
        notes.append(
            f"Blocks are {side} x {side}, because the model's sizes are not multiples of {_SIDES[0]}. The fastest "
            "kernels do not support that, so --quantize fp8 may run faster."
        )
    if side and any(min(model.tensors[name].shape) < side for name in weights):
        notes.append(f"Some matrices are smaller than a block, which vLLM may refuse. {_BY_CHANNEL}")
    if not model.binding.knows_class:
        notes.append("The model's class is not in transformers, so modules such as q_proj are assumed to be nn.Linear.")
    return [Note("dtype", note) for note in notes]


def _with_settings(model: Model, settings: dict[str, Any], dtype: DType) -> Model:
    """The model with a config.json that has these quantization settings."""
    own = model.hf_config
    if not model.is_mapped:
        return replace(model, hf_config=(own or HfConfig()) | {KEY: settings})
    # A mapped model's config.json is built. It takes the other keys of a config of its type, and no dtype from FP8.
    if own is None or own.model_type != model.model_type:
        own = HfConfig(model_type=model.model_type)
    return replace(model, hf_config=own | {KEY: settings}, dtype=dtype)

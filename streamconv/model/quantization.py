"""Quantized values mean nothing without their scales, so they are dequantized whole or left exactly as they are."""

import re
from typing import Any

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.dtypes import F8_E4M3
from streamconv.core.ops import BlockScaled
from streamconv.core.report import Fate, Fates, Report, fated
from streamconv.core.tensors import Computed, Tensor
from streamconv.errors import SourceError

KEY = "quantization_config"
SETTINGS_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_SHARD = re.compile(r"-\d+-of-\d+\.")
_SCALES = "_scale_inv"
_SCALE_NAME = re.compile(r"scale|absmax|SCB$")
_PACKED = re.compile(r"F[468](_|$)|[IU](8|32)")
_SMALLEST_BLOCK = 32  # so that a band's scales weigh little beside it
_LEAVE_IT = "Reshard it as it is, with --from none and no --dtype or --to, or dequantize it with its own tools."


def is_packed(tensor: Tensor) -> bool:
    """Whether it is a matrix of a type that quantized weights are kept in."""
    return len(tensor.shape) > 1 and bool(_PACKED.match(tensor.dtype.code))


def scheme(config: dict[str, Any] | None, checkpoint: Checkpoint) -> str | None:
    """How the source is quantized, if it is: by its configs, or by narrow tensors that may have scales."""
    if settings := _declared(config):
        return str(settings.get("quant_method", "unnamed")) if isinstance(settings, dict) else "unnamed"
    packed = {name.rpartition(".")[0] for name, tensor in checkpoint.tensors.items() if is_packed(tensor)}
    if not packed:
        return None
    for name in checkpoint.tensors:
        parts = name.split(".")
        if _SCALE_NAME.search(parts[-1]) and any(".".join(parts[:-depth]) in packed for depth in (1, 2)):
            return f"scales such as {name}"
    if _SHARD.search(checkpoint.place.name):
        return "one shard of narrow weights, whose scales may be in another"
    return next((name for name in SETTINGS_FILES if checkpoint.folder.has(name)), None)


def undeclared(
    tensors: dict[str, Tensor], name: str | None, config: dict[str, Any], checkpoint: Checkpoint
) -> str | None:
    """A quantized weight, if no config says that there are any. `name` is the scheme that the tensors show."""
    declared = _declared(config)
    weights = ((own, tensor) for own, tensor in tensors.items() if "weight" in own.rpartition(".")[2])
    found = next((own for own, tensor in weights if is_packed(tensor) and (name or not tensor.dtype.floating)), None)
    return None if declared or found is None or any(map(checkpoint.folder.has, SETTINGS_FILES)) else found


def block_size(config: dict[str, Any] | None) -> tuple[int, int] | None:
    """Of block-scaled FP8, the one scheme that we can undo."""
    for section in _sections(config):
        settings = section.get(KEY)
        if isinstance(settings, dict) and settings.get("quant_method") == "fp8":
            match settings.get("weight_block_size"):
                case [int(rows), int(columns)] if 0 < rows < 1 << 31 and 0 < columns < 1 << 31:
                    return (rows, columns) if rows * columns >= _SMALLEST_BLOCK else None
    return None


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    return {k: without_quantization(v) if isinstance(v, dict) else v for k, v in config.items() if k != KEY}


def dequantized(
    where: object, tensors: dict[str, Tensor], name: str, config: dict[str, Any] | None
) -> tuple[dict[str, Tensor], Report]:
    """The tensors with their scales multiplied in, and what became of the scales. `name` is the scheme's."""
    block = block_size(config)
    if block is None:
        raise _refusal(where, name, "a cast", _LEAVE_IT)
    result: dict[str, Tensor] = {}
    fates: Fates = {}
    for own, tensor in tensors.items():
        if not (tensor.dtype.floating and tensor.dtype.bits == 8) or own.endswith(_SCALES):
            result[own] = tensor
            continue
        scales = tensors.get(own + _SCALES)
        blocks = [-(-size // side) for size, side in zip(tensor.shape, block, strict=False)]
        if scales is None:
            fates[own + _SCALES] = Fate.MISSING, ""
        elif len(tensor.shape) != 2 or list(scales.shape) != blocks or not scales.dtype.floating:
            fates[own + _SCALES] = Fate.WRONG_SHAPE, f"is {list(scales.shape)}, not {blocks}"
        elif tensor.dtype == F8_E4M3:
            result[own] = Computed(tensor.shape, BlockScaled(tensor, scales, block))
            fates[own + _SCALES] = Fate.DROPPED, "multiplied into its weight"
        if (activation := own.rpartition(".")[0] + ".input_scale") in tensors:
            fates[activation] = Fate.DROPPED, "it scales FP8 activations, and there are none now"
    unpaired = (own for own in tensors if own.endswith(_SCALES) and own not in fates)
    report = Report(fates | fated(Fate.UNEXPECTED, dict.fromkeys(unpaired, "scales without an FP8 weight")))
    report.require_clean(where, "its FP8 weights and their scales do not pair up:", "Check that no shard is left out.")
    return {own: tensor for own, tensor in result.items() if own not in fates}, report


def refuse_layout(where: object, name: str | None, config: dict[str, Any] | None) -> None:
    """Refuse to rearrange or rename a source that is quantized, by the scheme of this `name`."""
    if name:
        advice = "Give --dtype to dequantize it first." if block_size(config) else _LEAVE_IT
        raise _refusal(where, name, "another layout", advice)


def _refusal(where: object, name: str, change: str, advice: str) -> SourceError:
    return SourceError(where, f"is quantized ({name}), and {change} would part its values from their scales", advice)


def _declared(config: dict[str, Any] | None) -> Any:
    """The first settings of a quantizer that the config holds, or None."""
    for section in _sections(config):
        if settings := section.get(KEY) or section.get("quantization"):
            return settings
    return None


def _sections(config: dict[str, Any] | None) -> list[dict[str, Any]]:
    return [config, *(value for value in config.values() if isinstance(value, dict))] if config else []

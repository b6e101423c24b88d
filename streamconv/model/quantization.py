"""Quantized values mean nothing without their scales, so they are dequantized whole or left exactly as they are."""

import re
from typing import Any

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.dtypes import F8_E4M3
from streamconv.core.ops import BlockScaled
from streamconv.core.report import Report
from streamconv.core.tensors import Computed, Tensor
from streamconv.errors import SourceError

KEY = "quantization_config"
SETTINGS_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_SHARD = re.compile(r"-\d+-of-\d+\.")
_SCALES = "_scale_inv"
_SCALE_NAME = re.compile(r"scale|absmax|SCB$")
_PACKED = re.compile(r"F[468](_|$)|[IU](8|32)")
_SMALLEST_BLOCK = 32  # so that a window's scales weigh little beside it


def is_packed(tensor: Tensor) -> bool:
    """Whether it is a matrix of a type that quantized weights are kept in."""
    return len(tensor.shape) > 1 and bool(_PACKED.match(tensor.dtype.code))


def scheme(config: dict[str, Any] | None, checkpoint: Checkpoint) -> str | None:
    """How the source is quantized, if it is: by its configs, or by narrow tensors that may have scales."""
    for section in _sections(config):
        if settings := section.get(KEY) or section.get("quantization"):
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


def attach_scales(
    where: object, tensors: dict[str, Tensor], block: tuple[int, int], report: Report
) -> dict[str, Tensor]:
    scaled = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(_SCALES):
            weight = tensors.get(name.removesuffix(_SCALES))
            if weight is None or weight.dtype != F8_E4M3:
                report.unexpected[name] = "scales without an FP8 weight"
        elif tensor.dtype.floating and tensor.dtype.bits == 8:
            scales = scaled.pop(name + _SCALES, None)
            blocks = [-(-size // side) for size, side in zip(tensor.shape, block, strict=False)]
            if scales is None:
                report.missing[name + _SCALES] = ""
            elif len(tensor.shape) != 2 or list(scales.shape) != blocks or not scales.dtype.floating:
                report.wrong_shape[name + _SCALES] = f"is {list(scales.shape)}, not {blocks}"
            else:
                scaled[name] = Computed(tensor.shape, BlockScaled(tensor, scales, block))
                report.dropped[name + _SCALES] = "multiplied into its weight"
            if scaled.pop(activation := name.rpartition(".")[0] + ".input_scale", None):
                report.dropped[activation] = "it scales FP8 activations, and there are none now"
    report.require_clean(where, "its FP8 weights and their scales do not pair up:", "Check that no shard is left out.")
    return scaled


def refusal(where: object, name: str, change: str, *, undoable: bool) -> SourceError:
    advice = (
        "Give --dtype to dequantize it first."
        if undoable
        else "Reshard it as it is, with --from none and no --dtype or --to, or dequantize it with its own tools."
    )
    return SourceError(where, f"is quantized ({name}), and {change} would part its values from their scales", advice)


def _sections(config: dict[str, Any] | None) -> list[dict[str, Any]]:
    return [config, *(value for value in config.values() if isinstance(value, dict))] if config else []

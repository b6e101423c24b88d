"""Quantized values mean nothing without their scales, so they are dequantized whole or left exactly as they are."""

from collections import Counter

from msgspec.structs import replace

from streamconv.core.ggml.types import DEQUANTIZED
from streamconv.core.tensors import Stored
from streamconv.errors import ReadOptionError, SourceError
from streamconv.hf.config import HfConfig
from streamconv.model.quant_configs import BITSANDBYTES
from streamconv.model.quantization import without_quantization
from streamconv.model.source import Source
from streamconv.transforms.context import TransformContext


def dequantize(source: Source, context: TransformContext) -> Source:
    """The source with each quantized weight computed from its codes and scales, and a config that says so."""
    if any(tensor.dtype.block > 1 for tensor in source.tensors.values()):
        return _without_blocks(source, context)
    scheme = source.quantized
    if scheme is None or (scheme.obstacle and context.dequantize == "where possible"):
        return source
    from streamconv.transforms.dequantize.find_scales import dequantized  # few sources need these modules

    is_bitsandbytes = scheme.name == BITSANDBYTES
    if context.dequantize == "no" and not (is_bitsandbytes and context.opened.adapter):
        if is_bitsandbytes and source.discarded and not source.keeps_names:
            dequantized(source, scheme)  # to refuse a --drop that has taken companions from a weight that stays
        return source
    tensors, report = dequantized(source, scheme)
    return replace(
        source,
        tensors=tensors,
        report=source.report.then(report),
        hf_config=source.hf_config and HfConfig(without_quantization(source.hf_config)),
        quantized=None,
        dequantized_from=scheme.name,
    )


def _without_blocks(source: Source, context: TransformContext) -> Source:
    """A GGUF file's blocks hold their own scales, and only GGUF has a place for them."""
    from streamconv.core.ops import blocks

    stored = {name: each for name, each in source.tensors.items() if isinstance(each, Stored) and each.dtype.block > 1}
    types = [dtype for dtype, _ in Counter(tensor.dtype for tensor in stored.values()).most_common()]
    if unknown := [dtype.code for dtype in types if dtype not in DEQUANTIZED]:
        cause = f"the file has tensors of type {', '.join(unknown)}, which streamconv cannot dequantize"
        advice = (
            "Convert the original model that this file was made from, or first dequantize the file with: "
            "llama-quantize --allow-requantize FILE f16.gguf F16"
        )
        raise SourceError(source.where, cause, advice)
    name = ", ".join(dtype.code for dtype in types)
    if context.dequantize == "no":
        cause = f"the weights are quantized ({name}), and only a GGUF file can store those types"
        advice = "To dequantize them, add a dtype such as --dtype bf16"
        raise ReadOptionError(source.where, cause, advice, arguments=["--dtype", "bf16"])
    tensors = {**source.tensors, **{name: blocks.dequantized(tensor) for name, tensor in stored.items()}}
    return replace(source, tensors=tensors, dequantized_from=name)

"""Quantized values mean nothing without their scales, so they are dequantized whole or left exactly as they are."""

from msgspec.structs import replace

from streamconv.hf.config import HfConfig
from streamconv.model.quantization import without_quantization
from streamconv.model.source import Source
from streamconv.transforms.context import TransformContext
from streamconv.transforms.dequantize.find_scales import dequantized


def dequantize(source: Source, context: TransformContext) -> Source:
    """The source with each quantized weight computed from its codes and scales, and a config that says so."""
    scheme = source.quantized
    if scheme is None or context.dequantize == "no" or (scheme.obstacle and context.dequantize == "where possible"):
        return source
    tensors, report = dequantized(source.where, source.tensors, scheme)
    return replace(
        source,
        tensors=tensors,
        report=source.report.then(report),
        hf_config=source.hf_config and HfConfig(without_quantization(source.hf_config)),
        quantized=None,
        dequantized_from=scheme.name,
    )

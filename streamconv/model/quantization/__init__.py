"""Quantized values mean nothing without their scales, so they are dequantized whole or left exactly as they are.

schemes.py    whether a source is quantized, by its configs and its tensors
writers.py    each quantizer's settings, as the forms that its weights may have
fitting.py    one weight and its companions, as the one form that fits them
pairing.py    every weight with its companions, and what becomes of the rest
experts.py    experts that a quantizer took apart, stacked again
"""

from streamconv.model.quantization.pairing import dequantized
from streamconv.model.quantization.schemes import (
    KEY,
    Scheme,
    is_packed,
    refuse_layout,
    scheme,
    undeclared,
    without_quantization,
)

__all__ = [
    "KEY",
    "Scheme",
    "dequantized",
    "is_packed",
    "refuse_layout",
    "scheme",
    "undeclared",
    "without_quantization",
]

"""What tensors each of transformers' model classes has, and how given names and shapes fit them."""

from .judge import Fit, fit, kept_in_float32
from .reader import has_model_type, model_type_of, version

__all__ = ["Fit", "fit", "has_model_type", "kept_in_float32", "model_type_of", "version"]

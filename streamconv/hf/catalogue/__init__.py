"""What tensors each of transformers' model classes has, and how given names and shapes fit them."""

from streamconv.hf.catalogue.defaults import default_of, omitted
from streamconv.hf.catalogue.judge import fit, kept_in_float32
from streamconv.hf.catalogue.reader import has_model_type, leads_to, model_type_of, type_of_class, version
from streamconv.hf.catalogue.trial import Fit

__all__ = [
    "Fit",
    "default_of",
    "fit",
    "has_model_type",
    "kept_in_float32",
    "leads_to",
    "model_type_of",
    "omitted",
    "type_of_class",
    "version",
]

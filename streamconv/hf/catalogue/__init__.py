"""What tensors each of transformers' model classes has, and how given names and shapes fit them.

Other folders use only the names that are listed here.
"""

from streamconv.hf.catalogue.binding import Binding, RowRange, Slot, bind
from streamconv.hf.catalogue.class_fit import ClassFit, fit
from streamconv.hf.catalogue.class_specs import named_class
from streamconv.hf.catalogue.defaults import default_of, omitted
from streamconv.hf.catalogue.reader import (
    diffusers_float32_modules,
    has_model_type,
    index,
    leads_to,
    model_type_of,
    type_of_class,
    version,
)
from streamconv.hf.catalogue.saving import Saving

__all__ = [
    "Binding",
    "ClassFit",
    "RowRange",
    "Saving",
    "Slot",
    "bind",
    "default_of",
    "diffusers_float32_modules",
    "fit",
    "has_model_type",
    "index",
    "leads_to",
    "model_type_of",
    "named_class",
    "omitted",
    "type_of_class",
    "version",
]

"""Every transform, in the order in which they run. To add one, write its file and give it a row here.

Each is called for every model, and returns its argument unchanged unless an option or a config asks for it.
"""

from collections.abc import Callable

from streamconv.model.model import Model
from streamconv.model.source import Source
from streamconv.transforms.cast import cast
from streamconv.transforms.context import TransformContext
from streamconv.transforms.dequantize import dequantize
from streamconv.transforms.lora.merge import merge_adapter
from streamconv.transforms.trim_vocabulary import trim_vocabulary

# These run on the stored tensors, since no class or layout describes a quantizer's codes and scales.
BEFORE_RESOLVE: list[Callable[[Source, TransformContext], Source]] = [dequantize]

TRANSFORMS: list[Callable[[Model, TransformContext], Model]] = [
    merge_adapter,
    trim_vocabulary,
    cast,
]

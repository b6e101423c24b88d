"""--quantize. GGUF's block types are given by its writer, since blocks lie along the rows that it arranges."""

from streamconv.errors import UsageError
from streamconv.model.model import Model
from streamconv.transforms.context import TransformContext


def quantize(model: Model, context: TransformContext) -> Model:
    """Refuse a type that has no place in this verb's result."""
    if context.options.fp8 or not context.writes:
        raise UsageError("--quantize", "writes GGUF files only", "Convert to a DST that ends with .gguf.")
    return model

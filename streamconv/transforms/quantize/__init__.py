"""--quantize. GGUF's block types are given by its writer, since blocks lie along the rows that it arranges."""

from streamconv.errors import UsageError
from streamconv.model.model import Model
from streamconv.transforms.context import TransformContext


def quantize(model: Model, context: TransformContext) -> Model:
    """The model in FP8, or as it is for the GGUF writer."""
    if context.options.fp8:
        from streamconv.transforms.quantize.fp8 import to_fp8

        return to_fp8(model, context)
    if not context.writes:
        mix = context.options.quantize
        advice = f"Convert to a DST that ends with .gguf, with --quantize {mix}, and give that file here instead."
        raise UsageError("--quantize", f"{mix} is one of GGUF's types, which only a GGUF file holds", advice)
    return model

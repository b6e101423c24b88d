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
        advice = (
            f"First run `streamconv convert SRC model.gguf --quantize {mix}`, and then use model.gguf in this command."
        )
        raise UsageError("--quantize", f"{mix} is a GGUF type, which only a GGUF file can store", advice)
    return model

"""Every transform and its option, in the order in which they run. To add one, write its file and give it a row here.

The command line reads this table, so it names its functions and does not import them: `--help` must start at once.
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from streamconv.errors import UsageError


class TransformOption(NamedTuple):
    """An option of the command line, which is also a keyword of the Python verbs."""

    name: str  # the keyword. `text_only` is --text-only
    help: str
    metavar: str | None = None  # None for a flag
    parse: Callable[[Any], Any] = bool  # takes the command line's text or Python's value, and may raise ValueError
    only_for_files: bool = False  # `sample` and `load_into`, which choose their own dtypes, do not take it
    is_repeatable: bool = False  # `parse` then takes all of its values
    why_once: str = ""  # the refusal if it is given twice. Without one, the last value counts

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


class Transform(NamedTuple):
    """A function of a model and a `TransformContext`, which returns the changed model."""

    function: str  # `module:name`, with the module's path inside this folder
    options: tuple[TransformOption, ...] = ()  # if it has any, it runs only if one is given
    before_resolve: bool = False  # it takes and returns a `Source`, whose tensors no class or layout describes yet


def _location(value: Any) -> str:
    if not isinstance(location := os.fspath(value), str):
        raise ValueError("is no path or URL")
    return location


def _dtype(value: Any) -> str:
    from streamconv.core.dtypes import CAST_TARGETS

    name = str(value).lower().removeprefix("torch.")
    if name not in CAST_TARGETS:
        advice = f"Choose from {', '.join(CAST_TARGETS)}. GGUF's quantized types are values of --quantize."
        raise UsageError("--dtype", f"cannot cast to {value}", advice)
    return name


def _quantization(value: Any) -> str:
    from streamconv.core.ggml.mixes import MIXES

    if (name := str(value).lower()) not in (*FP8_FORMS, *MIXES):
        choices = f"Choose from {', '.join(FP8_FORMS)} for a folder, or {', '.join(MIXES)} for a .gguf file."
        raise UsageError("--quantize", f"cannot quantize to {value}", f"{choices} For 16 or 32 bits, give --dtype.")
    return name


FP8_FORMS = ("fp8", "fp8-block")  # the values of --quantize that are not GGUF's

_LORA = TransformOption(
    "lora",
    "Merge this PEFT LoRA adapter into it: a folder or a URL.",
    "ADAPTER",
    _location,
    why_once="one run merges one adapter. Merge the next into its result",
)
_DTYPE = TransformOption(
    "dtype",
    "Cast it to bfloat16, float16 or float32 (bf16, fp16, fp32). [default: keep]",
    "TYPE",
    _dtype,
    only_for_files=True,
)
_QUANTIZE = TransformOption(
    "quantize",
    "fp8 or fp8-block for a folder; q8_0, q4_0, q4_k_m, q5_k_m or q6_k for a .gguf DST.",
    "TYPE",
    _quantization,
)

TRANSFORMS = [
    Transform("dequantize:dequantize", before_resolve=True),
    Transform("lora.merge:merge_adapter", (_LORA,)),
    Transform("trim_vocabulary:trim_vocabulary"),
    Transform("cast:cast", (_DTYPE,)),
    Transform("quantize:quantize", (_QUANTIZE,)),
]


def transform_options() -> list[TransformOption]:
    """The options that the rows declare."""
    return [option for transform in TRANSFORMS for option in transform.options]

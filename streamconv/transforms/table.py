"""Every transform and its option, in the order in which they run. To add one, write its file and give it a row here.

The command line reads this table, so it names its functions and does not import them: `--help` must start at once.
"""

import math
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
    needs_class: bool = False  # the tensors must be validated against their class, even for a live module


def _location(value: Any) -> str:
    if not isinstance(location := os.fspath(value), str):
        raise ValueError("is no path or URL")
    return location


def _locations(value: Any) -> tuple[str, ...]:
    return tuple(map(_location, [value] if isinstance(value, str | os.PathLike) else value))


def _count(value: Any) -> int:
    if not str(value).strip().isdecimal() or int(value) < 1:
        raise ValueError(f"{value!r} is no whole number from 1 up")
    return int(value)


def _weights(value: Any) -> tuple[float, ...]:
    weights = tuple(map(float, value.split(",") if isinstance(value, str) else value))
    if not 0 < sum(weights) < math.inf or min(weights) < 0:
        raise ValueError("they must be finite numbers from 0 up, and not all 0")
    return weights


def _layers(value: Any) -> tuple[int, ...]:
    from streamconv.core.names import parse_runs
    from streamconv.support.limits import LAYERS

    runs = parse_runs(str(value) if isinstance(value, str | int) else ",".join(map(str, value)))
    if sum(map(len, runs)) > LAYERS:
        raise ValueError(f"it names more than {LAYERS:,} layers")
    return tuple(number for run in runs for number in run)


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
        choices = f"Give {' or '.join(FP8_FORMS)} for a folder, or one of {', '.join(MIXES)} for a .gguf file."
        raise UsageError("--quantize", f"cannot quantize to {value}", f"{choices} For 16 or 32 bits, give --dtype.")
    return name


FP8_FORMS = ("fp8", "fp8-block")  # the values of --quantize that are not GGUF's

_AVERAGING = (
    TransformOption("average", "Average it with this source. Repeatable.", "SRC", _locations, is_repeatable=True),
    TransformOption("average_last", "Average the newest N complete steps of a run folder.", "N", _count),
    TransformOption(
        "weights", "For the average: SRC's, or its steps' from the oldest, then each --average's.", "3,1", _weights
    ),
)
_TEXT_ONLY = TransformOption("text_only", "Take a multimodal model's language model, as its own text class.")
_LAYERS = TransformOption(
    "layers", "Keep these layers, in this order.", "0,2-3", _layers, why_once="give all of them at once, as 0,2-3"
)
_LORA = TransformOption(
    "lora",
    "Merge this PEFT LoRA adapter into it: a folder or a URL. For QLoRA, SRC is the quantized base.",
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
    Transform("gguf_forms:in_plain_forms", before_resolve=True),
    Transform("average.mean:average", _AVERAGING, needs_class=True),
    Transform("lora.merge:merge_adapter", (_LORA,)),
    Transform("trim_vocabulary:trim_vocabulary"),
    Transform("text_only:text_only", (_TEXT_ONLY,), needs_class=True),
    Transform("layers:keep_layers", (_LAYERS,), needs_class=True),
    Transform("cast:cast", (_DTYPE,)),
    Transform("quantize:quantize", (_QUANTIZE,), needs_class=True),
]


def transform_options() -> list[TransformOption]:
    """The options that the rows declare."""
    return [option for transform in TRANSFORMS for option in transform.options]

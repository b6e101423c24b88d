"""Every transform and its option, in the order in which they run. To add one, write its file and give it a row here.

The command line reads this table, so it names its functions and does not import them: `--help` must start at once.

A row declares its options for every verb. In `diff` an option applies to A, and its --b- form to B. The function reads
the value from `context.options.for_transforms`, and the user sees the text of any ValueError that `parse` raises. Put a
row that computes values before `cast`, so that its result is rounded only once. For users' type checkers, also name the
keyword in `ReadOptions` of options.py.
"""

import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple


class TransformOption(NamedTuple):
    """An option of the command line, which is also a keyword of the Python verbs."""

    name: str  # the keyword. `text_only` is --text-only
    help: str
    metavar: str | None = None  # None for a flag
    parse: Callable[[Any], Any] = bool  # takes the command line's text or Python's value, and may raise ValueError
    only_for_files: bool = False  # `sample` and `load_into`, which choose their own dtypes, do not take it
    is_repeatable: bool = False  # `parse` then takes all of its values
    why_once: str = ""  # the refusal if it is given twice. Without one, the last value counts
    choices: tuple[str, ...] = ()  # for the shell to complete, and for the advice after a ValueError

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
        raise ValueError("the value is not a path or a URL")
    return location


def _locations(value: Any) -> tuple[str, ...]:
    return tuple(map(_location, [value] if isinstance(value, str | os.PathLike) else value))


def _count(value: Any) -> int:
    if not str(value).strip().isdecimal() or int(value) < 1:
        raise ValueError(f"{value!r} is not a whole number of 1 or more")
    return int(value)


def _weights(value: Any) -> tuple[float, ...]:
    weights = tuple(map(float, value.split(",") if isinstance(value, str) else value))
    if not 0 < sum(weights) < math.inf or min(weights) < 0:
        raise ValueError("the weights must be finite, not negative, and not all 0")
    return weights


def _layers(value: Any) -> tuple[int, ...]:
    from streamconv.core.names import parse_runs
    from streamconv.support.limits import LAYERS

    runs = parse_runs(str(value) if isinstance(value, str | int) else ",".join(map(str, value)))
    if sum(map(len, runs)) > LAYERS:
        raise ValueError(f"the list names more than {LAYERS:,} layers")
    return tuple(number for run in runs for number in run)


def _dtype(value: Any) -> str:
    from streamconv.core.dtypes import CAST_TARGETS

    name = str(value).lower().removeprefix("torch.")
    if name not in CAST_TARGETS:
        raise ValueError(f"cannot cast to {value} (quantized types are values of --quantize)")
    return name


def _quantization(value: Any) -> str:
    from streamconv.core.ggml.mixes import MIXES

    if (name := str(value).lower()) not in (*FP8_FORMS, *MIXES):
        raise ValueError(f"cannot quantize to {value} (16-bit and 32-bit types are values of --dtype)")
    return name


FP8_FORMS = ("fp8", "fp8-block")  # the values of --quantize that are not GGUF's

_AVERAGING = (
    TransformOption(
        "average", "Average the weights with those of this checkpoint.", "SRC", _locations, is_repeatable=True
    ),
    TransformOption("average_last", "Average the newest N complete steps of a run folder.", "N", _count),
    TransformOption(
        "weights",
        "Each model's share in an average: the source (or its steps, oldest first), then the others.",
        "3,1",
        _weights,
    ),
)
_TEXT_ONLY = TransformOption("text_only", "Keep only the language model of a multimodal model.")
_LAYERS = TransformOption(
    "layers",
    "Keep these layers, in this order.",
    "0,2-3",
    _layers,
    why_once="give all layers in one list, such as 0,2-3",
)
_LORA = TransformOption(
    "lora",
    "Merge this PEFT LoRA adapter, a folder or a URL. For QLoRA, the source is the quantized base model.",
    "ADAPTER",
    _location,
    why_once="only one adapter can be merged at a time. Merge the next one into the result",
)
_DTYPE = TransformOption(
    "dtype",
    "Cast to bfloat16, float16 or float32 (or bf16, fp16, fp32). [default: unchanged]",
    "TYPE",
    _dtype,
    only_for_files=True,
    choices=("bfloat16", "float16", "float32", "bf16", "fp16", "fp32"),
)
_QUANTIZE = TransformOption(
    "quantize",
    "Quantize to fp8 or fp8-block (a folder), or q8_0, q6_k, q5_k_m, q4_k_m or q4_0 (a .gguf file).",
    "TYPE",
    _quantization,
    choices=(*FP8_FORMS, "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"),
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

"""Advice for tensors that do not fit their class. An option is named only where it gives a right model."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from math import prod

from streamconv.architectures import ARCHITECTURES
from streamconv.core.checkpoint import Checkpoint
from streamconv.core.names import with_wildcards
from streamconv.core.report import Report
from streamconv.core.tensors import Tensor
from streamconv.core.views import Shape
from streamconv.formats.discovery.trainer_state import is_weight
from streamconv.hf import catalogue
from streamconv.hf.config import HfConfig
from streamconv.model.libraries import library_of
from streamconv.model.model import Model
from streamconv.support.text import drop_flags, set_flags

_PEFT = re.compile(r"(^|\.)(lora_[AB]|lora_embedding_[AB]|base_layer|modules_to_save)(\.|$)")
# What a trainer keeps beside a model, and the model never calls.
_APART = re.compile(
    r"(^|[._])(heads?|classifier|score|loss|criterion|metrics?|accuracy|ema|teacher|critic|reward|ref|reference|n_averaged)([._]|$)",
    re.IGNORECASE,
)
_UNMERGED = (
    "This is a PEFT model whose adapter is not merged. Save the adapter with save_pretrained() and run `streamconv "
    "convert BASE DST --lora ADAPTER`, or save the model after merge_and_unload()."
)
_PLAIN = " To write the tensors as they are, with no config, add --from none"
_DRAFT = "run `streamconv layouts --draft SRC > mine.toml`, and then add --from mine.toml."
_UNCHECKED = " If your own program does load these tensors with this config, add --unchecked to skip this check."
_AT_RANDOM = " transformers would initialize the missing tensors at random."
_MOST_GAPS = 8
_CLASSIFIERS = ("score.weight", "classifier.weight")  # each has a row for each label


def is_peft_state(names: Iterable[str]) -> bool:
    """Whether any of these tensors belongs to an unmerged PEFT adapter."""
    return any(_PEFT.search(name) for name in names)


def is_a_counter(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """Whether it is a buffer of one number, such as a trainer may hang on a model."""
    return name in tensors and prod(tensors[name].shape) == 1 and not is_weight(name)


def for_mismatch(report: Report, model_class: str, checkpoint: Checkpoint, hf_config: HfConfig | None = None) -> str:
    """The likeliest way out of the faults in a report. With an `hf_config`, none is advised that would lose it."""
    plain = _PLAIN if hf_config is None else ""
    extras, lacks = list(report.unexpected), bool(report.missing or report.unreadable)
    kinds = {conflict.kind for conflict in report.conflicts}
    if is_peft_state(extras):
        return _UNMERGED
    if checkpoint.if_missing and (report.missing or "tensors" in kinds):
        return checkpoint.if_missing
    if extras and lacks:
        return f"If the checkpoint only has other names, {_DRAFT}{plain}"
    if extras and all(_is_apart(name, report) for name in extras):
        flags = drop_flags(filter(None, map(_pattern, extras)))
        return f"{model_class} has no module for these tensors. To convert the model without them, add {flags}"
    if extras and all(is_a_counter(name, checkpoint.tensors) for name in extras):
        flags = drop_flags(map(with_wildcards, extras))
        unused = f"If the model's forward pass does not use them, add {flags}"
        return f"{model_class} does not have these buffers. {unused}"
    if extras:
        return f"{model_class} has no place for these tensors, and dropping them may change the model's outputs.{plain}"
    if lacks and any(name in checkpoint.tensors for name in report.missing):
        return f"--keep or --drop discards tensors that {model_class} needs. Correct the pattern.{plain}"
    if kinds == {"set"}:
        return "Correct or remove that --set, which edits only the config and cannot resize tensors."
    if kinds == {"unset"}:
        return "No config sets that size, and its default does not match the tensors. Check it in the training code."
    defaults = hf_config.omitted if hf_config else {}
    if omitted := [key for key, value in defaults.items() if key in report.keys and type(value) is int]:
        flags = " ".join(f"--set {key}=N" for key in omitted)
        return f"The config omits some sizes, and transformers' defaults for them do not fit. Add {flags}"
    if not lacks and "vocab_size" in report.keys:
        return (
            "If the embedding was resized after the config was saved, add --set vocab_size=N with its number of rows."
        )
    return f"The checkpoint is incomplete, or the config belongs to another model. Check both files.{plain}"


def offer_of_unchecked(model: Model) -> tuple[str, list[str]]:
    """The advice that offers --unchecked, and that option as an argument if it is the likely way out.

    It is, where a library's folder that no option has changed has a few tensors that the catalogue does not know.
    """
    source, report = model.source, model.report
    if report.missing:
        return _UNCHECKED + _AT_RANDOM, []
    is_untouched = library_of(source) and not (source.discarded or source.overrides or source.configs.given)
    is_another_model = report.conflicts or report.wrong_shape
    may_have_gaps = model.model_type not in ARCHITECTURES and len(report.problems()) <= _MOST_GAPS
    return _UNCHECKED, ["--unchecked"] if is_untouched and may_have_gaps and not is_another_model else []


def what_would_fit(config: HfConfig, shapes: Mapping[str, Shape], report: Report, *, quantized: bool) -> str | None:
    """Advice, if the tensors are two models side by side, or those of the same model under another head."""

    def clean_fit(config: HfConfig, names: Mapping[str, Shape]) -> catalogue.ClassFit | None:
        fit = catalogue.fit(config, names, library=False, quantized=quantized)
        return None if fit is None or fit.fault_count else fit

    extras = report.unexpected
    if extras and not report.missing:
        second = clean_fit(config, {name: shape for name, shape in shapes.items() if name in extras})
        first = second and clean_fit(config, {name: shape for name, shape in shapes.items() if name not in extras})
        if first and second and first.prefix and second.prefix:
            flags = " or ".join(drop_flags([f"{fit.prefix}*"]) for fit in (first, second))
            return f"The checkpoint contains two models. To discard one of them, add {flags}"
    heads = [shapes[name] for name in _CLASSIFIERS if name in extras and shapes.get(name) and "id2label" not in config]
    for labels in [{}, *({"num_labels": shape[0]} for shape in heads)] if config.model_class else []:
        if other := clean_fit(config | labels | {"architectures": None}, shapes):
            flags = set_flags({"architectures": [other.model_class]} | labels)
            return f"The tensors fit {other.model_class}. If that is the class that was trained, add {flags}"
    return None


def _is_apart(name: str, report: Report) -> bool:
    """Whether its module can go with no loss to the model. The model's own head cannot, though it has an extra bias."""
    pattern = _pattern(name)
    needed = [*report.mapped, *report.tied, *report.wrong_shape]
    return pattern is not None and not any(fnmatchcase(other, pattern) for other in needed)


def _pattern(name: str) -> str | None:
    """A pattern for the outermost module that sets this tensor apart from the model. None if a layer holds it."""
    steps = name.split(".")
    for depth, step in enumerate(steps, 1):
        if step.isdecimal():
            return None
        if _APART.search(step):
            return name if depth == len(steps) else ".".join([*steps[:depth], "*"])
    return None

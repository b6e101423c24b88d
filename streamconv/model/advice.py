"""The way out of a mismatch. An option is named only where it gives a right model."""

import re

from streamconv.core.report import Report

_PEFT = re.compile(r"(^|\.)(lora_[AB]|lora_embedding_[AB]|base_layer|modules_to_save)(\.|$)")
# What a trainer keeps beside a model, and the model never calls.
_APART = re.compile(
    r"(^|[._])(heads?|classifier|score|loss|criterion|metrics?|accuracy|ema|teacher|critic|reward|ref|reference|n_averaged)([._]|$)",
    re.IGNORECASE,
)
_PLAIN = "--from none writes them as plain tensors, with no config."


def is_peft_state(names: list[str]) -> bool:
    return any(_PEFT.search(name) for name in names)


def for_mismatch(report: Report, model_class: str) -> str:
    extras, lacks = list(report.unexpected), bool(report.missing or report.unreadable)
    if is_peft_state(extras):
        return "This is a PEFT model with its adapters unmerged. Save it after merge_and_unload(), and convert that."
    if extras and lacks:
        return f"Names that are another code base's need a layout: see docs/layouts.md. {_PLAIN}"
    if extras and all(map(_pattern, extras)):
        flags = " ".join(dict.fromkeys(f"--drop '{_pattern(name)}'" for name in extras))
        return f"{model_class} has no such part. If you want that class alone, give {flags}"
    if extras:
        return f"A model that has these computes otherwise than {model_class}. {_PLAIN}"
    if not lacks and any("vocab_size" in line for line in report.problems()):
        return "If the embedding was resized after the config was saved, give its rows as --set vocab_size=N"
    return f"The checkpoint is incomplete, or the config is another model's. Check that both are of one run. {_PLAIN}"


def _pattern(name: str) -> str | None:
    """A pattern for the outermost module that sets this tensor apart from the model. None if a layer holds it."""
    steps = name.split(".")
    for depth, step in enumerate(steps, 1):
        if step.isdecimal():
            return None
        if _APART.search(step):
            return name if depth == len(steps) else ".".join([*steps[:depth], "*"])
    return None

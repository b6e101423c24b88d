"""What can still be told about weights whose class is unknown: whether they may be partial, or behind a prefix."""

import re

from streamconv.core.file_names import CONFIG
from streamconv.core.prefixes import shared_first_module
from streamconv.errors import ReadOptionError
from streamconv.hf.config import HfConfig
from streamconv.hf.custom_code import named_modules
from streamconv.model.model import Model
from streamconv.support.text import MiB

_FROZEN = "exclude_frozen_parameters"
# Where a trainer's own module usually keeps the model.
_TRAINERS_ATTRIBUTES = ("model", "net", "network", "backbone", "student", "policy")


def refuse_if_doubtful(model: Model) -> None:
    """Refuse an unchecked model that shows signs of not being its config's.

    transformers would load such a folder with a warning, and start what it lacks at random.
    """
    source, model_class = model.source, model.model_class or "its class"
    if source.checkpoint.trained_only and _FROZEN not in source.ignored_keys:
        cause = (
            f"the checkpoint was saved with {_FROZEN}, and streamconv cannot check {model_class} for missing tensors, "
            f"because {model.unchecked}"
        )
        advice = (
            f"If no parameter was frozen, add --ignore-key {_FROZEN}. Otherwise save the checkpoint again without "
            "that option."
        )
        raise ReadOptionError(source.where, cause, advice)
    if attribute := _trainers_attribute(model):
        cause = (
            f"every tensor name starts with `{attribute}.`, which looks like a trainer's wrapper, and streamconv "
            f"cannot tell whether {model_class} expects that prefix"
        )
        rule = f'"{attribute}.{{rest}}" = "{{rest}}"'
        advice = (
            "To keep the prefix, add --from none. To remove it, add --from mine.toml, where mine.toml has a [tensors] "
            f"table with the line {rule}"
        )
        raise ReadOptionError(source.where, cause, advice)


def _trainers_attribute(model: Model) -> str | None:
    """The module that holds every tensor, if that may well be the trainer's and not the class's."""
    first = shared_first_module(model.tensors)
    if model.source.keeps_names or model.source.renaming or first not in _TRAINERS_ATTRIBUTES:
        return None
    # A language model whose head is tied, and was left out, has nothing but its `model`.
    has_one_child = shared_first_module(name.removeprefix(f"{first}.") for name in model.tensors) is not None
    is_headless = first == "model" and str(model.model_class).endswith("ForCausalLM") and not has_one_child
    return None if is_headless or _is_in_its_code(model, str(first)) else first


def _is_in_its_code(model: Model, attribute: str) -> bool:
    """Whether a module that the config's `auto_map` names assigns this attribute. It is only read as text."""
    folder = model.source.checkpoint.folder_with(CONFIG)
    files = filter(None, map(folder.find, named_modules((model.hf_config or HfConfig()).get("auto_map"))))
    return any(re.search(rf"self\.{attribute}\s*[:=]".encode(), file.read(0, MiB)) for file in files)

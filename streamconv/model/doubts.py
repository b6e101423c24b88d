"""Signs that weights are not their config's model, for a class that cannot be checked.

transformers would load such a folder with a warning, and start what it lacks at random.
"""

import re

from streamconv.core.file_names import CONFIG
from streamconv.errors import ReadOptionError
from streamconv.model.held import Holding
from streamconv.model.own_code import named_modules
from streamconv.model.source import Source
from streamconv.support.text import MiB

_FROZEN = "exclude_frozen_parameters"
# Where a trainer's own module usually keeps the model.
_ATTRIBUTES = ("model", "net", "network", "backbone", "student", "policy")


def require_no_doubt(source: Source, held: Holding) -> None:
    model_class = held.model_class or "its class"
    if source.checkpoint.trained_only and _FROZEN not in source.options.ignore_key:
        cause = f"was saved with {_FROZEN}, and {model_class} cannot be checked for gaps, as {held.unchecked}"
        advice = f"If nothing was frozen, give --ignore-key {_FROZEN}. Otherwise save it again without that option."
        raise ReadOptionError(source.where, cause, advice)
    if attribute := _trainers_attribute(source, held):
        cause = f"every name begins with `{attribute}.`, as a trainer's do, and nothing shows that {model_class}'s do"
        rule = f'"{attribute}.{{rest}}" = "{{rest}}"'
        advice = f"If they do, give --from none. If not, give --from a TOML file with [tensors] and the line {rule}"
        raise ReadOptionError(source.where, cause, advice)


def _trainers_attribute(source: Source, held: Holding) -> str | None:
    """The first step of every name, if that may well be the trainer's and not the class's."""
    if source.keeps_names or source.renaming:
        return None
    first, *others = {name.partition(".")[0] for name in held.tensors} or {""}
    if others or first not in _ATTRIBUTES or _is_in_its_code(source, held, first):
        return None
    # A language model whose head is tied, and was left out, has nothing but its `model`.
    seconds = {name.removeprefix(f"{first}.").partition(".")[0] for name in held.tensors}
    is_headless = first == "model" and str(held.model_class).endswith("ForCausalLM") and len(seconds) > 1
    return None if is_headless else first


def _is_in_its_code(source: Source, held: Holding, attribute: str) -> bool:
    """Whether a module that the config's `auto_map` names assigns this attribute. It is only read as text."""
    folder = source.checkpoint.folder_with(CONFIG)
    files = filter(None, map(folder.find, named_modules((held.document or {}).get("auto_map"))))
    return any(re.search(rf"self\.{attribute}\s*[:=]".encode(), file.read(0, MiB)) for file in files)

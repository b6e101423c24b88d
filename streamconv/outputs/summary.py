"""What a result is, in the words of the summary. Exit status 0 promises that it is so."""

from streamconv.hf import catalogue
from streamconv.model.libraries import Loader
from streamconv.model.model import Model
from streamconv.outputs.target import Target

_NO_CLASS = "there is no config that names a model class, so transformers cannot load them"


def describe_changes(model: Model) -> list[str]:
    """A line for each thing that the transforms have done."""
    schemes = dict.fromkeys(filter(None, (part.source.dequantized_from for part in model.parts.values())))
    return [f"dequantized from {', '.join(schemes)}", *model.changes] if schemes else model.changes


def describe_file(model: Model, target: Target, kind: str, *, is_readable: bool) -> list[str]:
    """What a single file of this `kind` is, if it encloses the model's config. streamconv may have no reader for it."""
    if target.renaming or (target.layout and not target.layout.is_hf):
        return [f"one {kind}: {describe_folder(model, target)[0]}"]
    if not model.has_class:
        return [f"one {kind} of plain tensors, with no config"]
    what = f"one {kind} of {_how_checked(model)}"
    return (
        [what, "the config is inside the file, where streamconv can read it; transformers needs a folder"]
        if is_readable
        else [what]
    )


def describe_tensors(model: Model, target: Target) -> str:
    """What its tensors are, whichever format holds them."""
    if target.renaming:
        return f"tensors renamed by {target.renaming.name}"
    if target.layout and not target.layout.is_hf:
        return f"a {model.model_class} in the {target.layout.name} layout, with every name and shape checked"
    return _how_checked(model) if model.has_class else "plain tensors"


def describe_folder(model: Model, target: Target) -> list[str]:
    """What a folder is, and then each of its components."""
    if target.renaming:
        return [f"{describe_tensors(model, target)}, which transformers cannot load"]
    if target.layout and not target.layout.is_hf:
        return [describe_tensors(model, target)]
    if model.library:
        return [_library_folder(model), *(f"  {at} {_how_checked(each)}" for at, each in model.components.items())]
    if model.has_class:
        return [f"a Hugging Face folder of {_how_checked(model)}"]
    return [f"plain tensors: {_NO_CLASS}"]


def _library_folder(model: Model) -> str:
    if model.loader is None:
        return f"plain tensors, with the source folder's other files: {_NO_CLASS}"
    if model.loader is Loader.TRANSFORMERS:
        return f"a Hugging Face folder of {_how_checked(model)}"
    if model.loader is Loader.PEFT:
        return "a PEFT adapter, unchecked, which needs its base model. To merge it, convert the base with --lora"
    return f"a {model.loader.value} folder" + (f", {_how_checked(model)}" if model.tensors else "")


def _how_checked(model: Model) -> str:
    subject = model.model_class or model.config.get("model_type")
    if model.unchecked:
        return f"{subject}, unchecked: {model.unchecked}" if subject else f"unchecked: {model.unchecked}"
    if model.architecture:
        return f"{subject}, with every name and shape checked"
    return f"{subject}, with its tensor names checked against transformers {catalogue.version()}"

"""What a result is, in the words of the summary. Exit status 0 promises that it is so."""

from streamconv.model import catalogue
from streamconv.model.kinds import HeldWeights, KnownModel, LibraryFolder, Model
from streamconv.model.libraries import Loader
from streamconv.planning.target import Target

_NO_CLASS = "no config names their class, so transformers will not load them"


def describe(model: Model, target: Target) -> list[str]:
    if target.renaming:
        return [f"tensors under the names of {target.renaming.name}, which transformers will not load"]
    if isinstance(model, KnownModel) and target.layout:
        model_class = model.layout.architecture.model_class
        if target.layout.is_hf:
            return [f"a Hugging Face folder of {model_class}, with every name and shape checked"]
        return [f"a {model_class} in the {target.layout.name} layout, with every name and shape checked"]
    if isinstance(model, LibraryFolder):
        components = [f"  {each.library.weights.folder} {_held(each)}" for each in model.components]
        return [_folder(model), *components]
    if isinstance(model, HeldWeights):
        return [f"a Hugging Face folder of {_held(model)}"]
    return [f"plain tensors: {_NO_CLASS}"]


def _folder(model: LibraryFolder) -> str:
    if model.library.loader is None:
        return f"plain tensors, with their folder's files: {_NO_CLASS}"
    if model.library.loader is Loader.TRANSFORMERS:
        return f"a Hugging Face folder of {_held(model)}"
    if model.library.loader is Loader.PEFT:
        return "a PEFT adapter, unchecked, which needs its base model"
    return f"a {model.library.loader.value} folder" + (f", {_held(model)}" if model.tensors else "")


def _held(model: HeldWeights) -> str:
    subject = model.model_class or model.config.get("model_type")
    if model.unchecked:
        return f"{subject}, unchecked: {model.unchecked}" if subject else f"unchecked: {model.unchecked}"
    if model.layout:
        return f"{subject}, with every name and shape checked"
    return f"{subject}, with its names checked against transformers {catalogue.version()}"

"""What a result is, in the words of the summary. Exit status 0 promises that it is so."""

import os
import shlex

from streamconv.core.file_names import ADAPTER_CONFIG
from streamconv.core.files import Place
from streamconv.errors import StreamconvError
from streamconv.hf import catalogue
from streamconv.model.kinds import HeldWeights, KnownModel, LibraryFolder, Model, with_components
from streamconv.model.libraries import Loader
from streamconv.model.lora.settings import read_settings
from streamconv.planning.container import Container
from streamconv.planning.target import Target
from streamconv.support.text import counted
from streamconv.tokenizers.hub import is_repo_id

_NO_CLASS = "no config names their class, so transformers will not load them"


def describe(model: Model, target: Target, container: Container) -> list[str]:
    is_one_file = container in (Container.SAFETENSORS, Container.TORCH)
    lines = _one_file(model, target, container) if is_one_file else _kind(model, target)
    if model.merge:
        adapter = model.merge.adapter.checkpoint.place
        lines.insert(1, f"with {adapter} merged into {counted(model.merge.changed, 'tensor')}")
    elif isinstance(model, LibraryFolder) and model.library.loader is Loader.PEFT and not is_one_file:
        lines += _how_to_merge(model.source.checkpoint.folder)
    if schemes := dict.fromkeys(filter(None, (part.source.dequantized_from for part in with_components(model)))):
        lines.insert(1, f"dequantized from {', '.join(schemes)}")
    return lines


def _how_to_merge(adapter: Place) -> list[str]:
    """The command, unless the adapter's config rules a merge out."""
    try:
        base = read_settings((adapter / ADAPTER_CONFIG).open(), ()).base_model_name_or_path
    except StreamconvError as refusal:
        return [f"--lora would not merge it: {refusal.cause}"]
    if not os.path.exists(base):
        base = f"hf://{base}" if is_repo_id(base) else "BASE"
    return [f"to merge it: streamconv convert {shlex.quote(base)} MERGED --lora {shlex.quote(str(adapter))}"]


def _one_file(model: Model, target: Target, container: Container) -> list[str]:
    is_foreign = target.renaming or (target.layout and not target.layout.is_hf)
    if is_foreign:
        return [f"one {container.value}: {_kind(model, target)[0]}"]
    if isinstance(model, KnownModel):
        weights = f"{model.layout.architecture.model_class}, with every name and shape checked"
    elif isinstance(model, HeldWeights) and model.document is not None:
        weights = _held(model)
    else:
        return [f"one {container.value} of plain tensors, with no config"]
    return [f"one {container.value} of {weights}", "streamconv reads the config in it, but transformers needs a folder"]


def _kind(model: Model, target: Target) -> list[str]:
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

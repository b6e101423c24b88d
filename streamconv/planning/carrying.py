"""Which of the source's files are copied. Of a library's folder, all but other copies and what is no model's."""

import os
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from streamconv.core.file_names import ADAPTER, ADAPTER_CONFIG, CONFIG, MANIFEST, PIPELINE, WeightNames, library_weights
from streamconv.core.files import File, Place
from streamconv.errors import SourceError
from streamconv.formats.torch.dcp.files import CHUNKS_SUFFIX
from streamconv.model.kinds import HeldWeights, KnownModel, LibraryFolder, Model
from streamconv.model.quantization import SETTINGS_FILES
from streamconv.planning import companions
from streamconv.storage.local import LocalPlace
from streamconv.support import limits
from streamconv.tokenizers import finding
from streamconv.tokenizers.choosing import Tokenizer

_MOST_NAMED = 24
_RECIPE = "recipe.yaml"  # llm-compressor takes it for what has already been done to the weights
TRAINING = "training state"
COPIES = "other copies of the weights"
_LEFT = {
    COPIES: re.compile(
        r"onnx|openvino|coreml|rust_model\.ot|openvino_\w*model\w*\.(bin|xml)|.*\.(gguf|tflite|mlpackage|mlmodelc)"
        r"|((decoder|encoder)_)?model\w*\.onnx(_data)?|model\.ckpt[.-].*|consolidated[\w.-]*\.(pth|safetensors.*)"
        r"|pytorch_model_fsdp.*"
    ),
    TRAINING: re.compile(
        r"(optimizer|scheduler|scaler|sampler|rng_state|random_states|custom_checkpoint)(_\d+)?\.(pt|pth|bin|pkl)"
        r"|optimizer_\d+|trainer_state\.json|training_args\.bin|checkpoint-\d+|global_step\d+|zero_to_fp32\.py"
        r"|wandb"
    ),
    "version control and caches": re.compile(
        r"\.git(attributes|ignore|modules|hub)?|\.(hg|svn|dvc|cache|venv|DS_Store|ipynb_checkpoints)|\._.*|__pycache__"
        r"|lost\+found|.*\.streamconv-partial"
    ),
    "credentials": re.compile(
        r".*\.env|\.env(\..*|rc)|\.netrc|\.git-credentials|\.aws|\.ssh|\.huggingface|\.?(hf_)?token(\.txt)?"
        r"|(secrets?|credentials)(\.\w+)?|kaggle\.json|id_(rsa|ed25519)"
    ),
}
_EXPORTS = ("original", "metal")  # folders in which publishers keep the weights as another program wants them
_WEIGHTS_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin", ".index.json")
_OTHER_WEIGHTS = (".ema", ".non_ema")  # variants that are no mere cast


class Contents(NamedTuple):
    files: dict[str, File]
    left: dict[str, list[str]]  # names, by why they stay behind


def carried_files(
    model: Model, tokenizer: Tokenizer, made: set[str], named: Place, destination: str | None
) -> tuple[dict[str, File], list[str]]:
    """The source's files that are copied, and notes for someone who is about to delete its folder."""
    if isinstance(model, KnownModel):
        return {}, []
    folder, notes = model.source.checkpoint.folder, list[str]()
    files: dict[str, File] = {}
    if isinstance(model, LibraryFolder) and named.is_folder() and folder.names():
        files, left = _folder_contents(model, destination)
        notes = [f"Not carried over, as {reason}: {listed(names)}" for reason, names in left.items()]
    elif isinstance(model, LibraryFolder):
        files = companions.of_a_library(folder, model.document or {})
    elif isinstance(model, HeldWeights):
        files = companions.of_a_model(model.source.checkpoint.folder_with(CONFIG), model.document or {})
        if enclosed := model.source.checkpoint.enclosed:  # settings in its folder may be another model's
            files = {name: file for name, file in files.items() if name not in companions.SETTINGS}
            files |= {name: file for name, file in enclosed.items() if name in companions.SETTINGS}

    read = {str(file) for file in model.source.checkpoint.files}
    outdated = set(made)
    if tokenizer.replaces_own:
        outdated.update(name for name in files if name in finding.NAMES or name.startswith(f"{finding.TEMPLATES}/"))
    if not model.source.quantized and model.source.options.cast:
        outdated.update(SETTINGS_FILES)
    if model.source.dequantized_from:
        outdated.add(_RECIPE)
    files = {name: file for name, file in files.items() if name not in outdated and str(file) not in read}
    if model.merge:
        files, adapters = _without_adapters(files, model.merge.adapter.checkpoint.folder, folder)
        notes += [f"Not carried over, as a loader would apply it again: {listed(adapters)}"] if adapters else []
    if isinstance(model, LibraryFolder) and named.is_folder():
        if not folder.names():
            notes.append("The folder cannot be listed, so only the files that loaders look for by name are carried.")
        return files, notes
    if isinstance(model, HeldWeights) or named.is_folder():
        taken = {name.partition("/")[0] for name in (*made, *files)}
        visible = (name for name in folder.names() if name[0] != "." and not name.endswith(CHUNKS_SUFFIX))
        left_names = [name for name in visible if name not in taken and str(folder / name) not in read]
        if left_names:
            notes.append(f"Not carried over from the source's folder: {listed(left_names)}")
    return files, notes


def _without_adapters(files: dict[str, File], merged: Place, own: Place) -> tuple[dict[str, File], list[str]]:
    """The files, and the names of those that are an adapter's: one beside the weights, or the `merged` one's folder."""
    left: dict[str, str] = {}
    for name in files:
        if name == ADAPTER_CONFIG or ((weights := library_weights(name)) and weights.stem == ADAPTER):
            left[name] = name
        for parent in PurePosixPath(name).parents[:-1]:
            if _resolved(own / str(parent)) == _resolved(merged):
                left[name] = f"{parent}/"
    return {name: file for name, file in files.items() if name not in left}, list(dict.fromkeys(left.values()))


def _folder_contents(model: LibraryFolder, destination: str | None) -> Contents:
    """Every file at any depth but the weights that are converted. A destination inside the folder is no part of it."""
    models = [model, *model.components]
    read = {str(file) for each in models for file in each.source.checkpoint.files}
    converted = [each.library.weights for each in models if each.tensors]
    is_pipeline = model.library.config_file == PIPELINE
    size = sum(file.size for each in models for file in each.source.checkpoint.files)
    contents = Contents({}, {})
    for path, place, reason in _walk(model.source.checkpoint.folder, "", _real(destination), frozenset()):
        if str(place) in read or path == MANIFEST:
            continue
        reason = reason or _copy_of(path, converted)
        if path == "latest":  # DeepSpeed's file, and not a folder of that name
            reason = TRAINING
        if reason is None:
            try:
                file = place.open()
            except SourceError:
                if not isinstance(place, LocalPlace) or os.path.isfile(place.path):
                    raise
                reason = "dangling links and special files"
            else:
                # A pipeline's root often has all of its parts again, in one file.
                if is_pipeline and "/" not in path and path.endswith(_WEIGHTS_SUFFIXES) and 3 * file.size > size:
                    reason = COPIES
                else:
                    contents.files[path] = file
        if reason:
            contents.left.setdefault(reason, []).append(path)
        if len(contents.files) > limits.CARRIED_FILES:
            cause = f"holds more than {limits.CARRIED_FILES:,} other files, which would all be copied"
            raise SourceError(model.source.checkpoint.folder, cause, "Name the weights' file or index as the source.")
    return contents


def _walk(folder: Place, at: str, output: str | None, above: frozenset[str]) -> Iterator[tuple[str, Place, str | None]]:
    """Each file with its path, and each file or folder that its name alone rules out, with the reason."""
    for name in folder.names():
        place = folder / name
        real = _resolved(place)
        reason = next((reason for reason, pattern in _LEFT.items() if pattern.fullmatch(name)), None)
        if real == output:
            continue
        if not place.is_folder():
            yield at + name, place, reason
        elif reason or real in above:
            yield f"{at}{name}/", place, reason or "links to a folder that holds them"
        else:
            yield from _walk(place, f"{at}{name}/", output, above | {str(_resolved(folder)), str(real)})


def _resolved(place: Place) -> str | None:
    return _real(place.path) if isinstance(place, LocalPlace) else str(place)


def _real(path: str | None) -> str | None:
    return os.path.realpath(path) if path else None


def _copy_of(path: str, converted: list[WeightNames]) -> str | None:
    folder, slash, name = path.rpartition("/")
    if folder in _EXPORTS and name.endswith(_WEIGHTS_SUFFIXES):
        return COPIES
    names = library_weights(name)
    for own in converted:
        if names and (own.folder, own.stem) == (folder + slash, names.stem):
            return None if names.variant in _OTHER_WEIGHTS and names.variant != own.variant else COPIES
    return None


def listed(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f", and {rest:,} more" if rest > 0 else "")

"""Which files a loader reads, told by their names. A name may lie in folders, as `unet/config.json` does."""

import re
from collections.abc import Iterable
from posixpath import basename, dirname

from streamconv.core.file_names import (
    ADAPTER,
    ADAPTER_CONFIG,
    CONFIG,
    MODULES,
    PIPELINE,
    TRAINED_VARIANTS,
    is_index,
    library_weights,
)
from streamconv.core.file_roles import OF_A_TOKENIZER, TEMPLATES, Role, role_of

# The files that make a loader take a folder for a model, in the order in which they may appear. With config.json
# there but not yet modules.json or adapter_config.json, a loader would give another model and no error.
_ENTRY_POINTS = (MODULES, ADAPTER_CONFIG, CONFIG, PIPELINE)
# These change what a loader makes of the weights beside them.
_REDIRECTING = (Role.SENTENCE, Role.PIPELINE, Role.MANIFEST, Role.QUANTIZER)
_SETTINGS = (Role.CONFIG, Role.GENERATION, Role.PROCESSOR)
# Mistral's names. A run's steps, such as `consolidated.1000.safetensors`, are no ranks.
_CONSOLIDATED = re.compile(r"consolidated(-\d+-of-\d+|\.0\d)?\.safetensors(\.index\.json)?")


def is_weights_file(name: str) -> bool:
    """Whether a loader looks for weights, or for their index, under this name. EMA weights are a model of their own."""
    names = library_weights(basename(name))
    return names.variant not in TRAINED_VARIANTS if names else bool(_CONSOLIDATED.fullmatch(basename(name)))


def is_adapter_weights(name: str) -> bool:
    names = library_weights(basename(name))
    return names is not None and names.stem == ADAPTER


def is_tokenizer_file(name: str) -> bool:
    return role_of(name) in OF_A_TOKENIZER


def redirects_loader(name: str) -> bool:
    """Whether a loader that finds this file takes other weights, or computes something else with them."""
    return is_weights_file(name) or basename(name) == ADAPTER_CONFIG or role_of(name) in _REDIRECTING


def is_model_file(name: str) -> bool:
    return redirects_loader(name) or is_tokenizer_file(name) or role_of(name) in _SETTINGS


def is_entry_point(name: str) -> bool:
    """Whether a loader starts from this file, so that it must never be there without the files that it describes."""
    return is_index(name) or basename(name) in _ENTRY_POINTS


def model_folder(name: str) -> str | None:
    """The folder whose loader reads this file, "" being the top. None if it is no model file."""
    if basename(dirname(name)) == TEMPLATES and is_tokenizer_file(name):
        return dirname(dirname(name))
    return dirname(name) if is_model_file(name) else None


def model_folders(names: Iterable[str]) -> set[str]:
    """The folders in which a loader of these files looks."""
    return {""} | {folder for folder in map(model_folder, names) if folder is not None}


def publishing_order(names: Iterable[str]) -> list[str]:
    """Weights, then other files, then the entry points from the deepest folder up. Removal goes the other way."""

    def place(name: str) -> tuple[int, int, int, str]:
        if not is_entry_point(name):
            return 0 if is_weights_file(name) else 1, 0, 0, name
        rank = -1 if is_index(name) else _ENTRY_POINTS.index(basename(name))
        return 2, -name.count("/"), rank, name

    return sorted(names, key=place)

"""Which files a loader reads, by their roles in core/file_names.py. A name may include folders: `unet/config.json`."""

from collections.abc import Iterable
from posixpath import basename, dirname

from streamconv.core.file_names import (
    ADAPTER,
    ADAPTER_CONFIG,
    CONFIG,
    DCP_METADATA,
    GGUF_SPLIT,
    MODULES,
    OF_A_TOKENIZER,
    PIPELINE,
    TEMPLATES,
    TRACKER,
    Role,
    is_index,
    is_weights_file,
    library_weights,
    role_of,
)

# The files that make a loader take a folder for a model, in the order in which they may appear. With config.json
# there but not yet modules.json or adapter_config.json, a loader would give another model and no error.
_ENTRY_POINTS = (MODULES, ADAPTER_CONFIG, CONFIG, PIPELINE, DCP_METADATA, TRACKER)
# These change how a loader interprets the weights in their folder.
_REDIRECTING = (Role.SENTENCE, Role.PIPELINE, Role.MANIFEST, Role.QUANTIZER)
_SETTINGS = (Role.CONFIG, Role.GENERATION, Role.PROCESSOR)


def is_adapter_weights(name: str) -> bool:
    """Return whether this is PEFT's name for an adapter's weights."""
    names = library_weights(basename(name))
    return names is not None and names.stem == ADAPTER


def is_tokenizer_file(name: str) -> bool:
    """Return whether this file is a vocabulary, a tokenizer's settings or a chat template."""
    return role_of(name) in OF_A_TOKENIZER


def redirects_loader(name: str) -> bool:
    """Return whether a loader that finds this file loads other weights, or gives different outputs with them."""
    return is_weights_file(name) or basename(name) == ADAPTER_CONFIG or role_of(name) in _REDIRECTING


def is_model_file(name: str) -> bool:
    """Return whether a loader reads this file: weights, an index, a config or a tokenizer file."""
    return redirects_loader(name) or is_tokenizer_file(name) or role_of(name) in _SETTINGS


def is_entry_point(name: str) -> bool:
    """Return whether a loader starts from this file. It must never be present without the files that it describes."""
    return is_index(name) or basename(name) in _ENTRY_POINTS or _is_first_split(name)


def _is_first_split(name: str) -> bool:
    split = GGUF_SPLIT.fullmatch(name)
    return split is not None and int(split["number"]) == 1


def model_folder(name: str) -> str | None:
    """Return the folder whose loader reads this file ("" for the top folder), or None if it is not a model file."""
    if basename(dirname(name)) == TEMPLATES and is_tokenizer_file(name):
        return dirname(dirname(name))
    return dirname(name) if is_model_file(name) else None


def model_folders(names: Iterable[str]) -> set[str]:
    """Return the folders in which a loader of these files looks."""
    return {""} | {folder for folder in map(model_folder, names) if folder is not None}


def publishing_order(names: Iterable[str]) -> list[str]:
    """Sort names for publishing: weights, other files, then entry points, deepest first. Removal is the reverse."""

    def place(name: str) -> tuple[int, int, int, str]:
        if not is_entry_point(name):
            return 0 if is_weights_file(name) else 1, 0, 0, name
        rank = _ENTRY_POINTS.index(basename(name)) if basename(name) in _ENTRY_POINTS else -1
        return 2, -name.count("/"), rank, name

    return sorted(names, key=place)

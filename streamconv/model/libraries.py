"""Which library loads a folder, and how it looks for the weights."""

from enum import Enum

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.file_names import (
    ADAPTER,
    ADAPTER_CONFIG,
    CONFIG,
    DIFFUSION,
    MODULES,
    PIPELINE,
    WEIGHTS_KEY,
    WeightNames,
    is_pickled,
    library_weights,
)
from streamconv.core.files import Place
from streamconv.model.source import Source

_TIMM_KEYS = {"architecture", "pretrained_cfg"}


class Loader(Enum):
    """A library that loads model folders."""

    TRANSFORMERS = "transformers"
    DIFFUSERS = "diffusers"
    PEFT = "PEFT"
    SENTENCE_TRANSFORMERS = "sentence-transformers"
    TIMM = "timm"


class Library(Struct, frozen=True, kw_only=True):
    """How a library names the config and the weights in a folder."""

    loader: Loader | None  # None where no file says
    config_file: str
    weights: WeightNames
    reads_shards: bool
    pickled: bool = False  # the source's weights are in PyTorch's format


def library_of(source: Source) -> Library | None:
    """The library whose weight names the source has, if that library's config is in their folder."""
    folder, name = source.checkpoint.folder, source.checkpoint.place.name
    weights = library_weights(name)
    if source.hf_config and source.hf_config.get(WEIGHTS_KEY) == name:
        weights = WeightNames()
    if weights is None:
        return None
    found = Library(loader=None, config_file=CONFIG, weights=weights, reads_shards=True, pickled=is_pickled(name))
    if weights.stem == ADAPTER:
        found = replace(found, loader=Loader.PEFT, config_file=ADAPTER_CONFIG, reads_shards=False)
    elif weights.stem == DIFFUSION:
        found = replace(found, loader=Loader.DIFFUSERS)
    elif source.hf_config:
        found = replace(found, loader=Loader.TRANSFORMERS)
    elif source.configs.json and not _TIMM_KEYS.isdisjoint(source.configs.json.values):
        found = replace(found, loader=Loader.TIMM, reads_shards=False)
    elif folder.has(MODULES) or folder.parent.has(MODULES):  # a module need have no config
        config_file = MODULES if folder.has(MODULES) else CONFIG
        return replace(found, loader=Loader.SENTENCE_TRANSFORMERS, config_file=config_file, reads_shards=False)
    else:  # whatever loads it is known to read shards only if it wrote some
        found = replace(found, reads_shards=len(source.checkpoint.files) > 2)
    return found if folder.has(found.config_file) else None


def enclosing_library(source: Source) -> Library | None:
    """transformers, if the source is one file of ours that goes by the config.json inside it."""
    own = source.checkpoint.enclosed.get(CONFIG)
    if own is None or source.class_origin != str(own):
        return None
    return Library(loader=Loader.TRANSFORMERS, config_file=CONFIG, weights=WeightNames(), reads_shards=True)


def pipeline_library(folder: Place) -> Library:
    """The library of a folder whose weights are all in subfolders."""
    if folder.has(PIPELINE):
        return Library(loader=Loader.DIFFUSERS, config_file=PIPELINE, weights=WeightNames(), reads_shards=False)
    return Library(loader=Loader.SENTENCE_TRANSFORMERS, config_file=MODULES, weights=WeightNames(), reads_shards=False)

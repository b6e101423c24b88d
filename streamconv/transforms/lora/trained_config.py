"""The config.json that a trainer saved with an adapter. The base's must compute the same."""

from typing import Any

from msgspec import UNSET

from streamconv.architectures.key_words import classify_key, may_compute
from streamconv.core.layer_types import FULL
from streamconv.core.names import is_matched
from streamconv.errors import ConfigError
from streamconv.hf.config import TEXT_CONFIG, HfConfig
from streamconv.hf.config_diff import (
    are_equal,
    differing,
    reads_the_context,
    with_one_rope,
)
from streamconv.model.adapter.open_adapter import Adapter
from streamconv.model.model import Model
from streamconv.storage.local import is_same_place
from streamconv.support.text import as_typed, set_arguments, set_flags

_CONTEXT, _SCALING, _WINDOW = "max_position_embeddings", "rope_scaling", "sliding_window"
_UNSCALED = ("mrope", "axial")  # types of RoPE that some releases write, and others leave to the class
_LAYER_TYPES = ("layer_types", "layers_block_type")
# The adapter's tensors decide the head, the vocabulary and the tie. The rest say how it was loaded, or generates.
_NOT_COMPARED = (
    *("architectures", "num_labels", "*vocab_size", "*_token_id", "*_token_index", "tie_word_embeddings"),
    *("quantization_config", "auto_map", "_*", "*.model_type", "temperature", "top_k"),
)


def require_same_config(base: Model, adapter: Adapter) -> None:
    """Refuse a base whose config would give other outputs than the one that the adapter was trained with."""
    own, source = base.class_config, base.source
    is_the_bases = is_same_place(adapter.checkpoint.folder, base.source.checkpoint.folder)
    if adapter.trained_config is None or own is None or is_the_bases:
        return
    ours, theirs = _of_the_text(own), _of_the_text(adapter.trained_config)
    settled = [*_NOT_COMPARED, *source.ignored_keys, *(key.removeprefix(f"{TEXT_CONFIG}.") for key in source.overrides)]

    def matters(key: str, in_base: Any, trained: Any) -> bool:
        steps = (key, *key.split("."))
        if any(is_matched(step, settled) for step in steps):
            return False
        if classify_key(key, in_base, trained) == "bookkeeping" or (key == _CONTEXT and not _reads_context(theirs)):
            return False
        if key == "model_type":
            return (
                UNSET not in (in_base, trained)
                and len({str(each).removesuffix("_text") for each in (in_base, trained)}) > 1
            )
        if UNSET not in (in_base, trained):
            # Null switches off a window or a cap. A head's size or a list of layers it leaves to be derived.
            is_derived = None in (in_base, trained) and (key in _LAYER_TYPES or not may_compute(key))
            return not is_derived and classify_key(key, in_base, trained) != "training"
        # Each release of transformers writes out other defaults, and each trainer adds keys of its own.
        stated, default = (trained, ours.default(key)) if in_base is UNSET else (in_base, theirs.default(key))
        if default in (UNSET, None) or isinstance(default, list):
            return bool(stated) and (key.startswith(f"{_SCALING}.") or (key == _WINDOW and default is None))
        return stated is not None and not are_equal(stated, default)

    found = {key: each for key, each in differing(ours, theirs, matters).items() if each.matters}
    if not found:
        return
    details = [
        f"{key} is {_shown(each.b)} here, but {_shown(each.a)} in the base model's config"
        for key, each in found.items()
    ]
    keys = list(dict.fromkeys(key.partition(".")[0] for key in found))
    if _SCALING in keys and theirs.get(_CONTEXT) not in (None, ours.get(_CONTEXT)):
        keys.append(_CONTEXT)
    prefix = f"{TEXT_CONFIG}." if own.text is not None else ""
    values = {(key if key in own else prefix + key): theirs.get(key) for key in keys}
    advice = f"To write the model as it was trained, add {set_flags(values)}"
    if "model_type" in keys:
        advice, values = "Set SRC to the base model that the adapter was trained on", {}
    advice += ". If the adapter was not trained with this file, add --ignore-file config.json"
    cause = "the adapter was trained with a config that would give different outputs from the base model's:"
    raise ConfigError(adapter.trained_config_file, cause, advice, details, set_arguments(values))


def _of_the_text(config: HfConfig) -> HfConfig:
    """The config with its language model's keys at the top, where some releases and classes save them."""
    if config.text is not None:
        config = config.without(TEXT_CONFIG, "architectures") | config.text
    document = with_one_rope(config)
    scaling = document.get(_SCALING)
    if not scaling or (isinstance(scaling, dict) and scaling.get("rope_type") in _UNSCALED):
        document.pop(_SCALING, None)
    for key in _LAYER_TYPES:  # whose names change between releases. Shapes show all but which layers have a window
        if isinstance(document.get(key), list):
            document[key] = [kind if "sliding" in str(kind) else FULL for kind in document[key]]
    if document.get("use_sliding_window") is False:
        document[_WINDOW] = None
    return HfConfig(document)


def _reads_context(document: dict[str, Any]) -> bool:
    return isinstance(scaling := document.get(_SCALING), dict) and reads_the_context(scaling)


def _shown(value: Any) -> str:
    return "absent" if value is UNSET else as_typed(value)

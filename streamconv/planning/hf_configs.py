"""config.json and generation_config.json: built from an architecture's values, or carried over from the source."""

from collections.abc import Iterable, Mapping
from typing import Any

from streamconv.core.config import TOKEN_IDS, Basis, Config, Value, as_ids
from streamconv.core.dtypes import CAST_TARGETS, DType
from streamconv.core.tensors import Recipe, Tensor, main_dtype
from streamconv.errors import ConfigError
from streamconv.model.kinds import KnownModel
from streamconv.tokenizers.choosing import Tokenizer

_DTYPE_KEYS = ("torch_dtype", "dtype")  # transformers 4 and MLX read the first, transformers 5 the second


def with_token_ids(config: Config, tokenizer: Tokenizer) -> Config:
    """The config, agreeing with the tokenizer. Its own list of stop tokens stays, if the tokenizer's are in it."""
    defaults = {key: Value(n, "GPT-2's vocabulary", Basis.ASSUMED) for key, n in tokenizer.default_ids.items()}
    changes = {
        key: Value(ids, "the tokenizer")
        for key, ids in tokenizer.token_ids.items()
        if config.basis(key) is not Basis.SET and not _includes(config.get(key), ids)
    }
    return config.with_defaults(defaults).with_values(changes)


def without_stray_ids(config: Config) -> Config:
    """The config without token ids that lie outside its vocabulary, which loaders reject."""
    changes = {}
    for key in TOKEN_IDS:
        if all(0 <= number < config["vocab_size"] for number in as_ids(config.get(key))):
            continue
        if config.basis(key) is Basis.SET:
            raise ConfigError("--set", f"{key} = {config[key]} lies outside the vocabulary", "Mend the value.")
        changes[key] = Value(None, f"{config.describe(key)} lies outside the vocabulary", Basis.DERIVED)
    return config.with_values(changes)


def built(model: KnownModel, config: Config) -> dict[str, Any]:
    architecture = model.layout.architecture
    original = model.document or {}
    if original.get("model_type") != architecture.name:
        original = {}
    outdated = ("auto_map", "rope_parameters", *_DTYPE_KEYS, *model.layout.flags)
    extras = {key: value for key, value in original.items() if key not in outdated}
    identity = {"architectures": [architecture.model_class], "model_type": architecture.name}
    return identity | extras | identity | architecture.hf_config(config)


def with_dtype(document: dict[str, Any], cast: DType | None, tensors: Iterable[Recipe | Tensor]) -> dict[str, Any]:
    if cast:
        return _with_cast(document, cast)
    name = document.get("dtype") or document.get("torch_dtype")
    if not name and (stored := main_dtype(tensors)) in CAST_TARGETS.values():  # loaders reject a float8 config
        name = stored.name
    return document | dict.fromkeys(_DTYPE_KEYS, name) if name else document


def _with_cast(document: dict[str, Any], cast: DType) -> dict[str, Any]:
    nested = {
        key: _with_cast(value, cast)
        for key, value in document.items()
        if isinstance(value, dict) and "model_type" in value and not value.keys().isdisjoint(_DTYPE_KEYS)
    }
    return document | nested | dict.fromkeys(_DTYPE_KEYS, cast.name)


def token_ids(config: Config) -> dict[str, Any]:
    return {key: config[key] for key in TOKEN_IDS if config.get(key) is not None}


def with_generation_ids(document: dict[str, Any], decided: Mapping[str, Any]) -> dict[str, Any]:
    """With the ids that the tokenizer or --set decided. Its own lists of stop tokens stay, if they include those."""
    return document | {key: ids for key, ids in decided.items() if not _includes(document.get(key), ids)}


def _includes(ids: Any, others: Any) -> bool:
    return all(number in as_ids(ids) for number in as_ids(others))

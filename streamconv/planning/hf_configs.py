"""config.json and generation_config.json: built from an architecture's values, or carried over from the source."""

from collections.abc import Collection
from typing import Any

from streamconv.architectures.base import TIED, TOKEN_IDS, Architecture, Config, as_ids
from streamconv.architectures.llama import with_classic_rope
from streamconv.core.dtypes import CAST_TARGETS, DType
from streamconv.core.file_names import GENERATION_CONFIG
from streamconv.core.tensors import main_dtype
from streamconv.errors import ConfigError
from streamconv.mapping.model import Model
from streamconv.mapping.settings import OVERRIDE, overridden
from streamconv.model.source import Source
from streamconv.planning.target import Target
from streamconv.support.privacy import scrubbed

_DTYPE_KEYS = ("torch_dtype", "dtype")  # transformers 4 and MLX read the first, transformers 5 the second


def model_config(source: Source, target: Target, from_tokenizer: Collection[str]) -> dict[str, Any] | None:
    if target.layout:
        document = _built(source, target.layout.model, target.model.config)
    elif source.hf_config is not None:
        document = _carried(source.hf_config, source.options.set, target.model, from_tokenizer)
    elif source.options.config or source.options.set:
        cause = "fits no layout, so only a Hugging Face config.json can be carried over or changed"
        raise ConfigError(source.where, cause, "Give one as --config, or name a layout with --from.")
    else:
        return None
    return _with_dtype(scrubbed(document), source.options.cast, main_dtype(target.tensors.values()))


def _built(source: Source, architecture: Architecture, config: Config) -> dict[str, Any]:
    original = source.hf_config or {} if source.configs.model_type == architecture.name else {}
    outdated = ("auto_map", "rope_parameters", *_DTYPE_KEYS)
    extras = {key: source.options.set.get(key, value) for key, value in original.items() if key not in outdated}
    identity = {"architectures": [architecture.model_class], "model_type": architecture.name}
    return identity | extras | identity | architecture.hf_config(config)


def _carried(
    original: dict[str, Any], overrides: dict[str, Any], model: Model, settled: Collection[str]
) -> dict[str, Any]:
    document, config = with_classic_rope(original), model.config
    fields = model.architecture.fields if model.architecture else {}
    changes = overridden(document, overrides, [*document, *fields])
    for key, value in (document | changes).items():
        config.default(key, value, OVERRIDE if key in changes else "the source's config")
    # Loaders reject "48" and 48.0 where they expect 48.
    retyped = (key for key in fields if isinstance(document.get(key), str | float) and not isinstance(config[key], str))
    document = document | {key: config[key] for key in (*changes, *settled, *retyped, *([TIED] if fields else []))}
    if changes.keys() & {"rope_theta", "rope_scaling"}:
        document.pop("rope_parameters", None)  # it would overrule them in transformers 5
    return document


def _with_dtype(document: dict[str, Any], cast: DType | None, stored: DType) -> dict[str, Any]:
    stated = document.get("dtype") or document.get("torch_dtype")
    usable = stored.name if stored in CAST_TARGETS.values() else None  # loaders reject a float8 config
    name = cast.name if cast else stated or usable
    nested = {
        key: _with_dtype(value, cast, stored)
        for key, value in document.items()
        if cast and isinstance(value, dict) and "model_type" in value and not value.keys().isdisjoint(_DTYPE_KEYS)
    }
    return document | nested | (dict.fromkeys(_DTYPE_KEYS, name) if name else {})


def generation_config(
    source: Source, config: Config, from_tokenizer: Collection[str], model_document: dict[str, Any]
) -> dict[str, Any] | None:
    """The source's own, or for a Hugging Face model its token ids, with no invented sampling settings."""
    ids = {key: config[key] for key in TOKEN_IDS if config.get(key) is not None}
    theirs = source.configs.beside(GENERATION_CONFIG)
    if theirs is None:
        return ids if "model_type" in model_document else None
    document = scrubbed(theirs.values)
    for key, ours in ids.items():
        # Its own lists of stop tokens stay, so long as they include what the tokenizer or --set says.
        if key in (*from_tokenizer, *source.options.set) and any(
            n not in as_ids(document.get(key)) for n in as_ids(ours)
        ):
            document[key] = ours
    return document
